//! Recursive descent from a function's start. Only what control can reach is decoded, so data among the code is not.

use std::collections::btree_map::Entry;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic};
use rustc_hash::{FxHashMap, FxHashSet};

use super::flow::{Flow, Node};
use super::instruction::{Stack, direct_target, is_call, is_padding, is_trap};
use super::table::{self, Table};
use crate::elf::{Cfa, Image};

/// The most cold parts that one function is taken to have.
const MAX_PARTS: usize = 256;

/// Bytes that can align the block after a call.
const MAX_PADDING: u64 = 80;

pub(super) fn function(image: &Image, start: u64) -> Option<Flow> {
    let extent = image.extent_from(start)?;
    let mut walk = Walk {
        image,
        flow: Flow { start, ..Flow::default() },
        info: InstructionInfoFactory::new(),
        pending: Vec::new(),
        rules: Vec::new(),
        pads: Vec::new(),
        indirect: Vec::new(),
        has_indirect: false,
        swept: FxHashMap::default(),
    };
    walk.add_part(extent.range);
    let is_called = image.is_called_part(start);
    // A cold part by itself lacks its owner's jumps into it.
    walk.flow.incomplete |= !is_called;
    walk.reach(None, start, if is_called { Stack::AT_ENTRY } else { walk.described_stack(start) });
    walk.run();
    if image.is_go(start) {
        walk.fill_go_gaps();
    }
    walk.check_gaps(extent.open_ended);
    walk.flow.departures.sort_unstable();
    walk.flow.departures.dedup();
    Some(walk.flow)
}

struct Walk<'a> {
    image: &'a Image,
    flow: Flow,
    info: InstructionInfoFactory,
    /// Instructions that are new, or of whose stack less is now known.
    pending: Vec<u64>,
    /// What `.eh_frame` or Go's table says of the parts, sorted.
    rules: Vec<(u64, Cfa)>,
    pads: Vec<u64>,
    /// Indirect jumps that are yet to be looked into.
    indirect: Vec<u64>,
    has_indirect: bool,
    /// By a part's start, where a linear sweep finds instructions in it.
    swept: FxHashMap<u64, FxHashSet<u64>>,
}

