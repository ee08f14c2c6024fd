//! Location expressions, as far as a probe can follow them.

use gimli::{AttributeValue, Expression, Operation, Register};
use ptagent_common::rule::reg;

use super::Slice;
use super::die::Die;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Base {
    /// An index in `pt_regs`.
    Register(u8),
    /// The address just above the return address.
    Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Register(u8),
    /// A register plus a number.
    Sum(u8, i64),
    Memory(Base, i64),
    Constant(u64),
    /// What a register held when the function was entered.
    EntryValue(u8),
}

fn register(Register(number): Register) -> Option<u8> {
    use reg::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15].get(usize::from(number)).copied()
}

impl<'a> Die<'_, 'a> {
    /// Where this variable is, or its first piece, when `function` is about to run the instruction at `address`.
    pub fn place(&self, function: &Self, address: u64) -> Option<Place> {
        if let Some(constant) = self.entry.attr_value(gimli::DW_AT_const_value) {
            return constant.udata_value().or_else(|| Some(constant.sdata_value()? as u64)).map(Place::Constant);
        }
        Some(match self.operations(self.expression(gimli::DW_AT_location, address)?)?[..] {
            [Operation::FrameOffset { offset }] => {
                match function.operations(function.expression(gimli::DW_AT_frame_base, address)?)?[..] {
                    [Operation::CallFrameCFA] => Place::Memory(Base::Frame, offset),
                    [Operation::Register { register: base }] => Place::Memory(Base::Register(register(base)?), offset),
                    _ => return None,
                }
            }
            [Operation::CallFrameCFA] => Place::Memory(Base::Frame, 0),
            [Operation::Register { register: number }] => Place::Register(register(number)?),
            [Operation::RegisterOffset { register: base, offset, .. }] => {
                Place::Memory(Base::Register(register(base)?), offset)
            }
            [Operation::RegisterOffset { register: base, offset, .. }, Operation::StackValue] => {
                Place::Sum(register(base)?, offset)
            }
            [Operation::UnsignedConstant { value }, Operation::StackValue] => Place::Constant(value),
            [Operation::SignedConstant { value }, Operation::StackValue] => Place::Constant(value as u64),
            [Operation::EntryValue { expression }, Operation::StackValue] => {
                match self.operations(Expression(expression))?[..] {
                    [Operation::Register { register: number }] => Place::EntryValue(register(number)?),
                    _ => return None,
                }
            }
            _ => return None,
        })
    }

    fn expression(&self, name: gimli::DwAt, address: u64) -> Option<Expression<Slice<'a>>> {
        match self.entry.attr_value(name)? {
            AttributeValue::Exprloc(expression) => Some(expression),
            list => {
                let mut list = self.dwarf.reader.attr_locations(&self.unit, list).ok()??;
                let mut entries = std::iter::from_fn(|| list.next().ok()?);
                entries.find(|entry| (entry.range.begin..entry.range.end).contains(&address)).map(|entry| entry.data)
            }
        }
    }

    /// The operations that locate the first piece.
    fn operations(&self, expression: Expression<Slice<'a>>) -> Option<Vec<Operation<Slice<'a>>>> {
        let (mut input, mut operations) = (expression.operations(self.unit.encoding()), Vec::new());
        while let Some(operation) =
            input.next().ok()?.filter(|each| !matches!(each, Operation::Piece { bit_offset: None, .. }))
        {
            operations.push(operation);
        }
        Some(operations)
    }
}
