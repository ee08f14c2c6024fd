//! Errors that point at a column and say what to type.

use std::fmt;
use std::ops::Range;

use unicode_width::UnicodeWidthStr;

/// Bytes of a trigger's text.
pub(crate) type Span = Range<usize>;

/// Characters shown on each side of the caret.
const CONTEXT: usize = 100;

/// A diagnostic that has yet to be given its text.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub span: Span,
    pub message: String,
    pub help: String,
}

impl Fault {
    pub fn new(span: &Span, message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { span: span.clone(), message: message.into(), help: help.into() }
    }

    pub fn in_text(self, text: &str) -> Diagnostic {
        Diagnostic { text: text.to_owned(), fault: self }
    }
}

/// What is wrong with a trigger. It displays as the message, the trigger, a caret, and what to type.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    text: String,
    fault: Fault,
}

impl Diagnostic {
    /// The first line alone.
    pub fn message(&self) -> String {
        printable(&self.fault.message)
    }

    /// The part of the trigger that the caret marks.
    pub fn marked(&self) -> &str {
        &self.text[self.fault.span.clone()]
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (before, rest) = self.text.split_at(self.fault.span.start);
        let before = match before.char_indices().nth_back(CONTEXT) {
            Some((cut, _)) => format!("...{}", printable(&before[cut..])),
            None => printable(before),
        };
        let shown = rest.floor_char_boundary(CONTEXT);
        let carets = printable(&rest[..shown.min(self.fault.span.len())]).width().max(1);
        writeln!(f, "{}", self.message())?;
        writeln!(f, "  {before}{}{}", printable(&rest[..shown]), if shown < rest.len() { "..." } else { "" })?;
        writeln!(f, "  {}{}", " ".repeat(before.width()), "^".repeat(carets))?;
        write!(f, "  {}", printable(&self.fault.help))
    }
}

impl std::error::Error for Diagnostic {}

/// Escapes what a terminal would act on: control characters and changes of direction.
pub(crate) fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// How far `candidate` is from `typed`, if it is near enough to be what was meant.
pub(crate) fn nearness(typed: &str, candidate: &str) -> Option<usize> {
    let allowed = (typed.len() / 3).clamp(1, 3);
    if typed.len().abs_diff(candidate.len()) > allowed {
        return None;
    }
    Some(strsim::osa_distance(&typed.to_lowercase(), &candidate.to_lowercase())).filter(|&edits| edits <= allowed)
}

/// Offers the best few of some ranked names, or else gives `otherwise`.
pub(crate) fn offer(mut ranked: Vec<(usize, String)>, otherwise: &str) -> String {
    ranked.sort_by(|a, b| (a.0, a.1.len(), &a.1).cmp(&(b.0, b.1.len(), &b.1)));
    ranked.dedup();
    let names: Vec<_> = ranked.iter().take(4).map(|(_, name)| format!("`{name}`")).collect();
    if names.is_empty() { otherwise.to_owned() } else { format!("did you mean {}?", names.join(" or ")) }
}

pub(crate) fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>, otherwise: &str) -> String {
    offer(known.into_iter().filter_map(|name| Some((nearness(typed, name)?, name.to_owned()))).collect(), otherwise)
}
