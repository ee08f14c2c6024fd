//! What kind of time a stretch of a thread had most of, and where.

use std::mem::{Discriminant, discriminant};

use rustc_hash::FxHashMap;

use crate::recording::Recording;
use crate::states::{Cause, State};
use crate::symbols::{Activity, Frame};
use crate::text::{brief, count, duration, file_name};
use crate::tree::{NodeId, Tree};

/// How many functions say where something happened.
const PLACE_FRAMES: usize = 3;
/// An estimate from fewer samples than this says so.
const FEW_SAMPLES: u64 = 10;
/// Libraries, and the starts of names, through which a program does its waiting and its chores.
const RUNTIME_MODULES: [&str; 7] = ["libc.", "libc-", "libpthread", "libstdc++", "ld-linux", "ld-musl", "[vdso]"];
const RUNTIME_NAMES: [&str; 10] =
    ["std::", "<std::", "core::", "<core::", "__gthread", "runtime.", "runtime/", "sync.", "syscall.", "internal/"];

/// A kind of time: none stands for a program's own instructions.
pub type Kind = Option<Activity>;

pub struct Chief {
    pub kind: Kind,
    pub time: u64,
    /// Of the whole stretch.
    pub share: f64,
    pub is_estimate: bool,
    /// The CPU samples behind it.
    pub samples: u64,
    /// From below the root down to the last node that has most of that time.
    pub path: Vec<NodeId>,
    /// That node has nearly all of it.
    pub is_whole: bool,
}

fn kind_of(frame: Option<Frame>) -> Kind {
    match frame?.activity()? {
        Activity::Unsampled | Activity::UnknownFrames => None,
        Activity::Gap(_) => Some(Activity::Unrecorded),
        activity => Some(activity),
    }
}

/// There is none for time that was not recorded.
fn state_of(kind: Kind) -> Option<Discriminant<State>> {
    let state = match kind {
        Some(Activity::Unrecorded) => return None,
        Some(Activity::OffCpu(State::Throttled) | Activity::Queued) => State::Runnable,
        Some(Activity::OffCpu(state)) => state,
        Some(Activity::Parked) => State::Blocked(Cause::Preempted),
        _ => State::Running,
    };
    Some(discriminant(&state))
}

impl Chief {
    /// The longest kind within the longest of the three states. Time that was not recorded is chief only if there is no other.
    pub fn of(recording: &Recording, tree: &Tree, root: NodeId) -> Option<Self> {
        let kind_at = |id: NodeId| kind_of(tree.nodes[id].frame.map(|frame| recording.symbols.frame(frame)));
        let own = |id: NodeId| tree.nodes[id].own + tree.nodes[id].pruned;
        let nodes = Vec::from_iter(tree.walk(root).map(|(id, _)| (id, kind_at(id))));
        let mut kinds = Vec::<(Kind, u64)>::new();
        for &(id, kind) in nodes.iter().filter(|&&(id, _)| own(id) > 0) {
            match kinds.iter_mut().find(|known| known.0 == kind) {
                Some(known) => known.1 += own(id),
                None => kinds.push((kind, own(id))),
            }
        }
        let in_state = |kind| kinds.iter().filter(|it| state_of(it.0) == state_of(kind)).map(|it| it.1).sum::<u64>();
        let &(kind, time) =
            kinds.iter().max_by_key(|&&(kind, time)| (state_of(kind).is_some(), in_state(kind), time))?;

        let mut weights = FxHashMap::<NodeId, u64>::default();
        for &(id, its_kind) in nodes.iter().rev() {
            let below: u64 = tree.nodes[id].children.iter().map(|child| weights[child]).sum();
            weights.insert(id, below + if its_kind == kind { own(id) } else { 0 });
        }
        let most = |&parent: &NodeId| tree.nodes[parent].children.iter().copied().find(|id| weights[id] * 2 > time);
        let path = Vec::from_iter(std::iter::successors(Some(root), most).skip(1));
        let own_samples = |id: NodeId| {
            tree.nodes[id].children.iter().fold(tree.nodes[id].samples, |own, &it| own - tree.nodes[it].samples)
        };
        let samples = nodes.iter().filter(|node| node.1 == kind).map(|node| own_samples(node.0)).sum();
        Some(Self {
            kind,
            time,
            share: time as f64 / tree.nodes[root].total as f64,
            is_estimate: samples > 0 || matches!(kind, Some(Activity::Parked | Activity::Queued)),
            samples,
            is_whole: path.last().is_none_or(|end| weights[end] * 10 >= time * 9),
            path,
        })
    }

