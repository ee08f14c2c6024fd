//! DWARF, read one unit at a time. What is damaged or of an unknown form is taken to be absent.

mod die;
mod lines;
mod location;
mod scopes;
mod signature;

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use gimli::{DebugInfoOffset, DwarfSections, EndianSlice, LittleEndian, SectionId};
use rustc_hash::FxHashMap;

use crate::elf::{Image, Section};
pub(crate) use location::{Base, Place};
pub(crate) use signature::{Compiler, Shape, Signature};

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Unit<'a> = Rc<gimli::Unit<Slice<'a>>>;
/// Some code, and the offset of its unit.
type UnitRange = (Range<u64>, usize);

/// The most DWARF that is expanded or searched for the sake of a mere note.
const GLANCE_BYTES: u64 = 4 << 20;

/// An image's DWARF sections, and indexes of them.
pub(crate) struct Store {
    sections: DwarfSections<Bytes>,
    /// The offset of every unit.
    units: OnceLock<Vec<usize>>,
    /// The code of each unit, by `.debug_aranges` and then, since that can be partial, by the units themselves.
    ranges: [OnceLock<Vec<UnitRange>>; 2],
    scopes: Mutex<FxHashMap<usize, Arc<scopes::Scopes>>>,
}

pub(crate) struct Dwarf<'a> {
    store: &'a Store,
    reader: gimli::Dwarf<Slice<'a>>,
}

impl Image {
    fn dwarf_section(&self, id: SectionId) -> Option<&Section> {
        let names = |id: SectionId| [id.name().to_owned(), id.name().replace(".debug", ".zdebug")];
        let file =
            self.files().find(|file| names(SectionId::DebugInfo).iter().any(|name| file.section(name).is_some()))?;
        names(id).iter().find_map(|name| file.section(name))
    }

    pub(crate) fn has_dwarf(&self) -> bool {
        self.dwarf_section(SectionId::DebugInfo).is_some()
    }

    pub(crate) fn dwarf(&self) -> Option<Dwarf<'_>> {
        let store = self.dwarf_annex.get_or_init(|| {
            let is_unused = |id| {
                matches!(
                    id,
                    SectionId::DebugMacinfo | SectionId::DebugMacro | SectionId::DebugNames | SectionId::DebugTypes
                )
            };
            let load =
                |id| self.dwarf_section(id).filter(|_| !is_unused(id)).and_then(Section::expanded).unwrap_or_default();
            self.has_dwarf().then(|| {
                let Ok(sections) = DwarfSections::load(|id| Ok::<_, std::convert::Infallible>(load(id)));
                Store { sections, units: OnceLock::new(), ranges: Default::default(), scopes: Mutex::default() }
            })
        });
        let store = store.as_ref()?;
        Some(Dwarf { store, reader: store.sections.borrow(|section| EndianSlice::new(section, LittleEndian)) })
    }

    /// The DWARF, if the function at an address can be looked up in it within milliseconds.
    pub(crate) fn dwarf_at_a_glance(&self, address: u64) -> Option<Dwarf<'_>> {
        let info = self.dwarf_section(SectionId::DebugInfo)?.packed()?;
        let is_small = info.uncompressed_size <= GLANCE_BYTES;
        let dwarf = (is_small || info.format == object::CompressionFormat::None).then(|| self.dwarf())??;
        let listed = || dwarf.reader.unit_header(DebugInfoOffset(unit_holding(dwarf.listed_ranges(), address)?)).ok();
        (is_small || listed()?.unit_length() as u64 <= GLANCE_BYTES).then_some(dwarf)
    }
}

fn unit_holding(ranges: &[UnitRange], address: u64) -> Option<usize> {
    let (range, unit) = ranges[..ranges.partition_point(|(range, _)| range.start <= address)].last()?;
    range.contains(&address).then_some(*unit)
}

/// Sorts the ranges, less those of code that the linker discarded, which it moves to the lowest addresses.
fn sorted(mut ranges: Vec<UnitRange>) -> Vec<UnitRange> {
    ranges.retain(|(range, _)| range.start > 1 && !range.is_empty());
    ranges.sort_by_key(|(range, unit)| (range.start, std::cmp::Reverse(*unit)));
    ranges
}

impl<'a> Dwarf<'a> {
    fn unit_offsets(&self) -> &[usize] {
        self.store.units.get_or_init(|| {
            let mut headers = self.reader.units();
            std::iter::from_fn(|| headers.next().ok()?).map(|header| header.offset().0).collect()
        })
    }

    fn unit(&self, offset: usize) -> Option<Unit<'a>> {
        self.reader.unit(self.reader.unit_header(DebugInfoOffset(offset)).ok()?).ok().map(Rc::new)
    }

    fn units(&self) -> impl Iterator<Item = Unit<'a>> {
        self.unit_offsets().iter().filter_map(|&offset| self.unit(offset))
    }

    fn listed_ranges(&self) -> &[UnitRange] {
        self.store.ranges[0].get_or_init(|| {
            let (mut headers, mut ranges) = (self.reader.debug_aranges.headers(), Vec::new());
            while let Ok(Some(header)) = headers.next() {
                let mut entries = header.entries();
                while let Ok(Some(entry)) = entries.next() {
                    ranges.push((entry.range().begin..entry.range().end, header.debug_info_offset().0));
                }
            }
            sorted(ranges)
        })
    }

    fn own_ranges(&self) -> &[UnitRange] {
        self.store.ranges[1].get_or_init(|| {
            let of_unit = |unit: Unit<'a>| {
                ranges(self.reader.unit_ranges(&unit)).map(move |range| (range, unit.header.offset().0))
            };
            sorted(self.units().flat_map(of_unit).collect())
        })
    }

    fn unit_at(&self, address: u64) -> Option<Unit<'a>> {
        self.unit(unit_holding(self.listed_ranges(), address).or_else(|| unit_holding(self.own_ranges(), address))?)
    }
}

fn ranges<'a>(list: gimli::Result<gimli::RangeIter<Slice<'a>>>) -> impl Iterator<Item = Range<u64>> + use<'a> {
    let mut list = list.ok();
    std::iter::from_fn(move || list.as_mut()?.next().ok()?).map(|range| range.begin..range.end)
}
