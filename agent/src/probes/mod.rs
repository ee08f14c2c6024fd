//! Arms the triggers in the targets, and keeps them armed as the targets change.

pub mod cost;
mod ifunc;
mod links;
pub mod plan;
pub mod rules;
pub mod timing;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use ptagent_common::MAX_RETURN_SITES;
use ptagent_common::control::SiteRequest;
use ptagent_common::probe::{ALWAYS, Probe, role};
use ptagent_common::rule::flag;
use ptagent_trigger::{Caller, EventKind, ProbeSite, Trigger};
use rustc_hash::FxHashSet;

pub use self::links::Attachments;
use self::plan::{Planned, Planner};
use self::rules::{Rules, Site};
use crate::bpf::{Kernel, Uprobe};
use crate::sys;
use crate::target::files::{FileId, MappedFile};
use crate::target::process::Process;
use crate::target::{Processes, select};

/// A trigger with more functions than this is timed exactly: each would need links of its own.
const MAX_LAZY_FUNCTIONS: usize = 8;

pub struct Probes {
    pub planner: Planner,
    pub rules: Rules,
    pub attachments: Attachments,
    /// By rule, file and offset.
    return_sites: FxHashSet<(u16, FileId, u64)>,
    /// Return sites that are not in place yet: the number of each, and whether it can close calls older than itself.
    unsettled: Vec<(usize, bool)>,
    kernel: Arc<Kernel>,
}

/// What a recording can rely on when every trigger times something.
#[derive(Clone, Copy)]
pub struct Focus {
    /// Nothing shorter can fire.
    pub threshold: u64,
    /// What is timed stays on the thread where it began.
    pub follows_threads: bool,
}

impl Focus {
    pub fn is_watched(self) -> bool {
        self.threshold >= crate::watchdog::SHORTEST_THRESHOLD
    }
}

fn uprobe(site: &ProbeSite, rule: u16) -> Uprobe {
    let roles = site.probe.roles | if site.emulated { 0 } else { role::STEPPED };
    Uprobe { offset: site.offset, semaphore: site.semaphore, probe: Probe { roles, rule, ..site.probe } }
}

/// Whether the file is a target's executable and no other visible process's.
fn only_targets_run(file: &MappedFile, targets: &Processes) -> bool {
    let runs = |&pid: &u32| file.is_run_by(pid);
    targets.keys().any(runs) && !select::visible_pids().iter().any(|pid| !targets.contains_key(pid) && runs(pid))
}

impl Probes {
    /// Makes the rules on system calls and signals, which take effect at [`Rules::arm_numbered`].
    pub fn new(planner: Planner, kernel: Arc<Kernel>) -> Result<Self> {
        kernel.control().site_since.iter().for_each(|since| since.store(u64::MAX, Relaxed));
        let (mut rules, attachments) = (Rules::new(kernel.clone()), Attachments::new(kernel.clone()));
        for (trigger, event, kind) in plan::events(&planner.triggers) {
            if matches!(kind, EventKind::Syscall | EventKind::Signal) {
                for (numbers, compiled) in planner.triggers[trigger].kernel_rules(event)? {
                    rules.add_numbered(trigger, kind, &numbers, compiled)?;
                }
            }
        }
        Ok(Self { planner, rules, attachments, return_sites: FxHashSet::default(), unsettled: Vec::new(), kernel })
    }

    /// There is none unless every trigger is timed, and has been found.
    pub fn focus(&self) -> Option<Focus> {
        let is_known =
            |(index, trigger): (usize, &Trigger)| trigger.is_timed() && self.rules.of(index).next().is_some();
        let rules = self.rules.entries.iter().map(|entry| &entry.compiled.rule);
        let follows_threads = !rules.clone().any(|rule| rule.has(flag::GO | flag::BY_VALUE));
        let threshold = rules.map(|rule| rule.threshold).min()?;
        self.planner.triggers.iter().enumerate().all(is_known).then_some(Focus { threshold, follows_threads })
    }

    /// Makes the rules for the process's files, without attaching anything.
    pub fn prepare(&mut self, process: &Process, targets: &Processes) -> Result<()> {
        for file in process.files() {
            if !self.attachments.knows(&file.id) {
                let plan = self.planner.plan(file, process)?;
                let sites = plan.iter().flat_map(|planned| &planned.placement.probes);
                let semaphores = sites.filter_map(|site| Some((site.offset, site.semaphore?))).collect();
                self.attachments.add_file(file, !plan.is_empty() && only_targets_run(file, targets), semaphores);
                self.add_rules(file, &plan)?;
            }
        }
        Ok(())
    }

    /// Puts the probes into a prepared process.
    pub fn attach(&mut self, process: &Process) -> Result<()> {
        process.files().try_for_each(|file| self.attachments.attach(&file.id, Some(process.pid)))?;
        self.settle_return_sites();
        Ok(())
    }

