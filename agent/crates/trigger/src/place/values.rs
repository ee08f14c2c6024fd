//! Where a function's arguments and result are: by DWARF, or else by the calling convention.

use std::cell::{Cell, OnceCell};

use ptagent_common::rule::reg;

use crate::compile::{Located, Location, Missing, Type, Values};
use crate::dwarf::{Base, Compiler, Place, Shape, Signature};
use crate::elf::{Cfa, Image};
use crate::names::Name;
use crate::syntax::Source;

const C_REGISTERS: [u8; 6] = [reg::RDI, reg::RSI, reg::RDX, reg::RCX, reg::R8, reg::R9];
const GO_REGISTERS: [u8; 9] = [reg::RAX, reg::RBX, reg::RCX, reg::RDI, reg::RSI, reg::R8, reg::R9, reg::R10, reg::R11];
const FLOAT_REGISTERS: usize = 8;
/// A C structure of more bytes than this is returned in memory.
const MAX_RETURNED_IN_REGISTERS: u64 = 16;

pub(super) struct FunctionValues<'a> {
    image: &'a Image,
    address: u64,
    /// The function's name, if the address is its start.
    entered: Option<Name<'a>>,
    signature: OnceCell<Option<Signature>>,
    /// The highest argument that was located with no types to go by.
    assumed: Cell<Option<usize>>,
}

impl<'a> FunctionValues<'a> {
    pub fn new(image: &'a Image, address: u64, entered: Option<Name<'a>>) -> Self {
        Self { image, address, entered, signature: OnceCell::new(), assumed: Cell::new(None) }
    }

    /// What was taken for granted in locating the values.
    pub fn note(&self) -> Option<String> {
        let index = self.assumed.get()?;
        let caveat = match self.entered? {
            _ if self.image.is_go(self.address) && index > 0 => "a string, slice, interface or struct",
            name if name.is_rust() && index > 0 => "a slice, `&str`, trait object, struct or float",
            name if name.is_mangled() && index > 0 => "a float or an object passed by value",
            _ if index > 0 => "a float or a struct passed by value",
            _ => return None,
        };
        Some(format!(
            "with no DWARF, arg{index} is where the calling convention puts it unless an argument before it is {caveat}"
        ))
    }

