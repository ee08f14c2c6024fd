//! USDT probes: `.note.stapsdt`, and the assembly operands that say where their arguments are.

use object::LittleEndian as Le;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;
use ptagent_common::rule::reg;

use super::Image;
use crate::compile::{Located, Location, Missing, Type};
use crate::syntax::Integer;

const NT_STAPSDT: u32 = 3;

/// One site of a probe.
pub(crate) struct Note {
    pub provider: String,
    pub name: String,
    pub address: u64,
    pub semaphore: Option<u64>,
    pub arguments: Vec<String>,
}

impl Image {
    pub(crate) fn usdt_notes(&self) -> Vec<Note> {
        let section = self.files().find_map(|file| file.section(".note.stapsdt"));
        let base = self.file.section(".stapsdt.base").map(|section| section.address);
        let notes = section.and_then(|section| NoteIterator::<FileHeader64<Le>>::new(Le, 4, &section.data).ok());
        notes
            .into_iter()
            .flatten()
            .map_while(Result::ok)
            .filter(|note| note.name() == b"stapsdt" && note.n_type(Le) == NT_STAPSDT)
            .filter_map(|note| Note::parse(note.desc(), base))
            // A linker leaves behind the notes of code that it discards.
            .filter(|note| self.code(note.address).is_some())
            .collect()
    }
}

impl Note {
    fn parse(description: &[u8], base: Option<u64>) -> Option<Self> {
        let (words, strings) = description.split_at_checked(24)?;
        let [address, recorded_base, semaphore] = [0, 1, 2].map(|index| u64::from_le_bytes(words.as_chunks().0[index]));
        // Prelinking moves the sections and leaves the notes as they were.
        let moved = base.filter(|_| recorded_base != 0).map_or(0, |base| base.wrapping_sub(recorded_base));
        let mut strings = strings.split(|&byte| byte == 0).map(|text| String::from_utf8_lossy(text).into_owned());
        Some(Self {
            provider: strings.next()?,
            name: strings.next()?,
            address: address.wrapping_add(moved),
            semaphore: (semaphore != 0).then(|| semaphore.wrapping_add(moved)),
            arguments: strings.next()?.replace(", ", ",").split_whitespace().map(str::to_owned).collect(),
        })
    }

    pub fn argument(&self, index: usize, image: &Image) -> Result<Located, Missing> {
        let Some(text) = self.arguments.get(index) else {
            let count = self.arguments.len();
            return Err((
                format!("`{}` has no `arg{index}`: it has {count}", self.name),
                "arguments count from `arg0`",
            ));
        };
        let (size, operand) = text.split_once('@').unwrap_or(("8", text));
        if size.ends_with('f') || operand.starts_with("%xmm") {
            let why =
                format!("`arg{index}` is floating-point or in a vector register (`{text}`), which a probe cannot read");
            return Err((why, "compare another argument"));
        }
        let integer = size.parse::<i64>().ok().and_then(|size| Integer::new(size.unsigned_abs(), size < 0));
        match (integer, self.location(operand, image)) {
            (Some(integer), Some(location)) => Ok(Located { location, kind: Type::Integer(integer) }),
            _ => Err((
                format!("`arg{index}` is at `{text}`, which cannot be located"),
                "if that names a symbol, install the debug symbols; otherwise compare another argument",
            )),
        }
    }

    fn location(&self, operand: &str, image: &Image) -> Option<Location> {
        if operand.starts_with('%') {
            let (base, shift) = register(operand)?;
            return Some(Location { shift, ..Location::register(base) });
        }
        if let Some(constant) = operand.strip_prefix('$') {
            return self.sum(constant, image);
        }
        let (displacement, registers) = match operand.rsplit_once('(') {
            Some((displacement, registers)) => (displacement, registers.strip_suffix(')')?),
            None => (operand, ""),
        };
        let mut location = Location { in_memory: true, ..self.sum(displacement, image)? };
        let mut parts = registers.split(',');
        match (parts.next()?, location.base) {
            ("", _) | ("%rip", reg::RIP) => {}
            (base, reg::NONE) => location.base = register(base)?.0,
            // A symbol beside a register is an absolute address.
            (base, _) if !image.file.relocatable => {
                (location.base, location.constant) = (register(base)?.0, location.constant.wrapping_add(self.address));
            }
            _ => return None,
        }
        if let Some(index) = parts.next() {
            location.index = register(index)?.0;
            location.scale =
                ["1", "2", "4", "8"].iter().position(|scale| *scale == parts.clone().next().unwrap_or("1"))? as u8;
        }
        Some(location)
    }

    /// Numbers and at most one symbol, added up. A symbol is found from the probe's own address.
    fn sum(&self, text: &str, image: &Image) -> Option<Location> {
        let mut total = Location::constant(0);
        for term in text.replace('-', "+-").split('+').filter(|term| !term.is_empty()) {
            let digits = term.trim_start_matches('-');
            let magnitude =
                digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16));
            total.constant = total.constant.wrapping_add(match magnitude {
                Ok(magnitude) if term.starts_with('-') => magnitude.wrapping_neg(),
                Ok(magnitude) => magnitude,
                Err(_) if total.base == reg::NONE => {
                    total.base = reg::RIP;
                    image.address_named(term)?.wrapping_sub(self.address)
                }
                Err(_) => return None,
            });
        }
        Some(total)
    }
}

/// A register's index, and the bit at which the named part of it starts.
fn register(name: &str) -> Option<(u8, u8)> {
    const NAMED: [(u8, [&str; 4]); 8] = [
        (reg::RAX, ["rax", "eax", "ax", "al"]),
        (reg::RBX, ["rbx", "ebx", "bx", "bl"]),
        (reg::RCX, ["rcx", "ecx", "cx", "cl"]),
        (reg::RDX, ["rdx", "edx", "dx", "dl"]),
        (reg::RSI, ["rsi", "esi", "si", "sil"]),
        (reg::RDI, ["rdi", "edi", "di", "dil"]),
        (reg::RBP, ["rbp", "ebp", "bp", "bpl"]),
        (reg::RSP, ["rsp", "esp", "sp", "spl"]),
    ];
    const NUMBERED: [u8; 8] = [reg::R8, reg::R9, reg::R10, reg::R11, reg::R12, reg::R13, reg::R14, reg::R15];
    let name = name.strip_prefix('%')?;
    let high = ["ah", "bh", "ch", "dh"].iter().position(|high| *high == name).map(|index| (NAMED[index].0, 8));
    let named = || NAMED.iter().find(|(_, names)| names.contains(&name)).map(|(index, _)| (*index, 0));
    let numbered = || {
        let number: usize = name.strip_prefix('r')?.trim_end_matches(['d', 'w', 'b', 'l']).parse().ok()?;
        Some((*NUMBERED.get(number.checked_sub(8)?)?, 0))
    };
    high.or_else(named).or_else(numbered)
}
