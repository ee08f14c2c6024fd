//! The lines of the report.

use std::collections::BTreeMap;

use ptagent_snapshot::SiteKind;

use super::outline::{Row, align};
use super::{Call, Findings};
use crate::recording::{ThreadId, Trigger};
use crate::states::{Shares, length};
use crate::symbols::{Activity, Frame};
use crate::text::{brief, count, duration, printable};
use crate::tree::NodeId;

const CALL_ROWS: usize = 24;
const THREAD_ROWS: usize = 12;
const MAX_THREADS: usize = 6;
const MAX_CALLERS: usize = 6;
/// The cause is named within this many lines.
const LEAD_LINES: usize = 5;

impl Findings<'_> {
    pub(super) fn lines(&self) -> Vec<String> {
        match (self.call(), &self.recording.trigger) {
            (Some(call), _) => self.call_lines(&call),
            (None, Some(trigger)) => self.instant_lines(trigger),
            (None, None) => self.overview_lines(),
        }
    }

    fn call_lines(&self, call: &Call) -> Vec<String> {
        let Trigger { hit, thread, .. } = *call.trigger;
        let mut heading = format!("{}  {}", self.recording.threads[thread].title(), duration(call.latency));
        if hit.running {
            heading += " and still running";
        }
        if let Some(usual) = hit.usual.filter(|usual| usual.calls > 0) {
            heading += &format!("  (usually {})", duration(usual.median));
        }
        let mut lines = vec![heading, format!("{}; {}", shares(&call.shares), self.evidence(call))];

        let mut rows = vec![Row::new(0, &duration(call.latency), &hit.site.name)];
        if hit.site.kind == SiteKind::Syscall {
            rows.extend(self.syscall_rows(call));
        } else {
            rows.extend(self.outline(thread, call.node, 1, CALL_ROWS));
            let hot = self.hot_nodes(call.node);
            let in_lead = |node: &NodeId| rows.iter().take(LEAD_LINES - lines.len()).any(|row| row.node == Some(*node));
            if !hot.last().is_none_or(in_lead) {
                lines.push(self.verdict(&hot));
            }
        }
        lines.extend(align(&rows));
        lines.extend(self.context(call.trigger));
        if let Some(first) = hit.start_tid.filter(|&tid| tid != hit.tid) {
            lines.push(format!("it began on tid {first}; the above is all that tid {} did from then on", hit.tid));
            lines.extend(self.recording.thread_id(first).into_iter().flat_map(|first| self.thread_lines(first)));
        }
        lines
    }

    /// Says in one line where the hot path ends.
    fn verdict(&self, hot: &[NodeId]) -> String {
        let name = |node: &NodeId| self.frame(*node).map(|frame| brief(&frame.to_string()));
        let mut functions = hot.iter().rev().filter(|&&node| self.activity(node).is_none()).filter_map(name);
        let end = hot[hot.len() - 1];
        let mut text = format!("chiefly {}", self.time_of(end));
        if self.activity(end).is_some() {
            text += &format!(" {}", name(&end).unwrap_or_default());
        }
        if let Some(innermost) = functions.next() {
            text += &format!(" in {innermost}");
        }
        text = functions.take(2).fold(text, |text, caller| format!("{text} < {caller}"));
        let differs = hot.iter().rev().find_map(|node| Some((node, self.contrasts.get(node)?)));
        match differs {
            Some((node, contrast)) if *node != end => format!("{text}; {}: {contrast}", name(node).unwrap_or_default()),
            Some((_, contrast)) => format!("{text}; {contrast}"),
            None => text,
        }
    }

    /// A system call has no callees, only what the thread did in it.
    fn syscall_rows(&self, call: &Call) -> Vec<Row> {
        let mut parts = BTreeMap::from([(self.label(Activity::Kernel), call.shares.on_cpu)]);
        for (node, _) in self.tree.walk(call.node) {
            if let Some(activity @ (Activity::OffCpu(_) | Activity::Unrecorded)) = self.activity(node) {
                *parts.entry(self.label(activity)).or_default() += self.tree.nodes[node].own;
            }
        }
        let mut parts: Vec<_> = parts.into_iter().filter(|&(_, time)| time > 0).collect();
        parts.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
        parts.iter().map(|(label, time)| Row::new(1, &duration(*time), label)).collect()
    }

    fn label(&self, activity: Activity) -> String {
        Frame::Activity(activity).to_string()
    }

    /// Says what the figures rest on.
    fn evidence(&self, call: &Call) -> String {
        let node = &self.tree.nodes[call.node];
        let mut parts = Vec::new();
        if self.is_traced() {
            let (gaps, lost) = self.gaps(call.node);
            parts.push(match (gaps, self.outcome.uncovered) {
                (0, 0) => "every call traced, no gaps".to_owned(),
                (0, _) => format!("{} traced, no gaps", percent(call.coverage)),
                _ => format!("{} traced, {} of {}", percent(call.coverage), count(gaps, "gap"), duration(lost)),
            });
        } else if call.coverage < 1.0 {
            parts.push(format!("{} recorded", percent(call.coverage)));
        }
        if call.trigger.hit.site.kind == SiteKind::Syscall {
            parts.push("measured".to_owned());
        } else if node.samples > 0 {
            parts.push(format!("~ is estimated from {}", count(node.samples, "sample")));
        } else if !self.is_traced() {
            parts.push("no CPU sample fell in it".to_owned());
            parts.extend((node.estimated > 0).then(|| "~ is estimated from other waits".to_owned()));
        }
        parts.join(", ")
    }

    /// The trigger's values, and the stack above its site.
    fn context(&self, trigger: &Trigger) -> Vec<String> {
        let mut lines = Vec::new();
        let values: Vec<_> =
            trigger.values().map(|(name, text)| format!("{} = {}", printable(name), printable(text))).collect();
        if !values.is_empty() {
            lines.push(format!("with {}", values.join(", ")));
        }
        let callers = self.callers(trigger);
        let names = callers.iter().rev().map(|span| self.recording.symbols.frame(span.frame).to_string());
        let mut names: Vec<_> = names.take(MAX_CALLERS).map(|name| brief(&name)).collect();
        if callers.len() > MAX_CALLERS {
            names.push("...".to_owned());
        }
        if !names.is_empty() {
            let is_called = trigger.is_call || trigger.hit.site.kind == SiteKind::Syscall;
            lines.push(format!("{} {}", if is_called { "called from" } else { "fired in" }, names.join(" < ")));
        }
        lines
    }

    fn instant_lines(&self, trigger: &Trigger) -> Vec<String> {
        let site = &trigger.hit.site;
        let event = match site.kind {
            SiteKind::Function | SiteKind::Syscall => "called",
            SiteKind::Point | SiteKind::Span => "reached",
            SiteKind::Signal => "got",
        };
        let mut lines =
            vec![format!("{}  {event} {}", self.recording.threads[trigger.thread].title(), printable(&site.name))];
        lines.extend(self.context(trigger));
        lines.extend(self.thread_lines(trigger.thread));
        lines
    }

    fn overview_lines(&self) -> Vec<String> {
        let threads = self.active_threads();
        let window = duration(length(&self.recording.manifest.window));
        let mut lines = vec![format!("no hit: {} active in the last {window}", count(threads.len() as u64, "thread"))];
        lines.extend(threads.iter().take(MAX_THREADS).flat_map(|&thread| self.thread_lines(thread)));
        if threads.len() > MAX_THREADS {
            lines.push(format!("and {}", count((threads.len() - MAX_THREADS) as u64, "less busy thread")));
        }
        lines
    }

    /// All that the recording has of a thread.
    fn thread_lines(&self, thread: ThreadId) -> Vec<String> {
        let root = self.tree.roots[thread];
        let node = &self.tree.nodes[root];
        let states = self.recording.threads[thread].states.shares(self.recording.manifest.window.clone());
        let states = Shares { unknown: 0, ..states };
        let evidence = match (self.is_traced(), self.gaps(root).0, node.samples) {
            (true, 0, _) => format!("{} traced, no gaps", duration(node.total)),
            (true, gaps, _) => format!("{} traced, {}", duration(node.total), count(gaps, "gap")),
            (false, _, 0) => "no CPU sample".to_owned(),
            (false, _, samples) => format!("~ is estimated from {}", count(samples, "sample")),
        };
        let states = if states == Shares::default() { String::new() } else { format!("{}; ", shares(&states)) };
        let mut lines = vec![format!("{} in all: {states}{evidence}", self.recording.threads[thread].title())];
        lines.extend(align(&self.outline(thread, root, 1, THREAD_ROWS)));
        lines
    }
}

fn shares(shares: &Shares) -> String {
    let [on_cpu, runnable, blocked] = [shares.on_cpu, shares.runnable, shares.blocked].map(duration);
    let unknown = if shares.unknown > 0 { format!(", unknown {}", duration(shares.unknown)) } else { String::new() };
    format!("on CPU {on_cpu}, waiting for a CPU {runnable}, blocked {blocked}{unknown}")
}

/// Rounded down, so that only the whole is 100%.
fn percent(share: f64) -> String {
    format!("{}%", (share * 100.0).floor())
}
