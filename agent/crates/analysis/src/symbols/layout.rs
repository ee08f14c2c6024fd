//! What an ELF file says about its code, apart from its symbols: segments, PLT stubs and the bounds of functions.

use std::ops::Range;

use bytes::Bytes;
use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use object::read::elf::{ElfFile64, SectionHeader};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustc_hash::FxHashMap;

type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

struct Section {
    address: u64,
    bytes: Bytes,
    entry_size: u64,
}

/// An entry of a procedure linkage table.
pub struct Stub<'a> {
    pub addresses: Range<u64>,
    /// The symbol that it leads to.
    pub symbol: Option<&'a str>,
    /// It heads `.plt`, and so leads to the dynamic linker.
    pub is_first: bool,
}

#[derive(Default)]
pub struct Layout {
    /// The file offsets of each loaded segment, and its address.
    segments: Vec<(Range<u64>, u64)>,
    plts: [Option<Section>; 4],
    /// The symbol that each slot of the global offset table is bound to.
    imports: FxHashMap<u64, String>,
    eh_frame: Option<Section>,
    eh_frame_hdr: Option<Section>,
    entry: u64,
}

impl Layout {
    pub fn parse(bytes: &Bytes) -> object::Result<Self> {
        let elf = Elf::parse(bytes)?;
        let section = |name| {
            let section = elf.section_by_name(name)?;
            let entry_size = section.elf_section_header().sh_entsize(elf.endian());
            Some(Section { address: section.address(), bytes: bytes.slice_ref(section.data().ok()?), entry_size })
        };
        let segments = elf.segments().map(|segment| (segment.file_range(), segment.address()));
        Ok(Self {
            segments: segments.map(|((start, size), address)| (start..start.saturating_add(size), address)).collect(),
            plts: [".plt", ".plt.sec", ".plt.got", ".iplt"].map(section),
            imports: imports(&elf).unwrap_or_default(),
            eh_frame: section(".eh_frame"),
            eh_frame_hdr: section(".eh_frame_hdr"),
            entry: elf.entry(),
        })
    }

    /// For memory with no file behind it, where an offset serves as the address.
    pub fn flat() -> Self {
        Self { segments: vec![(0..u64::MAX, 0)], ..Self::default() }
    }

    /// The address that symbols and debug data use for a file offset.
    pub fn address(&self, offset: u64) -> Option<u64> {
        let (offsets, address) = self.segments.iter().find(|(offsets, _)| offsets.contains(&offset))?;
        address.checked_add(offset - offsets.start)
    }

    pub fn stub(&self, address: u64) -> Option<Stub<'_>> {
        self.plts.iter().enumerate().find_map(|(index, plt)| {
            let plt = plt.as_ref()?;
            let offset = address.checked_sub(plt.address).filter(|&offset| offset < plt.bytes.len() as u64)?;
            let size = if plt.entry_size == 8 { 8 } else { 16 };
            let start = offset - offset % size;
            let address = plt.address + start;
            let code = Decoder::with_ip(64, &plt.bytes[start as usize..], address, DecoderOptions::NONE);
            let jump = code.into_iter().take(3).find(|instruction| instruction.mnemonic() == Mnemonic::Jmp);
            let symbol = jump.and_then(|jump| self.imports.get(&jump.ip_rel_memory_address()));
            Some(Stub {
                addresses: address..address.saturating_add(size),
                symbol: symbol.map(String::as_str),
                is_first: index == 0 && start == 0,
            })
        })
    }

    /// The bounds of the function that holds `address`, by the unwind tables, which stripping leaves in place.
    /// Also whether it is what signal handlers return to.
    pub fn function(&self, address: u64) -> Option<(Range<u64>, bool)> {
        let (frames, index) = (self.eh_frame.as_ref()?, self.eh_frame_hdr.as_ref()?);
        let bases = BaseAddresses::default().set_eh_frame(frames.address).set_eh_frame_hdr(index.address);
        let index = EhFrameHdr::new(&index.bytes, LittleEndian).parse(&bases, 8).ok()?;
        let frames = EhFrame::new(&frames.bytes, LittleEndian);
        let entry = index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset).ok()?;
        Some((entry.initial_address()..entry.end_address(), entry.is_signal_trampoline()))
    }

    /// Whether an address is in the few instructions of assembly with which the C library starts a program.
    pub fn is_start_up(&self, address: u64) -> bool {
        const MAX_BYTES: u64 = 48;
        self.function(address)
            .is_some_and(|(it, _)| it.start == self.entry && it.end.wrapping_sub(it.start) <= MAX_BYTES)
    }

    /// Where the function at an address leads, if all that it does is to jump. `file` is the whole file.
    pub fn jump_target(&self, file: &[u8], address: u64) -> Option<u64> {
        let offset = self.segments.iter().find_map(|(offsets, start)| {
            offsets.start.checked_add(address.checked_sub(*start)?).filter(|offset| offsets.contains(offset))
        })?;
        let mut code = Decoder::with_ip(64, file.get(offset as usize..)?, address, DecoderOptions::NONE).into_iter();
        let first = code.find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64)?;
        first.is_jmp_short_or_near().then(|| first.near_branch_target())
    }
}

pub fn has_dwarf(file: &[u8]) -> bool {
    Elf::parse(file).is_ok_and(|elf| elf.has_debug_symbols())
}

/// Whether a compressed section claims a size that cannot be meant. blazesym would try to allocate it, and so abort.
pub fn has_absurd_section(file: &[u8]) -> bool {
    /// Twice what zlib can reach.
    const MAX_RATIO: u64 = 2048;
    const MAX_BYTES: u64 = 8 << 30;
    Elf::parse(file).is_ok_and(|elf| {
        let mut ranges = elf.sections().filter_map(|section| section.compressed_file_range().ok());
        ranges.any(|range| range.uncompressed_size > range.compressed_size.saturating_mul(MAX_RATIO).min(MAX_BYTES))
    })
}

fn imports(elf: &Elf) -> Option<FxHashMap<u64, String>> {
    let symbols = elf.dynamic_symbol_table()?;
    let named = elf.dynamic_relocations()?.filter_map(|(slot, relocation)| {
        use object::elf::{R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT};
        let object::RelocationFlags::Elf { r_type: R_X86_64_JUMP_SLOT | R_X86_64_GLOB_DAT } = relocation.flags() else {
            return None;
        };
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        Some((slot, symbols.symbol_by_index(index).ok()?.name().ok()?.to_owned()))
    });
    Some(named.collect())
}
