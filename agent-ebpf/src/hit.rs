//! Decides whether a hit becomes a snapshot, and tells the agent.

use ptagent_common::call::Observed;
use ptagent_common::control::{Control, HALT_MESSAGE, Hit, MAX_PENDING_HITS, UNKNOWN_FAULTS};
use ptagent_common::flight::stack;
use zerocopy::IntoBytes;

use crate::event::Event;
use crate::flight;
use crate::kernel::{self, Shared};
use crate::maps::{self, HITS, setting};
use crate::task::{self, Task, Thread};

const MINUS_ONE: u64 = u64::MAX;

#[inline(always)]
fn admit(control: &Control, now: u64, latency: u64) -> bool {
    let (quiet_until, cooldown) = (control.quiet_until.get(), control.cooldown.get());
    if latency < control.floor.get() || now < quiet_until {
        return false;
    }
    let admitted = control.pending.add(1) < MAX_PENDING_HITS
        && (cooldown == 0 || control.quiet_until.replace(quiet_until, now.saturating_add(cooldown)))
        && control.admitted.add(1) < control.limit.get();
    if !admitted {
        control.pending.add(MINUS_ONE);
    }
    admitted
}

#[inline(never)]
pub fn fire(event: &Event, observed: &Observed) {
    let Some(control) = maps::control() else { return };
    if !admit(control, event.time, if event.start == 0 { 0 } else { event.time - event.start }) {
        control.suppressed.add(1);
        return;
    }
    control.passed.add(1);
    if setting!(freeze_on_hit) != 0 {
        flight::freeze();
    }
    let subject = &event.subject;
    let is_current = subject.task.0 == Task::current().0;
    if is_current {
        flight::keep_stack(Thread { pid: subject.pid, tid: subject.tid }, event.time, stack::HIT);
    }
    let Some(mut entry) = HITS.reserve::<Hit>(0) else {
        control.pending.add(MINUS_ONE);
        control.lost.add(1);
        return;
    };
    // SAFETY: any bytes make a `Hit`, and every field is written.
    let hit = unsafe { entry.assume_init_mut() };
    (hit.time, hit.start, hit.number, hit.cpu) = (event.time, event.start, event.number, kernel::cpu());
    (hit.pid, hit.tid, hit.start_tid) = (subject.pid, subject.tid, event.start_tid);
    let on_one_thread = is_current && event.start != 0 && event.start_tid == subject.tid;
    hit.faults = if on_one_thread { task::faults() - event.start_faults } else { UNKNOWN_FAULTS };
    hit.goroutine = event.goroutine;
    (hit.rule, hit.running) = (event.rule, event.running.into());
    hit.halted = (setting!(halt_on_hit) != 0 && is_current && control.halts.get() != 0).into();
    if hit.halted != 0 {
        kernel::print(HALT_MESSAGE);
    }
    kernel::copy(hit.observed.as_mut_bytes(), observed.as_bytes().as_ptr());
    entry.submit(0);
}
