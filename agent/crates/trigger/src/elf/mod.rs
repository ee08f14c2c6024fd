//! A program or library, and what its tables say of its code.

mod file;
mod frames;
mod go;
mod go_table;
mod imports;
mod links;
mod symbols;
pub(crate) mod usdt;

use std::any::Any;
use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use object::elf;
use rustc_hash::FxHashMap;

pub use file::ElfError;
pub(crate) use file::{File, Section};
pub(crate) use frames::Cfa;
pub use go_table::{GoFunction, GoScope, GoTable};
pub(crate) use imports::Slot;
pub use links::{DebugLinks, debug_links, is_debug_file_for};
pub(crate) use symbols::{Symbol, SymbolKind};

/// An x86-64 ELF file, with its separate debug file if it has one. Each index is built when it is first needed.
pub struct Image {
    pub(crate) file: File,
    debug: Option<File>,
    symbol_tables: OnceLock<Vec<symbols::Table>>,
    symbols_by_address: OnceLock<Vec<symbols::Entry>>,
    cold_owners: OnceLock<FxHashMap<u64, Vec<u64>>>,
    frames: OnceLock<Vec<frames::Entry>>,
    slots: OnceLock<imports::Slots>,
    go: OnceLock<Option<GoTable>>,
    stack_switcher: OnceLock<Option<&'static str>>,
    pub(crate) dwarf_annex: Annex,
    pub(crate) code_annex: Annex,
}

/// Room for what one of the modules that build on this one has worked out about an image.
#[derive(Default)]
pub(crate) struct Annex(OnceLock<Box<dyn Any + Send + Sync>>);

impl Annex {
    pub fn get_or_init<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        self.0.get_or_init(|| Box::new(make())).downcast_ref().expect("an annex has one user")
    }
}

/// The addresses of a function, or of one part of it.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub range: Range<u64>,
    /// Nothing gives its size, so it is taken to run up to the next function.
    pub open_ended: bool,
}

impl Image {
    pub fn new(elf: Bytes, debug: Option<Bytes>) -> Result<Self, ElfError> {
        Ok(Self {
            file: File::parse(elf)?,
            debug: debug.map(File::parse).transpose()?,
            symbol_tables: OnceLock::new(),
            symbols_by_address: OnceLock::new(),
            cold_owners: OnceLock::new(),
            frames: OnceLock::new(),
            slots: OnceLock::new(),
            go: OnceLock::new(),
            stack_switcher: OnceLock::new(),
            dwarf_annex: Annex::default(),
            code_annex: Annex::default(),
        })
    }

    /// The file offset of a virtual address, as the file gives addresses.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.file.segments.iter().find_map(|segment| segment.offset_of(address))
    }

    /// The virtual address of a file offset in the code.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.file.segments.iter().filter(|segment| segment.executable).find_map(|segment| segment.address_of(offset))
    }

    pub(crate) fn soname(&self) -> Option<String> {
        let strings = &self.file.section(".dynstr")?.data;
        Some(
            String::from_utf8_lossy(file::string_at(strings, self.file.dynamic(elf::DT_SONAME)? as usize)).into_owned(),
        )
    }

    /// Whether it is a program, and not a library.
    pub fn is_executable(&self) -> bool {
        !self.file.relocatable
            || self.file.dynamic(elf::DT_DEBUG).is_some()
            || self.file.dynamic(elf::DT_FLAGS_1).is_some_and(|flags| flags & u64::from(elf::DF_1_PIE) != 0)
    }

    /// The file, and then its debug file.
    pub(crate) fn files(&self) -> impl Iterator<Item = &File> {
        std::iter::once(&self.file).chain(&self.debug)
    }

    /// The code from an address to the end of its section.
    pub(crate) fn code(&self, address: u64) -> Option<&[u8]> {
        self.file.code.iter().find_map(|section| section.bytes_at(address))
    }

    /// The function, or part of one, that holds an address, if its bounds are known.
    pub(crate) fn extent_around(&self, address: u64) -> Option<Range<u64>> {
        let described = || self.frame(address).map(|frame| frame.range());
        let named = || self.symbol_around(address).map(|symbol| symbol.range());
        self.go_function(address).map(|function| function.range).or_else(described).or_else(named)
    }

    /// The extent of the function that starts at an address.
    pub(crate) fn extent_from(&self, start: u64) -> Option<Extent> {
        let section_end = start.saturating_add(self.code(start)?.len() as u64);
        // Hand-written code can have several frame descriptions in one symbol, or several symbols in one.
        let known = self.symbol_around(start).map(|symbol| symbol.range()).or_else(|| self.extent_around(start));
        let end = known
            .as_ref()
            .map(|range| range.end)
            .or_else(|| [self.next_symbol(start), self.next_frame(start)].into_iter().flatten().min());
        Some(Extent { range: start..end.unwrap_or(section_end).min(section_end), open_ended: known.is_none() })
    }

    /// How deep the stack is said to be throughout the function, or part of one, that holds an address.
    pub(crate) fn stack_rules(&self, address: u64) -> Vec<(u64, Cfa)> {
        let go = self.go_function(address).map(|function| (function.rules(), function.range.end));
        let described = go.or_else(|| self.frame(address).map(|frame| (frame.rules(), frame.range().end)));
        described.map(|(rules, end)| [rules, vec![(end, Cfa::Other)]].concat()).unwrap_or_default()
    }

    pub(crate) fn stack_at(&self, address: u64) -> Cfa {
        Cfa::at(&self.stack_rules(address), address)
    }

    /// Whether the part that starts here is entered by calls, as a cold part is not.
    pub(crate) fn is_called_part(&self, start: u64) -> bool {
        match self.symbols_at(start).next() {
            Some(symbol) => !self.name(start, &symbol.text()).is_cold(),
            None => self.frame(start).is_none() || self.stack_at(start) == Cfa::Rsp(0),
        }
    }
}
