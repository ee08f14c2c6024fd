//! Builds the call tree in bounded memory.

use rustc_hash::FxHashMap;

use super::{Functions, Node, NodeId, Tree};
use crate::recording::{Recording, ThreadId};
use crate::symbols::FrameId;
use crate::timeline::{Basis, Sink, Span};

/// When the tree has grown by this many nodes, its lightest are merged into their parents.
const MAX_NODES: usize = 300_000;

#[derive(Clone, Copy)]
struct Open {
    node: NodeId,
    since: u64,
    site: u64,
    is_sampled: bool,
}

#[derive(Default)]
struct Cursor {
    open: Vec<Open>,
    /// The time of the first event, and of the latest.
    first: Option<u64>,
    now: u64,
}

pub struct TreeBuilder<'a> {
    recording: &'a Recording<'a>,
    tree: Tree,
    children: FxHashMap<(u32, FrameId), u32>,
    cursors: Vec<Cursor>,
    growth: usize,
    /// The number of nodes at which to prune.
    limit: usize,
}

impl<'a> TreeBuilder<'a> {
    pub fn new(recording: &'a Recording<'a>) -> Self {
        Self::with_growth(recording, MAX_NODES)
    }

    pub fn with_growth(recording: &'a Recording<'a>, growth: usize) -> Self {
        let threads = recording.threads.len();
        let (nodes, pruned) = (vec![Node::default(); threads], vec![Functions::default(); threads]);
        Self {
            recording,
            tree: Tree { nodes, roots: (0..threads).collect(), trigger: None, pruned },
            children: FxHashMap::default(),
            cursors: (0..threads).map(|_| Cursor::default()).collect(),
            growth,
            limit: threads + growth,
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

    /// Keeps the heaviest quarter of the nodes, and those still needed. The totals of functions stay exact.
    #[cold]
    fn prune(&mut self) {
        let Self { tree, recording, cursors, .. } = self;
        let order = tree.upwards();
        for &id in &order {
            let node = &tree.nodes[id];
            tree.nodes[id].total =
                node.children.iter().fold(node.own + node.pruned, |sum, &child| sum + tree.nodes[child].total);
        }
        let mut totals: Vec<_> = tree.nodes.iter().map(|node| node.total).collect();
        let index = totals.len() * 3 / 4;
        let least = *totals.select_nth_unstable(index).1;
        let is_lost = |node: &Node| node.frame.is_some_and(|frame| recording.symbols.frame(frame).is_lost());
        let mut kept: Vec<_> =
            tree.nodes.iter().map(|node| node.total > least || node.estimated > 0 || is_lost(node)).collect();
        let open = cursors.iter().flat_map(|cursor| &cursor.open).map(|open| open.node);
        open.chain(tree.trigger).chain(tree.roots.iter().copied()).for_each(|node| kept[node] = true);
        for &id in &order {
            kept[id] |= tree.nodes[id].children.iter().any(|&child| kept[child]);
        }
        for thread in 0..tree.roots.len() {
            let mut pruned = std::mem::take(&mut tree.pruned[thread]);
            tree.tally(recording, tree.roots[thread], |node| !kept[node], &mut pruned);
            tree.pruned[thread] = pruned;
        }

        let new_ids: Vec<_> =
            kept.iter().scan(0, |next, &kept| Some(std::mem::replace(next, *next + usize::from(kept)))).collect();
        self.children.clear();
        for id in (0..kept.len()).filter(|&id| kept[id]) {
            for child in std::mem::take(&mut tree.nodes[id].children) {
                if !kept[child] {
                    tree.nodes[id].pruned += tree.nodes[child].total;
                    continue;
                }
                tree.nodes[id].children.push(new_ids[child]);
                let frame = tree.nodes[child].frame.filter(|_| tree.trigger != Some(child));
                self.children.extend(frame.map(|frame| ((new_ids[id] as u32, frame), new_ids[child] as u32)));
            }
        }
        let mut kept = kept.into_iter();
        tree.nodes.retain(|_| kept.next() == Some(true));
        let open = cursors.iter_mut().flat_map(|cursor| &mut cursor.open).map(|open| &mut open.node);
        open.chain(&mut tree.trigger).chain(&mut tree.roots).for_each(|node| *node = new_ids[*node]);
        self.limit = tree.nodes.len() + self.growth.max(tree.nodes.len());
    }

    pub fn finish(self) -> Tree {
        let mut tree = self.tree;
        for id in tree.upwards() {
            let mut node = std::mem::take(&mut tree.nodes[id]);
            node.total = node.own + node.pruned;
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
        if self.tree.nodes.len() >= self.limit {
            self.prune();
        }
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
        self.cursors[thread].open.push(Open {
            node,
            since: time,
            site: span.site,
            is_sampled: span.basis == Basis::Sampled,
        });
    }

    #[inline]
    fn leave(&mut self, thread: ThreadId, time: u64) {
        self.advance(thread, time);
        let Some(Open { node, since, site, is_sampled }) = self.cursors[thread].open.pop() else { return };
        let node = &mut self.tree.nodes[node];
        node.unbounded += if is_sampled { time - since } else { 0 };
        if time - since >= node.longest {
            (node.longest, node.site) = (time - since, (site, since));
        }
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        let Tree { nodes, roots, pruned, .. } = &mut self.tree;
        // Its pruned calls now lie within it, and are in its total that way.
        pruned[thread].entry(frame).or_default().total = 0;
        let root = roots[thread];
        let node = match nodes[root].children[..] {
            [only] if nodes[only].frame == Some(frame) && nodes[root].pruned == 0 => only,
            _ => {
                nodes[root].frame = Some(frame);
                roots[thread] = nodes.len();
                self.children.insert((nodes.len() as u32, frame), root as u32);
                nodes.push(Node { children: vec![root], ..Node::default() });
                root
            }
        };
        let cursor = &mut self.cursors[thread];
        cursor.open.push(Open { node, since: cursor.first.unwrap_or(cursor.now), site: 0, is_sampled: false });
    }

    fn estimate(&mut self, thread: ThreadId, duration: u64, samples: u32) {
        if let Some(top) = self.cursors[thread].open.last() {
            self.tree.nodes[top.node].estimated += duration;
            self.tree.nodes[top.node].samples += u64::from(samples);
        }
    }
}
