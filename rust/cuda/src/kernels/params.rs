//! The one struct that a kernel takes, packed by C's rules, with its addresses left open until the launch.

use ferrocaffe_engine::Address;
use ferrocaffe_engine::ir::{Axis, DType, Lrn, Node, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_gpu::Divisor;

/// Memory whose address is known only when a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pointer {
    Value(ValueId),
    /// The stream's scratch memory.
    Workspace,
    WorkspaceAt(usize),
    /// The stream's counters, which are zero between kernels.
    Arrivals,
    Fault,
    /// The same, unless the step is only being timed.
    OverflowFault,
    /// No address, but what that gets if the step overflows.
    OverflowReport,
    /// No address, but whether the step should begin at the end of its images.
    IsReversed,
}

/// What the tensor memory accelerator needs to copy tiles of an array. The innermost axis comes first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorMap {
    pub start: Pointer,
    pub dtype: DType,
    /// Whether f32 becomes TF32.
    pub rounds: bool,
    pub is_swizzled: bool,
    pub sizes: [usize; 4],
    /// The stride of the second axis. The later ones are dense.
    pub pitch: usize,
    /// The elements that a copy takes, and how far apart they are.
    pub tile: [usize; 4],
    pub steps: [usize; 4],
}

impl TensorMap {
    /// The size and the alignment of its encoding.
    pub const BYTES: usize = 128;
    const ALIGNMENT: usize = 64;
}

/// The fields so far. Each method adds the next.
#[derive(Clone, Debug, Default)]
pub struct Params {
    bytes: Vec<u8>,
    pointers: Vec<(usize, Pointer)>,
    /// They are the first fields.
    pub(crate) tensor_maps: Vec<TensorMap>,
}

impl Params {
    /// The size of the struct.
    pub fn size(&self) -> usize {
        let alignment = if self.tensor_maps.is_empty() { size_of::<u64>() } else { TensorMap::ALIGNMENT };
        self.bytes.len().next_multiple_of(alignment)
    }

    pub(crate) fn mentions(&self, value: ValueId) -> bool {
        self.pointers.iter().any(|&(_, pointer)| pointer == Pointer::Value(value))
    }

    /// With null for a value that is not in memory.
    pub(super) fn without(mut self, value: Option<ValueId>) -> Self {
        self.pointers.retain(|&(_, pointer)| Some(pointer) != value.map(Pointer::Value));
        self
    }

    pub(super) fn shift_workspace(&mut self, offset: usize) {
        let pointers = self.pointers.iter_mut().filter(|(_, pointer)| *pointer == Pointer::Workspace);
        pointers.for_each(|(_, pointer)| *pointer = Pointer::WorkspaceAt(offset));
    }

    /// Room for its encoding. Only other tensor maps may come before it.
    pub(super) fn tensor_map(mut self, map: TensorMap) -> Self {
        self.tensor_maps.push(map);
        self.words([0; TensorMap::BYTES / size_of::<u32>()])
    }

    pub(crate) fn resolve(&self, address_of: impl Fn(Pointer) -> Address) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        bytes.resize(self.size(), 0);
        for &(offset, pointer) in &self.pointers {
            bytes[offset..][..size_of::<u64>()].copy_from_slice(&(address_of(pointer) as u64).to_ne_bytes());
        }
        bytes
    }

    /// The padding at the start or the end of a struct that holds a pointer.
    pub(super) fn aligned(mut self) -> Self {
        self.bytes.resize(self.bytes.len().next_multiple_of(size_of::<u64>()), 0);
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
        let images = [Some(node.outputs[0]), epilogue.addend, epilogue.gate];
        let gaps = images.map(|image| image.map_or(0, |image| plan.tensor(image).gap));
        let has_channels = epilogue.bias.is_some() || gaps != [0; 3];
        let (stride, channels) = if has_channels { (tensor.strides()[1], tensor.shape[1]) } else { (1, 1) };
        let pointers =
            self.value(node.outputs[0]).optional(epilogue.bias).optional(epilogue.addend).optional(epilogue.gate);
        pointers.range_check().divisor(stride).divisor(channels).words([epilogue.relu.into()]).words(gaps)
    }
}
