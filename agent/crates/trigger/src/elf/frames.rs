//! `.eh_frame`: where functions begin and end, how deep their stacks are, and where exceptions land in them.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DwEhPe, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Reader, UnwindContext, UnwindSection, X86_64,
};

use super::Image;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// A function's start, and the offset of its description.
pub(super) type Entry = (u64, usize);

/// Bytes from a register up to the return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cfa {
    Rsp(i64),
    Rbp(i64),
    Other,
}

impl Cfa {
    /// Looks up an address in [`Image::stack_rules`].
    pub fn at(rules: &[(u64, Self)], address: u64) -> Self {
        rules[..rules.partition_point(|rule| rule.0 <= address)].last().map_or(Self::Other, |rule| rule.1)
    }
}

pub(crate) struct Frame<'a> {
    image: &'a Image,
    description: FrameDescriptionEntry<Slice<'a>>,
}

impl Image {
    fn eh_frame(&self) -> Option<(EhFrame<Slice<'_>>, BaseAddresses)> {
        let section = self.file.section(".eh_frame")?;
        Some((EhFrame::new(&section.data, LittleEndian), BaseAddresses::default().set_eh_frame(section.address)))
    }

    fn frame_index(&self) -> &[Entry] {
        self.frames.get_or_init(|| self.linkers_index().or_else(|| self.own_index()).unwrap_or_default())
    }

    fn linkers_index(&self) -> Option<Vec<Entry>> {
        let (section, frames) = (self.file.section(".eh_frame_hdr")?, self.file.section(".eh_frame")?.address);
        let bases = BaseAddresses::default().set_eh_frame_hdr(section.address);
        let header = EhFrameHdr::new(&section.data, LittleEndian).parse(&bases, 8).ok()?;
        let table = header.table()?;
        let (mut entries, mut index) = (table.iter(&bases), Vec::new());
        while let Some((start, description)) = entries.next().ok()? {
            index.push((start.pointer(), description.pointer().wrapping_sub(frames) as usize));
        }
        Some(index)
    }

    fn own_index(&self) -> Option<Vec<Entry>> {
        let (section, bases) = self.eh_frame()?;
        let (mut entries, mut index) = (section.entries(&bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(description) = partial.parse(EhFrame::cie_from_offset)
            {
                index.push((description.initial_address(), description.offset()));
            }
        }
        index.sort_unstable();
        Some(index)
    }

    pub(crate) fn frame(&self, address: u64) -> Option<Frame<'_>> {
        let index = self.frame_index();
        let &(_, offset) = index[..index.partition_point(|entry| entry.0 <= address)].last()?;
        let (section, bases) = self.eh_frame()?;
        let description = section.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
        // A signal trampoline's description starts a byte early, inside an instruction.
        (description.contains(address) && !description.is_signal_trampoline())
            .then_some(Frame { image: self, description })
    }

    pub(super) fn next_frame(&self, address: u64) -> Option<u64> {
        let index = self.frame_index();
        index.get(index.partition_point(|entry| entry.0 <= address)).map(|entry| entry.0)
    }
}

impl Frame<'_> {
    pub fn range(&self) -> Range<u64> {
        self.description.initial_address()..self.description.end_address()
    }

    /// Whether this description comes straight after the other in the section.
    pub fn follows(&self, other: &Self) -> bool {
        self.description.offset() == other.description.offset() + size_of::<u32>() + other.description.entry_len()
    }

    /// Each rule, with the address from which it applies.
    pub(super) fn rules(&self) -> Vec<(u64, Cfa)> {
        let (mut context, mut rules) = (UnwindContext::new(), Vec::new());
        if let Some((section, bases)) = self.image.eh_frame()
            && let Ok(mut rows) = self.description.rows(&section, &bases, &mut context)
        {
            while let Ok(Some(row)) = rows.next_row() {
                let rule = match *row.cfa() {
                    CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => Cfa::Rsp(offset.wrapping_sub(8)),
                    CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => Cfa::Rbp(offset.wrapping_sub(8)),
                    _ => Cfa::Other,
                };
                rules.push((row.start_address(), rule));
            }
        }
        rules
    }

    /// The landing pads, or `None` if their table cannot be read.
    pub fn landing_pads(&self) -> Option<Vec<u64>> {
        let Some(pointer) = self.description.lsda() else { return Some(Vec::new()) };
        let address = pointer.direct().ok()?;
        let mut table = EndianSlice::new(self.image.file.bytes_at(address)?, LittleEndian);
        let base = match DwEhPe(table.read_u8().ok()?) {
            gimli::DW_EH_PE_omit => self.range().start,
            encoding => {
                let relative = encoding.application() == gimli::DW_EH_PE_pcrel;
                number(&mut table, encoding)?.wrapping_add(if relative { address.wrapping_add(1) } else { 0 })
            }
        };
        if DwEhPe(table.read_u8().ok()?) != gimli::DW_EH_PE_omit {
            table.skip_leb128().ok()?;
        }
        let encoding = DwEhPe(table.read_u8().ok()?);
        let length = table.read_uleb128().ok()?;
        let (mut calls, mut pads) = (table.split(length as usize).ok()?, Vec::new());
        while !calls.is_empty() {
            let [_start, _length, pad] = [(); 3].map(|()| number(&mut calls, encoding));
            calls.skip_leb128().ok()?;
            pads.extend(Some(pad?).filter(|&pad| pad != 0).map(|pad| base.wrapping_add(pad)));
        }
        Some(pads)
    }
}

fn number(input: &mut Slice, encoding: DwEhPe) -> Option<u64> {
    match encoding.format() {
        gimli::DW_EH_PE_uleb128 => input.read_uleb128().ok(),
        gimli::DW_EH_PE_udata4 => input.read_u32().ok().map(u64::from),
        gimli::DW_EH_PE_sdata4 => input.read_i32().ok().map(|number| number as u64),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => input.read_u64().ok(),
        _ => None,
    }
}
