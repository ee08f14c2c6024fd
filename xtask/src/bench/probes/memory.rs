//! What a tool holds in its own process and in the kernel.

use std::collections::HashMap;

use anyhow::Result;
use procfs::FromBufRead;
use procfs::process::{MMapPath, MemoryMaps};
use xshell::Shell;

use crate::host;

const RING_BUFFER: &str = "27";
const BPF_F_MMAPABLE: u64 = 1 << 10;
/// A mappable array of this size is a ring. Smaller ones are counters and settings.
const SMALLEST_RING: u64 = 1 << 20;

/// In bytes.
#[derive(Default)]
pub struct Memory {
    pub rings: u64,
    pub other: u64,
}

pub fn measure(sh: &Shell, pid: i32) -> Result<Memory> {
    // A descriptor may be closed meanwhile.
    let read =
        |script| anyhow::Ok(host::as_root(sh)?.args(["sh", "-c", script, &pid.to_string()]).ignore_status().read()?);
    let mut memory = Memory::default();
    for mapping in MemoryMaps::from_buf_read(read("cat /proc/$0/smaps")?.as_bytes())? {
        match &mapping.pathname {
            MMapPath::Path(path) if path.as_os_str() == "anon_inode:bpf-map" => {}
            MMapPath::Path(path) if path.as_os_str() == "anon_inode:[perf_event]" => {
                memory.rings += mapping.address.1 - mapping.address.0;
            }
            _ => memory.other += mapping.extension.map.get("Rss").copied().unwrap_or(0),
        }
    }
    let descriptors = read("cat /proc/$0/fdinfo/* 2>/dev/null")?;
    let descriptors = descriptors.split("pos:").map(|info| {
        HashMap::<_, _>::from_iter(
            info.lines().filter_map(|line| line.split_once(':').map(|(key, it)| (key, it.trim()))),
        )
    });
    let maps = HashMap::<_, _>::from_iter(descriptors.filter_map(|info| Some((*info.get("map_id")?, info))));
    for map in maps.values() {
        let bytes: u64 = map["memlock"].parse()?;
        let is_mappable = u64::from_str_radix(map["map_flags"].trim_start_matches("0x"), 16)? & BPF_F_MMAPABLE != 0;
        let is_ring = map["map_type"] == RING_BUFFER || is_mappable && bytes >= SMALLEST_RING;
        *if is_ring { &mut memory.rings } else { &mut memory.other } += bytes;
    }
    Ok(memory)
}
