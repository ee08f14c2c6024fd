//! The crate through its public interface, on programs that are compiled from `tests/programs`.

mod arguments;
mod code;
mod files;
mod language;
mod names;
mod points;
mod properties;
mod support;
