//! What can be a trigger.

use std::collections::BTreeMap;

use crate::compile::Type;
use crate::diagnostic::printable;
use crate::elf::{Image, SymbolKind};
use crate::glob::Glob;
use crate::names::Query;
use crate::parse::parse;
use crate::syntax::{EventKind, Site};
use crate::{MAX_TRIGGER_BYTES, kernel};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// A trigger that selects it.
    pub trigger: String,
    pub kind: EventKind,
    /// Its size or its arguments, for people.
    pub detail: String,
}

impl Image {
    /// The functions and then the USDT probes that `glob` matches, each sorted.
    pub fn list(&self, glob: Option<&str>) -> Vec<Listed> {
        let glob = glob.unwrap_or("*");
        let mut listed = self.list_functions(glob);
        listed.extend(self.list_usdt(glob));
        listed.retain(|each| printable(&each.trigger) == each.trigger);
        listed
    }

    fn list_functions(&self, glob: &str) -> Vec<Listed> {
        let query = Query::new(glob, false);
        let mut functions: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for symbol in query.find(self).into_iter().filter(|symbol| symbol.kind != SymbolKind::Label) {
            functions.entry(self.name(symbol.address, &symbol.text()).demangled()).or_default().push(symbol);
        }
        let listed = functions.into_iter().filter_map(|(name, mut symbols)| {
            symbols.sort_by_key(|symbol| symbol.address);
            symbols.dedup_by_key(|symbol| symbol.address);
            let detail = match symbols.as_slice() {
                [only] if only.kind == SymbolKind::Ifunc => "IFUNC".to_owned(),
                [only] => format!("{} bytes", only.size),
                copies => format!("{} copies", copies.len()),
            };
            let raw = symbols[0].text();
            if name == raw && is_identifier(&name) {
                return Some(Listed { trigger: name, kind: EventKind::Function, detail });
            }
            let spellings = [name.clone(), quote(&name), self.name(symbols[0].address, &raw).stem.to_owned()];
            let trigger = spellings.into_iter().find(|text| names_one_function(text, &name, &raw))?;
            Some(Listed { trigger, kind: EventKind::Function, detail })
        });
        listed.collect()
    }

    fn list_usdt(&self, glob: &str) -> Vec<Listed> {
        let glob = Glob::new(glob.strip_prefix("usdt:").unwrap_or(glob));
        let mut probes: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for note in self.usdt_notes() {
            if glob.matches(&note.name) || glob.matches(&format!("{}:{}", note.provider, note.name)) {
                probes.entry(format!("usdt:{}:{}", note.provider, note.name)).or_default().push(note);
            }
        }
        let listed = probes.into_iter().filter(|(trigger, _)| parse(trigger).is_ok()).map(|(trigger, sites)| {
            let kinds = (0..sites[0].arguments.len())
                .map(|index| sites[0].argument(index, self).map_or(Type::Other, |found| found.kind));
            let count = if sites.len() > 1 { format!(", {} sites", sites.len()) } else { String::new() };
            Listed { trigger, kind: EventKind::Point, detail: signature(kinds) + &count }
        });
        listed.collect()
    }
}

/// The system calls that `glob` matches, with or without `syscall:` before it, sorted.
pub fn list_syscalls(glob: Option<&str>) -> Vec<Listed> {
    let glob = Glob::new(glob.map_or("*", |glob| glob.strip_prefix("syscall:").unwrap_or(glob)));
    let mut names: Vec<_> = kernel::syscalls().map(|(_, name)| name).filter(|name| glob.matches(name)).collect();
    names.sort_unstable();
    let listed = |name| Listed {
        trigger: format!("syscall:{name}"),
        kind: EventKind::Syscall,
        detail: signature(kernel::parameters(name)),
    };
    names.into_iter().map(listed).collect()
}

fn signature(kinds: impl IntoIterator<Item = Type>) -> String {
    let name = |kind| match kind {
        Type::Integer(integer) => integer.to_string(),
        Type::Pointer => "pointer".to_owned(),
        Type::Unknown | Type::Other => "?".to_owned(),
    };
    format!("({})", kinds.into_iter().map(name).collect::<Vec<_>>().join(", "))
}

/// Such a name is always read as itself, so a program's many thousands need not be parsed to find that out.
fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.len() <= MAX_TRIGGER_BYTES
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""))
}

/// Whether a trigger's text is read as just this function's name.
fn names_one_function(text: &str, demangled: &str, raw: &str) -> bool {
    parse(text).is_ok_and(|trigger| match &trigger.events[0].site {
        Site::Function { name, quoted } => {
            let query = Query::new(name, *quoted);
            (name == demangled || raw.starts_with(name.as_str()))
                && !query.is_wild()
                && query.could_match(raw.as_bytes())
        }
        _ => false,
    })
}
