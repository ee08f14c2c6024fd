//! Reduces stack bytes to the addresses of their frames, by `.eh_frame` or else by frame pointers.

use bytes::Bytes;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder as _};
use object::{Object, ObjectSection, ObjectSegment};
use rustc_hash::FxHashMap;

use crate::bpf::rings::RawStack;
use crate::target::files::Contents;
use crate::target::process::{Backing, Mapping, Process};

/// The deepest stack that is kept.
const MAX_FRAMES: usize = 1024;
/// `mov rax, 15; syscall`, to which a signal handler returns.
const SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05";
/// Where RBP, RSP and RIP lie in the `ucontext_t` that is then at the top of the stack.
const SAVED_REGISTERS: [u64; 3] = [120, 160, 168];

#[derive(Default)]
pub struct Unwinder<'a> {
    vdso: Option<&'a Contents>,
    /// By process, and by the mapping's address and time.
    modules: FxHashMap<(u32, u64, u64), UnwinderX86_64<Bytes>>,
    cache: CacheX86_64,
}

fn module(mapping: &Mapping, bytes: &Bytes) -> Option<Module<Bytes>> {
    let elf = object::File::parse(&**bytes).ok()?;
    let section = |name| elf.section_by_name(name);
    let addresses = |name| section(name).map(|section| section.address()..section.address() + section.size());
    let data = |name| section(name)?.data().ok().map(|data| bytes.slice_ref(data));
    let sections = ExplicitModuleSectionInfo {
        text_svma: addresses(".text"),
        got_svma: addresses(".got"),
        eh_frame_svma: addresses(".eh_frame"),
        eh_frame: data(".eh_frame"),
        eh_frame_hdr_svma: addresses(".eh_frame_hdr"),
        eh_frame_hdr: data(".eh_frame_hdr"),
        ..Default::default()
    };
    let offsets = mapping.offset..mapping.offset_of(mapping.addresses.end);
    let code = elf.segments().filter(|segment| segment.permissions().executable()).find(|segment| {
        let (start, len) = segment.file_range();
        start < offsets.end && offsets.start < start.saturating_add(len)
    })?;
    let bias = (mapping.addresses.start.wrapping_sub(mapping.offset))
        .wrapping_add(code.file_range().0)
        .wrapping_sub(code.address());
    Some(Module::new(String::new(), mapping.addresses.clone(), bias, sections))
}

impl<'a> Unwinder<'a> {
    pub fn new(vdso: Option<&'a Contents>) -> Self {
        Self { vdso, ..Self::default() }
    }

    /// Returns the frames, innermost first, and whether they stop short. Only addresses of code are returned: anything
    /// else that a wrong unwind finds is the target's data.
    pub fn unwind(&mut self, stack: &RawStack, process: &Process) -> (Vec<u64>, bool) {
        let (frames, truncated) = self.walk(stack, process);
        (frames.iter().map(|(frame, _)| frame.address_for_lookup()).collect(), truncated)
    }

    /// Whether an address lies inside one of the stack's frames, and so holds no live return address.
    pub fn is_inside_a_frame(&mut self, stack: &RawStack, process: &Process, slot: u64) -> bool {
        let (frames, _) = self.walk(stack, process);
        frames.array_windows().any(|&[(_, bottom), (caller, top)]| {
            caller.is_return_address() && (bottom..top.saturating_sub(8)).contains(&slot)
        })
    }

    /// Each frame with its stack pointer.
    fn walk(&mut self, stack: &RawStack, process: &Process) -> (Vec<(FrameAddress, u64)>, bool) {
        let header = &stack.header;
        let mut registers = UnwindRegsX86_64::new(header.ip, header.sp, header.bp);
        let (mut frame, mut frames) = (FrameAddress::InstructionPointer(header.ip), Vec::new());
        while let Some(mapping) = process.mapping_at(frame.address_for_lookup(), header.time) {
            frames.push((frame, registers.sp()));
            let bytes = match &mapping.backing {
                Backing::File(file) => Some(&file.contents.bytes),
                Backing::Vdso => self.vdso.map(|vdso| &vdso.bytes),
                Backing::Anonymous => None,
                Backing::Uprobes | Backing::Unreadable(_) => break,
            };
            if frames.len() == MAX_FRAMES {
                break;
            }
            let code = bytes.and_then(|bytes| bytes.get(mapping.offset_of(frame.address()) as usize..));
            if code.is_some_and(|code| code.starts_with(SIGRETURN)) {
                let saved = SAVED_REGISTERS.map(|offset| stack.word(registers.sp().wrapping_add(offset)));
                let [Some(bp), Some(sp), Some(ip)] = saved else { break };
                (registers, frame) = (UnwindRegsX86_64::new(ip, sp, bp), FrameAddress::InstructionPointer(ip));
                continue;
            }
            let unwinder = self
                .modules
                .entry((process.pid, mapping.addresses.start, mapping.lifetime.start))
                .or_insert_with(|| {
                    let mut unwinder = UnwinderX86_64::new();
                    bytes
                        .and_then(|bytes| module(mapping, bytes))
                        .into_iter()
                        .for_each(|module| unwinder.add_module(module));
                    unwinder
                });
            let mut read = |address| stack.word(address).ok_or(());
            match unwinder
                .unwind_frame(frame, &mut registers, &mut self.cache, &mut read)
                .map(|it| it.and_then(FrameAddress::from_return_address))
            {
                Ok(Some(caller)) => frame = caller,
                Ok(None) => return (frames, false),
                Err(_) => break,
            }
        }
        (frames, true)
    }
}