impl Walk<'_> {
    fn add_part(&mut self, range: Range<u64>) {
        self.rules.extend(self.image.stack_rules(range.start));
        self.rules.sort_by_key(|&(address, rule)| (address, rule != Cfa::Other));
        if let Some(frame) = self.image.frame(range.start) {
            let pads = frame.landing_pads();
            self.flow.incomplete |= pads.is_none();
            self.pads.extend(pads.into_iter().flatten());
        }
        self.flow.parts.push(range);
    }

    fn described_stack(&self, address: u64) -> Stack {
        match Cfa::at(&self.rules, address) {
            Cfa::Rsp(depth) => Stack { depth: Some(depth), frame: None },
            Cfa::Rbp(frame) => Stack { depth: None, frame: Some(frame) },
            Cfa::Other => Stack::default(),
        }
    }

    fn run(&mut self) {
        loop {
            if let Some(address) = self.pending.pop() {
                self.step(address);
            } else if let Some(jump) = self.indirect.pop() {
                self.resolve(jump);
            } else if let Some(pad) = self.pads.pop() {
                self.flow.landings.insert(pad);
                if !self.adopt(pad) {
                    self.flow.incomplete = true;
                } else if !self.flow.nodes.contains_key(&pad) {
                    self.reach(None, pad, self.described_stack(pad));
                }
            } else {
                return;
            }
        }
    }

    fn reach(&mut self, parent: Option<u64>, address: u64, stack: Stack) {
        match self.flow.nodes.entry(address) {
            Entry::Occupied(known) => {
                let node = known.into_mut();
                if node.stack.meet(stack) != node.stack {
                    node.stack = node.stack.meet(stack);
                    self.pending.push(address);
                }
            }
            Entry::Vacant(new) => match self.image.decode(address) {
                Some(instruction) => {
                    new.insert(Node { instruction, stack, parent, falls_through: false });
                    self.pending.push(address);
                    if instruction.flow_control() == FlowControl::IndirectBranch {
                        self.indirect.push(address);
                    }
                }
                None => self.flow.incomplete = true,
            },
        }
    }

    fn step(&mut self, address: u64) {
        let Node { instruction, stack, .. } = self.flow.nodes[&address];
        let after = stack.after(&instruction, &mut self.info);
        let target = direct_target(&instruction);
        let goes_on = match instruction.flow_control() {
            _ if is_trap(&instruction) => false,
            FlowControl::Return => {
                self.flow.departures.extend(stack.depth.filter(|&depth| depth != 0).map(|_| address));
                false
            }
            FlowControl::IndirectBranch => {
                for target in self.flow.jumps_from.get(&address).cloned().unwrap_or_default() {
                    self.reach(Some(address), target, after);
                }
                false
            }
            // A call to a label of its own only pushes an address, as in a retpoline.
            _ if is_call(&instruction) && target.is_some_and(|target| self.is_inner_label(target)) => {
                self.jump(
                    &instruction,
                    instruction.near_branch64(),
                    Stack { depth: after.depth.map(|depth| depth + 8), ..after },
                );
                false
            }
            _ if is_call(&instruction) => self.comes_back(&instruction),
            kind => {
                target.into_iter().for_each(|target| self.jump(&instruction, target, after));
                kind != FlowControl::UnconditionalBranch
            }
        };
        let next = instruction.next_ip();
        if goes_on && self.flow.holds(next) {
            self.flow.nodes.entry(address).and_modify(|node| node.falls_through = true);
            self.reach(Some(address), next, after);
        } else if goes_on && !is_call(&instruction) && !self.only_pads_a_call(address) {
            self.flow.departures.push(address);
        }
    }

    fn is_inner_label(&self, target: u64) -> bool {
        target != self.flow.start && self.flow.holds(target) && self.image.symbols_at(target).next().is_none()
    }

    /// Whether this is padding after a last call, which then does not return.
    fn only_pads_a_call(&self, address: u64) -> bool {
        let mut back =
            std::iter::successors(self.flow.nodes.get(&address), |node| self.flow.before(node.instruction.ip()));
        back.find(|node| !is_padding(&node.instruction)).is_some_and(|node| is_call(&node.instruction))
    }

    fn comes_back(&self, call: &Instruction) -> bool {
        // A call leaves the frame as it was, so another frame after it belongs to another path.
        let mut following = self.image.sweep(call.next_ip()..call.next_ip().saturating_add(MAX_PADDING));
        let next = following.find(|each| each.mnemonic() != Mnemonic::Nop).map_or(call.next_ip(), |next| next.ip());
        let (before, after) = (Cfa::at(&self.rules, call.ip()), Cfa::at(&self.rules, next));
        (before == after || before == Cfa::Other) && self.image.may_return(call)
    }

    fn jump(&mut self, branch: &Instruction, target: u64, stack: Stack) {
        let from = branch.ip();
        if self.adopt(target) {
            let targets = self.flow.jumps_from.entry(from).or_default();
            if !targets.contains(&target) {
                targets.push(target);
                self.flow.jumps_to.entry(target).or_default().push(from);
            }
            self.reach(Some(from), target, stack);
        } else if self.image.may_return(branch) {
            self.flow.departures.push(from);
            // With the frame still there, it is no tail call, and can come back anywhere.
            self.flow.incomplete |= stack.depth.is_some_and(|depth| depth != 0);
        }
    }

    /// Whether an address is in the function, adding the cold part that holds it if need be.
    fn adopt(&mut self, address: u64) -> bool {
        if self.flow.holds(address) {
            return true;
        }
        let part = self.cold_part(address).filter(|_| self.flow.parts.len() < MAX_PARTS);
        part.map(|part| self.add_part(part)).is_some()
    }

    fn cold_part(&self, address: u64) -> Option<Range<u64>> {
        let image = self.image;
        if let Some(symbol) = image.symbol_around(address) {
            return (!image.is_called_part(symbol.address)).then(|| symbol.range());
        }
        // With no name to go by: a tail call goes to the start of a function, where there is no frame yet.
        let frame = image.frame(address).filter(|_| !image.is_in_plt(address))?;
        let is_tail_call = frame.range().start == address && image.is_called_part(address);
        // A cold part is described straight after its body, and linked before all bodies.
        let is_paired = address < self.flow.start
            && image.is_stripped()
            && image.frame(self.flow.start).is_some_and(|body| frame.follows(&body));
        (!is_tail_call || is_paired).then(|| frame.range())
    }

    fn resolve(&mut self, address: u64) {
        let Node { instruction, stack, .. } = self.flow.nodes[&address];
        let targets = table::find(&self.flow, address).map(|table| self.table_targets(&table)).unwrap_or_default();
        let is_fixed = instruction.is_ip_rel_memory_operand();
        self.has_indirect |= !is_fixed;
        if targets.is_empty() {
            self.flow.incomplete |= !is_fixed && stack.depth != Some(0);
            if self.image.may_return(&instruction) {
                self.flow.departures.push(address);
            }
        }
        for target in targets {
            self.jump(&instruction, target, stack);
        }
    }

    /// Where a jump table leads, or nothing if it leads out of the function.
    fn table_targets(&mut self, table: &Table) -> Vec<u64> {
        let image = self.image;
        let mut targets: Vec<_> = match table.length {
            Some(length) => {
                // A case that cannot happen points at the end of the function.
                let ends: Vec<_> = self.flow.parts.iter().map(|part| part.end).collect();
                let targets = table.entries(image).take(length).filter(|target| !ends.contains(target));
                targets.map(|target| self.adopt(target).then_some(target)).collect::<Option<_>>().unwrap_or_default()
            }
            // Nothing gives its length, so it ends where the entries stop being this function's instructions.
            None => {
                let length = self
                    .next_table(table.address)
                    .map_or(usize::MAX, |next| (next - table.address) as usize / table.width);
                let end = self.flow.parts[0].end;
                table
                    .entries(image)
                    .take(length)
                    .filter(|&target| target != end)
                    .take_while(|&target| self.is_swept(target))
                    .collect()
            }
        };
        targets.sort_unstable();
        targets.dedup();
        targets
    }

    /// The lowest address past a table's start that the function refers to.
    fn next_table(&self, table: u64) -> Option<u64> {
        let all = self.image.sweep(self.flow.parts[0].clone());
        all.map(|each| each.memory_displacement64()).filter(|&address| address > table).min()
    }

    fn is_swept(&mut self, address: u64) -> bool {
        self.flow.parts.iter().find(|part| part.contains(&address)).is_some_and(|part| {
            let starts =
                || self.image.sweep(part.clone()).take_while(|each| !each.is_invalid()).map(|each| each.ip()).collect();
            self.swept.entry(part.start).or_insert_with(starts).contains(&address)
        })
    }

    /// The stretches that were not reached, from the first byte of each that is not padding.
    fn gaps(&self) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        for part in self.flow.parts.iter().filter(|part| !part.is_empty()) {
            let spans = self.flow.nodes.range(part.clone()).map(|(&start, node)| start..node.instruction.next_ip());
            let mut covered = part.start;
            for span in spans.chain(std::iter::once(part.end..part.end)) {
                if covered < span.start {
                    let first =
                        self.image.sweep(covered..span.start).find(|each| each.is_invalid() || !is_padding(each));
                    gaps.extend(first.map(|first| first.ip()..span.start));
                }
                covered = covered.max(span.end);
            }
        }
        gaps
    }

    /// Go's compiler puts no data in a function, but does add code that only a recovered panic reaches.
    fn fill_go_gaps(&mut self) {
        let range = self.flow.parts[0].clone();
        for instruction in self.image.sweep(range).take_while(|each| !each.is_invalid()) {
            if !is_padding(&instruction) && !self.flow.nodes.contains_key(&instruction.ip()) {
                self.flow.landings.insert(instruction.ip());
                self.reach(None, instruction.ip(), self.described_stack(instruction.ip()));
                self.run();
            }
        }
    }

    fn check_gaps(&mut self, open_ended: bool) {
        let last = self.flow.nodes.range(..self.flow.parts[0].end).next_back().map(|(&address, _)| address);
        let is_harmless = |gap: &Range<u64>| {
            // A compiler that cannot see that a callee never returns still emits what follows the call.
            let previous = self.flow.nodes.range(..gap.start).next_back().map(|(_, node)| &node.instruction);
            let is_dead = previous.is_some_and(is_call);
            !self.has_indirect && (is_dead || open_ended && previous.map(Instruction::ip) == last)
        };
        self.flow.incomplete |= !self.gaps().iter().all(is_harmless);
    }
}
