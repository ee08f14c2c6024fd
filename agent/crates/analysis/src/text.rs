//! Names and figures as people read them.

use std::borrow::Cow;
use std::fmt;

/// Names are cut to this many characters on a terminal.
const MAX_PRINTED_CHARS: usize = 300;
const MAX_UNABRIDGED_BYTES: usize = 48;

/// A name from a target, made safe for a terminal: of bounded length, and with escapes in place of characters that
/// move the cursor, reorder text or cannot be seen.
pub fn printable(name: &str) -> Cow<'_, str> {
    if name.len() <= MAX_PRINTED_CHARS && name.chars().all(is_plain) {
        return name.into();
    }
    let mut text = String::new();
    let mut chars = name.chars();
    for c in chars.by_ref().take(MAX_PRINTED_CHARS) {
        if is_plain(c) { text.push(c) } else { text.extend(c.escape_default()) }
    }
    if chars.next().is_some() {
        text.push_str("...");
    }
    text.into()
}

/// A function's name for the report: printable, and if it is long, without its template arguments, its parameters or Go's
/// import path.
pub fn brief(name: &str) -> String {
    let mut short = String::new();
    let (mut depth, mut last) = (0u32, ' ');
    for c in name.chars() {
        // A `<` that follows no name opens Rust's `<T as Trait>`, or is an operator.
        let opens = c == '<' && (depth > 0 || (last.is_alphanumeric() || last == '_') && !short.ends_with("operator"));
        match c {
            _ if opens => depth += 1,
            '>' if depth > 0 && last != '-' => {
                depth -= 1;
                short += if depth == 0 { "<...>" } else { "" };
            }
            _ if depth == 0 => short.push(c),
            _ => {}
        }
        last = c;
    }
    let follows_name =
        |&(at, _): &(usize, &str)| short[..at].ends_with(|c: char| c.is_alphanumeric() || "_>".contains(c));
    let parameters =
        short.match_indices('(').find(follows_name).filter(|_| short.ends_with(')') || short.ends_with(") const"));
    if let Some((at, _)) = parameters.filter(|&(at, _)| !short[..at].ends_with("operator")) {
        short.truncate(at);
    }
    if let Some(at) = short.rfind('/').filter(|&at| short[at..].contains('.') && !short.contains([' ', '[', ':'])) {
        short.drain(..=at);
    }
    let is_better = name.len() > MAX_UNABRIDGED_BYTES && depth == 0 && short.len() < name.len();
    printable(if is_better { &short } else { name }).into_owned()
}

fn is_plain(c: char) -> bool {
    matches!(c, '"' | '\'' | '\\') || c.escape_debug().len() == 1
}

/// Nanoseconds to three significant figures, such as `6.12 ms`.
pub fn duration(ns: u64) -> String {
    let (scale, unit) = match ns {
        0 => return "0".into(),
        1..1_000 => return format!("{ns} ns"),
        1_000..999_500 => (1e3, "us"),
        999_500..999_500_000 => (1e6, "ms"),
        _ => (1e9, "s"),
    };
    let value = ns as f64 / scale;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

/// A reading of the clock, such as `4130.000006120`.
pub fn seconds(ns: u64) -> impl fmt::Display {
    fmt::from_fn(move |f| write!(f, "{}.{:09}", ns / 1_000_000_000, ns % 1_000_000_000))
}

/// Such as `1 gap` or `2 gaps`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The last component of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_drive_a_terminal() {
        assert_eq!(printable("<a as \"b\">::größe"), "<a as \"b\">::größe");
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}"), r"a\u{1b}[2J\n\u{9b}\u{202e}");
        assert_eq!(printable(&"é".repeat(800_000)).chars().count(), MAX_PRINTED_CHARS + 3);
    }

    #[test]
    fn long_names_are_abridged() {
        for (name, short) in [
            ("Book<int>::add", "Book<int>::add"),
            ("store::Table::write(store::Options const&, store::Batch*) const", "store::Table::write"),
            (
                "(anonymous namespace)::Comparison::operator()(long, long)",
                "(anonymous namespace)::Comparison::operator()(long, long)",
            ),
            ("example.com/company/project/modules/web.(*Server).ServeHTTP", "web.(*Server).ServeHTTP"),
            ("std::map<int, std::vector<int, std::allocator<int> > >::operator<", "std::map<...>::operator<"),
            (
                "<alloc::vec::Vec<fn() -> u8, A> as core::ops::Drop>::drop",
                "<alloc::vec::Vec<...> as core::ops::Drop>::drop",
            ),
        ] {
            assert_eq!(brief(name), short);
        }
    }

    #[test]
    fn durations_have_three_figures() {
        let texts = [0, 999, 8_000, 99_960, 999_499, 999_500, 6_120_000, 1_234_000_000_000].map(duration);
        assert_eq!(texts, ["0", "999 ns", "8.00 us", "100 us", "999 us", "1.00 ms", "6.12 ms", "1234 s"]);
    }
}
