//! The decoder from outside: small scenarios, and properties of the traces of random programs.

mod damage;
mod encode;
mod errata;
mod flow;
mod libipt;
mod machine;
mod packets;
mod probes;
mod program;
mod properties;
mod time;
