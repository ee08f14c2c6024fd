//! The ways in which one symbol can be written.

use cpp_demangle::DemangleOptions;

/// Suffixes of a compiler's copy of a function that takes other arguments than the source does.
const RESHAPED: [&str; 6] = ["constprop", "isra", "part", "specialized", "argprom", "argelim"];
/// Suffixes of a piece of a function that is jumped to, never called.
const COLD: [&str; 3] = ["cold", "__part", "eh"];
/// Suffixes that only make a name unique.
const RENAMED: [&str; 5] = ["llvm", "lto_priv", "localalias", "__uniq", "abi0"];

/// Suffixes of what serves a function without being it. Only the raw name selects one.
const HELPERS: [&str; 5] = ["actor", "resume", "destroy", "cleanup", "resolver"];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Name<'a> {
    /// The raw name, less any `@VERSION`.
    pub unversioned: &'a str,
    /// That, less any suffix of the compiler's.
    pub stem: &'a str,
}

impl<'a> Name<'a> {
    pub fn new(raw: &'a str) -> Self {
        let unversioned =
            raw.split_once('@').filter(|(_, version)| !version.contains('/')).map_or(raw, |(name, _)| name);
        let is_tag = |word: &str| RESHAPED.contains(&word) || COLD.contains(&word) || RENAMED.contains(&word);
        let mut stem = unversioned;
        while let Some((rest, last)) = stem.rsplit_once('.')
            && (is_tag(last) || last.bytes().all(|byte| byte.is_ascii_digit()) && !last.is_empty())
        {
            stem = rest;
        }
        Self { unversioned, stem }
    }

    /// A name to which nothing was added, such as Go's, where `main.cold` and `main.init.0` are functions.
    pub fn whole(raw: &'a str) -> Self {
        Self { unversioned: raw, stem: raw.strip_suffix(".abi0").unwrap_or(raw) }
    }

    pub fn suffix(&self) -> &'a str {
        &self.unversioned[self.stem.len()..]
    }

    pub fn has_suffix(&self, tags: &[&str]) -> bool {
        self.suffix().split('.').any(|tag| tags.contains(&tag))
    }

    pub fn is_cold(&self) -> bool {
        self.has_suffix(&COLD)
    }

    pub fn is_reshaped(&self) -> bool {
        self.has_suffix(&RESHAPED)
    }

    pub fn may_drop_result(&self) -> bool {
        self.has_suffix(&["isra", "part", "argelim"])
    }

    pub fn is_mangled(&self) -> bool {
        self.stem.starts_with("_Z") || self.is_rust()
    }

    pub fn is_rust(&self) -> bool {
        self.rust().is_some()
    }

    fn rust(&self) -> Option<rustc_demangle::Demangle<'a>> {
        // A C++ name with no parameters is a well-formed legacy Rust name, but has no hash.
        let hashed = self
            .stem
            .len()
            .checked_sub(20)
            .and_then(|at| self.stem.get(at..))
            .is_some_and(|end| end.starts_with("17h"));
        (self.stem.starts_with("_R") || hashed).then(|| rustc_demangle::try_demangle(self.stem).ok())?
    }

    fn cpp(&self, options: &[DemangleOptions]) -> Option<Vec<String>> {
        let is_helper = self.stem.rsplit_once('.').is_some_and(|(_, tag)| HELPERS.contains(&tag));
        let symbol =
            (self.stem.starts_with("_Z") && !is_helper).then(|| cpp_demangle::Symbol::new(self.stem).ok())??;
        options.iter().map(|options| symbol.demangle_with_options(options).ok()).collect()
    }

    /// The name in the source, with a C++ function's parameters.
    pub fn demangled(&self) -> String {
        let rust = self.rust().map(|name| format!("{name:#}"));
        rust.or_else(|| self.cpp(&[DemangleOptions::new().no_return_type()])?.pop())
            .unwrap_or_else(|| self.stem.to_owned())
    }

    /// The shortest spelling that keeps every enclosing name.
    pub fn short(&self) -> String {
        self.spellings(false).pop().unwrap_or_default()
    }

    /// From the fullest spelling to the shortest.
    pub fn spellings(&self, with_parameters: bool) -> Vec<String> {
        if let Some(name) = self.rust() {
            return rust_spellings(format!("{name:#}"), name.to_string());
        }
        let full = DemangleOptions::new();
        let options = [full, full.no_return_type(), full.no_return_type().no_params()];
        let Some(mut spellings) = self.cpp(&options[if with_parameters { 0 } else { 2 }..]) else {
            return vec![self.stem.to_owned(), without_arguments(self.stem)];
        };
        if with_parameters && let Some(end) = spellings[1].rfind(')') {
            spellings.insert(2, spellings[1][..=end].to_owned());
        }
        // Inline namespaces and ABI tags are not in the source.
        let as_written = spellings.iter().map(|name| {
            ["__cxx11::", "__1::", "[abi:cxx11]", "(anonymous namespace)::"]
                .iter()
                .fold(name.clone(), |name, unwritten| name.replace(unwritten, ""))
        });
        let as_written: Vec<_> = as_written.collect();
        let plain: Vec<_> = as_written.iter().map(|name| without_arguments(name)).collect();
        let own_arguments_only = spellings.last().map(|name| without_last_arguments(name));
        let scoped = spellings.last().map(|name| without_arguments(name));
        spellings.extend(own_arguments_only.into_iter().chain(scoped).chain(as_written).chain(plain));
        spellings.dedup();
        spellings
    }
}

