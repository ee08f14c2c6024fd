//! The call tree: a timeline's spans, merged by their path from the thread's root.

mod build;

pub use build::TreeBuilder;
use rustc_hash::FxHashMap;

use crate::recording::Recording;
use crate::symbols::{Frame, FrameId};

/// An index into a [`Tree`]'s nodes.
pub type NodeId = usize;

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// A thread's root has none.
    pub frame: Option<FrameId>,
    /// Heaviest first.
    pub children: Vec<NodeId>,
    /// Time in no child.
    pub own: u64,
    /// Time in children that were too light to keep.
    pub pruned: u64,
    pub total: u64,
    /// The part of `total` that is an estimate, and the CPU samples behind it.
    pub estimated: u64,
    pub samples: u64,
    /// The time of its spans whose own bounds are estimates.
    pub unbounded: u64,
    /// How many of its spans were traced or measured from their start.
    pub calls: u64,
    /// From where and when its longest span was called.
    pub site: (u64, u64),
    longest: u64,
}

/// A function that calls itself stays one node. Lost time hangs from the trigger or the root, never from a function.
#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    /// The root of each thread.
    pub roots: Vec<NodeId>,
    pub trigger: Option<NodeId>,
    /// For each thread, what its pruned nodes add to the totals of functions.
    pruned: Vec<Functions>,
}

/// A function's figures over a whole recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub calls: u64,
    /// With its callees. Under recursion only the outermost call counts.
    pub total: u64,
    /// Without its callees, but with what was inlined into it, and its own waits and system calls.
    pub own: u64,
}

pub type Functions = FxHashMap<FrameId, Totals>;

impl Tree {
    /// A node and its descendants, parents first, each with its depth.
    pub fn walk(&self, root: NodeId) -> impl Iterator<Item = (NodeId, usize)> {
        let mut pending = vec![(root, 0)];
        std::iter::from_fn(move || {
            let (node, depth) = pending.pop()?;
            pending.extend(self.nodes[node].children.iter().rev().map(|&child| (child, depth + 1)));
            Some((node, depth))
        })
    }

    /// The totals of each function that was not inlined.
    pub fn functions(&self, recording: &Recording) -> Functions {
        let mut functions = Functions::default();
        for (&root, pruned) in self.roots.iter().zip(&self.pruned) {
            self.tally(recording, root, |_| true, &mut functions);
            for (&frame, part) in pruned {
                let sum = functions.entry(frame).or_default();
                *sum = Totals { calls: sum.calls + part.calls, total: sum.total + part.total, own: sum.own + part.own };
            }
        }
        functions
    }

    /// Adds the nodes below `root` that are `counted` to the totals of their functions.
    fn tally(&self, recording: &Recording, root: NodeId, counted: impl Fn(NodeId) -> bool, totals: &mut Functions) {
        // The functions on the current path, each with its node and depth, and the time charged before it was entered.
        let mut path: Vec<(FrameId, NodeId, usize, u64)> = Vec::new();
        let mut active = FxHashMap::<FrameId, u32>::default();
        let mut charged = 0;
        for (id, depth) in self.walk(root).chain([(root, 0)]) {
            while let Some((frame, id, _, before)) = path.pop_if(|open| open.2 >= depth) {
                if *active.entry(frame).and_modify(|open| *open -= 1).or_default() == 0 && counted(id) {
                    totals.entry(frame).or_default().total += charged - before;
                }
            }
            let node = &self.nodes[id];
            let Some(frame) = node.frame else { continue };
            match recording.symbols.frame(frame) {
                lost if lost.is_lost() => continue,
                Frame::Function { inlined: false, .. } => {
                    path.push((frame, id, depth, charged));
                    *active.entry(frame).or_default() += 1;
                    totals.entry(frame).or_default().calls += if counted(id) { node.calls } else { 0 };
                }
                _ => {}
            }
            charged += node.own + node.pruned;
            if let Some(&(innermost, ..)) = path.last().filter(|_| counted(id)) {
                totals.entry(innermost).or_default().own += node.own;
            }
        }
    }

    /// Every node, children first.
    fn upwards(&self) -> Vec<NodeId> {
        let mut order: Vec<_> = self.roots.iter().flat_map(|&root| self.walk(root)).map(|(node, _)| node).collect();
        order.reverse();
        order
    }
}
