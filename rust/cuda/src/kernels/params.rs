//! The one struct that a kernel takes, packed by C's rules, with its addresses left open until the launch.

use ferrocaffe_engine::Address;
use ferrocaffe_engine::ir::{Axis, Lrn, Node, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_gpu::Divisor;

/// Memory whose address is known only when a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pointer {
    Value(ValueId),
    /// The stream's scratch memory.
    Workspace,
    /// The stream's counters, which are zero between kernels.
    Arrivals,
    Fault,
    /// The same, unless the step is only being timed.
    OverflowFault,
    /// No address, but what that gets if the step overflows.
    OverflowReport,
}

/// The fields so far. Each method adds the next.
#[derive(Clone, Debug, Default)]
pub struct Params {
    bytes: Vec<u8>,
    pointers: Vec<(usize, Pointer)>,
}

impl Params {
    /// The size of the struct.
    pub fn size(&self) -> usize {
        self.bytes.len().next_multiple_of(size_of::<u64>())
    }

    pub(crate) fn resolve(&self, address_of: impl Fn(Pointer) -> Address) -> Vec<u8> {
        let mut bytes = self.clone().aligned().bytes;
        for &(offset, pointer) in &self.pointers {
            bytes[offset..][..size_of::<u64>()].copy_from_slice(&(address_of(pointer) as u64).to_ne_bytes());
        }
        bytes
    }

    /// The padding at the start or the end of a struct that holds a pointer.
    pub(super) fn aligned(mut self) -> Self {
        self.bytes.resize(self.size(), 0);
        self
    }

    pub(super) fn pointer(self, pointer: Pointer) -> Self {
        let mut params = self.aligned();
        params.pointers.push((params.bytes.len(), pointer));
        params.words([0, 0])
    }

    pub(super) fn value(self, value: ValueId) -> Self {
        self.pointer(Pointer::Value(value))
    }

    /// An address that is known already.
    pub(super) fn address(self, address: Address) -> Self {
        let mut params = self.aligned();
        params.bytes.extend((address as u64).to_ne_bytes());
        params
    }

    /// A value, or null.
    pub(super) fn optional(self, value: Option<ValueId>) -> Self {
        match value {
            Some(value) => self.value(value),
            None => self.aligned().words([0, 0]),
        }
    }

    /// `u32` fields. Negative numbers may be given wrapped.
    pub(super) fn words(mut self, words: impl IntoIterator<Item = usize>) -> Self {
        self.bytes.extend(words.into_iter().flat_map(|word| (word as u32).to_ne_bytes()));
        self
    }

    pub(super) fn floats(self, floats: impl IntoIterator<Item = f32>) -> Self {
        self.words(floats.into_iter().map(|float| float.to_bits() as usize))
    }

    /// The `Divisor` of `common.cuh`.
    pub(super) fn divisor(self, value: usize) -> Self {
        let Divisor { value, multiplier, shift } = Divisor::new(value);
        self.words([value, multiplier, shift])
    }

    pub(super) fn axis(self, axis: &Axis) -> Self {
        let params = [axis.input, axis.output, axis.kernel, axis.stride].into_iter().fold(self, Self::divisor);
        params.words([axis.pad, axis.dilation])
    }

    pub(super) fn lrn(self, lrn: &Lrn) -> Self {
        self.floats([lrn.alpha / lrn.size as f32, lrn.beta, lrn.k])
    }

    /// The `RangeCheck` of `common.cuh`.
    pub(super) fn range_check(self) -> Self {
        self.pointer(Pointer::OverflowFault).pointer(Pointer::OverflowReport)
    }

    /// The `Output` of `common.cuh`: a node's first output and its epilogue.
    pub(super) fn output(self, plan: &Plan, node: &Node) -> Self {
        let (epilogue, tensor) = (node.epilogue, plan.tensor(node.outputs[0]));
        let (stride, channels) = epilogue.bias.map_or((1, 1), |_| (tensor.strides()[1], tensor.shape[1]));
        let pointers =
            self.value(node.outputs[0]).optional(epilogue.bias).optional(epilogue.addend).optional(epilogue.gate);
        pointers.range_check().divisor(stride).divisor(channels).words([epilogue.relu.into(), 0])
    }
}
