//! A parsed trigger, and its canonical text.

use std::fmt::{self, Display};

use ptagent_common::pattern::Piece;

use crate::diagnostic::{Span, printable};
use crate::glob::Glob;

/// A checked trigger. It displays in a canonical form that parses to the same trigger.
#[derive(Clone, Debug)]
pub struct Trigger {
    pub(crate) text: String,
    pub(crate) events: Vec<Event>,
    pub(crate) key: Option<Value>,
    pub(crate) is_logged: bool,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub(crate) site: Site,
    /// The site as it was typed.
    pub(crate) site_text: String,
    /// The name, line or address within it.
    pub(crate) span: Span,
    pub(crate) module: Option<String>,
    pub(crate) condition: Option<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Function,
    /// A source line, an address or a USDT probe.
    Point,
    Syscall,
    Signal,
}

#[derive(Clone, Debug)]
pub(crate) enum Site {
    /// In a quoted name, `*` is no wildcard.
    Function {
        name: String,
        quoted: bool,
    },
    Line {
        file: String,
        line: u64,
    },
    Address(u64),
    Usdt {
        provider: Glob,
        name: Glob,
    },
    Syscalls {
        numbers: Vec<u32>,
        wild: bool,
    },
    Signals(Vec<u32>),
}

#[derive(Clone, Debug)]
pub(crate) enum Condition {
    Compare(Comparison),
    Not(Box<Condition>),
    And(Box<Condition>, Box<Condition>),
    Or(Box<Condition>, Box<Condition>),
}

#[derive(Clone, Debug)]
pub(crate) struct Comparison {
    pub value: Value,
    pub mask: Option<u64>,
    pub operator: Operator,
    pub literal: Literal,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Equal,
    NotEqual,
    AtMost,
    AtLeast,
    Less,
    Greater,
    Matches,
}

impl Operator {
    /// Each comes before any that is its prefix.
    pub const ALL: [Self; 7] =
        [Self::Equal, Self::NotEqual, Self::AtMost, Self::AtLeast, Self::Less, Self::Greater, Self::Matches];

    pub fn text(self) -> &'static str {
        ["==", "!=", "<=", ">=", "<", ">", "~"][self as usize]
    }

    pub fn is_lower_bound(self) -> bool {
        matches!(self, Self::AtLeast | Self::Greater)
    }

    pub fn is_equality(self) -> bool {
        matches!(self, Self::Equal | Self::NotEqual)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Literal {
    Integer(i128),
    Nanoseconds(u64),
    /// Out of 100.
    Percentile(f64),
    Text(Vec<Piece>),
    /// A duration that no call reaches, for a site that is only measured.
    Never,
}

/// A source, and what is done to it, innermost first.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub source: Source,
    pub accesses: Vec<Access>,
    /// The result is the address of a string.
    pub string: bool,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Latency,
    Stuck,
    Tid,
    Cpu,
    Comm,
    Ret,
    Arg(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    Cast(Integer),
    Load(Integer, i32),
}

/// An integer type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Integer {
    pub bytes: u8,
    pub signed: bool,
}

impl Integer {
    pub const U64: Self = Self { bytes: 8, signed: false };
    pub const I64: Self = Self { bytes: 8, signed: true };
    pub const U32: Self = Self { bytes: 4, signed: false };
    pub const I32: Self = Self { bytes: 4, signed: true };

    pub fn new(bytes: u64, signed: bool) -> Option<Self> {
        matches!(bytes, 1 | 2 | 4 | 8).then_some(Self { bytes: bytes as u8, signed })
    }

    /// The least and the greatest value.
    pub fn limits(self) -> (i128, i128) {
        let count = 1i128 << (self.bytes * 8);
        if self.signed { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
    }
}

impl Source {
    pub fn is_time(self) -> bool {
        matches!(self, Self::Latency | Self::Stuck)
    }
}

impl Value {
    pub fn is_text(&self) -> bool {
        self.string || self.source == Source::Comm
    }
}

impl Condition {
    /// The comparisons from left to right, each with whether it stands under an odd number of `!`.
    pub fn comparisons(&self) -> Vec<(&Comparison, bool)> {
        match self {
            Self::Compare(comparison) => vec![(comparison, false)],
            Self::Not(inner) => inner.comparisons().into_iter().map(|(each, negated)| (each, !negated)).collect(),
            Self::And(left, right) | Self::Or(left, right) => [left.comparisons(), right.comparisons()].concat(),
        }
    }
}

impl Trigger {
    /// The trigger as it was typed.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether it is from `--calls`: it never fires, and each call is kept in the recording.
    pub fn is_logged(&self) -> bool {
        self.is_logged
    }

