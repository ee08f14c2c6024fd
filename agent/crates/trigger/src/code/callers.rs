//! The instructions that a function returns to.

use rustc_hash::FxHashMap;

use super::instruction::{Probing, direct_target, is_call, probing};
use crate::elf::{Image, Slot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub return_offset: u64,
    pub call_offset: u64,
    /// It calls this function itself, or its PLT stub or GOT slot.
    pub direct: bool,
    /// The return site can also be reached by a jump.
    pub join: bool,
}

/// Every way in which an image's code can name one function.
pub(crate) type Callee = Vec<Slot>;

impl Image {
    /// The call before a return address, if both are proved to be instructions and can have the probes they need.
    pub(crate) fn call_before(&self, address: u64, callee: &Callee) -> Option<Caller> {
        let flow = self.flow_through(address)?;
        let call = &flow.before(address).filter(|node| node.falls_through && is_call(&node.instruction))?.instruction;
        let direct = self.destination(call).is_some_and(|slot| callee.contains(&slot));
        let allowed = |address| probing(self, address) != Probing::Refused;
        (allowed(address) && (direct || allowed(call.ip()))).then_some(Caller {
            return_offset: self.offset_of(address)?,
            call_offset: self.offset_of(call.ip())?,
            direct,
            join: flow.incomplete || flow.is_target(address),
        })
    }

    /// The direct callers of each callee, in one pass over the code.
    pub(crate) fn callers(&self, callees: &[Callee]) -> Vec<Vec<Caller>> {
        let mut callers = vec![Vec::new(); callees.len()];
        for (index, address) in self.possible_calls(callees) {
            callers[index].extend(self.call_before(address, &callees[index]).filter(|caller| caller.direct));
        }
        callers
    }

    /// Whether some proved instruction calls this address.
    pub(crate) fn is_called(&self, address: u64) -> bool {
        self.possible_calls(&[vec![Slot::Address(address)]]).into_iter().any(|(_, after)| {
            let call = after.wrapping_sub(5);
            self.flow_through(call).is_some_and(|flow| direct_target(&flow.nodes[&call].instruction) == Some(address))
        })
    }

    /// The ends of bytes that read as a call to a callee, each with the callee's index.
    fn possible_calls(&self, callees: &[Callee]) -> Vec<(usize, u64)> {
        let by_slot: FxHashMap<_, _> =
            callees.iter().enumerate().flat_map(|(index, slots)| slots.iter().map(move |slot| (slot, index))).collect();
        if by_slot.is_empty() {
            return Vec::new();
        }
        // What the displacement of such a call leads to: the function, a GOT slot or a PLT stub.
        let mut wanted = FxHashMap::default();
        wanted.extend(
            by_slot.iter().filter_map(
                |(slot, &index)| if let Slot::Address(start) = slot { Some((*start, index)) } else { None },
            ),
        );
        wanted.extend(self.slots().iter().filter_map(|(&address, slot)| Some((address, *by_slot.get(slot)?))));
        for section in self.file.code.iter().filter(|section| self.is_in_plt(section.address)) {
            let stubs = (section.address..section.address + section.data.len() as u64).step_by(8);
            wanted.extend(stubs.filter_map(|stub| Some((stub, *by_slot.get(&self.stub(stub)?)?))));
        }

        let mut found = Vec::new();
        for section in &self.file.code {
            // `e8` is a direct call, and `ff 15` one through a slot.
            for at in memchr::memchr2_iter(0xe8, 0x15, &section.data) {
                let Some(displacement) = section.data[at + 1..].first_chunk() else { continue };
                let end = section.address + at as u64 + 5;
                let target = end.wrapping_add_signed(i32::from_le_bytes(*displacement).into());
                found.extend(wanted.get(&target).map(|&index| (index, end)));
            }
        }
        found
    }
}
