//! Nets and training runs for people to look at.

mod markup;
pub mod report;
mod units;

pub use markup::printable;
