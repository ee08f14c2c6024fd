//! What a value is compared with.

use ptagent_common::pattern::{MAX_PATTERN_BYTES, Piece};

use super::field::Field;
use crate::diagnostic::{Fault, suggest};
use crate::kernel;
use crate::syntax::{Literal, Operator, Source, Value};

/// The kernel keeps this much of a thread's name.
const COMM_BYTES: usize = 15;
const SECOND: u128 = 1_000_000_000;
const UNITS: [(&str, u128); 9] = [
    ("ns", 1),
    ("us", 1000),
    ("\u{b5}s", 1000),
    ("\u{3bc}s", 1000),
    ("ms", 1_000_000),
    ("s", SECOND),
    ("m", 60 * SECOND),
    ("min", 60 * SECOND),
    ("h", 3600 * SECOND),
];

pub(super) fn parse(rest: &mut Field, value: &Value, operator: Operator) -> Result<Literal, Fault> {
    let left = format!("{value}{}", operator.text());
    if value.is_text() {
        return text(rest, value, operator, &left);
    }
    if operator == Operator::Matches || rest.text.starts_with('"') {
        let message = format!("`{value}` is a number, and cannot be compared with a string");
        return Err(Fault::new(
            &value.span,
            message,
            "compare strings as in `str(arg0)~\"/etc/*\"` or `comm==\"name\"`",
        ));
    }
    let whole = *rest;
    let token = token(rest);
    if token.text.is_empty() {
        let example = if value.source.is_time() { "5ms" } else { "1" };
        return Err(
            whole.fault(format!("`{value}` needs something to compare with"), format!("write `{left}{example}`"))
        );
    }
    if value.source.is_time() { time(token, rest, &left) } else { number(token).map(Literal::Integer) }
}

pub(super) fn token<'a>(rest: &mut Field<'a>) -> Field<'a> {
    let sign = usize::from(rest.text.starts_with('-'));
    let length = rest.text[sign..].find(|c: char| !c.is_alphanumeric() && c != '_' && c != '.');
    rest.take(length.map_or(rest.text.len(), |length| sign + length))
}

/// An integer whose magnitude fits in 64 bits. As in C, a leading zero means octal.
pub(super) fn integer(text: &str) -> Option<i128> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |text| (-1, text));
    let text = text.starts_with(|c: char| c.is_ascii_digit()).then(|| text.replace('_', "").to_lowercase())?;
    let prefixed = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((text.strip_prefix(prefix).filter(|digits| !digits.is_empty())?, radix)));
    let (digits, radix) = prefixed.unwrap_or((&text, 10));
    u64::from_str_radix(digits, radix).ok().map(|magnitude| sign * i128::from(magnitude))
}

fn number(token: Field) -> Result<i128, Fault> {
    let (sign, name) = token.text.strip_prefix('-').map_or((1, token.text), |name| (-1, name));
    let errno = || kernel::errnos().find(|(_, known)| *known == name).map(|(number, _)| sign * i128::from(number));
    let word = || [("false", 0), ("true", 1), ("NULL", 0)].into_iter().find(|(word, _)| *word == token.text);
    integer(token.text).or_else(errno).or_else(|| Some(word()?.1)).ok_or_else(|| {
        let forms = "write an integer such as `-1`, `4096` or `0x1f`, or an error such as `-ENOENT`";
        if name.starts_with(char::is_alphabetic) {
            let names = kernel::errnos().map(|(_, name)| name);
            token.fault(format!("`{name}` is not a number or an errno"), suggest(name, names, forms))
        } else {
            token.fault(format!("`{}` is not an integer of up to 64 bits", token.text), forms)
        }
    })
}

