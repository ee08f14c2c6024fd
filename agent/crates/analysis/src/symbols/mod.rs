//! Names for places in code. A function's name comes from the symbol table, which is cheap. Debug data is read only
//! for the places whose lines are asked for.

mod frame;
mod layout;
mod names;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Elf, Kernel, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
use bytes::Bytes;
pub use frame::{Activity, Frame, FrameId, Loss};
use layout::Layout;
use ptagent_snapshot::{BlobId, ModuleKind, Snapshot};
use rustc_hash::FxHashMap;

use crate::space::Place;
use crate::text::{file_name, printable};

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
}

#[derive(Default)]
struct Image {
    contents: Bytes,
    layout: Layout,
    /// The functions that have been looked up, by their first address, each with its end.
    functions: RefCell<BTreeMap<u64, (u64, Function)>>,
    /// The files that may hold its symbols, best first.
    files: Vec<PathBuf>,
}

#[derive(Default)]
struct Frames {
    list: Vec<Frame>,
    ids: FxHashMap<Frame, FrameId>,
}

pub struct Symbols<'a> {
    snapshot: &'a Snapshot,
    symbolizer: Symbolizer,
    images: Vec<OnceCell<Image>>,
    frames: RefCell<Frames>,
    scopes: RefCell<FxHashMap<Place, Rc<[Scope]>>>,
    /// The first thing that went wrong with each module.
    warnings: RefCell<BTreeMap<usize, String>>,
}

