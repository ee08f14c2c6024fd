//! How a file names its separate debug file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as Le, Object};

use super::file::{ElfError, header};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DebugLinks {
    pub build_id: Option<Vec<u8>>,
    /// A file's name and its CRC-32.
    pub debug_link: Option<(PathBuf, u32)>,
    pub has_dwarf: bool,
    pub interpreter: Option<PathBuf>,
}

pub fn debug_links(elf: &[u8]) -> Result<DebugLinks, ElfError> {
    header(elf)?;
    let file = ElfFile64::<Le>::parse(elf)?;
    let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
    let interpreter = file.elf_program_headers().iter().find_map(|segment| segment.interpreter(Le, elf).ok()?);
    Ok(DebugLinks {
        build_id: file.build_id()?.map(<[u8]>::to_vec),
        debug_link: file.gnu_debuglink()?.map(|(name, crc)| (path(name), crc)),
        has_dwarf: file.has_debug_symbols(),
        interpreter: interpreter.map(path),
    })
}

/// Whether `candidate` was split from the file with these links: by build id, or without one by checksum.
pub fn is_debug_file_for(links: &DebugLinks, candidate: &[u8]) -> bool {
    debug_links(candidate).is_ok_and(|theirs| match (&links.build_id, &theirs.build_id) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ => links.debug_link.as_ref().is_some_and(|(_, crc)| *crc == crc32fast::hash(candidate)),
    })
}
