//! Functions and their inlined copies, by address.

use std::ops::Range;
use std::sync::Arc;

use gimli::{AttributeValue, DebuggingInformationEntry, Section, UnitOffset};
use memchr::memmem;
use rustc_hash::FxHashMap;

use super::die::Die;
use super::{Dwarf, Unit, ranges};
use crate::lock;

/// One unit's functions, each before those that are inlined into it.
#[derive(Default)]
pub(super) struct Scopes {
    pieces: Vec<Piece>,
    /// For each function that is inlined, an address in one of its copies.
    inlined: FxHashMap<UnitOffset, u64>,
    /// With `-g1` and the like there are functions, but no parameters or types.
    pub has_types: bool,
}

struct Piece {
    range: Range<u64>,
    die: UnitOffset,
    inlined: bool,
}

impl<'a> Dwarf<'a> {
    pub(super) fn scopes(&self, unit: &Unit<'a>) -> Arc<Scopes> {
        let mut known = lock(&self.store.scopes);
        let scopes =
            known.entry(unit.header.offset().0).or_insert_with(|| Arc::new(self.read_scopes(unit).unwrap_or_default()));
        scopes.clone()
    }

    fn read_scopes(&self, unit: &Unit<'a>) -> gimli::Result<Scopes> {
        let (mut scopes, mut entries) = (Scopes::default(), unit.entries_raw(None)?);
        while !entries.is_empty() {
            let die = entries.next_offset();
            let Some(form) = entries.read_abbreviation()? else { continue };
            let inlined = form.tag() == gimli::DW_TAG_inlined_subroutine;
            scopes.has_types |= matches!(form.tag(), gimli::DW_TAG_base_type | gimli::DW_TAG_formal_parameter);
            let has_code = || {
                form.attributes().iter().any(|each| matches!(each.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges))
            };
            if !(inlined || form.tag() == gimli::DW_TAG_subprogram && has_code()) {
                entries.skip_attributes(form.attributes())?;
                continue;
            }
            let mut entry = DebuggingInformationEntry::null();
            entries.read_attributes(form.attributes(), &mut entry.attrs)?;
            let origin = match entry.attr_value(gimli::DW_AT_abstract_origin) {
                Some(AttributeValue::UnitRef(origin)) => Some(origin),
                Some(AttributeValue::DebugInfoRef(origin)) => origin.to_unit_offset(&unit.header),
                _ => None,
            };
            for range in ranges(self.reader.die_ranges(unit, &entry)).filter(|range| range.start > 1) {
                if inlined {
                    // A copy stands for an origin in another unit.
                    scopes.inlined.insert(origin.unwrap_or(die), range.start);
                }
                scopes.pieces.push(Piece { range, die, inlined });
            }
        }
        Ok(scopes)
    }

    /// The function that holds an address, and the innermost that is inlined there or else the same.
    pub(super) fn functions_at(&self, address: u64) -> Option<(Die<'_, 'a>, Die<'_, 'a>)> {
        let unit = self.unit_at(address)?;
        let scopes = self.scopes(&unit);
        let around = || scopes.pieces.iter().rev().filter(|piece| piece.range.contains(&address));
        Some((self.die(&unit, around().find(|piece| !piece.inlined)?.die)?, self.die(&unit, around().next()?.die)?))
    }

    /// Whether the function at an address also has inlined copies in its own unit.
    pub fn is_also_inlined(&self, address: u64) -> bool {
        self.functions_at(address).is_some_and(|(function, _)| {
            let origin = function.origin().id();
            let is_same =
                |&offset: &UnitOffset| self.die(&function.unit, offset).is_some_and(|die| die.origin().id() == origin);
            origin != function.id() && self.scopes(&function.unit).inlined.keys().any(is_same)
        })
    }

    /// An address in some inlined copy of a function with this unqualified name.
    pub fn inlined_copy(&self, name: &str) -> Option<u64> {
        let sections = [self.reader.debug_str.reader(), self.reader.debug_info.reader()];
        let spelt = [format!("{name}\0"), format!("{name}<")];
        sections.iter().find(|section| spelt.iter().any(|name| memmem::find(section, name.as_bytes()).is_some()))?;
        let is_named = |die: Die| {
            die.text(gimli::DW_AT_name)
                .is_some_and(|text| text.split('<').next().and_then(|text| text.rsplit('.').next()) == Some(name))
        };
        self.units().find_map(|unit| {
            let scopes = self.read_scopes(&unit).ok()?;
            scopes
                .inlined
                .into_iter()
                .find(|(origin, _)| self.die(&unit, *origin).is_some_and(is_named))
                .map(|(_, address)| address)
        })
    }

    /// The names of the function at an address and of the type that it returns, which tell if Rust's is `async`.
    pub fn own_and_result_names(&self, address: u64) -> Option<(String, String)> {
        let (function, _) = self.functions_at(address).filter(|(function, _)| self.scopes(&function.unit).has_types)?;
        let result = function
            .holder(gimli::DW_AT_type)
            .and_then(|holder| holder.follow(gimli::DW_AT_type)?.text(gimli::DW_AT_name));
        Some((function.text(gimli::DW_AT_name)?, result.unwrap_or_default()))
    }
}