fn rust_spellings(name: String, hashed: String) -> Vec<String> {
    let plain = without_arguments(&name).replace("{closure#0}", "{{closure}}");
    let mut spellings = vec![hashed, without_last_arguments(&name), name, plain.clone()];
    // `<app::Db as app::Store>::get` is also `<Db as Store>::get` and `app::Db::get`.
    if let Some((qualifier, method)) = plain.strip_prefix('<').and_then(|rest| rest.split_once(">::")) {
        let last = |path: &str| path.rsplit("::").next().unwrap_or_default().to_owned();
        let (owner, implemented) = qualifier.split_once(" as ").unzip();
        if let (Some(owner), Some(implemented)) = (owner, implemented) {
            spellings.push(format!("<{} as {}>::{method}", last(owner), last(implemented)));
        }
        spellings.push(format!("{}::{method}", owner.unwrap_or(qualifier)));
    }
    spellings
}

/// The characters of a name, each with how many brackets it is inside. A bracket is inside itself.
fn nesting(name: &str) -> impl Iterator<Item = (usize, char, usize)> {
    let (mut depth, mut operator_end) = (0usize, 0);
    name.char_indices().map(move |(at, c)| {
        if name[..at].ends_with("operator") {
            let symbol = ["<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "[]", "<", ">"]
                .into_iter()
                .find(|symbol| name[at..].starts_with(symbol));
            operator_end = at + symbol.map_or(0, str::len);
        }
        let is_bracket = at >= operator_end && !(c == '>' && name[..at].ends_with('-'));
        depth += usize::from(is_bracket && "<[".contains(c));
        let inside = depth;
        depth = depth.saturating_sub(usize::from(is_bracket && ">]".contains(c)));
        (at, c, inside)
    })
}

/// Drops template and generic arguments, but not the `<Type as Trait>` that a Rust path can start with.
fn without_arguments(name: &str) -> String {
    let mut kept = usize::from(name.starts_with('<'));
    let mut out = String::with_capacity(name.len());
    for (_, c, depth) in nesting(name) {
        kept = kept.min(depth);
        if depth <= kept {
            out.push(c);
        } else if out.ends_with("::") {
            out.truncate(out.len() - 2);
        }
    }
    out.trim_end().to_owned()
}

/// Keeps the first `count` arguments of each template: people leave out those that have defaults.
pub(super) fn with_leading_arguments(name: &str, count: usize) -> String {
    // For each open bracket, the commas so far.
    let mut commas = Vec::new();
    let kept = nesting(name).filter(|&(_, c, depth)| {
        commas.resize(depth, 0);
        if let Some(last) = commas.last_mut() {
            *last += usize::from(c == ',');
        }
        let shown = commas[..depth.saturating_sub(usize::from(c == '>'))].iter().all(|&seen| seen < count);
        if c == '>' {
            commas.pop();
        }
        shown
    });
    kept.map(|(_, c, _)| c).collect()
}

/// `Book<int>::add<long>` is also `Book<int>::add`.
fn without_last_arguments(name: &str) -> String {
    let end = nesting(name).filter(|&(.., depth)| depth == 0).last().map_or(name.len(), |(at, c, _)| at + c.len_utf8());
    name[..end].trim_end_matches([':', ' ']).to_owned()
}

/// A name, and what is left of it after each `::`, or each `/` of a Go import path, that is outside brackets.
pub(super) fn suffixes(name: &str) -> impl Iterator<Item = &str> {
    let mut parentheses = 0;
    let cuts = nesting(name).filter_map(move |(at, c, depth)| {
        parentheses += i32::from(c == '(') - i32::from(c == ')');
        let separates = c == ':' && name[..at].ends_with(':') || c == '/' && !name[..at].ends_with("operator");
        (depth == 0 && parentheses == 0 && separates).then(|| &name[at + 1..])
    });
    std::iter::once(name).chain(cuts)
}
