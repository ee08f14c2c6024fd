//! The buffers of one CPU or thread.

use std::collections::BTreeMap;

use bytes::Bytes;
use ptagent_pt::{Config, Decoder, Run};
use ptagent_snapshot::{Blobs, BufferOwner, Pt, PtBuffer};

use crate::Error;

pub struct Lane {
    pub owner: BufferOwner,
    /// Oldest first, each with whether trace was lost before it.
    buffers: Vec<(Bytes, bool)>,
}

impl Lane {
    pub fn all(pt: &Pt, blobs: &Blobs) -> Result<Vec<Self>, Error> {
        let mut lanes = BTreeMap::new();
        for &PtBuffer { owner, trace, wrapped } in &pt.buffers {
            let key = match owner {
                BufferOwner::Cpu(cpu) => (0, cpu),
                BufferOwner::Thread(tid) => (1, tid),
            };
            let lane = lanes.entry(key).or_insert(Self { owner, buffers: Vec::new() });
            lane.buffers.push((blobs.bytes(trace)?, wrapped));
        }
        Ok(lanes.into_values().collect())
    }

    pub fn cpu(&self) -> Option<u32> {
        if let BufferOwner::Cpu(cpu) = self.owner { Some(cpu) } else { None }
    }

    /// Whether its oldest trace was overwritten.
    pub fn is_wrapped(&self) -> bool {
        self.buffers.first().is_some_and(|&(_, wrapped)| wrapped)
    }

    /// Its buffers, in runs within which no trace was lost.
    pub fn streams(&self) -> impl Iterator<Item = Vec<&[u8]>> {
        let runs = self.buffers.chunk_by(|_, &(_, wrapped)| !wrapped);
        runs.map(|run| run.iter().map(|(bytes, _)| &**bytes).collect())
    }

    pub fn reader<'t>(&'t self, config: &'t Config) -> Reader<'t> {
        Reader { config, rest: &self.buffers, len: 0, decoder: Decoder::new(config, &[]) }
    }
}

/// Decodes a lane's buffers one after another.
pub struct Reader<'t> {
    config: &'t Config,
    rest: &'t [(Bytes, bool)],
    /// Of the buffer that the decoder is in.
    len: usize,
    pub decoder: Decoder<'t>,
}

impl Reader<'_> {
    pub fn next_run(&mut self) -> Option<Run> {
        loop {
            if let Some(run) = self.decoder.next_run() {
                return Some(run);
            }
            let (buffer, _) = self.rest.split_off_first()?;
            (self.len, self.decoder) = (buffer.len(), Decoder::new(self.config, buffer));
        }
    }

    pub fn bytes_left(&self) -> usize {
        self.len.saturating_sub(self.decoder.offset()) + self.rest.iter().map(|(buffer, _)| buffer.len()).sum::<usize>()
    }
}
