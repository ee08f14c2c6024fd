//! Many snapshots, grouped by cause.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::Explanation;
use crate::text::{brief, count, duration, printable};

/// What the snapshots of a group have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct GroupKey {
    /// There is none for a snapshot with no hit, and no cause for one that timed nothing.
    pub site: Option<String>,
    pub kind: Option<&'static str>,
    pub cause: Option<String>,
    /// The program's own innermost function, unless the cause lies outside the program.
    pub function: Option<String>,
}

#[derive(Default, Serialize)]
struct Group {
    #[serde(flatten)]
    key: GroupKey,
    count: u64,
    total_ns: u64,
    worst_ns: u64,
    worst: String,
    snapshots: Vec<String>,
    #[serde(skip)]
    lead: Vec<String>,
}

#[derive(Default)]
pub struct Groups(BTreeMap<GroupKey, Group>);

impl Groups {
    pub fn add(&mut self, path: &str, explanation: &Explanation) {
        let key = &explanation.group;
        let group = self.0.entry(key.clone()).or_insert_with(|| Group { key: key.clone(), ..Group::default() });
        let latency = explanation.summary.call.as_ref().map_or(0, |call| call.latency_ns);
        if group.count == 0 || latency > group.worst_ns {
            (group.worst_ns, group.worst) = (latency, path.to_owned());
            group.lead = explanation.lines[..explanation.lead].to_vec();
        }
        group.count += 1;
        group.total_ns = group.total_ns.saturating_add(latency);
        group.snapshots.push(path.to_owned());
    }

    /// The commonest first.
    fn ranked(&self) -> Vec<&Group> {
        let mut groups = Vec::from_iter(self.0.values());
        groups.sort_by_key(|group| std::cmp::Reverse((group.count, group.total_ns)));
        groups
    }

    pub fn snapshots(&self) -> u64 {
        self.0.values().map(|group| group.count).sum()
    }

    pub fn report(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Report<'a> {
            snapshots: u64,
            groups: Vec<&'a Group>,
        }
        Report { snapshots: self.snapshots(), groups: self.ranked() }
    }

    pub fn write_text(&self, mut out: impl Write) -> io::Result<()> {
        writeln!(out, "{} in {}", count(self.snapshots(), "snapshot"), count(self.0.len() as u64, "group"))?;
        for Group { key, count, total_ns, worst, lead, .. } in self.ranked() {
            let mut heading = key.site.as_deref().map_or("no hit".into(), brief);
            if let Some(cause) = &key.cause {
                let place = key.function.as_deref().map(|name| format!(" in {}", brief(name))).unwrap_or_default();
                heading += &format!(": {cause}{place}; {} in all", duration(*total_ns));
            }
            let label = if key.cause.is_some() { "worst" } else { "first" };
            writeln!(out, "\n{count} x {heading}\n   {label}: {}", printable(worst))?;
            lead.iter().try_for_each(|line| writeln!(out, "      {line}"))?;
        }
        Ok(())
    }
}
