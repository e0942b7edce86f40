//! Scheduling: nodes become steps, each on a stream, and values get their places in memory.

pub mod arena;
pub mod constants;
pub mod depth_first;
pub mod slots;
pub mod streams;