    /// The functions of the path, outermost first.
    pub fn functions(&self, recording: &Recording, tree: &Tree) -> Vec<Frame> {
        let frames = self.path.iter().filter_map(|&id| Some(recording.symbols.frame(tree.nodes[id].frame?)));
        frames.filter(|frame| frame.activity().is_none()).collect()
    }

    /// Such as `blocked in futex (20.1 ms, 99%) in lock < update`.
    pub fn phrase(&self, place: &[String]) -> String {
        let (mark, percent) = (if self.is_estimate { "~" } else { "" }, (self.share * 100.0).round());
        let few = if (1..FEW_SAMPLES).contains(&self.samples) {
            format!(", from {}", count(self.samples, "sample"))
        } else {
            String::new()
        };
        let text = format!("{} ({mark}{}, {percent}%{few})", describe(self.kind), duration(self.time));
        match place {
            [] => text,
            _ => format!("{text} {}in {}", if self.is_whole { "" } else { "mostly " }, chain(place)),
        }
    }
}

pub fn chain(place: &[String]) -> String {
    Vec::from_iter(place.iter().map(|name| brief(name))).join(" < ")
}

/// A few names for a stack, innermost first. Left out are frames with no name, all but the outermost of the runtime's at
/// its inner end, and methods whose names begin with their callee's.
pub fn place(recording: &Recording, functions: &[Frame]) -> Vec<String> {
    let has_names = !functions.iter().all(Frame::is_unnamed);
    let named = Vec::from_iter(functions.iter().rev().filter(|frame| !has_names || !frame.is_unnamed()));
    let inner = named.iter().take_while(|frame| is_runtime(recording, frame)).count();
    let skipped = if inner == named.len() { 0 } else { inner.saturating_sub(1) };
    let mut names = Vec::from_iter(named[skipped..].iter().map(ToString::to_string));
    names.dedup_by(|caller, callee| caller.contains("::") && own_name(caller).starts_with(own_name(callee)));
    if has_names && functions.last().is_some_and(|frame| frame.is_unnamed() && !is_runtime(recording, frame)) {
        names.insert(0, "[unnamed]".into());
    }
    names.truncate(PLACE_FRAMES);
    names
}

/// Without its scope.
fn own_name(name: &str) -> &str {
    name.rsplit("::").next().unwrap_or(name)
}

pub fn is_runtime(recording: &Recording, frame: &Frame) -> bool {
    let Frame::Function { name, module, .. } = frame else { return false };
    let file = module.map_or("", |module| file_name(&recording.manifest.modules[module].path));
    RUNTIME_MODULES.iter().any(|start| file.starts_with(start)) || RUNTIME_NAMES.iter().any(|it| name.starts_with(it))
}

pub fn describe(kind: Kind) -> String {
    match kind {
        None => "computing".into(),
        Some(Activity::Kernel) => "in the kernel".into(),
        Some(Activity::PageFaults) => "taking page faults".into(),
        Some(Activity::OurProbe) => "in ptagent's probes".into(),
        Some(Activity::OtherProbe) => "in another tracer's probes".into(),
        Some(activity) => Frame::Activity(activity).to_string().trim_matches(['[', ']']).to_owned(),
    }
}

/// The `kind` of JSON.
pub fn keyword(kind: Kind) -> &'static str {
    match kind {
        None | Some(Activity::Filtered) => "code",
        Some(Activity::Kernel | Activity::Syscall(_)) => "kernel",
        Some(Activity::PageFaults | Activity::OffCpu(State::Blocked(Cause::PageFault))) => "page_faults",
        Some(Activity::OffCpu(State::Blocked(_)) | Activity::Parked) => "blocked",
        Some(Activity::OffCpu(State::Runnable) | Activity::Queued) => "competition",
        Some(Activity::OffCpu(State::Throttled)) => "throttled",
        Some(Activity::OurProbe | Activity::OtherProbe) => "probes",
        Some(_) => "unknown",
    }
}