fn time(token: Field, rest: &mut Field, left: &str) -> Result<Literal, Fault> {
    let is_decimal = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
    if let Some(share) = token.text.strip_prefix('p') {
        let share =
            share.parse().ok().filter(|&percent| share.chars().all(is_decimal) && 0.0 < percent && percent < 100.0);
        let bad = || token.fault("a percentile lies between p0 and p100", format!("write `{left}p99.9`"));
        return share.map(Literal::Percentile).ok_or_else(bad);
    }
    let mut unit = token;
    let amount = unit.take_while(is_decimal).text.replace('_', "");
    let scale = |unit: Field| UNITS.into_iter().find(|(name, _)| *name == unit.text).map(|(_, scale)| scale);
    if unit.text.is_empty() && scale({ *rest }.word()).is_some() {
        unit = rest.word();
    }
    let (whole, fraction) = amount.split_once('.').unwrap_or((&amount, ""));
    let Ok(digits) = format!("{whole}{fraction}").parse::<u64>() else {
        return Err(
            token.fault(format!("`{}` is not a duration", token.text), format!("write `{left}5ms` or `{left}p99`"))
        );
    };
    let Some(scale) = scale(unit) else {
        let message = match unit.text {
            "" => "a duration needs a unit".to_owned(),
            unknown => format!("`{unknown}` is not a unit of time"),
        };
        return Err(token.fault(message, format!("write `{left}{amount}ms`; the units are ns, us, ms, s, min and h")));
    };
    let nanoseconds = u128::from(digits) * scale / 10u128.saturating_pow(fraction.len() as u32);
    i64::try_from(nanoseconds)
        .map(|nanoseconds| Literal::Nanoseconds(nanoseconds as u64))
        .map_err(|_| token.fault("this duration is too long", "the limit is 292 years"))
}

fn text(rest: &mut Field, value: &Value, operator: Operator, left: &str) -> Result<Literal, Fault> {
    let glob = operator == Operator::Matches;
    if !glob && !operator.is_equality() {
        return Err(Fault::new(&value.span, "strings have no order", "compare them with `==`, `!=` or `~`"));
    }
    let Some(length) = rest.quoted_length() else {
        let bare = rest.take_while(|c| !c.is_whitespace() && !"&|)".contains(c));
        let help = format!("write `{left}\"{}\"`, and put the trigger in single quotes", bare.text.trim_matches('\''));
        return Err(bare.fault("a string goes in double quotes", help));
    };
    let token = rest.take(length);
    let mut bytes = token.text[1..length - 1].bytes();
    let mut pieces = Vec::new();
    while let Some(byte) = bytes.next() {
        pieces.push(match byte {
            b'*' if glob => Piece::AnyRun,
            b'?' if glob => Piece::AnyByte,
            b'\\' => Piece::Byte(escape(&mut bytes).ok_or_else(|| {
                token.fault("this string has an unknown escape", r#"the escapes are \" \\ \* \? \n \r \t and \xNN"#)
            })?),
            byte => Piece::Byte(byte),
        });
    }
    let length = pieces.iter().filter(|&&piece| piece != Piece::AnyRun).count();
    if pieces.contains(&Piece::Byte(0)) {
        Err(token.fault("a string ends at its first zero byte", "read bytes as in `u8[arg0+1]`"))
    } else if value.source == Source::Comm && length > COMM_BYTES {
        Err(token.fault(format!("a thread's name has at most {COMM_BYTES} bytes"), "give only the start of the name"))
    } else if length > MAX_PATTERN_BYTES {
        Err(token.fault(format!("a string can have {MAX_PATTERN_BYTES} bytes"), "match a part of it with `~` and `*`"))
    } else {
        Ok(Literal::Text(pieces))
    }
}

fn escape(bytes: &mut impl Iterator<Item = u8>) -> Option<u8> {
    let digit = |byte: Option<u8>| char::from(byte?).to_digit(16).map(|digit| digit as u8);
    match bytes.next()? {
        b'n' => Some(b'\n'),
        b'r' => Some(b'\r'),
        b't' => Some(b'\t'),
        b'x' => Some(digit(bytes.next())? << 4 | digit(bytes.next())?),
        byte => b"\"'\\*?".contains(&byte).then_some(byte),
    }
}
