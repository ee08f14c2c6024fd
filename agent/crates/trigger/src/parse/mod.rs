//! Text to [`Trigger`].

mod check;
mod condition;
mod field;
mod literal;
mod site;

use crate::MAX_TRIGGER_BYTES;
use crate::diagnostic::{Diagnostic, Fault};
use crate::syntax::{Comparison, Condition, EventKind, Literal, Operator, Source, Trigger, Value};
use field::Field;

/// Parses a trigger, and checks all that can be checked without the target's files.
pub fn parse(text: &str) -> Result<Trigger, Diagnostic> {
    let trigger = trigger(text).map_err(|fault| fault.in_text(text))?;
    check::trigger(&trigger).map_err(|fault| fault.in_text(text))?;
    for event in 0..trigger.events.len() {
        trigger.kernel_rules(event)?;
    }
    Ok(trigger)
}

/// Parses a site or a span with no condition, into a trigger that times every call and never fires.
pub fn parse_site(text: &str) -> Result<Trigger, Diagnostic> {
    let mut trigger = parse(text)?;
    if let Some(comparison) = trigger.events.iter().flat_map(|event| event.comparisons()).next() {
        let help = format!("write `{}`", trigger.site_name());
        return Err(Fault::new(&comparison.span, "a site to measure takes no condition", help).in_text(text));
    }
    let last = trigger.events.len() - 1;
    let event = &mut trigger.events[last];
    if last == 0 && matches!(event.kind(), EventKind::Point | EventKind::Signal) {
        let help = format!("measure from here to another site: `{} ~~ END`", event.site_text);
        return Err(Fault::new(&event.span, "this site is an instant, and has no duration", help).in_text(text));
    }
    event.condition = Some(Condition::Compare(Comparison {
        value: Value { source: Source::Latency, accesses: Vec::new(), string: false, span: event.span.clone() },
        mask: None,
        operator: Operator::Greater,
        literal: Literal::Never,
        span: event.span.clone(),
    }));
    Ok(trigger)
}

/// Parses the functions whose calls are to be logged.
pub fn parse_logged(text: &str) -> Result<Trigger, Diagnostic> {
    let trigger = parse_site(text)?;
    if trigger.events.len() > 1 || trigger.events[0].kind() != EventKind::Function {
        let fault =
            Fault::new(&(0..text.len()), "--calls takes functions", "write a name or a glob, such as `Book::*`");
        return Err(fault.in_text(text));
    }
    Ok(Trigger { is_logged: true, ..trigger })
}

fn trigger(text: &str) -> Result<Trigger, Fault> {
    if text.len() > MAX_TRIGGER_BYTES {
        let message = format!("a trigger can be {MAX_TRIGGER_BYTES} bytes long, and this one is {}", text.len());
        return Err(Fault::new(&(0..0), message, "shorten the name: its end from any `::` is enough"));
    }
    let whole = Field::new(text);
    whole.check_nesting()?;
    let mut parts = whole.split(|_, rest| rest.starts_with("~~").then_some(2));
    if let Some(third) = parts.get(2) {
        return Err(third.fault("a span has two events", "write `START ~~ END`"));
    }

    let last = parts.len() - 1;
    let mut key = None;
    if let [event, value, more @ ..] = parts[last].split(by).as_slice() {
        if last == 0 || !more.is_empty() {
            return Err(value.fault("`by` comes once, at the end of a span", "write `START ~~ END by arg0`"));
        }
        key = Some(condition::key(*value)?);
        parts[last] = *event;
    }
    let events = parts.into_iter().map(site::event).collect::<Result<_, _>>()?;
    Ok(Trigger { text: text.to_owned(), events, key, is_logged: false })
}

fn by(before: &str, rest: &str) -> Option<usize> {
    let after = rest.strip_prefix("by")?;
    (before.ends_with(char::is_whitespace) && after.chars().next().is_none_or(char::is_whitespace)).then_some(2)
}
