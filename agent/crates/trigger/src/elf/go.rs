//! Go's own table of functions, which survives stripping.

use std::ops::Range;

use bytes::Bytes;
use gimli::{EndianSlice, LittleEndian, Reader};

use super::file::{Section, string_at};
use super::{Cfa, Image, Symbol, SymbolKind};

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
const FLAG_ASSEMBLY: u8 = 4;

pub(crate) struct Function {
    pub range: Range<u64>,
    name: Bytes,
    /// From here on is its table of stack depths.
    depths: Bytes,
    assembly: bool,
}

impl Function {
    /// Each stack depth, with the address from which it applies.
    pub(super) fn rules(&self) -> Vec<(u64, Cfa)> {
        let (mut table, mut rules) = (EndianSlice::new(&self.depths, LittleEndian), Vec::new());
        let (mut address, mut depth) = (self.range.start, -1i64);
        // Pairs of a change in depth, zigzag-encoded, and a length in bytes. No change ends the table.
        while address < self.range.end
            && let (Ok(change @ 1..), Ok(length @ 1..)) = (table.read_uleb128(), table.read_uleb128())
        {
            depth = depth.wrapping_add((change >> 1) as i64 ^ -((change & 1) as i64));
            rules.push((address, Cfa::Rsp(depth)));
            address = address.saturating_add(length);
        }
        rules
    }

    pub(super) fn symbol(&self) -> Symbol<'_> {
        let size = self.range.end.saturating_sub(self.range.start);
        Symbol { name: &self.name, address: self.range.start, size, kind: SymbolKind::Function }
    }
}

impl Image {
    pub(super) fn go_functions(&self) -> &[Function] {
        self.go.get_or_init(|| {
            self.go_table().and_then(|(section, at)| self.read_go_table(section, at)).unwrap_or_default()
        })
    }

    pub(crate) fn go_function(&self, address: u64) -> Option<&Function> {
        let functions = self.go_functions();
        functions[..functions.partition_point(|function| function.range.start <= address)]
            .last()
            .filter(|function| function.range.contains(&address))
    }

    fn has_go(&self) -> bool {
        self.file.sections.iter().any(|section| section.name == ".go.buildinfo" || section.name.ends_with(".gopclntab"))
    }

    /// Whether the file has Go code that cannot be told from the rest, because its table is of an unknown form.
    pub(crate) fn has_unknown_go(&self) -> bool {
        self.has_go() && self.go_functions().is_empty()
    }

    /// Whether Go's compiler made the function at an address, which then has the goroutine in R14 and its arguments
    /// in registers.
    pub(crate) fn is_go(&self, address: u64) -> bool {
        self.go_function(address).is_some_and(|function| {
            !function.assembly && self.symbols_at(function.range.start).all(|symbol| !symbol.name.ends_with(b".abi0"))
        })
    }

    /// The section that holds the table, and where in it.
    fn go_table(&self) -> Option<(&Section, usize)> {
        if let Some(section) = self.file.sections.iter().find(|section| section.name.ends_with(".gopclntab")) {
            return Some((section, 0));
        }
        // An external linker folds it into this section.
        let section = self.file.section(".data.rel.ro").filter(|_| self.has_go())?;
        let mut headers =
            memchr::memmem::find_iter(&section.data, b"\xff\xff\xff\0\0\x01\x08").filter_map(|at| at.checked_sub(1));
        Some((section, headers.find(|&at| self.read_go_table(section, at).is_some())?))
    }

    fn read_go_table(&self, section: &Section, at: usize) -> Option<Vec<Function>> {
        let table = section.data.get(at..)?;
        let half = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let word = |index: usize| Some(u64::from_le_bytes(*table.get(8 * index..)?.first_chunk()?));
        let flags_at = match half(table, 0)? {
            GO_1_18 => 37,
            GO_1_20 => 41,
            _ => return None,
        };
        let text = Some(word(3)?)
            .filter(|&text| text != 0)
            .or_else(|| self.relocated_pointer(section.address.wrapping_add(at as u64 + 24)))
            .or_else(|| self.address_named("runtime.text"))
            .or_else(|| Some(self.file.section(".text")?.address))?;
        let [names, depths, index] = [4, 7, 8].map(|field| table.get(word(field)? as usize..));
        let (names, depths, index) = (names?, depths?, index?);
        let start = |number: usize| text.checked_add(half(index, 8 * number)?.into());
        let functions = (0..word(1)? as usize).map(|number| {
            let record = index.get(half(index, 8 * number + 4)? as usize..)?;
            Some(Function {
                range: start(number)?..start(number + 1)?,
                name: section.data.slice_ref(string_at(names, half(record, 4)? as usize)),
                depths: section.data.slice_ref(depths.get(half(record, 16)? as usize..)?),
                assembly: record.get(flags_at)? & FLAG_ASSEMBLY != 0,
            })
        });
        functions.collect()
    }
}
