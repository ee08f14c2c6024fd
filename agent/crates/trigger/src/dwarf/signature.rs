//! A function's parameters and result.

use gimli::AttributeValue;

use super::die::{Die, MAX_HOPS};
use super::{Dwarf, Place};
use crate::compile::Type;
use crate::syntax::Integer;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Void,
    /// An integer or a pointer.
    Scalar(Type),
    Float {
        bytes: u64,
    },
    /// `only` is its one member, if that is a scalar which fills it.
    Aggregate {
        bytes: Option<u64>,
        only: Option<Type>,
    },
    /// The type is in a file that is not at hand.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compiler {
    Gcc,
    Rust,
    Go,
    Other,
}

pub(crate) struct Parameter {
    pub name: String,
    pub shape: Shape,
    /// At the address that was asked about.
    pub place: Option<Place>,
}

pub(crate) struct Signature {
    pub compiler: Compiler,
    /// In the source's order, `this` included.
    pub parameters: Vec<Parameter>,
    pub variadic: bool,
    pub result: Shape,
    /// Other files can call it.
    pub external: bool,
    /// The compiler says that it has changed how the function is called.
    pub reshaped: bool,
    /// It has arguments that the source does not show, other than `this`.
    pub hidden_arguments: bool,
}

impl Dwarf<'_> {
    /// The signature of the function at an address, or with `innermost` of the one that is inlined there.
    pub fn signature(&self, address: u64, innermost: bool) -> Option<Signature> {
        let (function, inlined) =
            self.functions_at(address).filter(|(function, _)| self.scopes(&function.unit).has_types)?;
        let subject = if innermost { &inlined } else { &function };
        let root = self.die(&function.unit, function.unit.header.root_offset())?;
        let compiler = match root.text(gimli::DW_AT_producer).unwrap_or_default() {
            producer if producer.contains("rustc") => Compiler::Rust,
            producer if producer.starts_with("Go ") => Compiler::Go,
            producer if producer.starts_with("GNU ") => Compiler::Gcc,
            _ => Compiler::Other,
        };

        // A copy lists only the parameters that it kept, in any order. Go's lists them all, and its results too.
        let origin = subject.origin();
        let kept = parameters(subject);
        let declared = if compiler == Compiler::Go { kept.clone() } else { parameters(&origin) };
        let (results, mut declared): (Vec<_>, Vec<_>) =
            declared.into_iter().partition(|die| die.flag(gimli::DW_AT_variable_parameter));
        let (count, mut index) = (declared.len(), 0..);
        declared.retain(|die| index.next() == Some(0) || !die.flag(gimli::DW_AT_artificial));
        let hidden_arguments = declared.len() < count;
        let parameters = declared.into_iter().map(|die| Parameter {
            name: die.text(gimli::DW_AT_name).unwrap_or_default(),
            shape: shape_of(&die, 0),
            place: kept
                .iter()
                .find(|copy| copy.origin().id() == die.origin().id())
                .and_then(|copy| copy.place(&function, address)),
        });
        Some(Signature {
            compiler,
            parameters: parameters.collect(),
            variadic: origin.children().iter().any(|die| die.tag() == gimli::DW_TAG_unspecified_parameters),
            result: shape_of(results.first().unwrap_or(subject), 0),
            external: subject.flag(gimli::DW_AT_external),
            reshaped: [Some(subject.clone()), subject.holder(gimli::DW_AT_calling_convention)].iter().flatten().any(
                |die| {
                    let convention = die.entry.attr_value(gimli::DW_AT_calling_convention);
                    convention
                        .is_some_and(|convention| convention != AttributeValue::CallingConvention(gimli::DW_CC_normal))
                },
            ),
            hidden_arguments,
        })
    }
}

fn parameters<'d, 'a>(function: &Die<'d, 'a>) -> Vec<Die<'d, 'a>> {
    let unpacked = function
        .children()
        .into_iter()
        .flat_map(|die| if die.tag() == gimli::DW_TAG_GNU_formal_parameter_pack { die.children() } else { vec![die] });
    unpacked.filter(|die| die.tag() == gimli::DW_TAG_formal_parameter).collect()
}

/// The shape of the type that an entry has.
fn shape_of(die: &Die, hops: usize) -> Shape {
    let Some(holder) = die.holder(gimli::DW_AT_type) else {
        let is_cut_short = |last: Die| {
            [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification].iter().any(|&name| last.entry.has_attr(name))
        };
        return if die.lineage().last().is_some_and(is_cut_short) { Shape::Unknown } else { Shape::Void };
    };
    let Some(kind) = holder.follow(gimli::DW_AT_type).filter(|_| hops < MAX_HOPS) else { return Shape::Unknown };
    let bytes = kind.number(gimli::DW_AT_byte_size);
    let encoding = match kind.value(gimli::DW_AT_encoding) {
        Some(AttributeValue::Encoding(encoding)) => Some(encoding),
        _ => None,
    };
    match (kind.tag(), encoding) {
        (gimli::DW_TAG_pointer_type | gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type, _) => {
            Shape::Scalar(Type::Pointer)
        }
        // Go describes the pointer that a function value is as the function's type.
        (gimli::DW_TAG_subroutine_type, _) => Shape::Scalar(Type::Pointer),
        (_, Some(gimli::DW_ATE_float)) => Shape::Float { bytes: bytes.unwrap_or(0) },
        (_, Some(gimli::DW_ATE_complex_float | gimli::DW_ATE_decimal_float)) => Shape::Float { bytes: 16 },
        (_, Some(_)) if bytes == Some(0) => Shape::Void,
        (_, Some(encoding)) => {
            let signed = matches!(encoding, gimli::DW_ATE_signed | gimli::DW_ATE_signed_char);
            let integer = bytes.and_then(|bytes| Integer::new(bytes, signed));
            integer.map_or(Shape::Aggregate { bytes, only: None }, |integer| Shape::Scalar(Type::Integer(integer)))
        }
        (
            gimli::DW_TAG_typedef
            | gimli::DW_TAG_const_type
            | gimli::DW_TAG_volatile_type
            | gimli::DW_TAG_restrict_type
            | gimli::DW_TAG_atomic_type
            | gimli::DW_TAG_enumeration_type,
            _,
        ) => shape_of(&kind, hops + 1),
        (gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type, _) => {
            let is_data = |die: &Die| {
                matches!(die.tag(), gimli::DW_TAG_member | gimli::DW_TAG_inheritance | gimli::DW_TAG_variant_part)
                    && !die.flag(gimli::DW_AT_declaration)
            };
            let members: Vec<_> = kind.children().into_iter().filter(is_data).collect();
            let only = match &members[..] {
                [member] if !member.entry.has_attr(gimli::DW_AT_bit_size) => shape_of(member, hops + 1).scalar(),
                _ => None,
            };
            let fills =
                |only: &Type| bytes == Some(if let Type::Integer(integer) = only { integer.bytes.into() } else { 8 });
            Shape::Aggregate { bytes, only: only.filter(fills) }
        }
        _ => Shape::Aggregate { bytes: bytes.filter(|_| kind.tag() == gimli::DW_TAG_union_type), only: None },
    }
}

impl Shape {
    /// The integer or pointer that it is, or is only a wrapper of.
    pub fn scalar(&self) -> Option<Type> {
        match self {
            Self::Scalar(kind) => Some(kind.clone()),
            Self::Aggregate { only, .. } => only.clone(),
            _ => None,
        }
    }
}
