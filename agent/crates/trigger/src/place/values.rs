//! Where a function's arguments and result are.

use ptagent_common::rule::reg;

use crate::compile::{Located, Location, Missing, Type, Values};
use crate::elf::Image;
use crate::names::Name;
use crate::syntax::{Source, Value};

const C_REGISTERS: [u8; 6] = [reg::RDI, reg::RSI, reg::RDX, reg::RCX, reg::R8, reg::R9];
const GO_REGISTERS: [u8; 9] = [reg::RAX, reg::RBX, reg::RCX, reg::RDI, reg::RSI, reg::R8, reg::R9, reg::R10, reg::R11];

pub(super) struct FunctionValues<'a> {
    name: Name<'a>,
    is_go: bool,
}

impl<'a> FunctionValues<'a> {
    pub fn at_entry<'v>(
        image: &'a Image,
        start: u64,
        name: Name<'a>,
        _values: impl Iterator<Item = &'v Value>,
    ) -> Self {
        Self { name, is_go: image.is_go(start) }
    }
    pub fn note(&self) -> Option<String> {
        None
    }
}

impl Values for FunctionValues<'_> {
    fn locate(&self, source: Source) -> Result<Located, Missing> {
        if self.name.is_reshaped() {
            return Err((format!("`{source}` cannot be located in a compiler's clone"), "build with -g"));
        }
        let registers: &[u8] = if self.is_go { &GO_REGISTERS } else { &C_REGISTERS };
        let location = match source {
            Source::Arg(index) => registers.get(index).map_or_else(
                || Location::memory(reg::RSP, 8 * (index + 1 - registers.len()) as i64),
                |&r| Location::register(r),
            ),
            _ => Location::register(reg::RAX),
        };
        Ok(Located { location, kind: Type::Unknown })
    }
}
