//! The sections and segments of one ELF file.

use std::borrow::Cow;

use bytes::Bytes;
use object::elf::{self, CompressionHeader64, Dyn64, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{CompressedData, CompressionFormat, LittleEndian as Le, Pod};

use crate::MAX_SECTION_BYTES;

#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    #[error("not a readable 64-bit ELF file: {0}")]
    Malformed(#[from] object::Error),
    #[error("not an x86-64 program")]
    Machine,
}

pub(super) fn header(bytes: &[u8]) -> Result<&FileHeader64<Le>, ElfError> {
    let header = FileHeader64::<Le>::parse(bytes)?;
    if header.is_little_endian() && header.e_machine(Le) == elf::EM_X86_64 {
        Ok(header)
    } else {
        Err(ElfError::Machine)
    }
}

pub(crate) struct File {
    pub bytes: Bytes,
    pub sections: Vec<Section>,
    /// The sections that hold instructions.
    pub code: Vec<Section>,
    pub segments: Vec<Segment>,
    /// It can be loaded at any address.
    pub relocatable: bool,
}

#[derive(Clone)]
pub(crate) struct Section {
    pub name: String,
    pub kind: u32,
    pub link: usize,
    pub address: u64,
    pub data: Bytes,
    flags: u64,
}

/// The part of a loaded segment that is in the file.
pub(crate) struct Segment {
    address: u64,
    offset: u64,
    size: u64,
    pub executable: bool,
}

impl File {
    pub fn parse(bytes: Bytes) -> Result<Self, ElfError> {
        let data = &*bytes;
        let header = header(data)?;
        let table = header.sections(Le, data)?;
        // A damaged section reads as empty, so that the rest of the file is still of use.
        let sections: Vec<_> = table
            .iter()
            .map(|section| Section {
                name: String::from_utf8_lossy(table.section_name(Le, section).unwrap_or_default()).into_owned(),
                kind: section.sh_type(Le),
                link: section.sh_link(Le) as usize,
                address: section.sh_addr(Le),
                data: bytes.slice_ref(section.data(Le, data).unwrap_or_default()),
                flags: section.sh_flags(Le),
            })
            .collect();
        let segments: Vec<_> = header
            .program_headers(Le, data)?
            .iter()
            .filter(|segment| segment.p_type(Le) == elf::PT_LOAD)
            .map(|segment| Segment {
                address: segment.p_vaddr(Le),
                offset: segment.p_offset(Le),
                size: segment.p_filesz(Le),
                executable: segment.p_flags(Le) & elf::PF_X != 0,
            })
            .collect();
        let is_loaded = |section: &Section| {
            let last = section.address.checked_add(section.data.len() as u64).and_then(|end| end.checked_sub(1));
            let holds = |segment: &Segment| {
                segment.offset_of(section.address).and(last.and_then(|last| segment.offset_of(last)))
            };
            segments.iter().any(|segment| segment.executable && holds(segment).is_some())
        };
        let code =
            sections.iter().filter(|section| section.has(elf::SHF_EXECINSTR) && is_loaded(section)).cloned().collect();
        let relocatable = header.e_type(Le) == elf::ET_DYN;
        Ok(Self { bytes, sections, code, segments, relocatable })
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name && !section.data.is_empty())
    }

    /// The bytes that are loaded at an address, up to the end of their section.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        self.sections.iter().filter(|section| section.has(elf::SHF_ALLOC)).find_map(|section| section.bytes_at(address))
    }

    pub fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        self.bytes_at(address)?.first_chunk().copied()
    }

    pub fn dynamic(&self, tag: i64) -> Option<u64> {
        let entries = self.section(".dynamic")?.array::<Dyn64<Le>>();
        entries.iter().find(|entry| entry.d_tag.get(Le) == tag).map(|entry| entry.d_val.get(Le))
    }
}

impl Section {
    fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        self.data.get(address.checked_sub(self.address)? as usize..).filter(|rest| !rest.is_empty())
    }

    pub fn array<T: Pod>(&self) -> &[T] {
        object::slice_from_bytes(&self.data, self.data.len() / size_of::<T>()).map_or(&[], |(array, _)| array)
    }

    /// Its contents as they are stored, with how to expand them.
    pub fn packed(&self) -> Option<CompressedData<'_>> {
        let (format, uncompressed_size, data) = if self.has(elf::SHF_COMPRESSED) {
            let (header, data) = object::from_bytes::<CompressionHeader64<Le>>(&self.data).ok()?;
            let format = match header.ch_type.get(Le) {
                elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
                elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
                _ => return None,
            };
            (format, header.ch_size.get(Le), data)
        } else if self.name.starts_with(".zdebug") {
            let (size, data) = self.data.strip_prefix(b"ZLIB")?.split_first_chunk()?;
            (CompressionFormat::Zlib, u64::from_be_bytes(*size), data)
        } else {
            return Some(CompressedData::none(&self.data));
        };
        (uncompressed_size <= MAX_SECTION_BYTES).then_some(CompressedData { format, data, uncompressed_size })
    }

    pub fn expanded(&self) -> Option<Bytes> {
        match self.packed()?.decompress().ok()? {
            Cow::Borrowed(plain) => Some(self.data.slice_ref(plain)),
            Cow::Owned(expanded) => Some(expanded.into()),
        }
    }
}

impl Segment {
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        address.checked_sub(self.address).filter(|&within| within < self.size)?.checked_add(self.offset)
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        offset.checked_sub(self.offset).filter(|&within| within < self.size)?.checked_add(self.address)
    }
}

/// The string at an offset in a table of strings that end with zero bytes.
pub(super) fn string_at(table: &[u8], offset: usize) -> &[u8] {
    let rest = table.get(offset..).unwrap_or_default();
    &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
}
