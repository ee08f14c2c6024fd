//! An event: which fields name the site, and which is the condition.

use super::condition;
use super::field::Field;
use crate::diagnostic::{Fault, suggest};
use crate::glob::Glob;
use crate::kernel;
use crate::syntax::{Event, Site};

const KINDS: [&str; 5] = ["func", "uprobe", "usdt", "syscall", "signal"];

pub(super) fn event(whole: Field) -> Result<Event, Fault> {
    let mut fields = whole.split(|before, rest| {
        (rest.starts_with(':') && !rest.starts_with("::") && !before.ends_with(':')).then_some(1)
    });
    if let Some(empty) = fields.iter().find(|field| field.name().0.is_empty()) {
        let what = if fields.len() == 1 { "a site" } else { "a name or a condition" };
        return Err(empty.fault(format!("{what} is missing here"), "a trigger looks like `handle_request:latency>5ms`"));
    }

    // `func`, `signal` and `syscall` are also names of functions: `signal:latency>1ms` times the one in libc.
    let bare = fields.len() == 1 || fields.len() == 2 && condition::resembles(fields[1]);
    let kind = if bare { "" } else { fields[0].text };
    let needed = match kind {
        "uprobe" => 3 + usize::from(fields.get(3).is_some_and(is_number)),
        "usdt" => 3 + usize::from(fields.get(3).is_some_and(|field| is_probe_name(*field))),
        "func" => 2 + usize::from(fields.get(2).is_some_and(is_number)),
        "syscall" | "signal" => 2,
        _ => 1 + usize::from(fields.get(1).is_some_and(is_number)),
    };
    if fields.len() < needed || needed == 3 && kind == "uprobe" && condition::is_comparison(fields[2]) {
        let form = if kind == "usdt" { "usdt:PROVIDER:NAME" } else { "uprobe:MODULE:FUNCTION" };
        return Err(whole.fault(format!("`{kind}` takes two names"), format!("write `{form}`")));
    }
    let rest = fields.split_off(needed);
    if needed == 1 && rest.first().is_some_and(|next| rest.len() > 1 && !condition::resembles(*next)) {
        return Err(unknown_kind(fields[0], whole));
    }
    if let Some(extra) = rest.get(1) {
        return Err(extra.fault("a site takes one condition", "join comparisons with `&&` or `||`"));
    }

    let (module, site, named) = match (kind, fields.as_slice()) {
        ("uprobe", [_, module, code @ ..]) => (Some(module), code_site(code)?, code),
        ("usdt", [_, module @ .., provider, name]) => {
            let site = Site::Usdt { provider: Glob::new(&provider.name().0), name: Glob::new(&name.name().0) };
            (module.first(), site, &fields[needed - 2..])
        }
        ("syscall", [_, set]) => (None, syscalls(*set)?, &fields[1..]),
        ("signal", [_, set]) => (None, signals(*set)?, &fields[1..]),
        ("func", [_, code @ ..]) | (_, code) => (None, code_site(code)?, code),
    };
    let condition = rest.first().map(|text| {
        let stray_name = needed == 1 && !condition::resembles(*text);
        condition::parse(*text).map_err(|fault| if stray_name { stray(fault, fields[0], whole) } else { fault })
    });
    let end = fields[needed - 1].span().end;
    // `func:` is kept where the name alone would be taken for a kind.
    let first = &fields[usize::from(kind == "func" && !KINDS.contains(&fields[1].text))];
    Ok(Event {
        site,
        site_text: whole.text[first.start - whole.start..end - whole.start].to_owned(),
        span: named[0].start..end,
        module: module.map(|module| module.name().0),
        condition: condition.transpose()?,
    })
}

fn is_number(field: &Field) -> bool {
    field.text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_probe_name(field: Field) -> bool {
    !condition::resembles(field)
}

fn unknown_kind(kind: Field, whole: Field) -> Fault {
    let help = match kind.text {
        "uretprobe" | "ur" => "write `uprobe:MODULE:FUNCTION` with a condition on `ret` or `latency`".to_owned(),
        "kprobe" | "kretprobe" | "tracepoint" => {
            "in the kernel, the sites are `syscall:NAME` and `signal:NAME`".to_owned()
        }
        typed => suggest(typed, KINDS, &format!("for a function in a module, write `uprobe:{}`", whole.text)),
    };
    kind.fault(format!("`{}` is not a kind of site", kind.text), help)
}

/// Explains `A:B`, where `B` is no condition: it is a misspelt value, or else `A` is a module or a misspelt kind.
fn stray(fault: Fault, first: Field, whole: Field) -> Fault {
    if fault.help.starts_with("did you mean") { fault } else { unknown_kind(first, whole) }
}

fn code_site(fields: &[Field]) -> Result<Site, Fault> {
    let (name, quoted) = fields[0].name();
    if let Some(number) = fields.get(1) {
        let line = number.text.parse().ok().filter(|&line| line > 0);
        let line = line.ok_or_else(|| number.fault("there is no such line", "lines count from 1"))?;
        return Ok(Site::Line { file: name, line });
    }
    if !quoted && let Some(digits) = name.strip_prefix("0x") {
        let bad = |_| fields[0].fault("this is not an address", "write up to 16 hexadecimal digits, as in `0x401a30`");
        return u64::from_str_radix(digits, 16).map(Site::Address).map_err(bad);
    }
    if !quoted && condition::is_comparison(fields[0]) {
        return Err(fields[0].fault("this condition has no site", format!("write `FUNCTION:{name}`")));
    }
    Ok(Site::Function { name, quoted })
}

/// The members of `{a,b}`, or the one name.
fn members(set: Field) -> Vec<Field> {
    let braced = set.text.starts_with('{') && set.text.ends_with('}');
    if braced { set.slice(1..set.text.len() - 1) } else { set }.split(|_, rest| rest.starts_with(',').then_some(1))
}

fn numbers(set: Field, lookup: impl Fn(Field) -> Result<Vec<u32>, Fault>) -> Result<Vec<u32>, Fault> {
    let mut numbers = members(set).into_iter().map(lookup).collect::<Result<Vec<_>, _>>()?.concat();
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}

fn syscalls(set: Field) -> Result<Site, Fault> {
    let numbers = numbers(set, |member| {
        let glob = Glob::new(member.text);
        let named =
            kernel::syscalls().filter(|(number, name)| glob.matches(name) || member.text.parse() == Ok(*number));
        Some(named.map(|(number, _)| number).collect::<Vec<_>>()).filter(|found| !found.is_empty()).ok_or_else(|| {
            let names = kernel::syscalls().map(|(_, name)| name);
            let help = suggest(member.text, names, "`ptagent list 'syscall:*'` shows them all");
            member.fault(format!("no system call is named `{}`", member.text), help)
        })
    })?;
    Ok(Site::Syscalls { numbers, wild: set.text.contains('*') })
}

fn signals(set: Field) -> Result<Site, Fault> {
    numbers(set, |member| match kernel::signal(member.text) {
        Some(number) => Ok(vec![number]),
        None if member.text == "*" => Ok((1..=kernel::LAST_SIGNAL).collect()),
        None => {
            let typed = member.text.trim_start_matches("SIG");
            let help = suggest(typed, kernel::SIGNALS, "write a name such as `SEGV`, or a number from 1 to 64");
            Err(member.fault(format!("no signal is named `{}`", member.text), help))
        }
    })
    .map(Site::Signals)
}