    fn registers(&self) -> &'static [u8] {
        if self.image.is_go(self.address) { &GO_REGISTERS } else { &C_REGISTERS }
    }

    /// The integer argument of a rank, when `floats` stack slots are taken before it.
    fn by_convention(&self, rank: usize, floats: usize) -> Location {
        let on_stack = || Location::memory(reg::RSP, 8 * (1 + rank - self.registers().len() + floats) as i64);
        self.registers().get(rank).map_or_else(on_stack, |&register| Location::register(register))
    }

    fn untyped(&self, source: Source) -> Result<Located, Missing> {
        let lacking = |why: &str| {
            Err((format!("`{source}` cannot be located {why}"), "build with -g, or install the debug symbols"))
        };
        let location = match (self.entered, source) {
            (None, _) => return lacking("inside a function without DWARF"),
            (Some(name), _) if name.is_reshaped() && (source != Source::Ret || name.may_drop_result()) => {
                return lacking("in a compiler's clone without DWARF");
            }
            (Some(name), Source::Arg(_))
                if self.image.go_function(self.address).is_some()
                    && (!self.image.is_go(self.address) || name.stem.contains('[')) =>
            {
                return lacking("in Go's assembly or generic code without DWARF");
            }
            (_, Source::Arg(index)) => {
                self.assumed.set(self.assumed.get().max(Some(index)));
                self.by_convention(index, 0)
            }
            _ => Location::register(reg::RAX),
        };
        Ok(Located { location, kind: Type::Unknown })
    }

    fn result(&self, signature: &Signature) -> Result<Located, Missing> {
        let refuse = |why: &str| Err((why.to_owned(), "compare an argument, or probe another function"));
        let kind = match (&signature.result, signature.compiler) {
            (Shape::Void, _) => return refuse("it returns nothing"),
            _ if signature.reshaped || self.entered.is_some_and(|name| name.may_drop_result()) => {
                return refuse("the compiler has reshaped it, and may have dropped its result");
            }
            (Shape::Scalar(kind), _) | (Shape::Aggregate { only: Some(kind), .. }, Compiler::Rust | Compiler::Go) => {
                kind.clone()
            }
            (Shape::Aggregate { bytes: Some(1..=MAX_RETURNED_IN_REGISTERS), .. }, Compiler::Go) => Type::Other,
            (Shape::Aggregate { .. }, _) => return refuse("it returns a structure, not an integer or a pointer"),
            (Shape::Float { .. }, _) => return refuse("it returns a floating-point number, which a probe cannot read"),
            (Shape::Unknown, _) => Type::Unknown,
        };
        Ok(Located { location: Location::register(reg::RAX), kind })
    }

    fn argument(&self, signature: &Signature, index: usize) -> Result<Located, Missing> {
        let count = signature.parameters.len();
        let parameter = signature.parameters.get(index);
        let name = parameter
            .filter(|each| !each.name.is_empty())
            .map(|each| format!(" (`{}`)", each.name))
            .unwrap_or_default();
        let kind = match parameter.map(|parameter| &parameter.shape) {
            None if !signature.variadic => {
                return Err((
                    format!("it has no `arg{index}`: it takes {count}"),
                    "arguments count from `arg0`, `this` included",
                ));
            }
            Some(Shape::Float { .. }) => {
                return Err((
                    format!("`arg{index}`{name} is floating-point, which a probe cannot read"),
                    "compare another argument",
                ));
            }
            None | Some(Shape::Unknown) => Type::Unknown,
            Some(shape) => shape.scalar().unwrap_or(Type::Other),
        };
        let described = || self.reach(parameter?.place?);
        let conventional = || self.typed_convention(signature, index);
        // GCC can describe a parameter as it is after a first statement that took no instructions.
        let location = match signature.compiler {
            Compiler::Gcc => conventional().or_else(described),
            Compiler::Other if signature.external => described().or_else(conventional),
            _ => described(),
        };
        let why = || {
            format!(
                "`arg{index}`{name} cannot be located here: the compiler has dropped it, or does not say where it is"
            )
        };
        location
            .map(|location| Located { location, kind })
            .ok_or_else(|| (why(), "compare another value, or probe a caller"))
    }

    /// Where the C convention puts an argument, if it and those before it are simple enough to be sure.
    fn typed_convention(&self, signature: &Signature, index: usize) -> Option<Location> {
        self.entered.filter(|name| !name.is_reshaped() && !signature.reshaped && !signature.hidden_arguments)?;
        let mut rank = match signature.result {
            Shape::Aggregate { bytes: Some(bytes), .. } if bytes > MAX_RETURNED_IN_REGISTERS => 1,
            Shape::Aggregate { .. } | Shape::Unknown => return None,
            _ => 0,
        };
        let mut floats = 0usize;
        for position in 0..=index {
            match signature.parameters.get(position).map(|parameter| &parameter.shape) {
                Some(Shape::Scalar(_)) => rank += 1,
                Some(Shape::Float { bytes: ..=8 }) => floats += 1,
                None => {
                    self.assumed
                        .set(self.assumed.get().max(Some(index).filter(|&index| index > signature.parameters.len())));
                    rank += 1;
                }
                Some(_) => return None,
            }
        }
        Some(self.by_convention(rank - 1, floats.saturating_sub(FLOAT_REGISTERS)))
    }

    /// How a probe at the address gets at a place.
    fn reach(&self, place: Place) -> Option<Location> {
        let is_entry = self.entered.is_some();
        // One place can be given for a whole function, although the prologue has yet to put the value there.
        let is_filled = |register| !is_entry || self.registers().contains(&register);
        match place {
            Place::Constant(constant) => Some(Location::constant(constant)),
            Place::Register(register) if is_filled(register) => Some(Location::register(register)),
            Place::EntryValue(register) if is_entry => Some(Location::register(register)),
            Place::Sum(register, offset) if !is_entry => {
                Some(Location { constant: offset as u64, ..Location::register(register) })
            }
            Place::Memory(Base::Register(register), offset) if is_filled(register) => {
                Some(Location::memory(register, offset))
            }
            Place::Memory(base, offset) if is_entry => self.image.flow(self.address)?.spilled_from(base, offset),
            Place::Memory(Base::Frame, offset) => {
                let (base, depth) = match self.image.stack_at(self.address) {
                    Cfa::Rsp(depth) => (reg::RSP, depth),
                    Cfa::Rbp(depth) => (reg::RBP, depth),
                    Cfa::Other => return None,
                };
                Some(Location::memory(base, offset.wrapping_add(depth).wrapping_add(8)))
            }
            _ => None,
        }
    }
}

impl Values for FunctionValues<'_> {
    fn locate(&self, source: Source) -> Result<Located, Missing> {
        let signature =
            self.signature.get_or_init(|| self.image.dwarf()?.signature(self.address, self.entered.is_none()));
        match (signature, source) {
            (None, _) => self.untyped(source),
            (Some(signature), Source::Arg(index)) => self.argument(signature, index),
            (Some(signature), _) => self.result(signature),
        }
    }
}
