//! Why no image has a site.

use crate::diagnostic::{Diagnostic, Fault, nearness, offer, suggest};
use crate::elf::Image;
use crate::names::Query;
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
            Site::Function { name, .. } => inlined(name, images).unwrap_or_else(|| function(name, &within, images)),
            Site::Line { file, line } => source_line(file, *line, &within, images),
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

fn source_line(file: &str, line: u64, within: &str, images: &[&Image]) -> (String, String) {
    let dwarves = || images.iter().filter_map(|image| image.dwarf());
    let lines = dwarves().flat_map(|dwarf| dwarf.statements(file)).map(|statement| statement.line);
    if let Some(nearest) =
        lines.filter(|&other| other != line).min_by_key(|&other| (other < line, other.abs_diff(line)))
    {
        return (format!("line {line} of `{file}` has no code"), format!("did you mean `{file}:{nearest}`?"));
    }
    let names: Vec<_> = dwarves().flat_map(|dwarf| dwarf.file_names()).collect();
    let help = suggest(
        file.rsplit('/').next().unwrap_or(file),
        names.iter().map(String::as_str),
        "build it with -g, or install the debug symbols",
    );
    (format!("no DWARF line table{within} has the file `{file}`"), help)
}

fn inlined(name: &str, images: &[&Image]) -> Option<(String, String)> {
    let last = last_name(name);
    // The name is not wholly inlined if a function of its own has it, in some other scope.
    let query = Query::new(last, true);
    let image_and_copy = |image: &&'_ Image| Some(image.function_name(image.dwarf()?.inlined_copy(last)?));
    let host =
        images.iter().all(|image| query.find(image).is_empty()).then(|| images.iter().find_map(image_and_copy))??;
    let example = host.map(|host| format!(", such as `{host}`")).unwrap_or_default();
    let help =
        format!("probe one of its lines as `FILE:LINE` or a function that calls it{example}, or mark it noinline");
    Some((format!("`{name}` is wholly inlined, and has no code of its own"), help))
}

fn function(name: &str, within: &str, images: &[&Image]) -> (String, String) {
    let program = images.iter().find(|image| image.is_executable()).or(images.first());
    let otherwise = if program.is_some_and(|image| image.is_stripped()) {
        "the file is stripped: install its debug symbols"
    } else {
        "`ptagent list` shows the names"
    };
    let near = offer(near_names(name, images), otherwise);
    let help = match (near != otherwise, otherwise.contains("stripped")) {
        (true, true) => format!("{near} If not, {otherwise}"),
        (true, false) if program.is_some_and(|image| image.dwarf().is_none()) => {
            format!("{near} If not, it may be wholly inlined: probe its caller, or build with -g and probe a line")
        }
        _ => near,
    };
    (format!("there is no function `{name}`{within}"), help)
}

/// The function's own name, without scopes, template arguments or parameters.
fn last_name(name: &str) -> &str {
    let name = name
        .split_once('(')
        .filter(|(name, _)| !name.ends_with('.') && !name.is_empty())
        .map_or(name, |(name, _)| name);
    let last = name.rsplit([':', '.']).next().unwrap_or(name);
    last.split('<').next().unwrap_or(last).trim_matches('*')
}

/// Functions whose own names are close to the last name typed, or start with it.
fn near_names(typed: &str, images: &[&Image]) -> Vec<(usize, String)> {
    let last = last_name(typed);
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