impl<'a> Symbols<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        // With no directories to search, a snapshot reads the same on every machine.
        let builder = Symbolizer::builder().set_debug_dirs(Some::<[&Path; 0]>([]));
        Self {
            snapshot,
            symbolizer: builder.enable_auto_reload(false).enable_demangling(false).build(),
            images: snapshot.manifest.modules.iter().map(|_| OnceCell::new()).collect(),
            frames: RefCell::default(),
            scopes: RefCell::default(),
            warnings: RefCell::default(),
        }
    }

    pub fn intern(&self, frame: Frame) -> FrameId {
        let Frames { list, ids } = &mut *self.frames.borrow_mut();
        *ids.entry(frame).or_insert_with_key(|frame| {
            list.push(frame.clone());
            FrameId(list.len() as u32 - 1)
        })
    }

    pub fn activity(&self, activity: Activity) -> FrameId {
        self.intern(Frame::Activity(activity))
    }

    pub fn frame(&self, id: FrameId) -> Frame {
        self.frames.borrow().list[id.0 as usize].clone()
    }

    /// Calls a function by the name that the trigger knows it by, which may be one of several aliases.
    pub fn name_function(&self, place: Place, name: &str) -> FrameId {
        let id = self.function(Some(place)).frame;
        let module = Some(place.module);
        self.frames.borrow_mut().list[id.0 as usize] = Frame::Function { name: name.into(), module, inlined: false };
        id
    }

    pub fn function(&self, place: Option<Place>) -> Function {
        let Some(place) = place else {
            let frame = self.intern(Frame::Function { name: "[unmapped code]".into(), module: None, inlined: false });
            return Function { frame, at_entry: false, role: Role::Plain };
        };
        let image = self.image(place.module);
        let address = image.layout.address(place.offset);
        let mut known = image.functions.borrow_mut();
        let key = address.unwrap_or(u64::MAX - 1);
        if let Some((&start, &(_, function))) = known.range(..=key).next_back().filter(|&(_, &(end, _))| key < end) {
            return Function { at_entry: function.at_entry && start == key, ..function };
        }
        let Extent { name, addresses, is_entry, role } = address
            .and_then(|address| self.look_up(place.module, address))
            .unwrap_or_else(|| self.nameless(place.module, key));
        let frame = self.intern(Frame::Function { name: name.into(), module: Some(place.module), inlined: false });
        let function = Function { frame, at_entry: is_entry, role };
        known.insert(addresses.start, (addresses.end, function));
        Function { at_entry: is_entry && addresses.start == key, ..function }
    }

    fn look_up(&self, module: usize, address: u64) -> Option<Extent> {
        let file = file_name(&self.snapshot.manifest.modules[module].path);
        let layout = &self.image(module).layout;
        if let Some(stub) = layout.stub(address) {
            let name = format!("{}@plt", stub.symbol.map_or_else(|| file.to_owned(), names::source_name));
            let role = if stub.is_first { Role::BindingStub } else { Role::Stub };
            return Some(Extent { name, addresses: stub.addresses, is_entry: true, role });
        }
        if let Some(symbol) = self.symbolize(module, address, false) {
            let size = symbol.size.unwrap_or(0).max(symbol.offset + 1) as u64;
            let (name, is_entry) = (names::source_name(&symbol.name), !names::is_cold_part(&symbol.name));
            let addresses = symbol.addr..symbol.addr.saturating_add(size);
            return Some(Extent { role: names::role(&name), name, addresses, is_entry });
        }
        let addresses = layout.function(address)?;
        Some(Extent { name: format!("{file}+{:#x}", addresses.start), addresses, is_entry: true, role: Role::Plain })
    }

    /// What stands for all the code of a module that has no name.
    fn nameless(&self, module: usize, address: u64) -> Extent {
        let module = &self.snapshot.manifest.modules[module];
        let name = match module.kind {
            ModuleKind::Anonymous => "[generated code]".to_owned(),
            _ => format!("[{}]", file_name(&module.path).trim_matches(['[', ']'])),
        };
        let role = if module.kind == ModuleKind::Uprobes { Role::Thunk } else { Role::Plain };
        Extent { name, addresses: address..address.saturating_add(1), is_entry: false, role }
    }

    /// A module's bytes, or none if the recording lacks them.
    pub fn contents(&self, module: usize) -> &[u8] {
        &self.image(module).contents
    }

    /// The function that holds a place, then those inlined there, outermost first.
    pub fn scopes(&self, place: Option<Place>) -> Rc<[Scope]> {
        let function = self.function(place);
        let bare = || Rc::from([Scope { frame: function.frame, line: None }]);
        let Some(place) = place.filter(|_| !function.role.is_veneer()) else { return bare() };
        let look_up = || {
            let address = self.image(place.module).layout.address(place.offset)?;
            let symbol = self.symbolize(place.module, address, true)?;
            let inlined = symbol.inlined.iter().map(|inlined| {
                let name = names::source_name(&inlined.name).into();
                let frame = self.intern(Frame::Function { name, module: Some(place.module), inlined: true });
                Scope { frame, line: line(inlined.code_info.as_ref()) }
            });
            let outermost = Scope { frame: function.frame, line: line(symbol.code_info.as_deref()) };
            Some([outermost].into_iter().chain(inlined).collect())
        };
        self.scopes.borrow_mut().entry(place).or_insert_with(|| look_up().unwrap_or_else(bare)).clone()
    }

    /// The line from which `callee` was called, or inlined, at `place`.
    pub fn call_line(&self, place: Option<Place>, callee: FrameId) -> Option<Line> {
        let scopes = self.scopes(place);
        let inlined = scopes.windows(2).find(|pair| pair[1].frame == callee).map(|pair| &pair[0]);
        inlined.or(scopes.last())?.line.clone()
    }

    fn symbolize(&self, module: usize, address: u64, debug_syms: bool) -> Option<Sym<'_>> {
        self.image(module).files.iter().find_map(|path| {
            let (source, input) = if self.snapshot.manifest.modules[module].kind == ModuleKind::Kernel {
                let (kallsyms, vmlinux) = (MaybeDefault::Some(path.clone()), MaybeDefault::None);
                let kernel =
                    Kernel { kallsyms, vmlinux, kaslr_offset: Some(0), debug_syms: false, ..Kernel::default() };
                (Source::Kernel(kernel), Input::AbsAddr(address))
            } else {
                (Source::Elf(Elf { debug_syms, ..Elf::new(path) }), Input::VirtOffset(address))
            };
            let lost = if debug_syms { "source lines" } else { "names" };
            let found = self.symbolizer.symbolize_single(&source, input);
            found.map_err(|cause| self.warn(module, lost, format_args!("{cause:#}"))).ok()?.into_sym()
        })
    }

    fn image(&self, index: usize) -> &Image {
        self.images[index].get_or_init(|| {
            let (module, blobs) = (&self.snapshot.manifest.modules[index], &self.snapshot.blobs);
            let is_elf = matches!(module.kind, ModuleKind::Elf | ModuleKind::Kernel);
            let contents = match module.contents.map(|id| blobs.bytes(id)) {
                None if !is_elf => Ok(Bytes::new()),
                None => Err("the recording has no copy of it".to_owned()),
                Some(bytes) => bytes.map_err(|cause| cause.to_string()),
            };
            let mut image = Image::default();
            match contents {
                Err(cause) => self.warn(index, "code and names", cause),
                Ok(contents) if !is_elf => image.contents = contents,
                Ok(contents) => {
                    image.layout =
                        Layout::parse(&contents).map_err(|cause| self.warn(index, "names", cause)).unwrap_or_default();
                    let path =
                        |id: BlobId| blobs.path(id).map_err(|cause| self.warn(index, "names or lines", cause)).ok();
                    image.files = [module.debug, module.contents.filter(|_| module.kind == ModuleKind::Elf)]
                        .into_iter()
                        .flatten()
                        .filter_map(path)
                        .collect();
                    image.contents = contents;
                }
            }
            image
        })
    }

    fn warn(&self, module: usize, lost: &str, cause: impl Display) {
        self.warnings.borrow_mut().entry(module).or_insert_with(|| {
            let path = printable(&self.snapshot.manifest.modules[module].path);
            format!("{lost} in {path} are missing: {}", printable(&cause.to_string()))
        });
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take().into_values().collect()
    }
}

fn line(info: Option<&CodeInfo>) -> Option<Line> {
    let info = info?;
    Some(Line { file: info.to_path().to_string_lossy().into_owned(), number: info.line.filter(|&line| line != 0)? })
}
