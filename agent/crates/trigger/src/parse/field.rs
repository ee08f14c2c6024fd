//! A piece of a trigger that knows where it came from.

use crate::diagnostic::{Fault, Span};

#[derive(Clone, Copy, Debug)]
pub(super) struct Field<'a> {
    pub text: &'a str,
    pub start: usize,
}

impl<'a> Field<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, start: 0 }.slice(0..text.len())
    }

    pub fn span(self) -> Span {
        self.start..self.start + self.text.len()
    }

    pub fn fault(self, message: impl Into<String>, help: impl Into<String>) -> Fault {
        Fault::new(&self.span(), message, help)
    }

    /// Some of the text, without the space around it.
    pub fn slice(self, range: Span) -> Self {
        let text = self.text[range.clone()].trim_start();
        Self { start: self.start + range.end - text.len(), text: text.trim_end() }
    }

    /// Removes and returns the first `bytes` bytes.
    pub fn take(&mut self, bytes: usize) -> Self {
        let taken = self.slice(0..bytes);
        *self = self.slice(bytes..self.text.len());
        taken
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.text.starts_with(token) && !self.take(token.len()).text.is_empty()
    }

    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> Self {
        self.take(self.text.find(|c| !wanted(c)).unwrap_or(self.text.len()))
    }

    pub fn word(&mut self) -> Self {
        self.take_while(|c| c.is_alphanumeric() || c == '_')
    }

    /// The characters outside quotes, with the opening quotes. A quote that is never closed comes last.
    fn unquoted(self) -> impl Iterator<Item = (usize, char)> {
        let (mut quoted, mut escaped) = (false, false);
        self.text.char_indices().filter(move |&(_, c)| {
            let outside = !quoted;
            quoted ^= c == '"' && !escaped;
            escaped = quoted && c == '\\' && !escaped;
            outside
        })
    }

    pub fn check_nesting(self) -> Result<(), Fault> {
        let mut open = Vec::new();
        for (at, c) in self.unquoted() {
            let here = || self.slice(at..at + 1);
            match c {
                '(' => open.push((here(), ')')),
                '[' => open.push((here(), ']')),
                '{' => open.push((here(), '}')),
                '"' if self.slice(at..self.text.len()).quoted_length().is_none() => {
                    return Err(here().fault("this quote is never closed", "end the string with `\"`"));
                }
                ')' | ']' | '}' => match open.pop() {
                    Some((_, closer)) if closer == c => {}
                    Some((_, closer)) => {
                        return Err(here().fault(format!("unexpected `{c}`"), format!("write `{closer}`")));
                    }
                    None => return Err(here().fault(format!("this `{c}` closes nothing"), "remove it")),
                },
                _ => {}
            }
        }
        open.pop().map_or(Ok(()), |(opener, closer)| {
            Err(opener.fault(format!("this `{}` is never closed", opener.text), format!("add `{closer}`")))
        })
    }

    /// The length, with its quotes, of the string that the text starts with.
    pub fn quoted_length(self) -> Option<usize> {
        let mut escaped = false;
        let end = self.text.strip_prefix('"')?.bytes().position(|byte| {
            let closes = byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            closes
        })?;
        Some(end + 2)
    }

    /// Splits outside quotes and brackets. Given the text before and from a position, `separator` returns the length
    /// of the separator there. `<>` are not brackets, since names such as `operator<` do not balance them.
    pub fn split(self, separator: impl Fn(&str, &str) -> Option<usize>) -> Vec<Self> {
        let (mut fields, mut from, mut depth) = (Vec::new(), 0, 0);
        for (at, c) in self.unquoted() {
            depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
            if depth == 0
                && at >= from
                && let Some(length) = separator(&self.text[..at], &self.text[at..])
            {
                fields.push(self.slice(from..at));
                from = at + length;
            }
        }
        fields.push(self.slice(from..self.text.len()));
        fields
    }

    /// The text, and whether it was in quotes.
    pub fn name(self) -> (String, bool) {
        if self.quoted_length() != Some(self.text.len()) {
            return (self.text.to_owned(), false);
        }
        let mut chars = self.text[1..self.text.len() - 1].chars();
        (
            std::iter::from_fn(|| chars.next().and_then(|c| if c == '\\' { chars.next() } else { Some(c) })).collect(),
            true,
        )
    }
}
