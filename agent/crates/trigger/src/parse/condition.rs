//! Conditions, by recursive descent.

use ptagent_common::rule::{MAX_STEPS, MAX_TERMS};

use super::field::Field;
use super::literal;
use crate::diagnostic::{Fault, suggest};
use crate::syntax::{Access, Comparison, Condition, Integer, Operator, Source, Value};
use crate::{MAX_ARGUMENTS, MAX_NESTING};

const SOURCES: [Source; 6] = [Source::Latency, Source::Stuck, Source::Ret, Source::Tid, Source::Cpu, Source::Comm];
const WORDS: [&str; 16] = [
    "latency", "stuck", "ret", "tid", "cpu", "comm", "arg0", "str", "i8", "u8", "i16", "u16", "i32", "u32", "i64",
    "u64",
];

pub(super) fn parse(text: Field) -> Result<Condition, Fault> {
    let mut parser = Parser { rest: text, terms: 0 };
    let condition = parser.any(0)?;
    parser.end()?;
    Ok(condition)
}

/// The value after `by`.
pub(super) fn key(text: Field) -> Result<Value, Fault> {
    let mut parser = Parser { rest: text, terms: 0 };
    let value = parser.value(0)?;
    if value.is_text() || value.source.is_time() || !parser.rest.text.is_empty() {
        return Err(text.fault("a span is paired by one integer", "write an identifier or a pointer, as in `by arg0`"));
    }
    Ok(value)
}

/// Whether a field that could be a name is meant as a condition, even a faulty one.
pub(super) fn resembles(text: Field) -> bool {
    let (word, rest) = first_word(text);
    let is_value = source(word).is_some() || WORDS.contains(&word) && rest.starts_with(['(', '[']);
    is_value && !rest.starts_with([':', '.', '*']) || is_comparison(text)
}

/// Whether a field starts with a word and an operator, as no function's name does.
pub(super) fn is_comparison(text: Field) -> bool {
    let (word, rest) = first_word(text);
    let below_number = rest.strip_prefix('<').is_some_and(|rest| {
        rest.starts_with('=')
            || rest.trim_start().starts_with(|c: char| c == '-' || c.is_numeric()) && !rest.contains('>')
    });
    !word.is_empty() && word != "operator" && (rest.starts_with(['=', '!', '>', '~', '&']) || below_number)
}

fn first_word<'a>(mut text: Field<'a>) -> (&'a str, &'a str) {
    text.take_while(|c| c == '!' || c == '(' || c.is_whitespace());
    (text.word().text, text.text)
}

fn source(word: &str) -> Option<Source> {
    let argument = || word.strip_prefix("arg")?.parse().ok().map(Source::Arg);
    SOURCES.into_iter().find(|source| source.to_string() == word).or_else(argument)
}

fn integer_type(word: &str) -> Option<Integer> {
    let bits: u64 = word.strip_prefix(['i', 'u']).filter(|_| WORDS.contains(&word))?.parse().ok()?;
    Integer::new(bits / 8, word.starts_with('i'))
}

struct Parser<'a> {
    rest: Field<'a>,
    terms: usize,
}