    /// One event, or the two of a span.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The sites without their conditions.
    pub fn site_name(&self) -> String {
        printable(&self.events.iter().map(|event| event.site_text.as_str()).collect::<Vec<_>>().join(" ~~ "))
    }

    /// Whether a condition has `latency` or `stuck`.
    pub fn is_timed(&self) -> bool {
        self.events.iter().flat_map(Event::comparisons).any(|each| each.value.source.is_time())
    }

    /// Whether it needs anything but the time.
    pub fn reads_values(&self) -> bool {
        self.key.is_some() || self.events.iter().flat_map(Event::comparisons).any(|each| !each.value.source.is_time())
    }

    pub(crate) fn closes_span(&self, event: usize) -> bool {
        event == 1
    }

    /// Every value that is read at an event, the span's key included.
    pub(crate) fn values(&self, event: usize) -> impl Iterator<Item = &Value> {
        self.events[event].comparisons().map(|each| &each.value).chain(&self.key)
    }
}

impl Event {
    pub fn kind(&self) -> EventKind {
        match self.site {
            Site::Function { .. } => EventKind::Function,
            Site::Line { .. } | Site::Address(_) | Site::Usdt { .. } => EventKind::Point,
            Site::Syscalls { .. } => EventKind::Syscall,
            Site::Signals(_) => EventKind::Signal,
        }
    }

    pub fn module(&self) -> Option<&str> {
        self.module.as_deref()
    }

    pub(crate) fn comparisons(&self) -> impl Iterator<Item = &Comparison> {
        self.condition.iter().flat_map(Condition::comparisons).map(|(comparison, _)| comparison)
    }
}

impl Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, event) in self.events.iter().enumerate() {
            write!(f, "{}{}", if index > 0 { " ~~ " } else { "" }, event.site_text)?;
            match &event.condition {
                None | Some(Condition::Compare(Comparison { literal: Literal::Never, .. })) => {}
                Some(condition) => write!(f, ":{condition}")?,
            }
        }
        self.key.iter().try_for_each(|key| write!(f, " by {key}"))
    }
}

impl Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let under_and = |side: &Self| if matches!(side, Self::Or(..)) { format!("({side})") } else { side.to_string() };
        match self {
            Self::Compare(comparison) => comparison.fmt(f),
            Self::Not(inner) if matches!(**inner, Self::And(..) | Self::Or(..)) => write!(f, "!({inner})"),
            Self::Not(inner) => write!(f, "!{inner}"),
            Self::And(left, right) => write!(f, "{} && {}", under_and(left), under_and(right)),
            Self::Or(left, right) => write!(f, "{left} || {right}"),
        }
    }
}

impl Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mask = self.mask.map(|mask| format!("&{mask:#x}")).unwrap_or_default();
        write!(f, "{}{mask}{}", self.value, self.operator.text())?;
        match &self.literal {
            Literal::Integer(integer) => write!(f, "{integer}"),
            Literal::Nanoseconds(time) => write!(f, "{time}ns"),
            Literal::Percentile(share) => write!(f, "p{share}"),
            Literal::Never => write!(f, "{}ns", u64::MAX),
            Literal::Text(pieces) => {
                let text = pieces.iter().map(|piece| match *piece {
                    Piece::AnyRun => "*".to_owned(),
                    Piece::AnyByte => "?".to_owned(),
                    Piece::Byte(byte @ (b'*' | b'?')) => format!("\\{}", char::from(byte)),
                    Piece::Byte(byte) => byte.escape_ascii().to_string(),
                });
                write!(f, "\"{}\"", text.collect::<String>())
            }
        }
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.accesses.iter().fold(self.source.to_string(), |inner, access| match access {
            Access::Cast(integer) => format!("{integer}({inner})"),
            Access::Load(integer, 0) => format!("{integer}[{inner}]"),
            Access::Load(integer, offset) => format!("{integer}[{inner}{offset:+}]"),
        });
        if self.string { write!(f, "str({text})") } else { f.write_str(&text) }
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Arg(index) => write!(f, "arg{index}"),
            named => f.write_str(&format!("{named:?}").to_lowercase()),
        }
    }
}

impl Display for Integer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.signed { 'i' } else { 'u' }, self.bytes * 8)
    }
}
