//! The answer: where the triggering call's time went, as text and as JSON.

mod baseline;
mod outline;
mod prose;

use std::io::{self, Write};

use ptagent_snapshot::{SiteKind, Snapshot};
use rustc_hash::FxHashMap;
use serde::Serialize;

use self::baseline::{BaselineBuilder, Contrast};
use crate::Error;
use crate::recording::{Recording, ThreadId, Trigger};
use crate::states::{Shares, length};
use crate::symbols::{Activity, Frame};
use crate::timeline::sampled::{self, Callers};
use crate::timeline::{self, Detail, Outcome, Span};
use crate::tree::{NodeId, Tree, TreeBuilder};

/// The hot path does not enter a function with less than this share of the time.
const HOT_SHARE: f64 = 0.25;

pub struct Explanation {
    /// Safe to print. The first is the heading.
    lines: Vec<String>,
    summary: Summary,
    functions: Vec<FunctionTotals>,
    warnings: Vec<String>,
}

#[derive(Default, Serialize)]
struct Summary {
    recorder: &'static str,
    #[serde(flatten)]
    hit: Option<HitSummary>,
    #[serde(flatten)]
    call: Option<CallSummary>,
    gaps: u64,
    hot_path: Vec<String>,
}

#[derive(Serialize)]
struct HitSummary {
    trigger: String,
    pid: u32,
    tid: u32,
    thread: String,
    time_ns: u64,
    values: serde_json::Map<String, serde_json::Value>,
    callers: Vec<String>,
}

#[derive(Serialize)]
struct CallSummary {
    latency_ns: u64,
    on_cpu_ns: u64,
    runnable_ns: u64,
    blocked_ns: u64,
    unknown_ns: u64,
    coverage: f64,
    running: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    start_tid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usual_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    probe_ns: Option<u64>,
    samples: u64,
    estimated_ns: u64,
}

#[derive(Serialize)]
struct FunctionTotals {
    name: String,
    module: Option<String>,
    calls: Option<u64>,
    total_ns: u64,
    self_ns: u64,
}

impl Explanation {
    /// Writes the report, headed `#number` if there is one.
    pub fn write_text(&self, number: Option<u64>, mut out: impl Write) -> io::Result<()> {
        let number = number.map(|number| format!("#{number} ")).unwrap_or_default();
        out.write_all(format!("{number}{}\n", self.lines.join("\n   ")).as_bytes())
    }

    /// The fields of a `snapshot` event, less `event` and `path`.
    pub fn summary(&self) -> impl Serialize {
        &self.summary
    }

    /// The summary's fields, and `functions`.
    pub fn report(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Report<'a> {
            #[serde(flatten)]
            summary: &'a Summary,
            functions: &'a [FunctionTotals],
        }
        Report { summary: &self.summary, functions: &self.functions }
    }

    /// What the report lacks, and why. Safe to print.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

pub fn explain(snapshot: &Snapshot) -> Result<Explanation, Error> {
    let recording = Recording::new(snapshot);
    let mut sinks = (TreeBuilder::new(&recording), BaselineBuilder::new(&recording));
    let outcome = if snapshot.manifest.hit.is_some() {
        timeline::replay(&recording, Detail::Trigger, &mut sinks)?
    } else {
        timeline::replay(&recording, Detail::Trigger, &mut sinks.0)?
    };
    let tree = sinks.0.finish();
    let contrasts = sinks.1.finish().contrasts(&recording, &tree);
    let findings = Findings { recording: &recording, tree, contrasts, outcome };
    let (lines, summary, functions) = (findings.lines(), findings.summary(), findings.functions());
    Ok(Explanation { lines, summary, functions, warnings: recording.take_warnings() })
}

struct Findings<'a> {
    recording: &'a Recording<'a>,
    tree: Tree,
    contrasts: FxHashMap<NodeId, Contrast>,
    outcome: Outcome,
}

/// The call or span that fired.
struct Call<'a> {
    trigger: &'a Trigger<'a>,
    node: NodeId,
    latency: u64,
    shares: Shares,
    coverage: f64,
}

