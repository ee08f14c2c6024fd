//! What a process had at an address, at a time.

use ptagent_snapshot::{Manifest, Mapping};
use rustc_hash::FxHashMap;

/// A position in a module, which is the same wherever the module is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// An index into the manifest's modules.
    pub module: usize,
    pub offset: u64,
}

#[derive(Clone, Copy, Default)]
pub struct AddressSpace<'a> {
    mappings: &'a [Mapping],
}

impl<'a> AddressSpace<'a> {
    /// The address space of each process.
    pub fn all(manifest: &'a Manifest) -> FxHashMap<u32, Self> {
        manifest.processes.iter().map(|process| (process.pid, Self { mappings: &process.mappings })).collect()
    }

    pub fn place(&self, address: u64, time: u64) -> Option<Place> {
        let place =
            |mapping: &Mapping| Some(Place { module: mapping.module, offset: mapping.offset_of(address, time)? });
        self.mappings.iter().rev().find_map(place)
    }
}
