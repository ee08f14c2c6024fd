//! A condition and the whereabouts of its values, to a [`Rule`].

use ptagent_common::pattern::Pattern;
use ptagent_common::rule::{ACCEPT, MAX_STEPS, Operand, REJECT, Rule, Step, Term, action, flag, reg, source, test};

use crate::diagnostic::Fault;
use crate::syntax::{Access, Comparison, Condition, Integer, Literal, Operator, Source, Trigger, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Compiled {
    /// `trigger` is left 0, and the literal of a string term is an index into `patterns`.
    pub rule: Rule,
    pub patterns: Vec<Pattern>,
    /// The values that the condition names, each once, durations apart.
    pub values: Vec<ValueName>,
    /// Terms whose literal is yet to be learned, and cannot be exceeded until then, with a share between 0 and 1.
    pub percentiles: Vec<(usize, f64)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueName {
    pub term: usize,
    pub name: String,
    pub format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Signed,
    Unsigned,
    Hex,
    Text,
}

/// Where a value is: `constant + base + (index << scale)`, or the memory there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub constant: u64,
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    pub in_memory: bool,
    /// Low bits of the register that are not part of the value.
    pub shift: u8,
}

impl Location {
    pub fn register(base: u8) -> Self {
        Self { constant: 0, base, index: reg::NONE, scale: 0, in_memory: false, shift: 0 }
    }

    pub fn constant(constant: u64) -> Self {
        Self { constant, ..Self::register(reg::NONE) }
    }

    pub fn memory(base: u8, offset: i64) -> Self {
        Self { constant: offset as u64, in_memory: true, ..Self::register(base) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Integer(Integer),
    Pointer,
    /// Nothing says what it is.
    Unknown,
    /// A structure or the like, of which a cast takes the first bytes.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Located {
    pub location: Location,
    pub kind: Type,
}

/// Why an argument or a result cannot be read, and what to do about it.
pub(crate) type Missing = (String, &'static str);

/// The arguments and the result at one site.
pub(crate) trait Values {
    /// `source` is an argument or `ret`.
    fn locate(&self, source: Source) -> Result<Located, Missing>;

    /// Whether the site is one of many unlike ones, where a comparison that makes no sense is just false.
    fn is_lenient(&self) -> bool {
        false
    }
}

impl<F: Fn(Source) -> Result<Located, Missing>> Values for F {
    fn locate(&self, source: Source) -> Result<Located, Missing> {
        self(source)
    }
}

/// Compiles an event for one site. What the user should know of how it is judged goes to `notes`.
pub(crate) fn compile(
    trigger: &Trigger,
    event: usize,
    values: &dyn Values,
    notes: &mut Vec<String>,
) -> Result<Compiled, Fault> {
    let at_exit = trigger
        .values(event)
        .any(|value| value.source == Source::Ret || value.source.is_time() && !trigger.closes_span(event));
    let mut compiler = Compiler { values, at_exit, notes, out: Compiled::default() };
    if let Some(condition) = &trigger.events[event].condition {
        compiler.condition(condition, ACCEPT, REJECT)?;
    }
    let key = trigger.key.as_ref().map(|key| compiler.key(key)).transpose()?;

    let last = &trigger.events[trigger.events.len() - 1];
    let rule = &mut compiler.out.rule;
    rule.key = key.unwrap_or(operand(source::REGISTERS, Location::constant(0)));
    rule.threshold = trigger.threshold();
    rule.action = if trigger.events.len() == 1 { action::FIRE } else { [action::OPEN, action::CLOSE][event] };
    let flags = [
        (flag::AT_EXIT, at_exit),
        (flag::BY_VALUE, key.is_some()),
        (flag::STUCK, last.comparisons().any(|each| each.value.source == Source::Stuck)),
        (
            flag::READS_AT_ENTRY,
            trigger.values(event).any(|value| value.source != Source::Ret && !value.source.is_time()),
        ),
    ];
    rule.flags = flags.into_iter().filter(|(_, set)| *set).map(|(flag, _)| flag).sum();
    Ok(compiler.out)
}

/// The duration below which the condition cannot have this outcome.
fn least_time(condition: &Condition, outcome: bool) -> u64 {
    match condition {
        Condition::Compare(Comparison { literal: Literal::Nanoseconds(time), operator, .. }) => {
            if operator.is_lower_bound() == outcome { *time } else { 0 }
        }
        Condition::Compare(_) => 0,
        Condition::Not(inner) => least_time(inner, !outcome),
        Condition::And(left, right) | Condition::Or(left, right) => {
            let (left, right) = (least_time(left, outcome), least_time(right, outcome));
            if matches!(condition, Condition::And(..)) == outcome { left.max(right) } else { left.min(right) }
        }
    }
}

fn operand(source: u8, at: Location) -> Operand {
    Operand { source, constant: at.constant, base: at.base, index: at.index, scale: at.scale, ..Operand::default() }
}

fn step(integer: Integer, load: bool) -> Step {
    Step { bytes: integer.bytes, signed: integer.signed.into(), load: load.into(), ..Step::default() }
}

struct Compiler<'a> {
    values: &'a dyn Values,
    at_exit: bool,
    notes: &'a mut Vec<String>,
    out: Compiled,
}

impl Compiler<'_> {
    fn condition(&mut self, condition: &Condition, on_true: u8, on_false: u8) -> Result<(), Fault> {
        let after = |left: &Condition| self.out.rule.len + left.comparisons().len() as u8;
        match condition {
            Condition::Not(inner) => self.condition(inner, on_false, on_true),
            Condition::And(left, right) => {
                self.condition(left, after(left), on_false)?;
                self.condition(right, on_true, on_false)
            }
            Condition::Or(left, right) => {
                self.condition(left, on_true, after(left))?;
                self.condition(right, on_true, on_false)
            }
            Condition::Compare(comparison) => {
                let term = match self.term(comparison) {
                    Err(_) if self.values.is_lenient() => {
                        Term { operand: operand(source::REGISTERS, Location::constant(0)), ..Term::default() }
                    }
                    term => term?,
                };
                self.out.rule.terms[usize::from(self.out.rule.len)] = Term { on_true, on_false, ..term };
                self.out.rule.len += 1;
                Ok(())
            }
        }
    }

    fn key(&self, value: &Value) -> Result<Operand, Fault> {
        Ok(self.read(value, None)?.0)
    }

    fn term(&mut self, comparison: &Comparison) -> Result<Term, Fault> {
        let Comparison { value, mask, operator, .. } = comparison;
        let index = usize::from(self.out.rule.len);
        // A caller extends a narrower argument to 32 bits, so these come out the same for any integer type.
        let is_small = |number: i128| (0..=i32::MAX.into()).contains(&number);
        let fits_any_type = match (mask, &comparison.literal) {
            (Some(mask), _) => is_small((*mask).into()),
            (None, Literal::Integer(number)) => operator.is_equality() && is_small(*number),
            _ => false,
        };
        let (operand, kind) = self.read(value, fits_any_type.then_some(Integer::U32))?;
        let integer = match kind {
            Type::Integer(integer) => integer,
            Type::Unknown => {
                let note = format!(
                    "no type is known for {value}, so its low 32 bits are compared: \
                     write u8({value}) for a bool, or u64({value}) for all 64"
                );
                if mask.is_none() && !self.notes.contains(&note) {
                    self.notes.push(note);
                }
                Integer::U32
            }
            _ => Integer::U64,
        };

        let mut test = match operator {
            Operator::Equal | Operator::Matches => test::EQUAL,
            Operator::NotEqual => test::LESS | test::GREATER,
            Operator::Less => test::LESS,
            Operator::AtMost => test::LESS | test::EQUAL,
            Operator::Greater => test::GREATER,
            Operator::AtLeast => test::GREATER | test::EQUAL,
        };
        let literal = match &comparison.literal {
            Literal::Nanoseconds(time) => *time,
            Literal::Never => u64::MAX,
            Literal::Percentile(percent) => {
                self.out.percentiles.push((index, percent / 100.0));
                u64::MAX
            }
            Literal::Text(pieces) => {
                test |= test::STRING;
                self.out.patterns.push(Pattern::new(pieces.iter().copied()).expect("the parser checks the length"));
                self.out.patterns.len() as u64 - 1
            }
            Literal::Integer(number) => {
                test = self.fit(comparison, *number, integer, test)?;
                *number as u64
            }
        };

        let name = value.to_string();
        if !value.source.is_time() && self.out.values.iter().all(|known| known.name != name) {
            let format = match () {
                () if value.is_text() => Format::Text,
                () if mask.is_some() || kind == Type::Pointer => Format::Hex,
                () if integer.signed => Format::Signed,
                () => Format::Unsigned,
            };
            self.out.values.push(ValueName { term: index, name, format });
        }
        Ok(Term { operand, mask: mask.unwrap_or(u64::MAX), literal, test, ..Term::default() })
    }

    /// Completes the test for an integer, and refuses one that the value's type settles in advance.
    fn fit(&self, comparison: &Comparison, number: i128, integer: Integer, test: u8) -> Result<u8, Fault> {
        let (least, greatest) = comparison.mask.map_or(integer.limits(), |mask| (0, mask.into()));
        let relations = [
            (test::LESS, least < number),
            (test::EQUAL, (least..=greatest).contains(&number)),
            (test::GREATER, greatest > number),
        ];
        let possible: u8 = relations.into_iter().filter(|(_, possible)| *possible).map(|(bit, _)| bit).sum();
        if possible & test::EQUAL != 0 && possible & test != 0 {
            return Ok(test | if least < 0 { test::SIGNED } else { 0 });
        }
        let always = possible & test != 0;
        if always && self.values.is_lenient() {
            return Ok(test::LESS | test::EQUAL | test::GREATER);
        }
        let value = &comparison.value;
        let other = Integer {
            bytes: if number.abs() >> (integer.bytes * 8) > 0 { 8 } else { integer.bytes },
            signed: number <= 0,
        };
        let help = match comparison.mask {
            Some(mask) => format!("`{value}&{mask:#x}` lies between 0 and {mask}"),
            None => format!(
                "`{value}` is {integer}, from {least} to {greatest}; to read it otherwise, write `{other}({value})`"
            ),
        };
        Err(Fault::new(&comparison.span, format!("this is {} true", if always { "always" } else { "never" }), help))
    }

    /// How to read a value, and its type. One of unknown type is read as `assumed`, if there is that.
    fn read(&self, value: &Value, assumed: Option<Integer>) -> Result<(Operand, Type), Fault> {
        let builtin = |source, integer, at_exit: bool| {
            Ok((Operand { at_exit: at_exit.into(), ..operand(source, Location::constant(0)) }, Type::Integer(integer)))
        };
        let fault = |message: String, help: String| Fault::new(&value.span, message, help);
        let name = value.source;
        let Located { location, mut kind } = match name {
            Source::Latency => return builtin(source::LATENCY, Integer::U64, self.at_exit),
            Source::Stuck => return builtin(source::STUCK, Integer::U64, self.at_exit),
            Source::Tid => return builtin(source::TID, Integer::U32, false),
            Source::Cpu => return builtin(source::CPU, Integer::U32, false),
            Source::Comm => return builtin(source::COMM, Integer::U64, false),
            Source::Ret | Source::Arg(_) => self.values.locate(name).map_err(|(why, help)| fault(why, help.into()))?,
        };

        let plain = value.accesses.is_empty() && !value.string;
        let first = match (&kind, assumed) {
            (Type::Integer(integer), _) => *integer,
            (Type::Unknown, Some(assumed)) if plain => assumed,
            (Type::Unknown, None) if plain => {
                let message =
                    format!("this depends on the width and sign of `{name}`, and there is no DWARF to give them");
                return Err(fault(message, format!("say which, as in `i32({name})`, `i64({name})` or `u64({name})`")));
            }
            (Type::Other, _) if !matches!(value.accesses.first(), Some(Access::Cast(_))) => {
                let message = format!("`{name}` is not an integer or a pointer");
                return Err(fault(message, format!("to read its first bytes, write `u64({name})` or `u8({name})`")));
            }
            _ => Integer::U64,
        };
        let mut steps = vec![Step { shift: location.shift, ..step(first, location.in_memory) }];
        let check_pointer = |kind: &Type| match kind {
            Type::Integer(integer) if integer.bytes < 8 => {
                Err(fault(format!("this uses a value of type {integer} as an address"), "a pointer has 64 bits".into()))
            }
            _ => Ok(()),
        };
        for access in &value.accesses {
            let (Access::Cast(integer) | Access::Load(integer, _)) = *access;
            match (*access, steps.last_mut()) {
                (Access::Load(_, offset), _) => {
                    check_pointer(&kind)?;
                    steps.push(Step { offset, ..step(integer, true) });
                }
                (_, Some(last)) if integer.bytes <= last.bytes => {
                    (last.bytes, last.signed) = (integer.bytes, integer.signed.into());
                }
                _ => steps.push(step(integer, false)),
            }
            kind = Type::Integer(integer);
        }
        if value.string {
            check_pointer(&kind)?;
        }
        steps.retain(|step| step.load != 0 || step.bytes < 8);

        let mut operand = Operand { at_exit: (name == Source::Ret).into(), ..operand(source::REGISTERS, location) };
        let Some(room) = operand.steps.get_mut(..steps.len()) else {
            let message = format!("a value can take {MAX_STEPS} reads and casts, and `{name}` itself takes one here");
            return Err(fault(message, "probe a function that is closer to the data".into()));
        };
        room.copy_from_slice(&steps);
        Ok((operand, kind))
    }
}

impl Trigger {
    /// No shorter call or span can fire it.
    pub fn threshold(&self) -> u64 {
        let last = &self.events[self.events.len() - 1];
        let learns = last.comparisons().any(|each| matches!(each.literal, Literal::Percentile(_)));
        last.condition.as_ref().filter(|_| !learns).map_or(0, |condition| least_time(condition, true))
    }
}
