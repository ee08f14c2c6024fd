//! One module for each command.

pub mod doctor;
pub mod dump;
pub mod export;
mod files;
pub mod list;
pub mod record;
pub mod report;
pub mod stat;
