//! Machine code: where instructions provably start, and which of them to probe.

mod callers;
mod entry;
mod exits;
mod flow;
mod instruction;
mod returning;
mod spills;
mod table;
mod walk;

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::elf::Image;

pub(crate) use callers::Callee;
pub use callers::Caller;
pub(crate) use entry::{Entry, Reads};
pub(crate) use exits::Guard;
pub(crate) use flow::Flow;
pub(crate) use instruction::{Probing, probing};

/// What has been worked out about an image's code.
#[derive(Default)]
struct Cache {
    /// The functions that were last asked about, by their starts.
    flows: Mutex<FxHashMap<u64, Arc<Flow>>>,
    /// By a function's start and how many calls deep it was followed.
    returning: Mutex<FxHashMap<(u64, u8), bool>>,
}

impl Image {
    fn cache(&self) -> &Cache {
        self.code_annex.get_or_init(Cache::default)
    }
}
