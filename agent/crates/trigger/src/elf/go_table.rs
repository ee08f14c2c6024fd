//! Go's own table of functions, `.gopclntab`, which survives stripping. It is searched where it lies, so opening it
//! costs nothing that grows with the program. What is damaged reads as absent.

use std::ops::Range;

use bytes::Bytes;
use gimli::{EndianSlice, LittleEndian, Reader};
use memchr::memmem;
use object::elf::R_X86_64_RELATIVE;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSymbol, RelocationFlags};

type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

/// Where the versions of the format differ, as offsets in bytes.
struct Version {
    magic: u32,
    /// In a function's record: its id, its flags, a spare byte, and the count of its data.
    tail: usize,
    /// In the runtime's `moduledata`: the address from which a function's data is counted.
    data_base: usize,
    /// An inlined call's record: its size, and where its name and the place of the call are.
    inlined: [usize; 3],
}

/// Go 1.18, and Go 1.20 and later.
const VERSIONS: [Version; 2] = [
    Version { magic: 0xffff_fff0, tail: 36, data_base: 304, inlined: [20, 12, 16] },
    Version { magic: 0xffff_fff1, tail: 40, data_base: 320, inlined: [16, 4, 8] },
];
const MAX_INLINED_DEPTH: usize = 256;

#[derive(Clone)]
pub struct GoTable {
    file: Bytes,
    version: &'static Version,
    address: u64,
    /// The address from which those of functions are counted.
    text: u64,
    count: usize,
    /// The table from each of its parts on.
    names: Bytes,
    units: Bytes,
    paths: Bytes,
    values: Bytes,
    index: Bytes,
    /// From the start of the table to its names.
    names_offset: u64,
}

#[derive(Clone)]
pub struct GoFunction<'a> {
    pub range: Range<u64>,
    table: &'a GoTable,
    record: &'a [u8],
}

/// A function that an address is in, perhaps by inlining, and where in its source.
pub struct GoScope<'a> {
    pub name: &'a [u8],
    pub file: &'a [u8],
    pub line: u32,
}

fn half(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn string(table: &[u8], offset: u32) -> Option<&[u8]> {
    Some(std::ffi::CStr::from_bytes_until_nul(table.get(offset as usize..)?).ok()?.to_bytes())
}

fn bytes_at<'a>(elf: &Elf<'a>, address: u64) -> Option<&'a [u8]> {
    let section = elf.sections().find(|it| address.checked_sub(it.address()).is_some_and(|at| at < it.size()))?;
    section.data().ok()?.get((address - section.address()) as usize..)
}

/// The addresses that the loader stores, each with where.
fn relocations(elf: &Elf) -> impl Iterator<Item = (u64, u64)> {
    let all = elf.dynamic_relocations().into_iter().flatten();
    let relative = all.filter(|(_, it)| it.flags() == RelocationFlags::Elf { r_type: R_X86_64_RELATIVE });
    relative.map(|(slot, it)| (slot, it.addend() as u64))
}

/// Some linkers leave a pointer that the loader will fill as zero.
fn pointer(elf: &Elf, address: u64) -> Option<u64> {
    let stored = word(bytes_at(elf, address)?, 0).filter(|&it| it != 0);
    stored.or_else(|| Some(relocations(elf).find(|&(slot, _)| slot == address)?.1))
}

impl GoTable {
    /// The table of an ELF file, if it has one of a known form.
    pub fn find(file: &Bytes) -> Option<Self> {
        let elf = Elf::parse(file).ok()?;
        if let Some(section) = elf.sections().find(|it| it.name().is_ok_and(|name| name.ends_with(".gopclntab"))) {
            return Self::read(file, &elf, section.address(), section.data().ok()?);
        }
        // An external linker folds it into this section.
        let section = elf.section_by_name(".go.buildinfo").and(elf.section_by_name(".data.rel.ro"))?;
        let data = section.data().ok()?;
        let mut starts = memmem::find_iter(data, b"\xff\xff\xff\0\0\x01\x08").filter_map(|at| at.checked_sub(1));
        starts.find_map(|at| Self::read(file, &elf, section.address().checked_add(at as u64)?, &data[at..]))
    }

    fn read(file: &Bytes, elf: &Elf, address: u64, bytes: &[u8]) -> Option<Self> {
        let part = |field: usize| Some(file.slice_ref(bytes.get(word(bytes, 8 * field)? as usize..)?));
        let mut table = Self {
            file: file.clone(),
            version: VERSIONS.iter().find(|version| half(bytes, 0) == Some(version.magic))?,
            address,
            text: 0,
            count: word(bytes, 8).filter(|&count| count < bytes.len() as u64)? as usize,
            names: part(4)?,
            units: part(5)?,
            paths: part(6)?,
            values: part(7)?,
            index: part(8)?,
            names_offset: word(bytes, 32)?,
        };
        // From Go 1.26 on, only `moduledata` says.
        table.text = pointer(elf, address.checked_add(24)?)
            .or_else(|| pointer(elf, table.module_data(elf)?.checked_add(176)?))
            .or_else(|| Some(elf.symbol_by_name("runtime.text")?.address()))
            .or_else(|| Some(elf.section_by_name(".text")?.address()))?;
        table.function(table.count.checked_sub(1)?).map(drop).map(|()| table)
    }

