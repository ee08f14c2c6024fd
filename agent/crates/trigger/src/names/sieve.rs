//! A test of a symbol's raw bytes that every match passes, and that spares demangling the rest.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use rustc_hash::FxHashSet;

/// Words that a demangler can print although the mangled name does not spell them.
const UNSPELT: &str = "std allocator basic_string basic_istream basic_ostream basic_iostream char_traits operator \
    new delete co_await anonymous namespace lambda unnamed type auto decltype nullptr_t nullptr abi const volatile \
    restrict noexcept unsigned signed void bool char wchar_t char8_t char16_t char32_t short int long float double \
    __int128 __float128 true false non virtual override covariant return thunk to offset at for TLS init \
    initialization wrapper function transaction clone closure shim vtable as impl dyn mut fn unsafe extern str i8 \
    i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize f32 f64 string istream ostream iostream parm sizeof _ C";

static UNSPELT_WORDS: LazyLock<FxHashSet<&str>> = LazyLock::new(|| UNSPELT.split(' ').collect());

/// C++ operators, each before any that is its prefix, with the codes that it is mangled as.
const OPERATORS: &str = "new[]:na delete[]:da new:nw delete:dl <=>:ss <<=:lS >>=:rS ->*:pm <<:ls >>:rs <=:le >=:ge \
    ==:eq !=:ne &&:aa ||:oo ++:pp --:mm ->:pt +=:pL -=:mI *=:mL /=:dV %=:rM &=:aN |=:oR ^=:eO ():cl []:ix <:lt \
    >:gt =:aS !:nt ~:co /:dv %:rm |:or ^:eo +:pl,ps -:mi,ng *:ml,de &:an,ad";

pub(super) struct Sieve {
    /// Longest first.
    words: Vec<Word>,
    /// One of these is the operator that is named, if any is.
    operator_codes: Vec<&'static str>,
}

/// Part of an identifier.
struct Word {
    finder: Finder<'static>,
    starts: bool,
    /// Its length in decimal, if it is the whole identifier.
    length: Option<String>,
}

impl Sieve {
    /// `runs` are the pieces of a name between its wildcards.
    pub fn new(runs: &[String]) -> Self {
        let mut words = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            let parts: Vec<_> = run.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
            for (position, word) in parts.iter().enumerate() {
                let starts = index == 0 || position > 0;
                let whole = starts && (index + 1 == runs.len() || position + 1 < parts.len());
                let unspelt = if whole { UNSPELT_WORDS.contains(word) } else { UNSPELT.contains(word) };
                if !unspelt && word.is_ascii() && word.starts_with(|c: char| !c.is_ascii_digit()) {
                    words.push(Word {
                        finder: Finder::new(word).into_owned(),
                        starts,
                        length: whole.then(|| word.len().to_string()),
                    });
                }
            }
        }
        words.sort_by_key(|word| std::cmp::Reverse(word.finder.needle().len()));
        let operator_codes = match runs {
            [name] if words.is_empty() => operator_codes(&name.replace(' ', "")).unwrap_or_default(),
            _ => Vec::new(),
        };
        Self { words, operator_codes }
    }

    /// The bytes that are best to search a whole table for.
    pub fn needle(&self) -> &[u8] {
        self.words.first().map_or(&[], |word| word.finder.needle())
    }

    pub fn passes(&self, raw: &[u8]) -> bool {
        // An operator ends a nested name or comes before its arguments, unless it is all of the name.
        let has_operator = |code: &&str| {
            raw.windows(3).any(|three| three[..2] == *code.as_bytes() && b"EIB".contains(&three[2]))
                || raw[..raw.len().min(6)].windows(2).any(|two| two == code.as_bytes())
        };
        self.words.iter().all(|word| word.is_in(raw))
            && (self.operator_codes.is_empty() || self.operator_codes.iter().any(has_operator))
    }
}

impl Word {
    fn is_in(&self, raw: &[u8]) -> bool {
        self.finder.find_iter(raw).any(|at| {
            let (before, after) = (&raw[..at], raw.get(at + self.finder.needle().len()));
            // A mangled identifier has its length before it, and any other has something else after it.
            let ends = |length: &String| {
                before.strip_suffix(b"_").unwrap_or(before).ends_with(length.as_bytes())
                    || before.ends_with(b"$")
                    || after.is_none_or(|next| !next.is_ascii_alphanumeric() && *next != b'_')
            };
            !(self.starts && before.last().is_some_and(u8::is_ascii_alphabetic))
                && self.length.as_ref().is_none_or(ends)
        })
    }
}

fn operator_codes(name: &str) -> Option<Vec<&'static str>> {
    let (_, typed) = name.split_once("operator")?;
    let (symbol, codes) =
        OPERATORS.split(' ').filter_map(|entry| entry.split_once(':')).find(|(symbol, _)| typed.starts_with(symbol))?;
    // `operator<<int>` is `operator<` with an argument.
    (typed.len() == symbol.len() || typed[symbol.len()..].starts_with('(')).then(|| codes.split(',').collect())
}
