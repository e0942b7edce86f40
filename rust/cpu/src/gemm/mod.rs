//! Matrix products, and the GEMM microkernel that convolutions share with them.

mod by_lane;
mod matmul;
mod microkernel;
mod panels;
mod prefetch;

pub use matmul::{DOTS, dots, matmul};
pub use microkernel::{Gemm, ROW_GROUP, Row, Run};
pub use panels::{Panel, Panels};
pub use prefetch::{Prefetcher, Region};

/// The elements of the right operand that stay in L2 while the rows of the left pass by.
pub const CACHED_ELEMENTS: usize = 48 << 10;