    /// The address of the runtime's `moduledata`, which begins with pointers to the table and to its names.
    fn module_data(&self, elf: &Elf) -> Option<u64> {
        let start = self.address.to_le_bytes();
        let sections = [".go.module", ".noptrdata"].into_iter().filter_map(|name| elf.section_by_name(name));
        let stored = sections.flat_map(|section| {
            let (address, data) = (section.address(), section.data().unwrap_or_default());
            memmem::find_iter(data, &start).map(move |at| address.wrapping_add(at as u64))
        });
        let relocated = relocations(elf).filter(|&(_, target)| target == self.address).map(|(slot, _)| slot);
        let names = self.address.checked_add(self.names_offset)?;
        stored.chain(relocated).find(|at| pointer(elf, at.wrapping_add(8)) == Some(names))
    }

    /// What [`GoFunction::scopes`] needs to name inlined calls. It takes a search of the file's data.
    pub fn inlining(&self) -> Option<Bytes> {
        let elf = Elf::parse(&self.file).ok()?;
        let base = pointer(&elf, self.module_data(&elf)?.checked_add(self.version.data_base as u64)?)?;
        Some(self.file.slice_ref(bytes_at(&elf, base)?))
    }

    fn start(&self, number: usize) -> Option<u64> {
        self.text.checked_add(half(&self.index, 8 * number)?.into())
    }

    fn function(&self, number: usize) -> Option<GoFunction<'_>> {
        let record = self.index.get(half(&self.index, 8 * number + 4)? as usize..)?;
        Some(GoFunction { range: self.start(number)?..self.start(number + 1)?, table: self, record })
    }

    pub fn functions(&self) -> impl Iterator<Item = GoFunction<'_>> {
        (0..self.count).map_while(|number| self.function(number))
    }

    pub fn function_at(&self, address: u64) -> Option<GoFunction<'_>> {
        let entries = self.index.as_chunks::<8>().0.get(..self.count)?;
        let offset = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let after = entries.partition_point(|entry| half(entry, 0) <= Some(offset));
        self.function(after.checked_sub(1)?).filter(|function| function.range.contains(&address))
    }
}

impl<'a> GoFunction<'a> {
    pub fn name(&self) -> &'a [u8] {
        half(self.record, 4).and_then(|offset| string(&self.table.names, offset)).unwrap_or_default()
    }

    fn has_flag(&self, flag: u8) -> bool {
        self.record.get(self.table.version.tail + 1).is_some_and(|flags| flags & flag != 0)
    }

    /// Whether a goroutine's or a thread's stack begins with it.
    pub fn is_outermost(&self) -> bool {
        self.has_flag(1)
    }

    /// Whether it moves to another stack, so that [`Self::depths`] may not lead to its caller.
    pub fn switches_stacks(&self) -> bool {
        self.has_flag(2)
    }

    pub fn is_assembly(&self) -> bool {
        self.has_flag(4)
    }

    /// The values of the series whose offset is at `field` of the record, each with the addresses that have it.
    fn series(&self, field: usize) -> impl Iterator<Item = (Range<u64>, i64)> + use<'a> {
        let offset = half(self.record, field).filter(|&offset| offset != 0);
        let bytes = offset.and_then(|offset| self.table.values.get(offset as usize..)).unwrap_or_default();
        let (mut bytes, range) = (EndianSlice::new(bytes, LittleEndian), self.range.clone());
        let (mut address, mut value) = (range.start, -1i64);
        // Pairs of a change in value, zigzag-encoded, and a length in bytes. No change, but for the first, is the end.
        std::iter::from_fn(move || {
            let change = bytes.read_uleb128().ok().filter(|&change| change != 0 || address == range.start)?;
            let length = bytes.read_uleb128().ok().filter(|&length| length != 0 && address < range.end)?;
            value = value.wrapping_add((change >> 1) as i64 ^ -((change & 1) as i64));
            let start = address;
            address = address.saturating_add(length);
            Some((start..address, value))
        })
    }

    fn value(&self, field: usize, address: u64) -> Option<u32> {
        self.series(field).find(|(addresses, _)| addresses.contains(&address))?.1.try_into().ok()
    }

    /// The bytes from the stack pointer up to the return address, throughout the function.
    pub fn depths(&self) -> impl Iterator<Item = (Range<u64>, i64)> + use<'a> {
        self.series(16)
    }

    /// This function and then those inlined at an address, outermost first. There are none unless all are known.
    pub fn scopes(&self, mut address: u64, inlining: Option<&[u8]>) -> Option<Vec<GoScope<'a>>> {
        let GoTable { version, names, units, paths, .. } = self.table;
        let scope = |name, address| {
            let file = half(self.record, 32)? as usize + self.value(20, address)? as usize;
            Some(GoScope { name, file: string(paths, half(units, 4 * file)?)?, line: self.value(24, address)? })
        };
        // The record ends with the offsets of more series, of which the third tells inlined calls apart, and of its
        // data, of which the fourth describes them.
        let (first_series, series) = (version.tail + 4, half(self.record, 28)? as usize);
        let inlined_call = |address| self.value(first_series + 2 * 4, address).filter(|_| series > 2);
        let [size, name_at, call_at] = version.inlined;
        let mut scopes = Vec::new();
        while let Some(number) = inlined_call(address) {
            let calls = half(self.record, first_series + 4 * (series + 3))? as usize;
            let call = inlining?.get(calls + size * number as usize..).filter(|_| scopes.len() < MAX_INLINED_DEPTH)?;
            scopes.push(scope(string(names, half(call, name_at)?)?, address)?);
            address = self.range.start.checked_add(half(call, call_at)?.into())?;
        }
        scopes.push(scope(self.name(), address)?);
        scopes.reverse();
        Some(scopes)
    }
}
