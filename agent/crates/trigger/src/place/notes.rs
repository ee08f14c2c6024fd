//! When the calls of a symbol are not all that its name suggests.

use crate::elf::Image;
use crate::names::{Name, Query};

pub(super) fn inlined(image: &Image, start: u64) -> Option<String> {
    let is_inlined = image.dwarf_at_a_glance(start)?.is_also_inlined(start);
    is_inlined.then(|| "it is also inlined into other functions, and those calls are not seen".to_owned())
}

/// What is really timed, if the function is `async` or a coroutine.
pub(super) fn asynchronous(image: &Image, start: u64, name: Name) -> Option<String> {
    if name.is_rust() {
        return rust(image, start, name);
    }
    let mut relatives = name.is_mangled().then(|| image.symbols_containing(name.stem.as_bytes()))?;
    let body = relatives
        .find(|each| each.address != start && (each.name.ends_with(b".actor") || each.name.ends_with(b".resume")))?;
    Some(format!(
        "it is a coroutine, and is timed only until it first suspends; `{}` runs each time that it resumes",
        body.text()
    ))
}

fn rust(image: &Image, start: u64, name: Name) -> Option<String> {
    let advice = "to time all of it, write a span between two functions that it calls";
    let path = name.short();
    let subject = match image.dwarf_at_a_glance(start).and_then(|dwarf| dwarf.own_and_result_names(start)) {
        Some((own, _)) if own.starts_with("{async_") => {
            return Some(format!(
                "it is the body of async code, so each poll is timed and the waits between them are not; {advice}"
            ));
        }
        Some((_, result)) if result.starts_with("{async_") => "it is async, so",
        Some(_) => return None,
        None if path.ends_with('}') => {
            return Some(format!("if it is the body of async code, each poll is timed by itself; {advice}"));
        }
        None if Query::new(&format!("{path}::{{{{closure}}}}"), true).find(image).is_empty() => return None,
        None => "if it is async,",
    };
    Some(format!(
        "{subject} only the making of its future is timed; `{path}::{{{{closure}}}}` times each poll; {advice}"
    ))
}
