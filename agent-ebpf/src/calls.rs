//! Pairs the starts of calls and spans with their ends, and judges them.

use ptagent_common::call::{Call, CallKey, Observed, UNWATCHED, may_have_missed, paired, state};
use ptagent_common::control::NO_TRAP;
use ptagent_common::histogram;
use ptagent_common::rule::{Facts, Rule, Verdict, action, flag, reg};

use crate::event::Event;
use crate::kernel::{self, Shared, opaque, shared};
use crate::maps::{self, CALLS, RULES, setting};
use crate::task::{self, Task};
use crate::values::{self, Subject};
use crate::{flight, hit, watch};

#[inline(always)]
pub fn count_untimed(rule: &Rule) {
    if let Some(stats) = maps::stats(rule) {
        stats.untimed.add(1);
    }
}

#[inline(always)]
fn count_unreadable(rule: &Rule) {
    if let Some(stats) = maps::stats(rule) {
        stats.unreadable.add(1);
    }
}

#[inline(always)]
fn is_logged(rule: &Rule) -> bool {
    u32::from(rule.trigger) >= setting!(first_logged)
}

#[inline(never)]
fn verdict(rule: &Rule, observed: &Observed) -> Verdict {
    rule.verdict(observed.facts)
}

/// Gives up a call whose end was not seen. For a lazily timed one that is the rule, and no loss if it was fast.
#[inline(never)]
pub fn abandon(rule: &Rule, call: &mut Call, now: u64) {
    if call.start == 0 {
        return;
    }
    let armed = watch::remove(call);
    let lazy = call.state & state::LAZY != 0 || rule.has(flag::LAZY);
    if !lazy || armed.is_some_and(|armed| may_have_missed(call.start, rule.threshold, armed, now)) {
        count_untimed(rule);
    }
    call.start = 0;
}

/// Opens a call or span in the record for `key`, with nothing observed yet.
#[inline(always)]
pub fn open(rule: &Rule, event: &Event, key: &CallKey, return_address: u64) -> Option<&'static mut Call> {
    let Some(call) = maps::ensure_call(key) else {
        // Otherwise it is counted when its end finds no start.
        if rule.has(flag::LAZY) {
            count_untimed(rule);
        }
        return None;
    };
    call.faults = task::faults();
    // The common case of a hot function: the last call here was lazily timed, and too recent to have been slow.
    let is_quick = call.state == state::LAZY && rule.has(flag::LAZY) && event.time - call.start < rule.threshold;
    if is_quick && call.tid == event.subject.tid && watch::renew(call, event.time, return_address) {
        (call.start, call.return_address) = (event.time, return_address);
        (call.observed.facts, call.observed.text_term) = (Facts::default(), 0);
        return Some(call);
    }
    abandon(rule, call, event.time);
    (call.start, call.return_address, call.fired) = (event.time, return_address, 0);
    (call.tid, call.rule, call.way) = (event.subject.tid, event.rule, UNWATCHED);
    call.state = if rule.has(flag::LAZY) { state::LAZY } else { 0 };
    (call.observed.facts, call.observed.text_term) = (Facts::default(), 0);
    if is_logged(rule) {
        call.entry = kernel::register::<{ reg::RIP }>();
    } else if setting!(watched) != 0 {
        watch::add(key, call);
    }
    Some(call)
}

/// Ends an open call or span, and notes in `event` when it began.
#[inline(always)]
pub fn close(event: &mut Event, call: &mut Call) {
    watch::remove(call);
    (event.start, event.start_tid, event.start_faults) = (call.start, call.tid, call.faults);
    call.start = 0;
}

#[inline(never)]
fn measure(rule: &Rule, latency: u64) {
    let Some(stats) = maps::stats(rule) else { return };
    if let Some(count) = stats.histogram.get(opaque(histogram::bucket(latency) as u64) as usize) {
        count.add(1);
    }
    if latency > stats.slowest.get() {
        stats.slowest.set(latency);
    }
}

