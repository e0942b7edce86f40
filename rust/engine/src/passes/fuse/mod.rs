//! Fusion of elementwise work, with its like and into the operations around it.

pub mod elementwise;
pub mod epilogues;
