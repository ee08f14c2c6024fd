//! One module for each command.

pub mod doctor;
pub mod dump;
pub mod export;
mod files;
pub mod generate;
pub mod list;
pub mod rank;
pub mod record;
pub mod report;
mod self_test;
pub mod stat;
pub mod view;
