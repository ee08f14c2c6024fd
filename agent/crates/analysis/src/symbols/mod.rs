//! Names for places in code. A function's name comes from the symbol table, which is cheap. Debug data is read only
//! for the places whose lines are asked for.

mod frame;
mod index;
mod layout;
mod names;
mod tables;

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Elf, Kernel, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
pub use frame::{Activity, Frame, FrameId, Loss};
use ptagent_snapshot::{Module, ModuleKind};
use rustc_hash::FxHashMap;
pub use tables::Tables;
use tables::{Image, lock};

use crate::space::Place;
use crate::text::file_name;

/// The function that holds a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    pub frame: FrameId,
    /// The place is its first instruction.
    pub at_entry: bool,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// It marks a place for `longjmp`.
    Setjmp,
    /// It ends by jumping to another stack.
    Switcher,
    /// An entry of a procedure linkage table.
    Stub,
    /// The entry of that table which leads to the dynamic linker.
    BindingStub,
    /// A retpoline, a return thunk, or the kernel's page for stepping over a probed instruction.
    Thunk,
}

impl Role {
    /// Whether it only passes control on, and so is folded into its callee.
    pub fn is_veneer(self) -> bool {
        matches!(self, Self::Stub | Self::BindingStub | Self::Thunk)
    }
}

/// A stretch of a module that belongs to one function.
struct Extent {
    name: String,
    addresses: Range<u64>,
    /// It begins with the function's entry.
    is_entry: bool,
    role: Role,
}

impl Extent {
    fn named(symbol: &str, addresses: Range<u64>) -> Self {
        let name = names::source_name(symbol);
        Self { role: names::role(&name), name, addresses, is_entry: !names::is_cold_part(symbol) }
    }
}

/// One of the functions that a place is in, counting those that were inlined.
#[derive(Clone, Debug)]
pub struct Scope {
    pub frame: FrameId,
    /// Where in this function the place is, or where it calls the next scope.
    pub line: Option<Line>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub file: String,
    pub number: u32,
    pub column: u16,
}

/// blazesym's symbolizer cannot leave its thread, so each thread has its own, over shared tables.
pub struct Symbols<'a> {
    tables: Arc<Tables<'a>>,
    symbolizer: Symbolizer,
    scopes: RefCell<FxHashMap<Place, Rc<[Scope]>>>,
}

impl<'a> Symbols<'a> {
    pub fn new(tables: Arc<Tables<'a>>) -> Self {
        // With no directories to search, a snapshot reads the same on every machine.
        let builder = Symbolizer::builder().set_debug_dirs(Some::<[&Path; 0]>([]));
        let symbolizer = builder.enable_auto_reload(false).enable_demangling(false).build();
        Self { tables, symbolizer, scopes: RefCell::default() }
    }

