//! What one instruction does, and what the kernel does with a probe on it.

use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, EncodingKind, FlowControl, Instruction, InstructionInfoFactory,
    Mnemonic, OpAccess, OpKind, Register,
};
use ptagent_common::probe::ALWAYS;
use ptagent_common::rule::reg;

use crate::elf::{Image, Slot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probing {
    /// One trap.
    Emulated,
    /// A second trap, for a single step.
    Stepped,
    Refused,
}

/// Follows `arch_uprobe_analyze_insn`, as it is in every kernel from 6.1.
pub(crate) fn probing(image: &Image, address: u64) -> Probing {
    let (Some(instruction), Some(bytes)) = (image.decode(address), image.code(address)) else {
        return Probing::Refused;
    };
    let bytes = &bytes[..instruction.len()];
    let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let (prefixes, opcode) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
    let is_relative =
        instruction.is_jcc_short_or_near() || instruction.is_jmp_short_or_near() || instruction.is_call_near();
    let is_ordinary = match instruction.flow_control() {
        FlowControl::Interrupt | FlowControl::Exception | FlowControl::XbeginXabortXend => false,
        FlowControl::Return => instruction.mnemonic() == Mnemonic::Ret,
        FlowControl::Call => is_relative,
        _ => !instruction.is_privileged() && !matches!(instruction.mnemonic(), Mnemonic::Popf | Mnemonic::Popfq),
    };
    // The kernel goes by the bare opcode of a VEX instruction, and so takes `vzeroupper` for a conditional jump.
    if instruction.encoding() != EncodingKind::Legacy
        || !is_ordinary
        || prefixes.iter().any(|prefix| matches!(prefix, 0x26 | 0x2e | 0x36 | 0x3e | 0xf0))
        || is_relative && prefixes.contains(&0x66)
        || instruction.op0_register() == Register::SS
        // It takes `xchg rax, r8` for a `nop`.
        || matches!(opcode, [0x40..=0x4f, 0x90])
    {
        Probing::Refused
    } else if is_relative || matches!(bytes, [0x90] | [0x50..=0x57] | [0x41, 0x50..=0x57]) {
        Probing::Emulated
    } else {
        Probing::Stepped
    }
}

impl Image {
    pub(super) fn decode(&self, address: u64) -> Option<Instruction> {
        Some(Decoder::with_ip(64, self.code(address)?, address, DecoderOptions::NONE).decode())
            .filter(|decoded| !decoded.is_invalid())
    }

    pub(crate) fn is_nop(&self, address: u64) -> bool {
        self.decode(address).is_some_and(|instruction| instruction.mnemonic() == Mnemonic::Nop)
    }

    /// What would be instructions, were there no data among them.
    pub(super) fn sweep(&self, range: std::ops::Range<u64>) -> impl Iterator<Item = Instruction> {
        let code = self.code(range.start).unwrap_or_default();
        let code = &code[..code.len().min(range.end.saturating_sub(range.start) as usize)];
        Decoder::with_ip(64, code, range.start, DecoderOptions::NONE).into_iter()
    }

    /// Where a call or jump leads, if that is fixed once the program is loaded. A PLT stub is seen through.
    pub(super) fn destination(&self, branch: &Instruction) -> Option<Slot> {
        match direct_target(branch) {
            Some(target) => Some(self.stub(target).unwrap_or(Slot::Address(target))),
            None => self.slot_read_by(branch),
        }
    }

    fn slot_read_by(&self, branch: &Instruction) -> Option<Slot> {
        branch.is_ip_rel_memory_operand().then(|| self.slots().get(&branch.ip_rel_memory_address()).cloned())?
    }

    pub(super) fn is_in_plt(&self, address: u64) -> bool {
        self.file.code.iter().any(|section| section.name.contains("plt") && section.bytes_at(address).is_some())
    }

    /// What the PLT stub at an address jumps through.
    pub(super) fn stub(&self, address: u64) -> Option<Slot> {
        let mut stub = self.is_in_plt(address).then(|| self.sweep(address..address.saturating_add(16)))?;
        let jump = stub.find(|each| !matches!(each.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Mov))?;
        self.slot_read_by(&jump).filter(|_| jump.is_jmp_near_indirect())
    }
}

pub(super) fn direct_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64())
}

