//! Symbols, from every table that a file has.

use std::borrow::Cow;
use std::io::Read;
use std::ops::Range;

use bytes::Bytes;
use memchr::memmem;
use object::elf::{self, Sym64};
use object::read::elf::FileHeader;
use object::{LittleEndian as Le, SymbolIndex};
use rustc_hash::FxHashMap;

use super::file::{File, Section, header, string_at};
use super::{GoTable, Image};

const MAX_MINI_DEBUG_BYTES: u64 = 256 << 20;

/// Parts of names that only code which moves between stacks has.
const STACK_SWITCHERS: [&str; 9] = [
    "swapcontext",
    "makecontext",
    "jump_fcontext",
    "coro_transfer",
    "coctx_swap",
    "slp_switch",
    "_mco_switch",
    "corosensei",
    "swap_registers",
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Symbol<'a> {
    pub name: &'a [u8],
    pub address: u64,
    pub size: u64,
    pub kind: SymbolKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SymbolKind {
    Function,
    /// The address is that of a resolver, which returns the function.
    Ifunc,
    /// A name in the code that nothing declares to be a function.
    Label,
}

impl<'a> Symbol<'a> {
    pub fn text(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.name)
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }
}

pub(super) struct Table {
    entries: Section,
    strings: Bytes,
}

/// An address, a table and an index into it.
pub(super) type Entry = (u64, u8, u32);

impl Table {
    fn of(file: &File, kind: u32) -> Option<Self> {
        let entries = file.sections.iter().find(|section| section.kind == kind && !section.data.is_empty())?;
        Some(Self { strings: file.sections.get(entries.link)?.data.clone(), entries: entries.clone() })
    }

    fn entries(&self) -> &[Sym64<Le>] {
        self.entries.array()
    }

    fn name(&self, entry: &Sym64<Le>) -> &[u8] {
        string_at(&self.strings, entry.st_name.get(Le) as usize)
    }

    fn symbol(&self, entry: &Sym64<Le>) -> Option<Symbol<'_>> {
        let (address, size) = (entry.st_value.get(Le), entry.st_size.get(Le));
        Some(Symbol { kind: kind(entry)?, name: self.name(entry), address, size })
    }

    /// The entries whose names hold `needle`. One search of the strings settles it for most files.
    fn containing(&self, needle: &[u8]) -> impl Iterator<Item = &Sym64<Le>> {
        // A linker lets one name be the tail of another, so a name can start anywhere up to the last match.
        let mut starts: Vec<Range<usize>> = Vec::new();
        let (finder, mut from) = (memmem::Finder::new(needle), 0);
        while !needle.is_empty()
            && let Some(found) = self.strings.get(from..).and_then(|rest| finder.find(rest))
        {
            let at = from + found;
            starts.push(from + memchr::memrchr(0, &self.strings[from..at]).map_or(0, |end| end + 1)..at + 1);
            from = at + 1;
        }
        if needle.is_empty() {
            starts.push(1..self.strings.len());
        }
        let entries = if starts.is_empty() { &[] } else { self.entries() };
        entries.iter().filter(move |entry| {
            let name = entry.st_name.get(Le) as usize;
            starts.get(starts.partition_point(|range| range.end <= name)).is_some_and(|range| range.contains(&name))
        })
    }
}

fn kind(entry: &Sym64<Le>) -> Option<SymbolKind> {
    match entry.st_type() {
        _ if matches!(entry.st_shndx.get(Le), elf::SHN_UNDEF | elf::SHN_ABS) => None,
        elf::STT_FUNC => Some(SymbolKind::Function),
        elf::STT_GNU_IFUNC => Some(SymbolKind::Ifunc),
        elf::STT_NOTYPE => Some(SymbolKind::Label),
        _ => None,
    }
}

impl Image {
    fn tables(&self) -> &[Table] {
        self.symbol_tables.get_or_init(|| {
            let full =
                self.files().find_map(|file| Table::of(file, elf::SHT_SYMTAB)).or_else(|| self.mini_debug_info());
            full.into_iter().chain(Table::of(&self.file, elf::SHT_DYNSYM)).collect()
        })
    }

    fn mini_debug_info(&self) -> Option<Table> {
        let mut bytes = Vec::new();
        let packed = &*self.file.section(".gnu_debugdata")?.data;
        xz2::read::XzDecoder::new(packed).take(MAX_MINI_DEBUG_BYTES).read_to_end(&mut bytes).ok()?;
        Table::of(&File::parse(bytes.into()).ok()?, elf::SHT_SYMTAB)
    }

    /// Whether only the exported functions have names.
    pub fn is_stripped(&self) -> bool {
        self.tables().iter().all(|table| table.entries.kind != elf::SHT_SYMTAB)
    }

    /// The symbols in the code whose raw names hold `needle`. One can come more than once.
    pub(crate) fn symbols_containing<'a>(&'a self, needle: &'a [u8]) -> impl Iterator<Item = Symbol<'a>> {
        let listed = self
            .tables()
            .iter()
            .flat_map(move |table| table.containing(needle).filter_map(|entry| table.symbol(entry)));
        let go = self.go_table().filter(|_| self.is_stripped()).into_iter().flat_map(GoTable::functions);
        let finder = memmem::Finder::new(needle);
        let go = go.map(|function| function.symbol()).filter(move |symbol| finder.find(symbol.name).is_some());
        listed.chain(go).filter(|symbol| self.code(symbol.address).is_some())
    }

