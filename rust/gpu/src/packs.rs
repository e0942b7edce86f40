//! Vectorised access. A pack is the neighbouring elements that a thread loads or stores with one instruction.

use ferrocaffe_engine::ir::{DType, Node};
use ferrocaffe_engine::plan::Plan;

pub const PACK_BYTES: usize = 16;

/// The type in which kernels see a value's numbers. Argmax bytes are read apart from those.
pub fn float_dtype(dtype: DType) -> DType {
    if dtype == DType::U8 { DType::F32 } else { dtype }
}

/// How many elements of the narrowest floats among a node's inputs and outputs fill a pack.
pub fn widest_pack(plan: &Plan, node: &Node) -> usize {
    let sizes = node.inputs.iter().chain(&node.outputs).map(|&value| float_dtype(plan.tensor(value).dtype).bytes());
    PACK_BYTES / sizes.fold(DType::F32.bytes(), usize::min)
}

/// `wide` if it divides all these sizes, or else 1.
pub fn pack_width(wide: usize, sizes: &[usize]) -> usize {
    if sizes.iter().all(|size| size.is_multiple_of(wide)) { wide } else { 1 }
}
