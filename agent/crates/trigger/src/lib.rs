//! ptagent's trigger language. Text and the bytes of ELF files go in; probes and rules come out.
//!
//! [`parse`] gives a [`Trigger`]. Each of its events is then either placed in the target's files with
//! [`Trigger::place`], or is a system call or signal with [`Trigger::kernel_rules`].

#![forbid(unsafe_code)]

mod code;
mod compile;
mod diagnostic;
mod dwarf;
mod elf;
mod glob;
mod kernel;
mod list;
mod names;
mod parse;
mod place;
mod syntax;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use code::Caller;
pub use compile::{Compiled, Format, ValueName};
pub use diagnostic::Diagnostic;
pub use elf::{DebugLinks, ElfError, GoFunction, GoScope, GoTable, Image, debug_links, is_debug_file_for};
pub use list::{Listed, list_syscalls};
pub use parse::{parse, parse_logged, parse_site};
pub use place::{Found, Ifunc, Placement, ProbeSite};
pub use syntax::{Event, EventKind, Trigger};

/// Bytes in a trigger's text.
pub const MAX_TRIGGER_BYTES: usize = 16384;
/// Parentheses and `!` around one comparison.
pub const MAX_NESTING: usize = 32;
/// Arguments that can be named, from `arg0`.
pub const MAX_ARGUMENTS: usize = 64;
/// Bytes in a compressed section, once it is expanded.
pub const MAX_SECTION_BYTES: u64 = 8 << 30;

/// A cache is whole between any two statements, so one that a panic interrupted is still good.
fn lock<T>(cache: &Mutex<T>) -> MutexGuard<'_, T> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}
