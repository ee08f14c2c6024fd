//! Which calls never return. What follows one need not be code.

use iced_x86::{FlowControl, Instruction, Mnemonic};
use rustc_hash::FxHashSet;

use super::instruction::{direct_target, is_call, is_trap};
use crate::elf::{Image, Slot};
use crate::lock;

/// How many calls deep to look.
const DEPTH: u8 = 3;

const NEVER_RETURN: &str = "abort exit _exit _Exit quick_exit pthread_exit thrd_exit longjmp _longjmp \
    siglongjmp __longjmp_chk __assert_fail __assert_perror_fail __stack_chk_fail __stack_chk_fail_local __chk_fail \
    __fortify_fail __libc_fatal __libc_start_main __cxa_throw __cxa_rethrow __cxa_bad_cast __cxa_bad_typeid \
    __cxa_call_unexpected __cxa_throw_bad_array_new_length _Unwind_Resume _ZSt9terminatev";

fn never_returns(name: &[u8]) -> bool {
    let is_std_throw = name.starts_with(b"_ZSt") && name.get(6..).is_some_and(|rest| rest.starts_with(b"__throw_"));
    is_std_throw || NEVER_RETURN.split(' ').any(|known| known.as_bytes() == name)
}

impl Image {
    /// False only if the function that this calls or jumps to is shown never to return.
    pub(super) fn may_return(&self, branch: &Instruction) -> bool {
        self.branch_may_return(branch, DEPTH)
    }

    fn branch_may_return(&self, branch: &Instruction, depth: u8) -> bool {
        match self.destination(branch) {
            Some(Slot::Named(name)) => !never_returns(name.as_bytes()),
            // Go's runtime comes back from some calls by switching stacks.
            Some(Slot::Address(start)) if self.go_function(start).is_none() => {
                let known = lock(&self.cache().returning).get(&(start, depth)).copied();
                known.unwrap_or_else(|| {
                    let returns = !self.symbols_at(start).any(|symbol| never_returns(symbol.name))
                        && (depth == 0 || self.finds_way_back(start, depth - 1));
                    lock(&self.cache().returning).insert((start, depth), returns);
                    returns
                })
            }
            _ => true,
        }
    }

    fn finds_way_back(&self, start: u64, depth: u8) -> bool {
        let catches = self.frame(start).is_some_and(|frame| frame.landing_pads().is_none_or(|pads| !pads.is_empty()));
        let Some(extent) = self.extent_from(start).filter(|_| !catches) else { return true };
        let (mut seen, mut pending) = (FxHashSet::default(), vec![start]);
        while let Some(address) = pending.pop() {
            if !seen.insert(address) {
                continue;
            }
            let Some(instruction) = self.decode(address) else { return true };
            let inner = direct_target(&instruction).filter(|target| extent.range.contains(target));
            pending.extend(inner);
            let goes_on = match instruction.flow_control() {
                // A debugger or a signal handler lets a program go on after a breakpoint.
                _ if is_trap(&instruction) => instruction.mnemonic() == Mnemonic::Int3,
                _ if is_call(&instruction) => self.branch_may_return(&instruction, depth),
                FlowControl::Return => return true,
                kind @ (FlowControl::UnconditionalBranch
                | FlowControl::ConditionalBranch
                | FlowControl::IndirectBranch) => {
                    if inner.is_none() && self.branch_may_return(&instruction, depth) {
                        return true;
                    }
                    kind == FlowControl::ConditionalBranch
                }
                _ => true,
            };
            if goes_on && extent.range.contains(&instruction.next_ip()) {
                pending.push(instruction.next_ip());
            } else if goes_on && !is_call(&instruction) {
                return true;
            }
        }
        false
    }
}
