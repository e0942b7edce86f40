//! Matrix products, and the tile of multiply-adds that convolutions share with them.

mod ahead;
mod matmul;
mod panels;
mod tile;

pub use ahead::{Ahead, Region};
pub use matmul::{DOTS, dots, matmul};
pub use panels::Panels;
pub use tile::{Product, ROW_GROUP, Row, Run};

/// The elements of the right operand that stay in the second cache while the rows of the left pass by.
pub const CACHED_ELEMENTS: usize = 48 << 10;