impl Findings<'_> {
    fn is_traced(&self) -> bool {
        self.recording.manifest.pt.is_some()
    }

    fn frame(&self, node: NodeId) -> Option<Frame> {
        self.tree.nodes[node].frame.map(|frame| self.recording.symbols.frame(frame))
    }

    fn activity(&self, node: NodeId) -> Option<Activity> {
        self.frame(node)?.activity()
    }

    /// How many spans below `root` are of the given activities, and their time.
    fn sum(&self, root: NodeId, wanted: impl Fn(Activity) -> bool) -> (u64, u64) {
        let nodes = self.tree.walk(root).filter(|&(node, _)| self.activity(node).is_some_and(&wanted));
        nodes.map(|(node, _)| &self.tree.nodes[node]).fold((0, 0), |sum, node| (sum.0 + node.calls, sum.1 + node.own))
    }

    fn gaps(&self, root: NodeId) -> (u64, u64) {
        self.sum(root, |activity| matches!(activity, Activity::Gap(_)))
    }

    fn call(&self) -> Option<Call<'_>> {
        let trigger = self.recording.trigger.as_ref()?;
        let (time, node) = (trigger.time.clone()?, self.tree.trigger?);
        let latency = length(&time);
        let lost = self.outcome.uncovered + self.gaps(node).1;
        let coverage = 1.0 - lost.min(latency) as f64 / latency.max(1) as f64;
        Some(Call {
            trigger,
            node,
            latency,
            shares: self.recording.threads[trigger.thread].states.shares(time),
            coverage,
        })
    }

    /// The nodes below `root` down to where most of its time went: each outweighs its parent's own time.
    fn hot_nodes(&self, root: NodeId) -> Vec<NodeId> {
        let nodes = &self.tree.nodes;
        // A trace speaks for the part of the call that it covers, if nothing speaks for the rest.
        let is_blank =
            |frame: Frame| frame.is_lost() || self.is_traced() && frame.activity() == Some(Activity::Unsampled);
        let is_lost = |&child: &NodeId| self.frame(child).is_some_and(is_blank);
        let lost: u64 = nodes[root].children.iter().copied().filter(is_lost).map(|child| nodes[child].total).sum();
        let least = (nodes[root].total - lost) as f64 * HOT_SHARE;
        let heaviest = |&parent: &NodeId| {
            let child = nodes[parent].children.iter().copied().find(|child| !is_lost(child))?;
            (nodes[child].total > nodes[parent].own && nodes[child].total as f64 >= least).then_some(child)
        };
        std::iter::successors(Some(root), heaviest).skip(1).collect()
    }

    fn function_names(&self, frames: impl Iterator<Item = Frame>) -> Vec<String> {
        frames.filter(|frame| frame.activity().is_none()).map(|frame| frame.to_string()).collect()
    }

    /// The stack above the trigger's site, outermost first.
    fn callers(&self, trigger: &Trigger) -> Vec<Span> {
        if trigger.is_call {
            return Callers::of(self.recording, trigger).spans(true);
        }
        let spans = |stack| sampled::spans(self.recording, trigger.thread, stack, 0, true);
        trigger.stack.map(spans).unwrap_or_default()
    }

    /// The threads that did anything, busiest first.
    fn active_threads(&self) -> Vec<ThreadId> {
        let total = |thread: ThreadId| self.tree.nodes[self.tree.roots[thread]].total;
        let mut threads: Vec<_> = (0..self.tree.roots.len()).filter(|&thread| total(thread) > 0).collect();
        threads.sort_by_cached_key(|&thread| {
            let off_cpu = self.sum(self.tree.roots[thread], |activity| matches!(activity, Activity::OffCpu(_))).1;
            std::cmp::Reverse(total(thread) - off_cpu)
        });
        threads
    }

    fn summary(&self) -> Summary {
        let (trigger, call) = (self.recording.trigger.as_ref(), self.call());
        let below = match (&call, trigger) {
            (Some(call), _) => Some(call.node).filter(|_| call.trigger.hit.site.kind != SiteKind::Syscall),
            (None, Some(_)) => None,
            (None, None) => self.active_threads().first().map(|&thread| self.tree.roots[thread]),
        };
        let mut hot: Vec<_> = below.into_iter().flat_map(|root| self.hot_nodes(root)).collect();
        // A call that moved, or was not found in the trace, spans whole stacks, with its own function among them.
        let is_site =
            |&node: &NodeId| trigger.is_some_and(|trigger| self.tree.nodes[node].frame == Some(trigger.frame));
        if let Some(index) = hot.iter().position(is_site).filter(|_| !self.outcome.is_one_call) {
            hot.drain(..=index);
        }
        let hot = hot.into_iter().filter_map(|node| self.frame(node));
        let site = trigger.map(|trigger| self.recording.symbols.frame(trigger.frame));
        let gaps = match &call {
            Some(call) => self.gaps(call.node).0,
            None => self.tree.roots.iter().map(|&root| self.gaps(root).0).sum(),
        };
        Summary {
            recorder: if self.is_traced() { "pt" } else { "software" },
            hit: trigger.map(|trigger| self.hit_summary(trigger)),
            call: call.map(|call| self.call_summary(&call)),
            gaps,
            hot_path: self.function_names(site.into_iter().chain(hot)),
        }
    }

    fn hit_summary(&self, trigger: &Trigger) -> HitSummary {
        let hit = trigger.hit;
        let callers = self.callers(trigger).into_iter().map(|span| self.recording.symbols.frame(span.frame));
        HitSummary {
            trigger: hit.trigger.clone(),
            pid: hit.pid,
            tid: hit.tid,
            thread: self.recording.threads[trigger.thread].name.to_owned(),
            time_ns: hit.time,
            values: hit.values.iter().map(|value| (value.name.clone(), value.text.clone().into())).collect(),
            callers: self.function_names(callers),
        }
    }

    fn call_summary(&self, call: &Call) -> CallSummary {
        let hit = call.trigger.hit;
        CallSummary {
            latency_ns: call.latency,
            on_cpu_ns: call.shares.on_cpu,
            runnable_ns: call.shares.runnable,
            blocked_ns: call.shares.blocked,
            unknown_ns: call.shares.unknown,
            coverage: call.coverage,
            running: hit.running,
            start_tid: hit.start_tid,
            usual_ns: hit.usual.filter(|usual| usual.calls > 0).map(|usual| usual.median),
            probe_ns: self.is_traced().then(|| self.sum(call.node, |activity| activity == Activity::OurProbe).1),
            samples: self.tree.nodes[call.node].samples,
            estimated_ns: self.tree.nodes[call.node].estimated,
        }
    }

    fn functions(&self) -> Vec<FunctionTotals> {
        let mut functions = Vec::new();
        for (frame, totals) in self.tree.functions(self.recording) {
            let Frame::Function { name, module, .. } = self.recording.symbols.frame(frame) else { continue };
            functions.push(FunctionTotals {
                name: name.to_string(),
                module: module.map(|module| self.recording.manifest.modules[module].path.clone()),
                calls: self.is_traced().then_some(totals.calls),
                total_ns: totals.total,
                self_ns: totals.own,
            });
        }
        functions.sort_by(|a, b| (b.total_ns, &a.name, &a.module).cmp(&(a.total_ns, &b.name, &b.module)));
        functions
    }
}