    /// Since when a prepared process has had code that is to be probed and is not, if it has any.
    pub fn unprobed_since(&self, process: &Process) -> Option<u64> {
        let is_left_out = |file: &Arc<MappedFile>| self.attachments.leaves_out(&file.id, process.pid);
        let mappings = process.current_mappings().filter(|mapping| mapping.file().is_some_and(is_left_out));
        mappings.map(|mapping| mapping.lifetime.start.max(process.watched.start)).min()
    }

    /// Whatever can end a call goes in before the entries, so that no call is opened that cannot be closed.
    fn add_rules(&mut self, file: &Arc<MappedFile>, plan: &[Planned]) -> Result<()> {
        let (mut ends, mut entries) = (Vec::new(), Vec::new());
        for &Planned { trigger, event, ref placement } in plan {
            let kind = self.planner.triggers[trigger].events()[event].kind();
            let site = Site { file: file.clone(), placement: placement.clone() };
            let rule = self.rules.add(trigger, kind, placement.compiled.clone(), Some(site))?;
            let probes = placement.probes.iter().map(|site| uprobe(site, rule));
            let (entry, exits): (Vec<_>, Vec<_>) = probes.partition(|it| it.probe.has(role::ENTRY));
            entries.extend(entry);
            let few = || plan.iter().filter(|other| other.trigger == trigger).nth(MAX_LAZY_FUNCTIONS).is_none();
            if plan::times_own_calls(placement) && placement.lazy_obstacle.is_none() && few() {
                self.attachments.add_probes(&file.id, Some(rule), exits);
            } else {
                ends.extend(exits);
            }
            for caller in placement.callers.iter().filter(|_| placement.compiled.rule.has(flag::JUMPS)) {
                ends.extend(self.return_site(rule, file.id, caller));
            }
        }
        ends.extend(entries);
        self.attachments.add_probes(&file.id, None, ends);
        Ok(())
    }

    /// The probes for one caller of a function that can leave by a jump, unless they are in place or too many.
    ///
    /// A call that was unwound or went unseen leaves its record open, and a later arrival at the return site must not
    /// close that. After a direct call, every arrival follows a new entry. After an indirect one it may follow some
    /// other callee, so the call instruction is probed too, and only calls that began with both in place are closed.
    fn return_site(&mut self, rule: u16, file: FileId, caller: &Caller) -> Vec<Uprobe> {
        let number = self.return_sites.len();
        if number == MAX_RETURN_SITES || !self.return_sites.insert((rule, file, caller.return_offset)) {
            return Vec::new();
        }
        self.unsettled.push((number, caller.direct && !caller.join));
        let at = |offset, role| {
            let probe = Probe { roles: role | role::STEPPED, condition: ALWAYS, rule, depth: number as u32 };
            Uprobe { offset, semaphore: None, probe }
        };
        let call = (!caller.direct).then(|| at(caller.call_offset, role::CALL_SITE));
        call.into_iter().chain([at(caller.return_offset, role::RETURN_SITE)]).collect()
    }

    fn settle_return_sites(&mut self) {
        let now = sys::now();
        for (number, any_call) in self.unsettled.drain(..) {
            self.kernel.control().site_since[number].store(if any_call { 0 } else { now }, Relaxed);
        }
    }

    /// Probes a return site that the kernel has met. Calls that return where none can go are counted as untimed.
    pub fn add_return_site(&mut self, request: SiteRequest, targets: &Processes) -> Option<()> {
        let rule = request.rule as u16;
        let callee = self.rules.entries.get(usize::from(rule))?.site.clone()?;
        let mapping = targets.get(&request.pid)?.mapping_at(request.address, sys::now())?;
        let (file, offset) = (mapping.file()?, mapping.offset_of(request.address));
        if self.return_sites.contains(&(rule, file.id, offset)) {
            return None;
        }
        let caller = file.image()?.caller(offset, &callee.placement, file.id == callee.file.id)?;
        let probes = Some(self.return_site(rule, file.id, &caller)).filter(|probes| !probes.is_empty())?;
        self.attachments.add_probes(&file.id, None, probes);
        if let Err(error) = self.attachments.attach(&file.id, None) {
            log::warn!("{error:#}");
            self.attachments.withdraw_last(&file.id);
        }
        self.settle_return_sites();
        Some(())
    }

    /// Switches a trigger between exact and lazy timing. For a moment both hold, never neither.
    pub fn set_lazy(&mut self, trigger: usize, lazy: bool) -> Result<()> {
        let sites = self.rules.of(trigger).filter_map(|(rule, entry)| Some((rule, entry.site.as_ref()?.file.id)));
        for (rule, file) in Vec::from_iter(sites) {
            if lazy {
                self.rules.change(rule, |rule| rule.flags |= flag::LAZY)?;
            }
            self.attachments.set_exits(&file, rule, !lazy)?;
            if !lazy {
                self.rules.change(rule, |rule| rule.flags &= !flag::LAZY)?;
            }
        }
        Ok(())
    }
}
