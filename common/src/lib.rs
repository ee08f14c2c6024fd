//! The contract between ptagent's eBPF programs and the agent: the layout of everything in a map, and the logic that
//! both sides run.

#![no_std]
#![forbid(unsafe_code)]

pub mod pattern;
pub mod probe;
pub mod rule;

/// Triggers in one run.
pub const MAX_TRIGGERS: usize = 16;
/// Rules in one run. Each probed function and each USDT site has its own.
pub const MAX_RULES: usize = 4096;
/// String comparisons in one run.
pub const MAX_PATTERNS: usize = 32;
