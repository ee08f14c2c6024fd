//! What the slots of the global offset table will hold.

use object::LittleEndian as Le;
use object::elf::{self, Rela64, Sym64};
use rustc_hash::FxHashMap;

use super::Image;
use super::file::{Section, string_at};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Address(u64),
    /// Whichever function the loader finds by this name.
    Named(String),
    /// Whatever the IFUNC resolver at this address returns.
    Resolved(u64),
}

pub(super) type Slots = FxHashMap<u64, Slot>;

impl Image {
    fn relocations(&self) -> impl Iterator<Item = (&Section, &Rela64<Le>)> {
        let tables = self.file.sections.iter().filter(|section| section.kind == elf::SHT_RELA && section.address != 0);
        tables.flat_map(|table| table.array().iter().map(move |relocation| (table, relocation)))
    }

    /// The slots by their addresses.
    pub(crate) fn slots(&self) -> &Slots {
        self.slots.get_or_init(|| {
            let mut slots = Slots::default();
            let tables: Vec<_> = [".got", ".got.plt"].into_iter().filter_map(|name| self.file.section(name)).collect();
            for table in &tables {
                let words = table.data.as_chunks().0.iter().map(|word| Slot::Address(u64::from_le_bytes(*word)));
                slots.extend(words.zip(0..).map(|(slot, index)| (table.address.wrapping_add(8 * index), slot)));
            }
            for (table, relocation) in self.relocations() {
                let (address, addend) = (relocation.r_offset.get(Le), relocation.r_addend.get(Le) as u64);
                if tables.iter().any(|table| table.bytes_at(address).is_some()) {
                    let slot = match relocation.r_type(Le, false) {
                        elf::R_X86_64_RELATIVE => Slot::Address(addend),
                        elf::R_X86_64_IRELATIVE => Slot::Resolved(addend),
                        _ => Slot::Named(self.relocation_name(table, relocation).unwrap_or_default()),
                    };
                    slots.insert(address, slot);
                }
            }
            slots
        })
    }

    fn relocation_name(&self, table: &Section, relocation: &Rela64<Le>) -> Option<String> {
        let symbols = self.file.sections.get(table.link)?;
        let symbol = symbols.array::<Sym64<Le>>().get(relocation.r_sym(Le, false) as usize)?;
        let name = string_at(&self.file.sections.get(symbols.link)?.data, symbol.st_name.get(Le) as usize);
        Some(String::from_utf8_lossy(name).into_owned())
    }

    pub(crate) fn slots_holding(&self, wanted: &Slot) -> Vec<u64> {
        let mut addresses: Vec<_> =
            self.slots().iter().filter(|(_, slot)| *slot == wanted).map(|(&at, _)| at).collect();
        addresses.sort_unstable();
        addresses
    }

    /// The virtual addresses of the slots that the loader binds to a symbol. Until a lazy one is first used, it points
    /// into this file's own PLT.
    pub fn import_slots(&self, symbol: &str) -> Vec<u64> {
        self.slots_holding(&Slot::Named(symbol.to_owned()))
    }
}
