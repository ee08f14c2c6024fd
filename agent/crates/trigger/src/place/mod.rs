//! From an event and an image to probes and their rules.

mod function;
mod missing;
mod module;
mod notes;
mod point;
mod values;

use ptagent_common::MAX_RULES;
use ptagent_common::probe::Probe;

use crate::code::{Callee, Caller, Probing, probing};
use crate::compile::Compiled;
use crate::diagnostic::{Diagnostic, Fault, printable};
use crate::elf::{Image, Slot};
use crate::syntax::{Site, Trigger};

/// One function or one point, with its rule.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// For people, with control characters escaped.
    pub name: String,
    /// Of the function's start or of the point, in the file.
    pub offset: u64,
    pub compiled: Compiled,
    /// Sorted by offset, and one for each.
    pub probes: Vec<ProbeSite>,
    /// The file offsets of the function's own `ret`s.
    pub returns: Vec<u64>,
    /// Why it must not be timed lazily.
    pub lazy_obstacle: Option<String>,
    /// If its rule has the flag `JUMPS`, its direct callers in this image.
    pub callers: Vec<Caller>,
    /// What the user should be told.
    pub notes: Vec<String>,
    /// The raw names by which other code can call it.
    pub symbols: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeSite {
    pub offset: u64,
    /// The file offset of a USDT probe's counter.
    pub semaphore: Option<u64>,
    /// `rule` is left 0.
    pub probe: Probe,
    /// The kernel emulates the instruction, where it would otherwise single-step it.
    pub emulated: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Found {
    pub placements: Vec<Placement>,
    /// What matched and cannot be probed, each as `name: why`.
    pub skipped: Vec<String>,
}

/// A function whose implementation is chosen when the program is loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ifunc {
    /// The raw name, for [`Image::import_slots`] in other images.
    pub symbol: String,
    /// The file offset of the function that chooses.
    pub resolver: u64,
    /// Virtual addresses in this image at which the loader stores the choice. Those that it fills at once come first.
    pub slots: Vec<u64>,
}

/// One event, being placed in one image.
struct Placer<'a> {
    trigger: &'a Trigger,
    event: usize,
    image: &'a Image,
}

impl Trigger {
    /// The probes for an event in one image: none if the image lacks the site. `ifunc` gives the file offset of the
    /// implementation that the process uses.
    ///
    /// What a wildcard matches and cannot be probed is skipped. Under any other name it is an error.
    pub fn place(
        &self,
        event: usize,
        image: &Image,
        ifunc: &dyn Fn(&Ifunc) -> Option<u64>,
    ) -> Result<Found, Diagnostic> {
        let placer = Placer { trigger: self, event, image };
        match &self.events[event].site {
            Site::Function { name, quoted } => placer.functions(name, *quoted, ifunc),
            Site::Line { file, line } => placer.lines(file, *line),
            Site::Address(address) => placer.address(*address),
            Site::Usdt { provider, name } => placer.usdt(provider, name),
            Site::Syscalls { .. } | Site::Signals(_) => Ok(Found::default()),
        }
        .map_err(|fault| fault.in_text(&self.text))
    }
}

impl Image {
    /// The call in this image that returns to `return_offset`, if that is provably an instruction after a call and can
    /// be probed. `same_image` says whether `callee` was placed in this image.
    pub fn caller(&self, return_offset: u64, callee: &Placement, same_image: bool) -> Option<Caller> {
        self.call_before(self.address_of(return_offset)?, &self.callee(callee, same_image))
    }

    fn callee(&self, placement: &Placement, same_image: bool) -> Callee {
        let own = self.address_of(placement.offset).filter(|_| same_image).map(Slot::Address);
        placement.symbols.iter().cloned().map(Slot::Named).chain(own).collect()
    }
}

impl Placer<'_> {
    fn fault(&self, message: impl Into<String>, help: impl Into<String>) -> Fault {
        Fault::new(&self.trigger.events[self.event].span, message, help)
    }

    fn offset(&self, address: u64) -> u64 {
        self.image.offset_of(address).expect("code lies in a loaded segment")
    }

    fn site(&self, address: u64, probe: Probe) -> ProbeSite {
        let emulated = probing(self.image, address) == Probing::Emulated;
        ProbeSite { offset: self.offset(address), semaphore: None, probe, emulated }
    }

    /// Places each of some named things.
    fn gather<T>(
        &self,
        matches: Vec<(String, T)>,
        may_skip: bool,
        place: impl Fn(&str, T) -> Result<Placement, Fault>,
    ) -> Result<Found, Fault> {
        if matches.len() > MAX_RULES {
            let message = format!("this matches {} sites in one file, and a run can have {MAX_RULES}", matches.len());
            return Err(self.fault(message, "write a narrower name"));
        }
        let mut found = Found::default();
        for (name, each) in matches {
            let name = printable(&name);
            match place(&name, each) {
                Ok(placement) => {
                    let notes = placement.notes.iter().map(|note| printable(note)).collect();
                    found.placements.push(Placement { name, notes, ..placement });
                }
                Err(fault) if may_skip => found.skipped.push(format!("{name}: {}", printable(&fault.message))),
                Err(fault) => return Err(Fault { message: format!("{name}: {}", fault.message), ..fault }),
            }
        }
        Ok(found)
    }
}