pub(super) fn is_call(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Call
}

/// Whether the instruction after it is not run.
pub(super) fn is_trap(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Exception
        || matches!(instruction.mnemonic(), Mnemonic::Int3 | Mnemonic::Hlt)
}

pub(super) fn is_padding(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Nop || is_trap(instruction)
}

/// Whether it goes on to the next instruction, and within nanoseconds.
pub(super) fn is_brief(instruction: &Instruction) -> bool {
    use Mnemonic::{Cpuid, Mwaitx, Pause, Rdrand, Rdseed, Tpause, Umwait};
    instruction.flow_control() == FlowControl::Next
        && !instruction.is_string_instruction()
        && !instruction.is_privileged()
        && !instruction.has_lock_prefix()
        && !matches!(instruction.mnemonic(), Cpuid | Mwaitx | Pause | Rdrand | Rdseed | Tpause | Umwait)
}

/// The low four bits of a conditional jump's opcode, or [`ALWAYS`] for any other instruction.
pub(super) fn condition(instruction: &Instruction) -> u8 {
    match instruction.condition_code() {
        code if code != ConditionCode::None && instruction.is_jcc_short_or_near() => {
            code as u8 - ConditionCode::o as u8
        }
        _ => ALWAYS,
    }
}

/// The index in `pt_regs` of the register of which this is a part.
pub(super) fn index_of(register: Register) -> Option<u8> {
    use reg::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
    let in_encoding_order = [RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15];
    register.is_gpr().then(|| in_encoding_order[register.full_register().number()])
}

pub(super) fn is_write(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// The registers that an instruction changes, a bit for each index in `pt_regs`.
pub(super) fn written(info: &mut InstructionInfoFactory, instruction: &Instruction) -> u32 {
    let changed = info.info(instruction).used_registers().iter().filter(|used| is_write(used.access()));
    changed.filter_map(|used| index_of(used.register())).fold(0, |set, index| set | 1 << index)
}

/// Bytes from RSP and from RBP up to the return address, where they are known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stack {
    pub depth: Option<i64>,
    pub frame: Option<i64>,
}

impl Stack {
    pub const AT_ENTRY: Self = Self { depth: Some(0), frame: None };

    pub fn meet(self, other: Self) -> Self {
        Self {
            depth: self.depth.filter(|_| self.depth == other.depth),
            frame: self.frame.filter(|_| self.frame == other.frame),
        }
    }

    pub fn of(self, register: Register) -> Option<i64> {
        match register {
            Register::RSP => self.depth,
            Register::RBP => self.frame,
            _ => None,
        }
    }

    /// The stack at the next instruction.
    pub fn after(self, instruction: &Instruction, info: &mut InstructionInfoFactory) -> Self {
        if is_call(instruction) {
            return self;
        }
        let target = instruction.op0_register();
        let less = |depth: Option<i64>, bytes: i64| depth?.checked_sub(bytes);
        let result = match instruction.code() {
            Code::Leaveq => return Self { depth: less(self.frame, 8), frame: None },
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => less(self.of(target), instruction.immediate(1) as i64),
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => less(self.of(target), -(instruction.immediate(1) as i64)),
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => self.of(instruction.op1_register()),
            Code::Lea_r64_m if instruction.memory_index() == Register::None => {
                less(self.of(instruction.memory_base()), instruction.memory_displacement64() as i64)
            }
            _ => None,
        };
        let changed = written(info, instruction);
        let moved = instruction.stack_pointer_increment();
        let depth = match () {
            () if changed >> reg::RSP & 1 == 0 => self.depth,
            () if moved != 0 && (target != Register::RSP || moved < 0) => less(self.depth, moved.into()),
            () => result,
        };
        Self { depth, frame: if changed >> reg::RBP & 1 == 0 { self.frame } else { result } }
    }
}
