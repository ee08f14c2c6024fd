//! Choosing the entry probe.

use iced_x86::{InstructionInfoFactory, Mnemonic, Register};
use ptagent_common::rule::{Operand, reg};

use super::exits::Guard;
use super::flow::{Flow, Node};
use super::instruction::{Probing, condition, direct_target, is_brief, is_write, probing, written};
use crate::elf::Image;

/// How many instructions the probe can move past.
const MAX_MOVE: usize = 48;
/// How near a function has to be for its jumps into this one's first instructions to be looked for.
const NEIGHBOURHOOD: u64 = 512;

/// What a rule reads at the entry, and so has to be as it was.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reads {
    /// A bit for each index in `pt_regs`.
    registers: u32,
    memory: bool,
}

impl Reads {
    pub fn add_register(&mut self, register: u8) {
        // The stack pointer moves by a known amount, and is made up for.
        if register < reg::COUNT && register != reg::RSP {
            self.registers |= 1 << register;
        }
    }

    pub fn add(&mut self, operand: &Operand, is_string: bool) {
        self.add_register(operand.base);
        self.add_register(operand.index);
        self.memory |= is_string || operand.steps.iter().any(|step| step.load != 0);
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub address: u64,
    pub depth: u32,
}

impl Flow {
    /// The cheapest instruction that every call runs once, at once, with what is read still intact.
    pub fn entry(&self, image: &Image, reads: Reads) -> Option<Entry> {
        let mut info = InstructionInfoFactory::new();
        let mut stepped = None;
        let mut node = self.nodes.get(&self.start)?;
        for _ in 0..MAX_MOVE {
            let address = node.instruction.ip();
            if let Some(depth) = node.stack.depth.and_then(|depth| u32::try_from(depth).ok())
                && self.starts_instruction(address)
            {
                let entry = Some(Entry { address, depth });
                // Unknown jumps could lead to any instruction but the one that starts to build the frame.
                let is_private = !self.incomplete || depth == 0 && node.instruction.mnemonic() == Mnemonic::Push;
                match probing(image, address) {
                    Probing::Refused => {}
                    Probing::Emulated if address == self.start || is_private && !self.is_shared(image, address) => {
                        return entry;
                    }
                    _ => stepped = stepped.or(entry),
                }
            }
            let next = node.instruction.next_ip();
            match self.nodes.get(&next) {
                Some(next_node) if node.falls_through && !self.is_target(next) && can_pass(node, reads, &mut info) => {
                    node = next_node
                }
                _ => break,
            }
        }
        stepped
    }

    /// Whether a nearby function jumps in between the start and this address, as `mempcpy` does into `memcpy`.
    fn is_shared(&self, image: &Image, address: u64) -> bool {
        let near = self.start.saturating_sub(NEIGHBOURHOOD)..self.start;
        let is_skipped = |target: u64| self.start < target && target <= address;
        let mut suspects =
            near.filter(|&at| image.code(at).is_some_and(|code| matches!(code[0], 0x0f | 0x70..=0x7f | 0xe9 | 0xeb)));
        suspects.any(|at| {
            image.decode(at).as_ref().and_then(direct_target).is_some_and(is_skipped)
                && image.flow_through(at).is_some()
        })
    }

    /// The jumps by which one call comes to the start again, or `None` if some cannot be probed. `names` are its own.
    pub fn repeats(&self, image: &Image, names: &[String]) -> Option<Vec<Guard>> {
        let through_plt = self.departures.iter().filter(|address| {
            image.destination(&self.nodes[address].instruction).is_some_and(|callee| self.is_own(&callee, names))
        });
        let jumps = self.jumps_to.get(&self.start).into_iter().flatten().chain(through_plt);
        jumps
            .map(|&address| {
                let jump = &self.nodes[&address].instruction;
                let is_plain =
                    jump.is_jcc_short_or_near() || jump.is_jmp_short_or_near() || jump.is_ip_rel_memory_operand();
                (is_plain && probing(image, address) != Probing::Refused).then(|| Guard {
                    address,
                    depth: 0,
                    condition: condition(jump),
                })
            })
            .collect()
    }
}

fn can_pass(node: &Node, reads: Reads, info: &mut InstructionInfoFactory) -> bool {
    let instruction = &node.instruction;
    let is_in_own_frame = |base, index, displacement: u64| {
        index == Register::None && node.stack.of(base).is_some_and(|depth| (displacement as i64) < depth)
    };
    let mut stores = info.info(instruction).used_memory().iter().filter(|used| is_write(used.access()));
    let keeps_memory = stores.all(|store| is_in_own_frame(store.base(), store.index(), store.displacement()));
    is_brief(instruction) && (keeps_memory || !reads.memory) && written(info, instruction) & reads.registers == 0
}
