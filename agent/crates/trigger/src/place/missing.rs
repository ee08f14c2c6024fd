//! Why no image has a site.

use crate::diagnostic::{Diagnostic, Fault, nearness, offer, suggest};
use crate::elf::Image;
use crate::syntax::{Site, Trigger};

/// How many symbols are demangled in search of a near name.
const MAX_COMPARED: usize = 20_000;

impl Trigger {
    /// The error for an event that was placed in none of these images.
    pub fn not_found(&self, event: usize, images: &[&Image]) -> Diagnostic {
        let event = &self.events[event];
        let within = event.module().map(|module| format!(" in `{module}`")).unwrap_or_default();
        let typed = &self.text[event.span.clone()];
        let (message, help) = match &event.site {
            _ if images.is_empty() && !within.is_empty() => (
                format!("the target has no module `{}`", event.module().unwrap_or_default()),
                "name a mapped file by its path, its file name or its soname, as in `libc`".to_owned(),
            ),
            Site::Function { name, quoted } => function(name, *quoted, &within, images),
            Site::Usdt { .. } => {
                let notes = images.iter().flat_map(|image| image.usdt_notes());
                let names: Vec<_> = notes.map(|note| format!("{}:{}", note.provider, note.name)).collect();
                let otherwise = if names.is_empty() {
                    "the target has none at all"
                } else {
                    "`ptagent list 'usdt:*'` shows them all"
                };
                (
                    format!("there is no USDT probe `{typed}`{within}"),
                    suggest(typed, names.iter().map(String::as_str), otherwise),
                )
            }
            _ => (
                format!("`{typed}` is not in the code of {}", event.module().unwrap_or("the executable")),
                "give the address that `objdump -d` shows; for a library, write `uprobe:MODULE:ADDRESS`".to_owned(),
            ),
        };
        Fault::new(&event.span, message, help).in_text(&self.text)
    }
}

fn function(name: &str, _quoted: bool, within: &str, images: &[&Image]) -> (String, String) {
    let program = images.iter().find(|image| image.is_executable()).or(images.first());
    let otherwise = if program.is_some_and(|image| image.is_stripped()) {
        "the file is stripped: install its debug symbols"
    } else {
        "`ptagent list` shows the names"
    };
    let near = offer(near_names(name, images), otherwise);
    let help =
        if near != otherwise && otherwise.contains("stripped") { format!("{near} If not, {otherwise}") } else { near };
    (format!("there is no function `{name}`{within}"), help)
}

fn last_name(name: &str) -> &str {
    name.rsplit([':', '.']).next().unwrap_or(name)
}

/// Functions whose own names are close to the last name typed, or start with it.
fn near_names(typed: &str, images: &[&Image]) -> Vec<(usize, String)> {
    let typed = typed
        .split_once('(')
        .filter(|(name, _)| !name.ends_with('.') && !name.is_empty())
        .map_or(typed, |(name, _)| name);
    let last = last_name(typed).trim_matches('*');
    // One slip leaves the start or the end of a name as it was.
    let (head, tail) = last.as_bytes().split_at(last.len() / 2);
    let needles =
        if last.len() < 4 { vec![&[][..]] } else { vec![last.as_bytes(), &tail[1..], &head[..head.len().max(3) - 1]] };
    let symbols = needles.into_iter().flat_map(|needle| {
        images
            .iter()
            .flat_map(move |&image| image.symbols_containing(needle).map(move |symbol| (image, symbol)))
            .take(MAX_COMPARED)
    });
    let ranked = symbols.filter_map(|(image, symbol)| {
        let short = image.name(symbol.address, &symbol.text()).short();
        let own = last_name(short.trim_end_matches("::{{closure}}").trim_end_matches("::{closure#0}"));
        let edits = nearness(last, own).or((last.len() > 3 && own.starts_with(last)).then_some(4))?;
        let scoped = &short[short.ceil_char_boundary(short.len().saturating_sub(typed.len()))..];
        Some((2 * edits + usize::from(nearness(typed, scoped).is_none()), short))
    });
    ranked.collect()
}
