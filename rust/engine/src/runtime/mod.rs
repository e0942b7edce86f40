//! Runs a net's passes as compiled plans, and keeps that invisible to whoever reads its blobs.
//!
//! A [`Runner`] has one `DeviceSession` and a `PlanCache` of `CompiledPass`es. Each of those has an `Executable`, which binds
//! blobs to a backend's [`Program`](crate::Program). It knows a net only through [`Lower`].

mod checkpoints;
mod compiled_pass;
mod dropped;
mod executable;
mod lineage;
mod lowered;
mod lowering;
mod plan_cache;
mod replay;
mod runner;
mod table;
mod weight_cache;

pub(crate) use lowered::{Lower, Lowered, Request};
pub(crate) use lowering::Lowering;
pub(crate) use runner::{Placement, Runner};
pub(crate) use table::{Alias, AliasGroups, Hidden, Table};
