//! System calls, signals and error numbers of x86-64 Linux, and their rules.

mod signatures;

use ptagent_common::rule::reg;
use syscalls::Errno;
use syscalls::x86_64::Sysno;

use crate::compile::{Compiled, Located, Location, Missing, Type, Values, compile};
use crate::diagnostic::{Diagnostic, Fault};
use crate::syntax::{Integer, Literal, Site, Source, Trigger};
pub(crate) use signatures::parameters;

pub(crate) const LAST_SIGNAL: u32 = 64;
/// In order from 1.
pub(crate) const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM",
    "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO",
    "PWR", "SYS",
];
const ARGUMENT_REGISTERS: [u8; 6] = [reg::RDI, reg::RSI, reg::RDX, reg::R10, reg::R8, reg::R9];

pub(crate) fn signal(name: &str) -> Option<u32> {
    let upper = name.to_ascii_uppercase();
    let short = upper.strip_prefix("SIG").unwrap_or(&upper);
    let named = SIGNALS.iter().zip(1..).find(|(known, _)| **known == short).map(|(_, number)| number);
    named.or_else(|| name.parse().ok().filter(|number| (1..=LAST_SIGNAL).contains(number)))
}

pub(crate) fn syscalls() -> impl Iterator<Item = (u32, &'static str)> {
    (0..=Sysno::last().id() as u32).filter_map(|number| Some((number, Sysno::new(number as usize)?.name())))
}

pub(crate) fn errnos() -> impl Iterator<Item = (i32, &'static str)> {
    let aliases = [(Errno::EAGAIN, "EWOULDBLOCK"), (Errno::EOPNOTSUPP, "ENOTSUP"), (Errno::EDEADLK, "EDEADLOCK")];
    (1..600)
        .filter_map(|number| Some((number, Errno::new(number).name()?)))
        .chain(aliases.map(|(errno, name)| (errno.into_raw(), name)))
}

struct Syscall {
    name: &'static str,
    wild: bool,
}

impl Values for Syscall {
    fn locate(&self, source: Source) -> Result<Located, Missing> {
        let Source::Arg(index) = source else {
            return Ok(Located { location: Location::register(reg::RAX), kind: Type::Integer(Integer::I64) });
        };
        let parameters = parameters(self.name);
        match parameters.get(index) {
            Some(kind) => Ok(Located { location: Location::register(ARGUMENT_REGISTERS[index]), kind: kind.clone() }),
            None => Err((
                format!("`{}` has no `{source}`: it takes {}", self.name, parameters.len()),
                "arguments count from `arg0`",
            )),
        }
    }

    fn is_lenient(&self) -> bool {
        self.wild
    }
}

impl Trigger {
    /// The distinct rules of a syscall or signal event, each with the numbers that it serves. Other events have none.
    pub fn kernel_rules(&self, event: usize) -> Result<Vec<(Vec<u32>, Compiled)>, Diagnostic> {
        self.rules_by_number(event).map_err(|fault| fault.in_text(&self.text))
    }

    fn rules_by_number(&self, event: usize) -> Result<Vec<(Vec<u32>, Compiled)>, Fault> {
        let build = |name, wild| compile(self, event, &Syscall { name, wild }, &mut Vec::new());
        let (numbers, wild) = match &self.events[event].site {
            Site::Syscalls { numbers, wild } => (numbers, *wild),
            Site::Signals(numbers) => return Ok(vec![(numbers.clone(), build("", false)?)]),
            _ => return Ok(Vec::new()),
        };
        for comparison in self.events[event].comparisons().filter(|each| each.value.source == Source::Ret) {
            let typed = &self.text[comparison.span.clone()];
            let errno = errnos().find(|(_, name)| typed.ends_with(name)).map(|(_, name)| name);
            if let (Literal::Integer(1..), Some(name)) = (&comparison.literal, errno) {
                return Err(Fault::new(
                    &comparison.span,
                    "a system call returns an error negated",
                    format!("write `-{name}`"),
                ));
            }
        }

        let chosen = || syscalls().filter(|(number, _)| numbers.contains(number));
        if let Some((_, first)) = chosen().next()
            && chosen().all(|(_, name)| build(name, false).is_err())
        {
            build(first, false)?;
        }
        let mut rules: Vec<(Vec<u32>, Compiled)> = Vec::new();
        for (number, name) in chosen() {
            let compiled = match build(name, wild) {
                // It lacks the value that pairs the span.
                Err(_) if wild => continue,
                compiled => compiled?,
            };
            match rules.iter_mut().find(|(_, known)| *known == compiled) {
                Some((numbers, _)) => numbers.push(number),
                None => rules.push((vec![number], compiled)),
            }
        }
        Ok(rules)
    }
}
