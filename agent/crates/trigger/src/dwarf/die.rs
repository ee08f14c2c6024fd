//! One debugging entry, and the way from it to others.

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, UnitOffset};

use super::{Dwarf, Slice, Unit};

/// How many references are followed, lest they form a ring.
pub(super) const MAX_HOPS: usize = 16;

#[derive(Clone)]
pub(super) struct Die<'d, 'a> {
    pub dwarf: &'d Dwarf<'a>,
    pub unit: Unit<'a>,
    pub entry: DebuggingInformationEntry<Slice<'a>>,
}

impl<'a> Dwarf<'a> {
    pub(super) fn die(&self, unit: &Unit<'a>, offset: UnitOffset) -> Option<Die<'_, 'a>> {
        Some(Die { dwarf: self, unit: unit.clone(), entry: unit.entry(offset).ok()? })
    }
}

impl<'d, 'a> Die<'d, 'a> {
    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    /// Its offset in the section.
    pub fn id(&self) -> usize {
        self.unit.header.offset().0 + self.entry.offset().0
    }

    pub fn follow(&self, name: DwAt) -> Option<Self> {
        match self.entry.attr_value(name)? {
            AttributeValue::UnitRef(offset) => self.dwarf.die(&self.unit, offset),
            AttributeValue::DebugInfoRef(offset) => {
                let units = self.dwarf.unit_offsets();
                let &start = units[..units.partition_point(|&start| start <= offset.0)].last()?;
                let unit =
                    if start == self.unit.header.offset().0 { self.unit.clone() } else { self.dwarf.unit(start)? };
                self.dwarf.die(&unit, UnitOffset(offset.0 - start))
            }
            _ => None,
        }
    }

    /// The entry of which this is an instance, or itself.
    pub fn origin(&self) -> Self {
        let chain = std::iter::successors(self.follow(gimli::DW_AT_abstract_origin), |die| {
            die.follow(gimli::DW_AT_abstract_origin)
        });
        chain.take(MAX_HOPS).last().unwrap_or_else(|| self.clone())
    }

    /// Itself, and then the entries that it takes attributes from.
    pub fn lineage(&self) -> impl Iterator<Item = Self> + use<'d, 'a> {
        let parent =
            |die: &Self| die.follow(gimli::DW_AT_abstract_origin).or_else(|| die.follow(gimli::DW_AT_specification));
        std::iter::successors(Some(self.clone()), parent).take(MAX_HOPS)
    }

    pub fn holder(&self, name: DwAt) -> Option<Self> {
        self.lineage().find(|die| die.entry.has_attr(name))
    }

    pub fn value(&self, name: DwAt) -> Option<AttributeValue<Slice<'a>>> {
        self.holder(name)?.entry.attr_value(name)
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.value(name)?.udata_value()
    }

    pub fn flag(&self, name: DwAt) -> bool {
        self.value(name) == Some(AttributeValue::Flag(true))
    }

    pub fn text(&self, name: DwAt) -> Option<String> {
        let holder = self.holder(name)?;
        let text = self.dwarf.reader.attr_string(&holder.unit, holder.entry.attr_value(name)?).ok()?;
        Some(text.to_string_lossy().into_owned())
    }

    pub fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        if let Ok(mut tree) = self.unit.entries_tree(Some(self.entry.offset()))
            && let Ok(root) = tree.root()
        {
            let mut nodes = root.children();
            while let Ok(Some(node)) = nodes.next() {
                children.push(Self { dwarf: self.dwarf, unit: self.unit.clone(), entry: node.entry().clone() });
            }
        }
        children
    }
}
