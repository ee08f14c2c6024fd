//! Function names as people type them.

mod sieve;
mod spelling;

use crate::elf::{Image, Symbol};
use crate::glob::Glob;
use sieve::Sieve;
pub(crate) use spelling::Name;

/// The most template arguments after which the rest can be left out.
const MAX_LEADING_ARGUMENTS: usize = 4;

impl Image {
    /// Takes apart the raw name of the function at an address.
    pub(crate) fn name<'a>(&self, address: u64, raw: &'a str) -> Name<'a> {
        if self.go_function(address).is_some() { Name::whole(raw) } else { Name::new(raw) }
    }

    /// The short name of the function that holds an address.
    pub(crate) fn function_name(&self, address: u64) -> Option<String> {
        Some(self.name(address, &self.symbol_around(address)?.text()).short())
    }
}

/// A name from a trigger, ready to be compared with symbols.
pub(crate) struct Query {
    text: String,
    glob: Glob,
    sieve: Sieve,
    has_parameters: bool,
}

impl Query {
    pub fn new(text: &str, quoted: bool) -> Self {
        let text = text.strip_prefix("::").unwrap_or(text);
        let runs = if quoted { vec![text.to_owned()] } else { literal_runs(text) };
        let glob = Glob(runs.iter().map(|run| run.replace(' ', "")).collect());
        Self { text: text.to_owned(), glob, sieve: Sieve::new(&runs), has_parameters: text.contains('(') }
    }

    pub fn is_wild(&self) -> bool {
        self.glob.is_wild()
    }

    pub fn could_match(&self, raw: &[u8]) -> bool {
        self.sieve.passes(raw)
    }

    /// The functions that it names, cold parts left out.
    pub fn find<'a>(&'a self, image: &'a Image) -> Vec<Symbol<'a>> {
        if let Some((name, version)) = self.text.split_once('@').filter(|(_, version)| !version.contains('/')) {
            return image.versioned_symbols(name, version.trim_start_matches('@')).unwrap_or_default();
        }
        let those = |wanted: &dyn Fn(&Name) -> bool| {
            let is_wanted = |name: Name| !name.is_cold() && wanted(&name);
            let candidates =
                image.symbols_containing(self.sieve.needle()).filter(|symbol| self.could_match(symbol.name));
            candidates.filter(|symbol| is_wanted(image.name(symbol.address, &symbol.text()))).collect::<Vec<_>>()
        };
        let exact = those(&|name| self.matches_raw(name) || self.matches_spelling(name.spellings(self.has_parameters)));
        if !exact.is_empty() || !self.text.contains('<') {
            return exact;
        }
        let counts = 1..=self.text.split(',').count().min(MAX_LEADING_ARGUMENTS);
        those(&|name| {
            let spellings = name.spellings(self.has_parameters);
            let cut = |count| spellings.iter().map(move |spelling| spelling::with_leading_arguments(spelling, count));
            self.matches_spelling(counts.clone().flat_map(cut).collect())
        })
    }

    fn matches_raw(&self, name: &Name) -> bool {
        // `*Book` must not match on the letters of a mangled name, unless that is what was typed.
        let typed_raw = !self.is_wild() || !name.is_mangled() || self.text.starts_with('_') || self.text == "*";
        typed_raw && (self.glob.matches(name.stem) || self.glob.matches(name.unversioned))
    }

    fn matches_spelling(&self, spellings: Vec<String>) -> bool {
        spellings
            .iter()
            .any(|spelling| spelling::suffixes(&spelling.replace(' ', "")).any(|suffix| self.glob.matches(suffix)))
    }
}

/// Splits at each `*` that is a wildcard, and not part of `operator*`, `(*Server)`, `f(char*)` or `Book<char*>`.
fn literal_runs(text: &str) -> Vec<String> {
    let (mut runs, mut run) = (Vec::new(), String::new());
    let (mut parentheses, mut angles) = (0, 0);
    for (at, c) in text.char_indices() {
        parentheses += i32::from(c == '(') - i32::from(c == ')');
        angles += i32::from(c == '<') - i32::from(c == '>');
        let before = run.trim_end();
        let pointer = angles > 0
            && !before.ends_with(['<', ',', ':'])
            && text[at..].trim_start_matches(['*', ' ']).starts_with(['>', ',']);
        if c == '*' && parentheses <= 0 && !pointer && !before.ends_with("operator") && !before.ends_with("->") {
            runs.push(std::mem::take(&mut run));
        } else {
            run.push(c);
        }
    }
    runs.push(run);
    runs
}
