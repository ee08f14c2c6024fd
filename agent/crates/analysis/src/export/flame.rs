//! Folded stacks, and the flame graph drawn from them. Widths are wall time, so waits show too.

use std::io::Write;

use inferno::flamegraph::{self, Options};

use super::part::Part;
use crate::Error;
use crate::recording::Recording;
use crate::text::printable;
use crate::tree::Tree;

/// A frame narrower than this share of the whole is not drawn.
const NARROWEST: u64 = 20_000;

pub fn folded(part: &Part, mut out: impl Write) -> Result<(), Error> {
    fold(part.recording, &part.tree()?, 0, &mut out)
}

pub fn graph(part: &Part, out: impl Write) -> Result<(), Error> {
    let (recording, tree) = (part.recording, part.tree()?);
    let whole: u64 = tree.roots.iter().map(|&root| tree.nodes[root].total).sum();
    let mut stacks = Vec::new();
    fold(recording, &tree, whole / NARROWEST, &mut stacks)?;
    if stacks.is_empty() {
        return Err(Error::Empty);
    }
    let mut options = Options::default();
    options.title = printable(recording.trigger.as_ref().map_or("ptagent", |trigger| &trigger.hit.trigger)).into();
    options.subtitle = recording.manifest.pt.is_none().then(|| "estimated from samples".to_owned());
    options.count_name = "ns".to_owned();
    options.deterministic = true;
    Ok(flamegraph::from_reader(&mut options, &stacks[..], out)?)
}

/// A node with less than `least` time is counted to its parent.
fn fold(recording: &Recording, tree: &Tree, least: u64, out: &mut impl Write) -> Result<(), Error> {
    for (thread, &root) in recording.threads.iter().zip(&tree.roots) {
        let mut stack = String::new();
        // The length of `stack` at each depth.
        let mut ends = vec![0];
        for (id, depth) in tree.walk(root).filter(|&(id, _)| tree.nodes[id].total >= least) {
            let node = &tree.nodes[id];
            ends.truncate(depth + 1);
            stack.truncate(ends[depth]);
            let name = node.frame.map_or_else(|| thread.title(), |frame| recording.symbols.frame(frame).to_string());
            stack += if depth == 0 { "" } else { ";" };
            stack += &printable(&name).replace(';', ":");
            stack += if tree.trigger == Some(id) { " [slow]" } else { "" };
            // Readers take a number that ends a name for a count.
            stack += if stack.rsplit(' ').next().is_some_and(|last| last.parse::<f64>().is_ok()) { "_" } else { "" };
            ends.push(stack.len());
            let shown = node.children.iter().map(|&child| tree.nodes[child].total).filter(|&total| total >= least);
            match node.total - shown.sum::<u64>() {
                0 => {}
                time => writeln!(out, "{stack} {time}")?,
            }
        }
    }
    Ok(())
}
