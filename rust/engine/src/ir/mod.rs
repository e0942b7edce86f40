//! The small set of operations that layers lower to, and graphs of them in single-assignment form.

mod algebra;
mod builder;
mod detection;
mod display;
mod formula;
mod graph;
mod op;
mod sampling;
mod tensor;
mod var;
mod verify;
mod walk;

pub use builder::Builder;
pub(crate) use builder::claim_for_nodes;
pub use detection::{Matching, Selection};
pub use ferrocaffe_proto::weights::{Quantization, WeightScale};
pub use formula::{Binary, Formula, Term, Unary};
pub use graph::{BlobId, Calibration, Epilogue, Graph, Home, Node, Output, Parts, Slot, Source, Stage, ValueId};
pub use op::{Axis, Convolution, IndexRange, Lrn, MatMul, Op, PoolMethod, Pooling, Reduction};
pub use sampling::{CHANNELS_FIRST, CHANNELS_LAST, MAX_POSITIONS, Regions, Resampling};
pub use tensor::{DType, Layout, Tensor, fp16_overflow};
pub use var::{Operand, Var};
pub use walk::Walk;