    pub fn tables(&self) -> Arc<Tables<'a>> {
        self.tables.clone()
    }

    pub fn module(&self, index: usize) -> &'a Module {
        self.tables.module(index)
    }

    pub fn intern(&self, frame: Frame) -> FrameId {
        self.tables.frames().intern(frame, None)
    }

    pub fn activity(&self, activity: Activity) -> FrameId {
        self.intern(Frame::Activity(activity))
    }

    pub fn frame(&self, id: FrameId) -> Frame {
        self.tables.frames().list[id.0 as usize].0.clone()
    }

    /// Calls a function by the name that the trigger knows it by, which may be one of several aliases.
    pub fn name_function(&self, place: Place, name: &str) -> FrameId {
        let id = self.function(Some(place)).frame;
        let module = Some(place.module);
        self.tables.frames().list[id.0 as usize].0 = Frame::Function { name: name.into(), module, inlined: false };
        id
    }

    pub fn function(&self, place: Option<Place>) -> Function {
        let Some(place) = place else {
            let frame = self.intern(Frame::Function { name: "[unmapped code]".into(), module: None, inlined: false });
            return Function { frame, at_entry: false, role: Role::Plain };
        };
        let image = self.tables.image(place.module);
        let address = image.layout.address(place.offset);
        let mut known = lock(&image.functions);
        let key = address.unwrap_or(u64::MAX - 1);
        if let Some((&start, &(_, function))) = known.range(..=key).next_back().filter(|&(_, &(end, _))| key < end) {
            return Function { at_entry: function.at_entry && start == key, ..function };
        }
        let Extent { name, addresses, is_entry, role } = address
            .and_then(|address| self.look_up(place.module, address))
            .unwrap_or_else(|| self.nameless(place.module, key));
        let frame = Frame::Function { name: name.into(), module: Some(place.module), inlined: false };
        let entry = Place { offset: place.offset.wrapping_sub(key - addresses.start), ..place };
        let frame = self.tables.frames().intern(frame, is_entry.then_some(entry));
        let function = Function { frame, at_entry: is_entry, role };
        known.insert(addresses.start, (addresses.end, function));
        Function { at_entry: is_entry && addresses.start == key, ..function }
    }

    fn look_up(&self, module: usize, address: u64) -> Option<Extent> {
        let file = file_name(&self.module(module).path);
        let Image { contents, layout, index, go, .. } = self.tables.image(module);
        if let Some(stub) = layout.stub(address) {
            let name = format!("{}@plt", stub.symbol.map_or_else(|| file.to_owned(), names::source_name));
            let role = if stub.is_first { Role::BindingStub } else { Role::Stub };
            return Some(Extent { name, addresses: stub.addresses, is_entry: true, role });
        }
        let in_go = || go.as_ref()?.function_at(address).map(|function| (function.name(), function.range));
        if let Some((symbol, addresses)) = index.find(address).or_else(in_go) {
            return Some(Extent::named(&String::from_utf8_lossy(symbol), addresses));
        }
        // What is left: symbols with no size, MiniDebugInfo, and the kernel's.
        if let Some(symbol) = self.symbolize(module, address, false) {
            let size = symbol.size.unwrap_or(0).max(symbol.offset + 1) as u64;
            return Some(Extent::named(&symbol.name, symbol.addr..symbol.addr.saturating_add(size)));
        }
        let (addresses, is_signal_return) = layout.function(address)?;
        // The vDSO is stripped, and in many kernels what it exports only jumps to the function that does the work.
        let leads_here = |&start: &u64| layout.jump_target(contents, start) == Some(addresses.start);
        if let Some((symbol, _)) = (file == "[vdso]").then(|| index.find(index.starts().find(leads_here)?)).flatten() {
            return Some(Extent::named(&String::from_utf8_lossy(symbol), addresses));
        }
        let name = if is_signal_return { "[signal]".into() } else { format!("{file}+{:#x}", addresses.start) };
        Some(Extent { name, addresses, is_entry: true, role: Role::Plain })
    }

    /// What stands for all the code of a module that has no name.
    fn nameless(&self, module: usize, address: u64) -> Extent {
        let module = self.module(module);
        let name = match module.kind {
            ModuleKind::Anonymous => "[generated code]".to_owned(),
            _ if module.path.starts_with("[kernel") => "[kernel code]".to_owned(),
            _ => format!("[{}]", file_name(&module.path).trim_matches(['[', ']'])),
        };
        let role = if module.kind == ModuleKind::Uprobes { Role::Thunk } else { Role::Plain };
        Extent { name, addresses: address..address.saturating_add(1), is_entry: false, role }
    }

    /// A module's bytes, or none if the recording lacks them.
    pub fn contents(&self, module: usize) -> &[u8] {
        &self.tables.image(module).contents
    }

    /// The function that holds a place, then those inlined there, outermost first.
    pub fn scopes(&self, place: Option<Place>) -> Rc<[Scope]> {
        let function = self.function(place);
        let bare = || Rc::from([Scope { frame: function.frame, line: None }]);
        let Some(place) = place.filter(|_| !function.role.is_veneer()) else { return bare() };
        let look_up = || {
            let address = self.tables.image(place.module).layout.address(place.offset)?;
            let found = self.go_scopes(place.module, address).or_else(|| self.dwarf_scopes(place.module, address))?;
            let scopes = found.into_iter().enumerate().map(|(depth, (name, line))| {
                let inlined = || Frame::Function { name: name.into(), module: Some(place.module), inlined: true };
                Scope { frame: if depth == 0 { function.frame } else { self.intern(inlined()) }, line }
            });
            Some(scopes.collect())
        };
        self.scopes.borrow_mut().entry(place).or_insert_with(|| look_up().unwrap_or_else(bare)).clone()
    }

    /// Go's table is read in place, where its DWARF, if it has any, would have to be expanded first.
    fn go_scopes(&self, module: usize, address: u64) -> Option<Vec<(String, Option<Line>)>> {
        let image = self.tables.image(module);
        let table = image.go.as_ref()?;
        let inlining = image.go_inlining.get_or_init(|| table.inlining());
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let scopes = table.function_at(address)?.scopes(address, inlining.as_deref())?.into_iter();
        Some(scopes.map(|it| (text(it.name), Some(Line { file: text(it.file), number: it.line, column: 0 }))).collect())
    }

    fn dwarf_scopes(&self, module: usize, address: u64) -> Option<Vec<(String, Option<Line>)>> {
        let symbol = self.symbolize(module, address, true)?;
        let inlined = symbol.inlined.iter().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
        let scopes = [(&symbol.name, symbol.code_info.as_deref())].into_iter().chain(inlined);
        Some(scopes.map(|(name, info)| (names::source_name(name), line(info))).collect())
    }

    /// The line at a function's entry.
    pub fn definition(&self, frame: FrameId) -> Option<Line> {
        let entry = self.tables.frames().list[frame.0 as usize].1;
        self.scopes(entry)[0].line.clone()
    }

    /// The line from which `callee` was called, or inlined, at `place`.
    pub fn call_line(&self, place: Option<Place>, callee: FrameId) -> Option<Line> {
        let scopes = self.scopes(place);
        let inlined = scopes.windows(2).find(|pair| pair[1].frame == callee).map(|pair| &pair[0]);
        inlined.or(scopes.last())?.line.clone()
    }

    fn symbolize(&self, module: usize, address: u64, debug_syms: bool) -> Option<Sym<'_>> {
        let Image { files, layout, .. } = self.tables.image(module);
        // Where DWARF says nothing, blazesym sorts the whole symbol table, only to find a name that is known already.
        let mut files = files.iter().filter(|(_, has_dwarf)| !debug_syms || *has_dwarf && !layout.is_start_up(address));
        files.find_map(|(path, _)| {
            let (source, input) = if self.module(module).kind == ModuleKind::Kernel {
                let (kallsyms, vmlinux) = (MaybeDefault::Some(path.clone()), MaybeDefault::None);
                let kernel =
                    Kernel { kallsyms, vmlinux, kaslr_offset: Some(0), debug_syms: false, ..Kernel::default() };
                (Source::Kernel(kernel), Input::AbsAddr(address))
            } else {
                (Source::Elf(Elf { debug_syms, ..Elf::new(path) }), Input::VirtOffset(address))
            };
            let lost = if debug_syms { "source lines" } else { "names" };
            let found = self.symbolizer.symbolize_single(&source, input);
            found.map_err(|cause| self.tables.warn(module, lost, format_args!("{cause:#}"))).ok()?.into_sym()
        })
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.tables.take_warnings()
    }
}

fn line(info: Option<&CodeInfo>) -> Option<Line> {
    let info = info?;
    Some(Line {
        column: info.column.unwrap_or(0),
        file: info.to_path().to_string_lossy().into_owned(),
        number: info.line.filter(|&line| line != 0)?,
    })
}
