//! Machine code: where instructions provably start, and which of them to probe.

mod callers;
mod entry;
mod exits;
mod flow;
mod instruction;
mod returning;
mod table;
mod walk;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

pub(crate) use callers::Callee;
pub(crate) use entry::{Entry, Reads};
pub(crate) use exits::Guard;
pub(crate) use flow::Flow;
pub(crate) use instruction::{Probing, probing};

/// What has been worked out about an image's code.
#[derive(Default)]
pub(crate) struct Cache {
    /// The functions that were last asked about, by their starts.
    flows: Mutex<FxHashMap<u64, Arc<Flow>>>,
    /// By a function's start and how many calls deep it was followed.
    returning: Mutex<FxHashMap<(u64, u8), bool>>,
}

/// A cache is whole between any two statements, so one that a panic interrupted is still good.
fn lock<T>(cache: &Mutex<T>) -> MutexGuard<'_, T> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}
