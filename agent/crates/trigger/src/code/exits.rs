//! Choosing the exit probes. A `ret` has to be single-stepped, so the branches that lead to it are preferred.

use iced_x86::{InstructionInfoFactory, Register};
use ptagent_common::probe::ALWAYS;

use super::entry::Entry;
use super::flow::{Flow, Node};
use super::instruction::{Probing, condition, is_brief, probing};
use crate::elf::Image;

/// Instructions between a probe and its `ret`.
const MAX_TAIL: usize = 32;
/// Probes that stand in for `ret`s, in one function. A call that passes them all still pays less than for one step.
const MAX_STAND_INS: usize = 8;

/// An instruction to probe, and the condition on the flags under which it counts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Guard {
    pub address: u64,
    pub depth: u32,
    pub condition: u8,
}

impl Flow {
    /// Probes of which a call that runs one of `returns` passes exactly one.
    pub fn exits(&self, image: &Image, entry: Entry, returns: &[u64], reads_result: bool) -> Vec<Guard> {
        let (mut exits, mut stand_ins) = (Vec::<Guard>::new(), 0);
        for &address in returns {
            let may_move = !reads_result && !self.incomplete && address != entry.address && stand_ins < MAX_STAND_INS;
            let earlier = may_move.then(|| self.stand_ins(image, entry, address, MAX_STAND_INS - stand_ins)).flatten();
            stand_ins += earlier.as_ref().map_or(0, Vec::len);
            for guard in earlier.unwrap_or_else(|| vec![Guard { address, depth: 0, condition: ALWAYS }]) {
                match exits.iter_mut().find(|known| known.address == guard.address) {
                    // Both ways out of one conditional jump.
                    Some(known) => known.condition = ALWAYS,
                    None => exits.push(guard),
                }
            }
        }
        exits
    }

    /// Walks back from a `ret` along the straight line before it, and takes every way into that line.
    fn stand_ins(&self, image: &Image, entry: Entry, ret: u64, limit: usize) -> Option<Vec<Guard>> {
        let guard = |node: &Node, condition: u8| {
            let (address, depth) = (node.instruction.ip(), u32::try_from(node.stack.depth?).ok()?);
            let is_cheap = address == entry.address || probing(image, address) == Probing::Emulated;
            (is_cheap && self.starts_instruction(address)).then_some(Guard { address, depth, condition })
        };
        let mut info = InstructionInfoFactory::new();
        let (mut guards, mut at) = (Vec::new(), ret);
        self.nodes[&ret].stack.depth?;
        for length in 0.. {
            if length == MAX_TAIL || self.landings.contains(&at) || !self.starts_instruction(at) {
                return None;
            }
            for jump in self.jumps_to.get(&at).into_iter().flatten().map(|from| &self.nodes[from]) {
                let is_plain = jump.instruction.is_jcc_short_or_near() || jump.instruction.is_jmp_short_or_near();
                guards.push(guard(jump, condition(&jump.instruction)).filter(|_| is_plain)?);
            }
            let Some(previous) = self.before(at).filter(|node| node.falls_through) else { break };
            if previous.instruction.is_jcc_short_or_near() {
                guards.push(guard(previous, condition(&previous.instruction) ^ 1)?);
                break;
            }
            if !is_brief(&previous.instruction) || can_fault(previous, &mut info) {
                return None;
            }
            if let Some(last) = guard(previous, ALWAYS) {
                guards.push(last);
                break;
            }
            at = previous.instruction.ip();
        }
        // A probe in a loop would trap on every turn.
        (guards.len() <= limit && !guards.iter().any(|guard| self.is_in_loop(guard.address))).then_some(guards)
    }
}

/// Whether it follows a pointer. The page fault that it can take is part of the call's time.
fn can_fault(node: &Node, info: &mut InstructionInfoFactory) -> bool {
    let is_near =
        |register| register == Register::None || register == Register::RSP || node.stack.of(register).is_some();
    info.info(&node.instruction)
        .used_memory()
        .iter()
        .any(|used| !is_near(used.base()) || used.index() != Register::None)
}
