//! What a function's first instructions store in its frame. Unoptimised code describes its arguments by those copies.

use iced_x86::{InstructionInfoFactory, Mnemonic, OpKind, Register};
use ptagent_common::rule::reg;
use rustc_hash::FxHashMap;

use super::flow::{Flow, Node};
use super::instruction::{index_of, is_brief, is_call, written};
use crate::compile::Location;
use crate::dwarf::Base;

impl Flow {
    /// Where the value that the prologue leaves at an offset from `base` is before the first instruction runs.
    pub fn spilled_from(&self, base: Base, offset: i64) -> Option<Location> {
        let mut registers: [_; reg::COUNT as usize] =
            std::array::from_fn(|index| Some(Location::register(index as u8)));
        // By their distance above the return address.
        let mut slots = FxHashMap::default();
        let read = |slots: &FxHashMap<i64, Option<Location>>, slot: i64| {
            if slot >= 8 { Some(Location::memory(reg::RSP, slot)) } else { *slots.get(&slot)? }
        };
        let mut info = InstructionInfoFactory::new();
        let mut node = self.nodes.get(&self.start)?;
        while is_brief(&node.instruction) && node.falls_through {
            let instruction = &node.instruction;
            let source = |operand| match instruction.op_kind(operand) {
                OpKind::Register => registers[usize::from(index_of(instruction.op_register(operand))?)],
                OpKind::Memory => read(&slots, slot(node)?),
                _ => None,
            };
            let value = match instruction.mnemonic() {
                Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx | Mnemonic::Movsxd => source(1),
                // LLVM does this to a bool.
                Mnemonic::And if instruction.try_immediate(1).is_ok_and(|mask| mask == 1) => source(0),
                _ => None,
            };
            if let Some(slot) = slot(node).filter(|_| instruction.op0_kind() == OpKind::Memory) {
                slots.entry(slot).or_insert(value);
            }
            let changed = written(&mut info, instruction);
            for (index, held) in registers.iter_mut().enumerate() {
                *held = if changed >> index & 1 != 0 { value } else { *held };
            }
            node = self.nodes.get(&instruction.next_ip())?;
        }

        let is_deepest = || self.nodes.values().all(|other| other.stack.depth <= node.stack.depth);
        let depth = match base {
            Base::Frame => -8,
            Base::Register(reg::RBP) => node.stack.frame?,
            // Past a branch, the frame may be yet to be built.
            Base::Register(reg::RSP) if is_call(&node.instruction) || is_deepest() => node.stack.depth?,
            Base::Register(_) => return None,
        };
        read(&slots, offset.checked_sub(depth)?)
    }
}

fn slot(node: &Node) -> Option<i64> {
    let instruction = &node.instruction;
    let depth = node.stack.of(instruction.memory_base()).filter(|_| instruction.memory_index() == Register::None)?;
    (instruction.memory_displacement64() as i64).checked_sub(depth)
}