impl Parser<'_> {
    fn end(&self) -> Result<(), Fault> {
        if self.rest.text.is_empty() { Ok(()) } else { Err(self.unjoined()) }
    }

    fn unjoined(&self) -> Fault {
        self.rest.fault("this follows a whole comparison", "join comparisons with `&&` or `||`")
    }

    fn any(&mut self, nesting: usize) -> Result<Condition, Fault> {
        let mut left = self.all(nesting)?;
        while self.rest.eat("||") {
            left = Condition::Or(Box::new(left), Box::new(self.all(nesting)?));
        }
        Ok(left)
    }

    fn all(&mut self, nesting: usize) -> Result<Condition, Fault> {
        let mut left = self.unary(nesting)?;
        while self.rest.eat("&&") {
            left = Condition::And(Box::new(left), Box::new(self.unary(nesting)?));
        }
        Ok(left)
    }

    fn unary(&mut self, nesting: usize) -> Result<Condition, Fault> {
        if nesting > MAX_NESTING {
            let message = format!("a condition can nest {MAX_NESTING} deep");
            return Err(self.rest.fault(message, "remove some parentheses or `!`"));
        }
        if self.rest.eat("!") {
            return Ok(Condition::Not(Box::new(self.unary(nesting + 1)?)));
        }
        if !self.at_masked_value() && self.rest.eat("(") {
            let inner = self.any(nesting + 1)?;
            return if self.rest.eat(")") { Ok(inner) } else { Err(self.unjoined()) };
        }
        self.comparison().map(Condition::Compare)
    }

    /// Whether `(arg0 & 4)` comes next, as C has it written.
    fn at_masked_value(&self) -> bool {
        let mut ahead = Parser { rest: self.rest, terms: 0 };
        ahead.rest.eat("(") && matches!(ahead.masked_value(), Ok((_, Some(_)))) && ahead.rest.eat(")")
    }

    fn masked_value(&mut self) -> Result<(Value, Option<u64>), Fault> {
        let value = self.value(0)?;
        if self.rest.text.starts_with("&&") || !self.rest.eat("&") {
            return Ok((value, None));
        }
        let token = literal::token(&mut self.rest);
        let mask = literal::integer(token.text).and_then(|mask| u64::try_from(mask).ok()).filter(|&mask| mask != 0);
        match mask {
            Some(_) if value.is_text() || value.source.is_time() => {
                Err(token.fault(format!("`{value}` takes no mask"), "remove it"))
            }
            Some(_) => Ok((value, mask)),
            None => {
                Err(token.fault("a mask is a positive integer of up to 64 bits", format!("write `{value}&0x40!=0`")))
            }
        }
    }

    fn comparison(&mut self) -> Result<Comparison, Fault> {
        let whole = self.rest;
        self.terms += 1;
        if self.terms > MAX_TERMS {
            let message = format!("a condition can have {MAX_TERMS} comparisons");
            return Err(whole.fault(message, "split it: repeating `--trigger` means \"or\""));
        }
        let wrapped = self.rest.eat("(");
        let (value, mask) = self.masked_value()?;
        if wrapped {
            self.rest.eat(")");
        }
        let left = self.since(whole);
        let Some(operator) = Operator::ALL.into_iter().find(|operator| self.rest.eat(operator.text())) else {
            return Err(self.missing_operator(left, &value));
        };
        let literal = literal::parse(&mut self.rest, &value, operator)?;
        Ok(Comparison { value, mask, operator, literal, span: self.since(whole).span() })
    }

    /// What has been consumed since `earlier` remained.
    fn since<'a>(&self, earlier: Field<'a>) -> Field<'a> {
        earlier.slice(0..self.rest.start - earlier.start)
    }

    fn missing_operator(&self, left: Field, value: &Value) -> Fault {
        let example = match value {
            _ if value.source.is_time() => ">5ms",
            _ if value.is_text() => "==\"text\"",
            _ => "!=0",
        };
        let (mut rest, name) = (self.rest, left.text);
        let symbols = rest.take_while(|c| "=<>!~".contains(c));
        let right = literal::token(&mut rest).text;
        match symbols.text {
            "" if self.rest.text.is_empty() => left.fault(
                format!("`{name}` is not compared with anything"),
                format!(
                    "the shell takes a bare `>` or `<` for itself: quote the trigger, as in 'SITE:{name}{example}'"
                ),
            ),
            "" => left.fault(format!("`{name}` is not compared with anything"), format!("write `{name}{example}`")),
            typed => {
                let meant = match typed {
                    "=>" => format!("{name}>={right}"),
                    "=<" => format!("{name}<={right}"),
                    "=~" => format!("{name}~\"GLOB\""),
                    "!~" => format!("!({name}~\"GLOB\")"),
                    _ if right.is_empty() => format!("{name}{example}"),
                    _ => format!("{name}=={right}"),
                };
                symbols.fault(format!("`{typed}` is not a comparison"), format!("write `{meant}`"))
            }
        }
    }

    fn value(&mut self, nesting: usize) -> Result<Value, Fault> {
        let whole = self.rest;
        let word = self.rest.word();
        if let Some(source) = source(word.text) {
            if matches!(source, Source::Arg(index) if index >= MAX_ARGUMENTS) {
                return Err(word.fault("there is no such argument", format!("the last is `arg{}`", MAX_ARGUMENTS - 1)));
            }
            return Ok(Value { source, accesses: Vec::new(), string: false, span: word.span() });
        }
        let integer = integer_type(word.text);
        if integer.is_none() && word.text != "str" {
            let all = "a value is latency, stuck, ret, arg0, tid, cpu, comm, str(arg0), i32(arg0) or u64[arg0+8]";
            return Err(match word.text {
                "" => whole.fault("a value is missing here", all),
                "retval" => word.fault("`retval` is not a value", "did you mean `ret`?"),
                typed => word.fault(format!("`{typed}` is not a value"), suggest(typed, WORDS, all)),
            });
        }
        if nesting > MAX_STEPS {
            return Err(too_many_steps(whole));
        }
        let load = integer.is_some() && self.rest.eat("[");
        if !load && !self.rest.eat("(") {
            return Err(word.fault(format!("`{}` needs a value", word.text), format!("write `{}(arg0)`", word.text)));
        }
        let mut value = self.value(nesting + 1)?;
        if value.is_text() || !matches!(value.source, Source::Arg(_) | Source::Ret) {
            let message = format!("`{}` applies to arguments, `ret` and memory", word.text);
            return Err(Fault::new(&value.span, message, format!("write `{value}` by itself")));
        }
        match integer {
            Some(integer) if load => value.accesses.push(Access::Load(integer, self.offset()?)),
            Some(integer) => value.accesses.push(Access::Cast(integer)),
            None => value.string = true,
        }
        let closer = if load { "]" } else { ")" };
        if !self.rest.eat(closer) {
            return Err(self
                .rest
                .fault(format!("expected `{closer}`"), "an offset goes in a read, as in `u32[arg0+8]`"));
        }
        if value.accesses.len() > MAX_STEPS {
            return Err(too_many_steps(self.since(whole)));
        }
        Ok(Value { span: self.since(whole).span(), ..value })
    }

    fn offset(&mut self) -> Result<i32, Fault> {
        let sign = match () {
            () if self.rest.eat("+") => 1,
            () if self.rest.eat("-") => -1,
            () => return Ok(0),
        };
        let token = literal::token(&mut self.rest);
        literal::integer(token.text)
            .and_then(|offset| i32::try_from(sign * offset).ok())
            .ok_or_else(|| token.fault("an offset is an integer of up to 31 bits", "write it as in `u32[arg0+8]`"))
    }
}

fn too_many_steps(value: Field) -> Fault {
    value.fault(format!("a value can take {MAX_STEPS} reads and casts"), "probe a function that is closer to the data")
}
