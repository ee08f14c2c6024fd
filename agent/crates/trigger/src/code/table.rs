//! Jump tables, found by running one path to an indirect jump on symbolic values.

use iced_x86::{ConditionCode, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use ptagent_common::rule::reg;

use super::flow::Flow;
use super::instruction::{index_of, is_call, written};
use crate::elf::Image;

/// How far back the address of a table can be loaded.
const MAX_PATH: usize = 4096;
const MAX_ENTRIES: usize = 65536;
const KEPT_BY_CALLS: u32 =
    1 << reg::RBX | 1 << reg::RBP | 1 << reg::R12 | 1 << reg::R13 | 1 << reg::R14 | 1 << reg::R15;

#[derive(Clone, Copy, Debug)]
pub(super) struct Table {
    pub address: u64,
    /// Of an entry: 8 for an address, or 4 for an offset from `base`.
    pub width: usize,
    base: Option<u64>,
    /// Known if the index is checked on the way.
    pub length: Option<usize>,
}

impl Table {
    pub fn entries(self, image: &Image) -> impl Iterator<Item = u64> {
        (0..MAX_ENTRIES).map_while(move |index| {
            let at = self.address.checked_add((index * self.width) as u64)?;
            match self.base {
                Some(base) => Some(base.wrapping_add_signed(i32::from_le_bytes(image.file.read(at)?).into())),
                None => image.file.read(at).map(u64::from_le_bytes),
            }
        })
    }
}

/// Which value a register holds: a copy has the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Identity {
    Initial(usize),
    MadeAt(u64),
    Memory(Register, Register, u64),
}

#[derive(Clone, Copy, Debug)]
enum Held {
    Constant(u64),
    /// Some value, times a number.
    Scaled(Identity, u32),
    Entry(Table),
}

struct Machine {
    registers: [Held; reg::COUNT as usize],
    compared: Option<(Identity, u64)>,
    /// The last value to be checked, and what it is less than.
    bound: Option<(Identity, u64)>,
}

pub(super) fn find(flow: &Flow, jump: u64) -> Option<Table> {
    let path = std::iter::successors(flow.nodes.get(&jump), |node| flow.nodes.get(&node.parent?));
    let path: Vec<_> = path.take(MAX_PATH).map(|node| &node.instruction).collect();
    let registers = std::array::from_fn(|index| Held::Scaled(Identity::Initial(index), 1));
    let (mut machine, mut info) = (Machine { registers, compared: None, bound: None }, InstructionInfoFactory::new());
    for pair in path.windows(2).rev() {
        machine.run(pair[1], pair[0].ip(), &mut info);
    }
    match machine.operand(path[0], 0)? {
        Held::Entry(table) if table.width == 8 || table.base.is_some() => Some(table),
        _ => None,
    }
}

impl Machine {
    fn register(&self, register: Register) -> Option<Held> {
        if register == Register::None {
            Some(Held::Constant(0))
        } else {
            Some(self.registers[usize::from(index_of(register)?)])
        }
    }

    fn operand(&self, instruction: &Instruction, operand: u32) -> Option<Held> {
        match instruction.op_kind(operand) {
            OpKind::Register => self.register(instruction.op_register(operand)),
            OpKind::Memory => self.entry(instruction).map(Held::Entry).or_else(|| {
                let place = Identity::Memory(
                    instruction.memory_base(),
                    instruction.memory_index(),
                    instruction.memory_displacement64(),
                );
                Some(Held::Scaled(place, 1))
            }),
            _ => instruction.try_immediate(operand).ok().map(Held::Constant),
        }
    }

    /// The memory operand, if it is a constant address indexed by the size of what is read.
    fn entry(&self, instruction: &Instruction) -> Option<Table> {
        let (base, index) = (self.register(instruction.memory_base())?, self.register(instruction.memory_index())?);
        let (start, identity, stride) = match (base, index, instruction.memory_index_scale()) {
            (Held::Constant(start), Held::Scaled(identity, times), scale) => {
                (start, identity, times.saturating_mul(scale))
            }
            (Held::Scaled(identity, times), Held::Constant(start), 1) => (start, identity, times),
            _ => return None,
        };
        let width = instruction.memory_size().size();
        let length = self.bound.filter(|bound| bound.0 == identity).map(|bound| bound.1 as usize);
        let address = start.wrapping_add(instruction.memory_displacement64());
        (matches!(width, 4 | 8) && stride as usize == width).then_some(Table { address, width, base: None, length })
    }

    fn run(&mut self, instruction: &Instruction, next: u64, info: &mut InstructionInfoFactory) {
        if instruction.is_jcc_short_or_near() {
            let taken = next != instruction.next_ip();
            let slack = match (instruction.condition_code(), taken) {
                (ConditionCode::a, false) | (ConditionCode::be, true) => Some(1),
                (ConditionCode::ae, false) | (ConditionCode::b, true) => Some(0),
                _ => None,
            };
            let bound =
                self.compared.zip(slack).map(|((identity, limit), slack)| (identity, limit.saturating_add(slack)));
            self.bound = bound.or(self.bound);
            return;
        }
        let operands = || Some((self.operand(instruction, 0)?, self.operand(instruction, 1)?));
        let result = match instruction.mnemonic() {
            Mnemonic::Cmp => {
                self.compared = match operands() {
                    Some((Held::Scaled(identity, 1), Held::Constant(limit))) => Some((identity, limit)),
                    _ => None,
                };
                return;
            }
            Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsxd => self.operand(instruction, 1),
            Mnemonic::Cdqe => self.register(Register::RAX),
            Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => {
                Some(Held::Constant(instruction.ip_rel_memory_address()))
            }
            Mnemonic::Lea if instruction.memory_displacement64() == 0 => {
                let parts = self.register(instruction.memory_base()).zip(self.register(instruction.memory_index()));
                match (parts, instruction.memory_index_scale()) {
                    (Some((Held::Constant(0), Held::Scaled(identity, 1))), scale) => {
                        Some(Held::Scaled(identity, scale))
                    }
                    (parts, 1) => parts.and_then(sum),
                    _ => None,
                }
            }
            Mnemonic::Shl => match operands() {
                Some((Held::Scaled(identity, 1), Held::Constant(bits @ 2..=3))) => {
                    Some(Held::Scaled(identity, 1 << bits))
                }
                _ => None,
            },
            Mnemonic::Add => operands().and_then(sum),
            _ => None,
        };
        if instruction.rflags_modified() != 0 {
            self.compared = None;
        }
        let changed = if is_call(instruction) { !KEPT_BY_CALLS } else { written(info, instruction) };
        for (index, held) in self.registers.iter_mut().enumerate() {
            if changed >> index & 1 != 0 {
                *held = result.unwrap_or(Held::Scaled(Identity::MadeAt(instruction.ip()), 1));
            }
        }
    }
}

fn sum(parts: (Held, Held)) -> Option<Held> {
    match parts {
        (Held::Entry(table), Held::Constant(base)) | (Held::Constant(base), Held::Entry(table)) if table.width == 4 => {
            Some(Held::Entry(Table { base: Some(base), ..table }))
        }
        _ => None,
    }
}
