//! Sites that are one instruction: USDT probes, addresses and source lines.

use ptagent_common::probe::{ALWAYS, Probe, role};

use super::{Found, Placement, Placer};
use crate::code::{Probing, probing};
use crate::compile::{Values, compile};
use crate::diagnostic::Fault;
use crate::glob::Glob;
use crate::syntax::Source;

impl Placer<'_> {
    pub(super) fn usdt(&self, provider: &Glob, name: &Glob) -> Result<Found, Fault> {
        let mut notes = self.image.usdt_notes();
        notes.retain(|note| {
            provider.matches(&note.provider)
                && (name.matches(&note.name) || name.matches(&note.name.replace("__", "-")))
        });
        // Functions that a linker folds into one keep a note each.
        notes.sort_by_key(|note| note.address);
        notes.dedup_by_key(|note| note.address);
        let named = notes.into_iter().map(|note| (format!("usdt:{}:{}", note.provider, note.name), note));
        self.gather(named.collect(), provider.is_wild() || name.is_wild(), |_, note| {
            let damaged = |what| self.fault(format!("its note is damaged: {what}"), "rebuild the program");
            if !self.image.is_nop(note.address) {
                return Err(damaged("it does not point at a `nop`"));
            }
            let semaphore = note
                .semaphore
                .map(|at| self.image.offset_of(at).ok_or_else(|| damaged("its semaphore is not in the file")));
            let mut placement = self.point(note.address, &|source| match source {
                Source::Arg(index) => note.argument(index, self.image),
                _ => unreachable!("the parser refuses `ret` at a point"),
            })?;
            placement.probes[0].semaphore = semaphore.transpose()?;
            Ok(placement)
        })
    }

    pub(super) fn address(&self, _address: u64) -> Result<Found, Fault> {
        Err(self.fault("addresses cannot be probed", "name a function"))
    }
    pub(super) fn lines(&self, _file: &str, _line: u64) -> Result<Found, Fault> {
        Err(self.fault("lines cannot be probed", "name a function"))
    }

    fn point(&self, address: u64, values: &dyn Values) -> Result<Placement, Fault> {
        if probing(self.image, address) == Probing::Refused {
            return Err(self.fault("the kernel cannot probe this instruction", "choose one near it"));
        }
        let mut notes = Vec::new();
        let compiled = compile(self.trigger, self.event, values, &mut notes)?;
        let probes = vec![self.site(address, Probe { roles: role::ENTRY, condition: ALWAYS, rule: 0, depth: 0 })];
        Ok(Placement { offset: self.offset(address), compiled, probes, notes, ..Placement::default() })
    }
}
