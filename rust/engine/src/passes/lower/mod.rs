//! Lowering to the target's layouts and dtypes, and the passes that need those settled.

pub mod dtypes;
pub mod fuse_formulas;
pub mod fuse_lrn_pool;
pub mod fuse_moments;
pub mod fuse_pointwise;
pub mod layouts;
pub mod microbatch;
pub mod mixed_precision;
pub mod recompute;
pub mod views;
