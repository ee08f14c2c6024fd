//! What Go's own table of functions adds to an image.

use super::{Cfa, GoFunction, GoTable, Image, Symbol, SymbolKind};

impl<'a> GoFunction<'a> {
    /// Each stack depth, with the address from which it applies.
    pub(super) fn rules(&self) -> Vec<(u64, Cfa)> {
        self.depths().map(|(addresses, depth)| (addresses.start, Cfa::Rsp(depth))).collect()
    }

    pub(super) fn symbol(&self) -> Symbol<'a> {
        let size = self.range.end.saturating_sub(self.range.start);
        Symbol { name: self.name(), address: self.range.start, size, kind: SymbolKind::Function }
    }
}

impl Image {
    pub(super) fn go_table(&self) -> Option<&GoTable> {
        self.go.get_or_init(|| GoTable::find(&self.file.bytes)).as_ref()
    }

    pub(crate) fn go_function(&self, address: u64) -> Option<GoFunction<'_>> {
        self.go_table()?.function_at(address)
    }

    fn has_go(&self) -> bool {
        self.file.sections.iter().any(|section| section.name == ".go.buildinfo" || section.name.ends_with(".gopclntab"))
    }

    /// Whether the file has Go code that cannot be told from the rest, because its table is of an unknown form.
    pub(crate) fn has_unknown_go(&self) -> bool {
        self.has_go() && self.go_table().is_none()
    }

    /// Whether Go's compiler made the function at an address, which then has the goroutine in R14 and its arguments
    /// in registers.
    pub(crate) fn is_go(&self, address: u64) -> bool {
        self.go_function(address).is_some_and(|function| {
            !function.is_assembly()
                && self.symbols_at(function.range.start).all(|symbol| !symbol.name.ends_with(b".abi0"))
        })
    }
}
