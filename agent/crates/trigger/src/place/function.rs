//! Functions by name.

use std::collections::BTreeMap;

use ptagent_common::probe::{ALWAYS, Probe, role};
use ptagent_common::rule::{Rule, flag, reg, source, test};

use super::values::FunctionValues;
use super::{Found, Ifunc, Placement, Placer, notes};
use crate::code::{Entry, Flow, Guard, Probing, Reads, probing};
use crate::compile::compile;
use crate::diagnostic::Fault;
use crate::elf::{Slot, Symbol, SymbolKind};
use crate::names::Query;
use crate::syntax::Source;

/// A thread has this many hardware breakpoints.
const MAX_LAZY_RETURNS: usize = 4;

/// Past this many matches, each is not looked into for the sake of a note.
const MAX_ANNOTATED: usize = 8;

impl Placer<'_> {
    pub(super) fn functions(
        &self,
        name: &str,
        quoted: bool,
        ifunc: &dyn Fn(&Ifunc) -> Option<u64>,
    ) -> Result<Found, Fault> {
        let query = Query::new(name, quoted);
        let mut symbols = query.find(self.image);
        symbols.sort_by_key(|symbol| (symbol.address, symbol.kind, symbol.name.len()));
        symbols.dedup_by_key(|symbol| symbol.address);

        let annotate = symbols.len() <= MAX_ANNOTATED;
        let named = symbols.into_iter().map(|symbol| {
            let raw = symbol.text();
            let name = self.image.name(symbol.address, &raw);
            (format!("{}{}", name.demangled(), if name.is_reshaped() { name.suffix() } else { "" }), symbol)
        });
        let mut found =
            self.gather(named.collect(), query.is_wild(), |_, symbol| self.function(symbol, annotate, ifunc))?;
        // Two IFUNCs can choose one implementation.
        found.placements.sort_by_key(|placement| placement.offset);
        found.placements.dedup_by_key(|placement| placement.offset);

        let mut leaving: Vec<_> =
            found.placements.iter_mut().filter(|each| each.compiled.rule.has(flag::JUMPS)).collect();
        let callees: Vec<_> = leaving.iter().map(|placement| self.image.callee(placement, true)).collect();
        for (placement, callers) in leaving.iter_mut().zip(self.image.callers(&callees)) {
            placement.callers = callers;
        }
        Ok(found)
    }

    fn function(
        &self,
        symbol: Symbol,
        annotate: bool,
        ifunc: &dyn Fn(&Ifunc) -> Option<u64>,
    ) -> Result<Placement, Fault> {
        let image = self.image;
        let start = self.start(symbol, ifunc)?;
        let unprobeable = |why| self.fault(why, "probe one of its callers or callees");
        let flow = image.flow(start).ok_or_else(|| unprobeable("it is not in the file's code"))?;
        let mut symbols: Vec<_> = image
            .symbols_at(symbol.address)
            .map(|alias| image.name(start, &alias.text()).unversioned.to_owned())
            .collect();
        symbols.sort();
        symbols.dedup();

        let mut notes = Vec::new();
        let raw = symbol.text();
        let name = image.name(start, &raw);
        let values = FunctionValues::new(image, start, Some(name));
        let mut compiled = compile(self.trigger, self.event, &values, &mut notes)?;
        notes.extend(values.note());
        let rule = &mut compiled.rule;
        let is_go = image.is_go(start);
        let is_timed = rule.has(flag::AT_EXIT);
        if is_timed && image.has_unknown_go() {
            return Err(self.fault("its program's version of Go is not known", "calls are timed in Go 1.18 and later"));
        }

        if annotate {
            notes.extend(notes::inlined(image, start));
            notes.extend(is_timed.then(|| notes::asynchronous(image, start, name)).flatten());
        }

        let entry = flow
            .entry(image, reads(rule, is_go))
            .ok_or_else(|| unprobeable("the kernel cannot probe its first instructions"))?;
        for operand in rule.terms.iter_mut().map(|term| &mut term.operand).chain([&mut rule.key]) {
            if operand.base == reg::RSP {
                operand.constant = operand.constant.wrapping_add(entry.depth.into());
            }
        }
        let repeats = flow
            .repeats(image, &symbols)
            .ok_or_else(|| unprobeable("it loops to its start by a jump that cannot be probed"))?;
        let (returns, refused): (Vec<_>, Vec<_>) =
            flow.returns().partition(|&ret| flow.starts_instruction(ret) && probing(image, ret) != Probing::Refused);
        let reads_result = self.trigger.values(self.event).any(|value| value.source == Source::Ret);
        let exits = if is_timed { flow.exits(image, entry, &returns, reads_result) } else { Vec::new() };
        let leaves = flow.can_leave() || !refused.is_empty();
        if is_timed && !leaves && returns.is_empty() {
            notes.push("it never returns, so only `stuck` can fire".to_owned());
        }
        let flags = [(flag::GO, is_go), (flag::JUMPS, is_timed && leaves), (flag::REPEATS, !repeats.is_empty())];
        rule.flags |= flags.into_iter().filter(|(_, set)| *set).map(|(flag, _)| flag).sum::<u16>();

        Ok(Placement {
            offset: self.offset(start),
            lazy_obstacle: self.lazy_obstacle(rule, &flow, returns.len(), &symbols),
            probes: merge(entry, &exits, &repeats)
                .into_iter()
                .map(|(address, probe)| self.site(address, probe))
                .collect(),
            returns: returns.into_iter().map(|ret| self.offset(ret)).collect(),
            compiled,
            notes,
            symbols,
            ..Placement::default()
        })
    }

    /// The address at which the code behind a symbol starts.
    fn start(&self, symbol: Symbol, choose: &dyn Fn(&Ifunc) -> Option<u64>) -> Result<u64, Fault> {
        let (image, address) = (self.image, symbol.address);
        match symbol.kind {
            SymbolKind::Function => Ok(address),
            SymbolKind::Label if image.frame(address).is_some_and(|frame| frame.range().start == address) => {
                Ok(address)
            }
            SymbolKind::Label if image.is_called(address) => Ok(address),
            SymbolKind::Label => {
                Err(self.fault("nothing shows this label to be a function", "declare it with `.type NAME, @function`"))
            }
            SymbolKind::Ifunc => {
                let name = image.name(address, &symbol.text()).unversioned.to_owned();
                let slots = [image.slots_holding(&Slot::Resolved(address)), image.import_slots(&name)].concat();
                let ifunc = Ifunc { symbol: name, resolver: self.offset(address), slots };
                choose(&ifunc)
                    .and_then(|offset| image.address_of(offset))
                    .ok_or_else(|| self.unresolved(&ifunc.symbol, address))
            }
        }
    }

    fn unresolved(&self, name: &str, resolver: u64) -> Fault {
        let candidates = self.image.flow(resolver).map(|flow| flow.code_addresses(self.image)).unwrap_or_default();
        let candidates: Vec<_> = candidates
            .into_iter()
            .map(|address| {
                self.image.symbols_at(address).next().map_or(format!("{address:#x}"), |each| each.text().into_owned())
            })
            .collect();
        let listed = if candidates.is_empty() { String::new() } else { format!(": {}", candidates.join(", ")) };
        self.fault(
            format!("it is an IFUNC, and which implementation of `{name}` the process uses is not known"),
            format!("attach once the process is running, or name an implementation{listed}"),
        )
    }

    fn lazy_obstacle(&self, rule: &Rule, flow: &Flow, returns: usize, symbols: &[String]) -> Option<String> {
        Some(match () {
            () if self.image.go_function(flow.start).is_some() => "goroutines move between threads".to_owned(),
            () if flow.incomplete => "part of its code could not be followed".to_owned(),
            () if rule.has(flag::JUMPS) => "it can leave by a jump".to_owned(),
            () if rule.has(flag::REPEATS) => "it jumps back to its start".to_owned(),
            () if returns > MAX_LAZY_RETURNS => format!("it returns in {returns} places"),
            () if flow.is_recursive(self.image, symbols) => "it is recursive".to_owned(),
            () => format!("the program switches stacks ({})", self.image.stack_switcher()?),
        })
    }
}

fn reads(rule: &Rule, is_go: bool) -> Reads {
    let mut reads = Reads::default();
    let terms = rule.terms[..usize::from(rule.len)].iter().map(|term| (&term.operand, term.test & test::STRING != 0));
    for (operand, is_string) in terms.chain([(&rule.key, false)]) {
        if operand.source == source::REGISTERS && operand.at_exit == 0 {
            reads.add(operand, is_string);
        }
    }
    if is_go {
        reads.add_register(reg::R14);
    }
    reads
}

/// One probe for each instruction, with all of its roles.
fn merge(entry: Entry, exits: &[Guard], repeats: &[Guard]) -> BTreeMap<u64, Probe> {
    let mut probes = BTreeMap::new();
    let entry = [Guard { address: entry.address, depth: entry.depth, condition: ALWAYS }];
    for (role, guards) in [(role::ENTRY, &entry[..]), (role::EXIT, exits), (role::REPEAT, repeats)] {
        for &Guard { address, depth, condition } in guards {
            let roles = role | probes.get(&address).map_or(0, |known: &Probe| known.roles);
            probes.insert(address, Probe { roles, condition, rule: 0, depth });
        }
    }
    probes
}