    /// The exported functions that have this name and version.
    pub(crate) fn versioned_symbols(&self, name: &str, version: &str) -> Option<Vec<Symbol<'_>>> {
        let data = &*self.file.bytes;
        let versions = header(data).ok()?.sections(Le, data).ok()?.versions(Le, data).ok()??;
        let table = self.tables().iter().find(|table| table.entries.kind == elf::SHT_DYNSYM)?;
        let named = table.entries().iter().enumerate().filter(|(index, entry)| {
            let defined = versions.version(versions.version_index(Le, SymbolIndex(*index))).ok().flatten();
            table.name(entry) == name.as_bytes() && defined.is_some_and(|defined| defined.name() == version.as_bytes())
        });
        Some(
            named
                .filter_map(|(_, entry)| table.symbol(entry))
                .filter(|symbol| self.code(symbol.address).is_some())
                .collect(),
        )
    }

    /// The address of anything with this raw name, if there is just one.
    pub(crate) fn address_named(&self, name: &str) -> Option<u64> {
        let mut addresses = self.tables().iter().flat_map(|table| {
            let named = table.containing(name.as_bytes()).filter(|entry| table.name(entry) == name.as_bytes());
            named.filter(|entry| entry.st_shndx.get(Le) != elf::SHN_UNDEF).map(|entry| entry.st_value.get(Le))
        });
        let first = addresses.next()?;
        addresses.all(|other| other == first).then_some(first)
    }

    /// A name in this file which shows that the program moves threads between stacks.
    pub fn stack_switcher(&self) -> Option<&'static str> {
        *self.stack_switcher.get_or_init(|| {
            // The C library offers them to every program, whether it uses them or not.
            let is_libc = self.soname().is_some_and(|soname| soname.starts_with("libc.so"));
            let has =
                |name: &&str| self.tables().iter().any(|table| memmem::find(&table.strings, name.as_bytes()).is_some());
            STACK_SWITCHERS.into_iter().filter(|_| !is_libc).find(has)
        })
    }

    fn by_address(&self) -> &[Entry] {
        self.symbols_by_address.get_or_init(|| {
            let mut all = Vec::new();
            for (table, number) in self.tables().iter().zip(0..) {
                let functions = table.entries().iter().zip(0..).filter(|(entry, _)| {
                    kind(entry).is_some_and(|kind| kind != SymbolKind::Label || entry.st_bind() != elf::STB_LOCAL)
                });
                all.extend(functions.map(|(entry, index)| (entry.st_value.get(Le), number, index)));
            }
            all.sort_unstable_by_key(|entry| entry.0);
            all
        })
    }

    /// Every name of the function that starts at an address.
    pub(crate) fn symbols_at(&self, address: u64) -> impl Iterator<Item = Symbol<'_>> {
        let from = self.by_address().partition_point(|entry| entry.0 < address);
        self.by_address()[from..].iter().take_while(move |entry| entry.0 == address).filter_map(|&(_, table, index)| {
            let table = &self.tables()[usize::from(table)];
            table.symbol(&table.entries()[index as usize])
        })
    }

    /// The nearest symbol before an address, if its size takes the address in.
    pub(crate) fn symbol_around(&self, address: u64) -> Option<Symbol<'_>> {
        let after = self.by_address().partition_point(|entry| entry.0 <= address);
        let listed = self.by_address()[..after]
            .last()
            .and_then(|nearest| self.symbols_at(nearest.0).max_by_key(|symbol| symbol.size));
        listed.filter(|symbol| symbol.range().contains(&address)).or_else(|| Some(self.go_function(address)?.symbol()))
    }

    /// The functions that have the name of the cold part at this address, less its `.cold`.
    pub(crate) fn cold_owners(&self, part: u64) -> Vec<u64> {
        let owners = self.cold_owners.get_or_init(|| {
            let (mut parts, finder) = (FxHashMap::<_, Vec<_>>::default(), memmem::FinderRev::new(".cold"));
            for part in self.symbols_containing(b".cold") {
                parts.entry(&part.name[..finder.rfind(part.name).unwrap_or(0)]).or_default().push(part.address);
            }
            let mut owners = FxHashMap::<_, Vec<_>>::default();
            for symbol in self.symbols_containing(b"").take_while(|_| !parts.is_empty()) {
                for &part in parts.get(symbol.name).into_iter().flatten() {
                    owners.entry(part).or_default().push(symbol.address);
                }
            }
            owners
        });
        owners.get(&part).cloned().unwrap_or_default()
    }

    /// The start of the nearest function at or before an address, whatever its size.
    pub(crate) fn function_before(&self, address: u64) -> Option<u64> {
        let &(start, ..) = self.by_address()[..self.by_address().partition_point(|entry| entry.0 <= address)].last()?;
        self.symbols_at(start).any(|symbol| symbol.kind != SymbolKind::Label).then_some(start)
    }

    pub(super) fn next_symbol(&self, address: u64) -> Option<u64> {
        self.by_address().get(self.by_address().partition_point(|entry| entry.0 <= address)).map(|entry| entry.0)
    }
}
