//! The instructions that a function provably has, and how control passes between them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use iced_x86::{FlowControl, Instruction, Mnemonic};
use rustc_hash::{FxHashMap, FxHashSet};

use super::instruction::{Probing, Stack, direct_target, is_call, probing};
use super::walk;
use crate::elf::{Image, Slot};
use crate::lock;

const CACHED_FLOWS: usize = 64;
/// How many functions are tried as the owner of one cold part.
const MAX_OWNERS: usize = 8;

pub(super) struct Node {
    pub instruction: Instruction,
    /// Before the instruction runs.
    pub stack: Stack,
    /// The instruction from which it was first reached.
    pub parent: Option<u64>,
    pub falls_through: bool,
}

#[derive(Default)]
pub(crate) struct Flow {
    pub start: u64,
    /// The body, and then any cold parts.
    pub(super) parts: Vec<Range<u64>>,
    pub(super) nodes: BTreeMap<u64, Node>,
    /// For an instruction, the jumps to it. There are none for one that only an exception or a panic leads to.
    pub(super) jumps_to: FxHashMap<u64, Vec<u64>>,
    pub(super) jumps_from: FxHashMap<u64, Vec<u64>>,
    /// Instructions that are reached from outside the function's own branches.
    pub(super) landings: FxHashSet<u64>,
    /// Instructions that pass control to another function, which then returns in this one's place.
    pub(super) departures: Vec<u64>,
    /// It may have more instructions, or more jumps, than were found.
    pub incomplete: bool,
}

impl Image {
    /// The flow of the function that starts at an address.
    pub(crate) fn flow(&self, start: u64) -> Option<Arc<Flow>> {
        if let Some(known) = lock(&self.cache().flows).get(&start) {
            return Some(known.clone());
        }
        let flow = Arc::new(walk::function(self, start)?);
        let mut flows = lock(&self.cache().flows);
        if flows.len() >= CACHED_FLOWS {
            flows.clear();
        }
        flows.insert(start, flow.clone());
        Some(flow)
    }

    /// A flow in which an instruction starts at this address, and lies inside no other.
    pub(crate) fn flow_through(&self, address: u64) -> Option<Arc<Flow>> {
        let part = self.extent_around(address).map(|part| part.start).or_else(|| self.function_before(address))?;
        let near = self.flow(part)?;
        let proves = |flow: &Arc<Flow>| flow.starts_instruction(address);
        if self.is_called_part(part) && proves(&near) {
            return Some(near);
        }
        // A cold part has many ways in, all from its owner, which has the same name or is where the part jumps back to.
        let jumps = self.sweep(near.parts[0].clone()).filter(|each| !is_call(each));
        let targets = jumps.filter_map(|jump| direct_target(&jump)).filter(|target| !near.parts[0].contains(target));
        let rejoined =
            targets.filter_map(|target| Some(self.extent_around(target)?.start).filter(|&start| start != target));
        let owners = self.cold_owners(part).into_iter().chain(rejoined).take(MAX_OWNERS);
        owners.filter_map(|start| self.flow(start)).find(proves).or_else(|| Some(near.clone()).filter(proves))
    }
}

impl Flow {
    pub fn starts_instruction(&self, address: u64) -> bool {
        // Code can jump past a prefix, into the middle of another instruction.
        let mut before = self.nodes.range(address.saturating_sub(15)..address);
        self.nodes.contains_key(&address) && before.all(|(_, node)| node.instruction.next_ip() <= address)
    }

    /// The first instruction from an address on that the kernel allows a probe on, if nothing else leads to it.
    pub fn first_allowed(&self, image: &Image, address: u64) -> Option<u64> {
        let next = |at: &u64| {
            let node = self
                .nodes
                .get(at)
                .filter(|node| node.falls_through && node.instruction.flow_control() == FlowControl::Next)?;
            Some(node.instruction.next_ip()).filter(|&next| !self.is_target(next))
        };
        std::iter::successors(Some(address), next).find(|&at| probing(image, at) != Probing::Refused)
    }

    pub(super) fn holds(&self, address: u64) -> bool {
        self.parts.iter().any(|part| part.contains(&address))
    }

    pub(super) fn is_target(&self, address: u64) -> bool {
        self.jumps_to.contains_key(&address) || self.landings.contains(&address)
    }

    /// The instruction that ends at an address.
    pub(super) fn before(&self, address: u64) -> Option<&Node> {
        self.nodes
            .range(..address)
            .next_back()
            .map(|(_, node)| node)
            .filter(|node| node.instruction.next_ip() == address)
    }

    /// Its own `ret`s. One that pops something other than the return address is a jump.
    pub fn returns(&self) -> impl Iterator<Item = u64> {
        let returns = self.nodes.iter().filter(|(_, node)| node.instruction.flow_control() == FlowControl::Return);
        returns.filter(|(_, node)| node.stack.depth.is_none_or(|depth| depth == 0)).map(|(&address, _)| address)
    }

    /// Whether it can return without running one of [`Self::returns`].
    pub fn can_leave(&self) -> bool {
        self.incomplete || !self.departures.is_empty()
    }

    /// Whether it calls itself, under its address or one of these names.
    pub fn is_recursive(&self, image: &Image, names: &[String]) -> bool {
        let calls = self.nodes.values().filter(|node| is_call(&node.instruction));
        calls.filter_map(|call| image.destination(&call.instruction)).any(|callee| self.is_own(&callee, names))
    }

    /// The places in the code whose addresses it takes.
    pub fn code_addresses(&self, image: &Image) -> BTreeSet<u64> {
        let taken = self.nodes.values().map(|node| &node.instruction).filter(|each| each.mnemonic() == Mnemonic::Lea);
        taken.map(Instruction::memory_displacement64).filter(|&address| image.code(address).is_some()).collect()
    }

    pub(super) fn is_own(&self, callee: &Slot, names: &[String]) -> bool {
        *callee == Slot::Address(self.start) || matches!(callee, Slot::Named(name) if names.contains(name))
    }

    pub(super) fn is_in_loop(&self, address: u64) -> bool {
        let (mut seen, mut pending) = (FxHashSet::default(), vec![address]);
        while let Some(at) = pending.pop() {
            let next = self.nodes.get(&at).filter(|node| node.falls_through).map(|node| node.instruction.next_ip());
            for next in next.into_iter().chain(self.jumps_from.get(&at).into_iter().flatten().copied()) {
                if next == address {
                    return true;
                }
                if seen.insert(next) {
                    pending.push(next);
                }
            }
        }
        false
    }
}
