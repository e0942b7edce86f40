//! Definitions, weights and solver states: good, damaged and beyond the limits.

mod files;
mod support;
mod text;
mod upgrade;
mod weights;
