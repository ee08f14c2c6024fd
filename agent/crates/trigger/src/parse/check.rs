//! Which values make sense at which sites.

use crate::diagnostic::Fault;
use crate::syntax::{Comparison, Condition, EventKind, Literal, Source, Trigger};

pub(super) fn trigger(trigger: &Trigger) -> Result<(), Fault> {
    for (index, event) in trigger.events.iter().enumerate() {
        let is_call = matches!(event.kind(), EventKind::Function | EventKind::Syscall);
        let opens_span = index + 1 < trigger.events.len();
        for value in trigger.values(index) {
            let (message, help) = match value.source {
                Source::Arg(_) | Source::Ret if event.kind() == EventKind::Signal => {
                    (format!("a signal has no `{}`", value.source), "its values are `tid`, `cpu` and `comm`".to_owned())
                }
                Source::Ret if !is_call => {
                    (format!("`{}` is an instant, and returns nothing", event.site_text), "name a function".to_owned())
                }
                source if source.is_time() && opens_span && (!is_call || source == Source::Stuck) => {
                    (format!("`{source}` belongs to the end of a span"), format!("write `START ~~ END:{source}>5ms`"))
                }
                source if source.is_time() && !is_call && !trigger.closes_span(index) => (
                    format!("`{}` is an instant, and has no duration", event.site_text),
                    format!("name a function, or time a span: `{} ~~ END:{source}>5ms`", event.site_text),
                ),
                _ => continue,
            };
            return Err(Fault::new(&value.span, message, help));
        }
        for (comparison, negated) in event.condition.iter().flat_map(Condition::comparisons) {
            if comparison.value.source.is_time() {
                time(comparison, negated, opens_span)?;
            }
        }
    }
    Ok(())
}

fn time(comparison: &Comparison, negated: bool, opens_span: bool) -> Result<(), Fault> {
    let stuck = comparison.value.source == Source::Stuck;
    let percentile = matches!(comparison.literal, Literal::Percentile(_));
    let exceeds = comparison.operator.is_lower_bound() && !negated;
    let (message, help) = match () {
        () if comparison.operator.is_equality() => ("a duration is hardly ever exact", "compare it with `>` or `<`"),
        () if stuck && percentile => ("`stuck` needs a fixed duration", "write `stuck>1s`, or `latency>p99.9`"),
        () if stuck && !exceeds => ("`stuck` can only exceed a duration", "write `stuck>1s`, outside any `!`"),
        () if percentile && !exceeds => ("a percentile can only be exceeded", "write `latency>p99.9`, outside any `!`"),
        () if percentile && opens_span => {
            ("a percentile belongs to the end of a span", "write `START ~~ END:latency>p99`")
        }
        () => return Ok(()),
    };
    Err(Fault::new(&comparison.span, message, help))
}
