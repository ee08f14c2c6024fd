//! Sites that are one instruction: USDT probes, addresses and source lines.

use std::collections::BTreeSet;

use ptagent_common::probe::{ALWAYS, Probe, role};
use ptagent_common::rule::flag;

use super::values::FunctionValues;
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

    pub(super) fn address(&self, address: u64) -> Result<Found, Fault> {
        if self.image.code(address).is_none() {
            return Ok(Found::default());
        }
        if self.image.flow_through(address).is_none() {
            let message = format!("no instruction can be proved to start at {address:#x}");
            return Err(self.fault(message, "give the start of one, as `objdump -d` shows it"));
        }
        self.gather(vec![(self.within(&format!("{address:#x}"), address), address)], false, |_, address| {
            self.in_function(address)
        })
    }

    pub(super) fn lines(&self, file: &str, line: u64) -> Result<Found, Fault> {
        let image = self.image;
        let addresses = image.dwarf().map(|dwarf| dwarf.line_addresses(file, line)).unwrap_or_default();
        let reached = addresses.into_iter().filter_map(|address| match image.flow_through(address) {
            Some(flow) => Some(flow.first_allowed(image, address).unwrap_or(address)),
            // The compiler's word that a statement starts here is proof enough, unless nothing can reach it.
            None => image.flow(image.extent_around(address)?.start)?.incomplete.then_some(address),
        });
        let named = reached
            .collect::<BTreeSet<_>>()
            .into_iter()
            .map(|address| (self.within(&format!("{file}:{line}"), address), address));
        self.gather(named.collect(), false, |_, address| self.in_function(address))
    }

    fn within(&self, site: &str, address: u64) -> String {
        self.image.function_name(address).map_or(site.to_owned(), |function| format!("{site} in {function}"))
    }

    fn in_function(&self, address: u64) -> Result<Placement, Fault> {
        let image = self.image;
        let is_start =
            image.extent_around(address).is_some_and(|part| part.start == address) && image.is_called_part(address);
        let raw = image.symbol_around(address).map(|symbol| symbol.text()).unwrap_or_default();
        let values = FunctionValues::new(image, address, is_start.then(|| image.name(address, &raw)));
        let mut placement = self.point(address, &values)?;
        placement.notes.extend(values.note());
        placement.compiled.rule.flags |= if image.is_go(address) { flag::GO } else { 0 };
        Ok(placement)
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
