//! The functions of a module by address, from its symbol tables or its perf map.

use std::ops::Range;

use bytes::Bytes;
use object::LittleEndian as Le;
use object::elf::{FileHeader64, SHT_DYNSYM, SHT_SYMTAB, STB_LOCAL, STT_FUNC, STT_GNU_IFUNC};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use rustc_hash::FxHashMap;

/// Functions are grouped by the block of addresses in which they start, since a report looks up too few to repay a sort.
const BLOCK_BYTES: u64 = 16 << 10;
/// How far from its start a function is still found.
const MAX_FUNCTION_BYTES: u64 = 4 << 20;

struct Entry {
    start: u64,
    size: u32,
    /// Where its name starts in its source.
    name: u32,
    source: u8,
    is_local: bool,
    /// The entry before it in its block. The first names itself.
    previous: u32,
}

#[derive(Default)]
pub struct Index {
    entries: Vec<Entry>,
    /// The last entry of each block.
    blocks: FxHashMap<u64, u32>,
    longest: u64,
    /// Names, each ended by a zero byte or a line feed.
    sources: Vec<Bytes>,
}

impl Index {
    /// The functions that have a size, in the first `.symtab` of these files and the first `.dynsym`.
    pub fn of_elf(files: &[Bytes]) -> Self {
        let mut index = Self::default();
        for kind in [SHT_SYMTAB, SHT_DYNSYM] {
            files.iter().find_map(|file| index.add_symbols(file, kind));
        }
        index.linked()
    }

    fn add_symbols(&mut self, file: &Bytes, kind: u32) -> Option<()> {
        let sections = FileHeader64::<Le>::parse(&**file).ok()?.sections(Le, &**file).ok()?;
        let symbols = sections.symbols(Le, &**file, kind).ok().filter(|symbols| !symbols.is_empty())?;
        let names = sections.section(symbols.string_section()).ok()?.data(Le, &**file).ok()?;
        let functions = symbols.iter().filter(|symbol| {
            matches!(symbol.st_type(), STT_FUNC | STT_GNU_IFUNC) && !symbol.is_undefined(Le) && symbol.st_size(Le) > 0
        });
        self.entries.reserve(symbols.len());
        self.entries.extend(functions.map(|symbol| Entry {
            start: symbol.st_value(Le),
            size: symbol.st_size(Le).try_into().unwrap_or(u32::MAX),
            name: symbol.st_name(Le),
            source: self.sources.len() as u8,
            is_local: symbol.st_bind() == STB_LOCAL,
            previous: 0,
        }));
        self.sources.push(file.slice_ref(names));
        Some(())
    }

    /// From lines of `START SIZE NAME` that do not overlap, as the agent writes them.
    pub fn of_perf_map(map: Bytes) -> Self {
        let entry = |line: &[u8]| {
            let mut fields = line.splitn(3, |&byte| byte == b' ');
            let mut number = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
            let (start, size) = (number()?, number()?.try_into().ok()?);
            let name = map.element_offset(fields.next()?.first()?)?.try_into().ok()?;
            Some(Entry { start, size, name, source: 0, is_local: false, previous: 0 })
        };
        Self {
            entries: map.split(|&byte| byte == b'\n').filter_map(entry).collect(),
            sources: vec![map],
            ..Self::default()
        }
        .linked()
    }

    fn linked(mut self) -> Self {
        for (entry, number) in self.entries.iter_mut().zip(0..) {
            entry.previous = self.blocks.insert(entry.start / BLOCK_BYTES, number).unwrap_or(number);
            self.longest = self.longest.max(entry.size.into());
        }
        self
    }

    fn block(&self, block: u64) -> impl Iterator<Item = &Entry> {
        let previous = |&number: &u32| Some(self.entries[number as usize].previous).filter(|&it| it != number);
        std::iter::successors(self.blocks.get(&block).copied(), previous).map(|number| &self.entries[number as usize])
    }

    fn name(&self, entry: &Entry) -> &[u8] {
        let rest = self.sources[usize::from(entry.source)].get(entry.name as usize..).unwrap_or_default();
        &rest[..memchr::memchr2(0, b'\n', rest).unwrap_or(rest.len())]
    }

    /// Where each function starts.
    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.entries.iter().map(|entry| entry.start)
    }

    /// The function that holds an address. Of several names, it has the one that a programmer would call it by.
    pub fn find(&self, address: u64) -> Option<(&[u8], Range<u64>)> {
        let holds = |entry: &&Entry| address.checked_sub(entry.start).is_some_and(|within| within < entry.size.into());
        let earliest = address.saturating_sub(self.longest.min(MAX_FUNCTION_BYTES));
        let mut blocks = (earliest / BLOCK_BYTES..=address / BLOCK_BYTES).rev();
        let start = blocks.find_map(|block| self.block(block).filter(holds).map(|entry| entry.start).max())?;
        let holding = self.block(start / BLOCK_BYTES).filter(holds).filter(|entry| entry.start == start);
        let named = holding.map(|entry| (self.name(entry), entry)).filter(|(name, _)| !name.is_empty());
        let (name, entry) = named.min_by_key(|&(name, entry)| {
            let unversioned = name.split(|&byte| byte == b'@').next().unwrap_or(name);
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            // The vDSO's plain names would be taken for those of the C library, which calls it.
            (!name.starts_with(b"__vdso_"), entry.is_local, underscores, unversioned.len(), name)
        })?;
        Some((name, start..start.saturating_add(entry.size.into())))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_address_is_in_the_function_that_starts_nearest_and_holds_it(
            functions in prop::collection::btree_map(0..8 * BLOCK_BYTES, 1..3 * BLOCK_BYTES, 0..20),
            address in 0..11 * BLOCK_BYTES,
        ) {
            let map = String::from_iter(functions.iter().rev().map(|(start, size)| format!("{start:x} {size:x} f\n")));
            let mut ranges = functions.iter().map(|(&start, size)| start..start + size);
            let found = Index::of_perf_map(map.into()).find(address).map(|(_, range)| range);
            prop_assert_eq!(found, ranges.rfind(|range| range.contains(&address)));
        }
    }
}