/// Whether this is the first to report the call. The watchdog and the exit may both find it stuck.
#[inline(always)]
fn first_to_fire(call: &mut Call) -> bool {
    shared(&mut call.fired).replace(0, 1)
}

kernel::verified_once! {
    /// Acts on an event for which all values have been read into `call`.
    pub fn conclude = judge as conclude_event, conclude_event_sleepable;
    (rule: Rule; event: Event, call: Call;)
}

#[inline(always)]
fn judge<const MAY_SLEEP: bool>(rule: &Rule, event: &mut Event, call: &mut Call) {
    if is_logged(rule) {
        // A span of one thread's timeline cannot begin on another.
        if event.start_tid == event.subject.tid {
            flight::keep_call(event.subject.tid, event.start, event.time, call.entry);
        }
        return;
    }
    let first = if setting!(has_spans) == 0 || rule.action == action::FIRE {
        !rule.has(flag::STUCK) || first_to_fire(call)
    } else {
        let Some(first) = advance_span::<MAY_SLEEP>(rule, event, &mut call.observed) else { return };
        first
    };
    let observed = &mut call.observed;
    if event.start != 0 {
        let latency = event.time.saturating_sub(event.start);
        measure(rule, latency);
        if latency < rule.threshold {
            return;
        }
        values::time(rule, latency, false, observed);
    }
    match verdict(rule, observed) {
        Verdict::Holds if first => hit::fire(event, observed),
        Verdict::Unknown => count_unreadable(rule),
        _ => {}
    }
}

/// Opens or closes a span. If it closed one, returns whether that is still to be reported.
#[inline(always)]
fn advance_span<const MAY_SLEEP: bool>(rule: &Rule, event: &mut Event, observed: &mut Observed) -> Option<bool> {
    let opens = rule.action == action::OPEN;
    if opens && event.start != 0 {
        values::time(rule, event.time.saturating_sub(event.start), false, observed);
    }
    let verdict = verdict(rule, observed);
    if !opens && verdict == Verdict::Fails {
        return None;
    }
    let subject = &event.subject;
    let place =
        if rule.has(flag::BY_VALUE) { values::span_key::<MAY_SLEEP>(rule, subject) } else { Some(subject.tid.into()) };
    let Some(place) = place.filter(|_| !opens || verdict != Verdict::Unknown) else {
        count_unreadable(rule);
        return None;
    };
    let key = CallKey { place, depth: 0, pid: subject.pid, rule: rule.trigger.into(), kind: paired::SPAN };
    if opens {
        // A start that fails its condition leaves a closed record, so that its end is not taken for one that was missed.
        if verdict == Verdict::Holds {
            maps::stats(rule)?.calls[NO_TRAP].add(1);
            open(rule, event, &key, 0);
        } else {
            maps::ensure_call(&key);
        }
        return None;
    }
    let Some(span) = maps::find_call(&key) else {
        count_untimed(rule);
        return None;
    };
    close(event, span);
    let first = first_to_fire(span);
    let _ = CALLS.remove(key);
    (event.start != 0).then_some(first)
}

/// Fires if the open call's condition holds already. Returns `Some` if there is no need to ask again.
#[inline(always)]
pub fn judge_stuck(key: &CallKey, start: u64, rule_index: u16) -> Option<()> {
    let rule = RULES.get(rule_index.into())?;
    let call = maps::find_call(key).filter(|call| call.start == start)?;
    let mut event = Event::new(Subject { task: Task(0), pid: key.pid, tid: call.tid }, rule_index, 0);
    (event.start, event.start_tid, event.running) = (start, call.tid, true);
    (event.number, event.goroutine) = (call.return_address as u32, key.goroutine());
    // A copy, since the call may end on another CPU meanwhile.
    let mut observed = call.observed;
    values::time(rule, event.time.saturating_sub(start), true, &mut observed);
    if verdict(rule, &observed) != Verdict::Holds {
        return None;
    }
    if first_to_fire(call) {
        hit::fire(&event, &observed);
    }
    Some(())
}
