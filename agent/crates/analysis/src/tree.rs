//! The call tree: a timeline's spans, merged by their path from the thread's root.

use rustc_hash::FxHashMap;

use crate::recording::{Recording, ThreadId};
use crate::symbols::{Frame, FrameId};
use crate::timeline::{Basis, Sink, Span};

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
    pub total: u64,
    /// The part of `total` that is an estimate, and the CPU samples behind it.
    pub estimated: u64,
    pub samples: u64,
    /// How many of its spans were traced or measured from their start.
    pub calls: u64,
    /// From where and when its longest span was called.
    pub site: (u64, u64),
    longest: u64,
}

#[derive(Clone, Copy)]
struct Open {
    node: NodeId,
    since: u64,
    site: u64,
}

#[derive(Default)]
struct Cursor {
    open: Vec<Open>,
    /// The time of the first event, and of the latest.
    first: Option<u64>,
    now: u64,
}

/// A function that calls itself stays one node. Lost time hangs from the trigger or the root, never from a function.
pub struct Tree {
    pub nodes: Vec<Node>,
    /// The root of each thread.
    pub roots: Vec<NodeId>,
    pub trigger: Option<NodeId>,
}

pub struct TreeBuilder<'a> {
    recording: &'a Recording<'a>,
    tree: Tree,
    children: FxHashMap<(u32, FrameId), u32>,
    cursors: Vec<Cursor>,
}

impl<'a> TreeBuilder<'a> {
    pub fn new(recording: &'a Recording<'a>) -> Self {
        let threads = recording.threads.len();
        Self {
            recording,
            tree: Tree { nodes: vec![Node::default(); threads], roots: (0..threads).collect(), trigger: None },
            children: FxHashMap::default(),
            cursors: (0..threads).map(|_| Cursor::default()).collect(),
        }
    }

    /// Charges the time since the thread's last event to its innermost span, and returns that.
    #[inline]
    fn advance(&mut self, thread: ThreadId, time: u64) -> Option<NodeId> {
        let cursor = &mut self.cursors[thread];
        let elapsed = time - std::mem::replace(&mut cursor.now, time);
        let top = cursor.open.last()?.node;
        self.tree.nodes[top].own += elapsed;
        Some(top)
    }

    #[cold]
    fn add(&mut self, parent: NodeId, frame: FrameId) -> NodeId {
        let nodes = &mut self.tree.nodes;
        let id = nodes.len();
        nodes.push(Node { frame: Some(frame), ..Node::default() });
        nodes[parent].children.push(id);
        id
    }

    #[inline]
    fn child(&mut self, parent: NodeId, frame: FrameId) -> NodeId {
        if self.tree.nodes[parent].frame == Some(frame) {
            return parent;
        }
        if let Some(&child) = self.children.get(&(parent as u32, frame)) {
            return child as NodeId;
        }
        let child = self.add(parent, frame);
        self.children.insert((parent as u32, frame), child as u32);
        child
    }

    pub fn finish(self) -> Tree {
        let mut tree = self.tree;
        let order: Vec<_> = tree.roots.iter().flat_map(|&root| tree.walk(root)).map(|(node, _)| node).collect();
        for id in order.into_iter().rev() {
            let mut node = std::mem::take(&mut tree.nodes[id]);
            node.total = node.own;
            for child in node.children.iter().map(|&child| &tree.nodes[child]) {
                node.total += child.total;
                node.estimated += child.estimated;
                node.samples += child.samples;
            }
            node.children.sort_by_key(|&child| std::cmp::Reverse(tree.nodes[child].total));
            tree.nodes[id] = node;
        }
        tree
    }
}

impl Sink for TreeBuilder<'_> {
    #[inline]
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        let parent = self.advance(thread, time).unwrap_or_else(|| {
            self.cursors[thread].first.get_or_insert(time);
            self.tree.roots[thread]
        });
        let node = match span.basis {
            Basis::Trigger => {
                let node = self.add(parent, span.frame);
                *self.tree.trigger.insert(node)
            }
            Basis::Measured if self.recording.symbols.frame(span.frame).is_lost() => {
                let is_open = |&node: &NodeId| self.cursors[thread].open.iter().any(|open| open.node == node);
                self.child(self.tree.trigger.filter(is_open).unwrap_or(self.tree.roots[thread]), span.frame)
            }
            _ => self.child(parent, span.frame),
        };
        self.tree.nodes[node].calls +=
            u64::from(matches!(span.basis, Basis::Called | Basis::Measured | Basis::Trigger));
        self.cursors[thread].open.push(Open { node, since: time, site: span.site });
    }

    #[inline]
    fn leave(&mut self, thread: ThreadId, time: u64) {
        self.advance(thread, time);
        let Some(Open { node, since, site }) = self.cursors[thread].open.pop() else { return };
        let node = &mut self.tree.nodes[node];
        if time - since >= node.longest {
            (node.longest, node.site) = (time - since, (site, since));
        }
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        let Tree { nodes, roots, .. } = &mut self.tree;
        let root = roots[thread];
        let node = match nodes[root].children[..] {
            [only] if nodes[only].frame == Some(frame) => only,
            _ => {
                nodes[root].frame = Some(frame);
                roots[thread] = nodes.len();
                self.children.insert((nodes.len() as u32, frame), root as u32);
                nodes.push(Node { children: vec![root], ..Node::default() });
                root
            }
        };
        let cursor = &mut self.cursors[thread];
        cursor.open.push(Open { node, since: cursor.first.unwrap_or(cursor.now), site: 0 });
    }

    fn estimate(&mut self, thread: ThreadId, duration: u64, samples: u32) {
        if let Some(top) = self.cursors[thread].open.last() {
            self.tree.nodes[top.node].estimated += duration;
            self.tree.nodes[top.node].samples += u64::from(samples);
        }
    }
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
    pub fn functions(&self, recording: &Recording) -> FxHashMap<FrameId, Totals> {
        let mut totals = FxHashMap::<FrameId, Totals>::default();
        // The functions on the current path, each with its depth and the time charged before it was entered.
        let mut path: Vec<(usize, FrameId, u64)> = Vec::new();
        let mut active = FxHashMap::<FrameId, u32>::default();
        let mut charged = 0;
        let nodes = self.roots.iter().flat_map(|&root| self.walk(root)).map(|(id, depth)| (&self.nodes[id], depth));
        for (node, depth) in nodes.chain([(&Node::default(), 0)]) {
            while let Some((_, frame, before)) = path.pop_if(|open| open.0 >= depth) {
                if *active.entry(frame).and_modify(|open| *open -= 1).or_default() == 0 {
                    totals.entry(frame).or_default().total += charged - before;
                }
            }
            let Some(id) = node.frame else { continue };
            match recording.symbols.frame(id) {
                frame if frame.is_lost() => continue,
                Frame::Function { inlined: false, .. } => {
                    path.push((depth, id, charged));
                    *active.entry(id).or_default() += 1;
                    totals.entry(id).or_default().calls += node.calls;
                }
                _ => {}
            }
            charged += node.own;
            if let Some(&(_, innermost, _)) = path.last() {
                totals.entry(innermost).or_default().own += node.own;
            }
        }
        totals
    }
}
