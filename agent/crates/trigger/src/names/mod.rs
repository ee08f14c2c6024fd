//! Function names as people type them.

mod spelling;

use crate::elf::{Image, Symbol};
use crate::glob::Glob;
pub(crate) use spelling::Name;

/// Words that a demangler can print although the mangled name does not spell them.
const UNSPELT: &str = "std allocator basic_string basic_istream basic_ostream basic_iostream char_traits operator new \
    delete co_await anonymous namespace lambda unnamed type auto decltype nullptr_t nullptr abi const volatile restrict \
    noexcept unsigned signed void bool char wchar_t char8_t char16_t char32_t short int long float double __int128 \
    __float128 true false non virtual override covariant return thunk to offset at for TLS init initialization wrapper \
    function transaction clone closure shim vtable as impl dyn mut fn unsafe extern str i8 i16 i32 i64 i128 isize u8 u16 \
    u32 u64 u128 usize f32 f64 string istream ostream iostream";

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
    /// Words that any matching symbol spells out, longest first, each with whether the word starts there.
    words: Vec<(String, bool)>,
    has_parameters: bool,
}

impl Query {
    pub fn new(text: &str, quoted: bool) -> Self {
        let text = text.strip_prefix("::").unwrap_or(text);
        let runs = if quoted { vec![text.to_owned()] } else { literal_runs(text) };
        let mut words = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            let parts: Vec<_> = run.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
            for (position, word) in parts.iter().enumerate() {
                let starts = index == 0 || position > 0;
                let whole = starts && (index + 1 == runs.len() || position + 1 < parts.len());
                let unspelt =
                    if whole { UNSPELT.split(' ').any(|known| known == *word) } else { UNSPELT.contains(word) };
                if !unspelt && word.is_ascii() && word.starts_with(|c: char| !c.is_ascii_digit()) {
                    words.push((word.to_string(), starts));
                }
            }
        }
        words.sort_by_key(|(word, _)| std::cmp::Reverse(word.len()));
        let glob = Glob(runs.iter().map(|run| run.replace(' ', "")).collect());
        Self { text: text.to_owned(), glob, words, has_parameters: text.contains('(') }
    }

    pub fn is_wild(&self) -> bool {
        self.glob.is_wild()
    }

    /// The symbols that pass a test of their raw bytes, which spares demangling the rest.
    fn candidates<'a>(&'a self, image: &'a Image) -> impl Iterator<Item = Symbol<'a>> {
        let needle = self.words.first().map_or("", |(word, _)| word);
        image.symbols_containing(needle.as_bytes()).filter(|symbol| self.could_match(symbol.name))
    }

    pub fn could_match(&self, raw: &[u8]) -> bool {
        self.words.iter().all(|(word, starts)| {
            memchr::memmem::find_iter(raw, word).any(|at| !starts || at == 0 || !raw[at - 1].is_ascii_alphabetic())
        })
    }

    /// The functions that it names, cold parts left out.
    pub fn find<'a>(&'a self, image: &'a Image) -> Vec<Symbol<'a>> {
        if let Some((name, version)) = self.text.split_once('@').filter(|(_, version)| !version.contains('/')) {
            return image.versioned_symbols(name, version.trim_start_matches('@')).unwrap_or_default();
        }
        let those = |wanted: &dyn Fn(&Name) -> bool| {
            let is_wanted = |name: Name| !name.is_cold() && wanted(&name);
            self.candidates(image)
                .filter(|symbol| is_wanted(image.name(symbol.address, &symbol.text())))
                .collect::<Vec<_>>()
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
        let typed_raw = !self.is_wild() || !name.is_mangled() || self.text.starts_with('_');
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
