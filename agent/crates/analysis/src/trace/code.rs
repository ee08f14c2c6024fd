//! A process's code, as the decoder asks for it.

use ptagent_pt::{Code, Tag};
use ptagent_snapshot::ModuleKind;

use crate::space::AddressSpace;
use crate::symbols::{FrameId, Function, Role, Symbols};

#[derive(Clone, Copy)]
pub struct Program<'a> {
    pub symbols: &'a Symbols<'a>,
    pub space: AddressSpace<'a>,
    pub time: u64,
}

impl<'a> Program<'a> {
    pub fn code(&self, address: u64) -> &'a [u8] {
        let Some((place, length)) = self.space.extent(address, self.time) else { return &[] };
        let rest = self.symbols.contents(place.module).get(place.offset as usize..).unwrap_or_default();
        &rest[..rest.len().min(length as usize)]
    }

    fn function(&self, address: u64) -> Function {
        self.symbols.function(self.space.place(address, self.time))
    }
}

impl Code for Program<'_> {
    fn bytes(&mut self, address: u64) -> &[u8] {
        self.code(address)
    }

    fn tag(&mut self, address: u64) -> Tag {
        tag(self.function(address))
    }

    fn leaves_function(&mut self, from: u64, to: u64) -> bool {
        let (from, to) = (self.function(from), self.function(to));
        (from.frame, from.role) != (to.frame, to.role)
    }

    fn is_uprobe_page(&mut self, address: u64) -> bool {
        let place = self.space.place(address, self.time);
        place.is_some_and(|place| self.symbols.module(place.module).kind == ModuleKind::Uprobes)
    }
}

fn tag(function: Function) -> Tag {
    function.frame.0 << 4 | (function.role as u32) << 1 | u32::from(function.at_entry)
}

/// The function that an event arrives in.
#[inline]
pub fn untag(tag: Tag) -> Function {
    let role = match tag >> 1 & 7 {
        0 => Role::Plain,
        1 => Role::Setjmp,
        2 => Role::Switcher,
        3 => Role::Stub,
        4 => Role::BindingStub,
        _ => Role::Thunk,
    };
    Function { frame: FrameId(tag >> 4), role, at_entry: tag & 1 != 0 }
}
