//! A kernel's arguments, with their buffers left open until the launch.

use std::ops::Deref;

use ferrocaffe_engine::ir::{Axis, DType, Epilogue, Node, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_gpu::Divisor;

/// Memory whose buffer is known only when a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Value(ValueId),
    /// The net's scratch memory, from so many bytes on.
    Workspace(usize),
    Fault,
    Absent,
}

/// What a kernel can report.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// An index is out of range.
    Refusal { step: usize },
    /// The step that gives this value has a result that fp16 cannot hold.
    Overflow { value: ValueId },
}

impl Fault {
    /// It is never 0.
    pub(super) fn code(self) -> usize {
        match self {
            Self::Refusal { step } => 2 * step + 1,
            Self::Overflow { value } => 2 * value + 2,
        }
    }

    pub fn from_code(code: u32) -> Option<Self> {
        let id = (code as usize).checked_sub(1)? / 2;
        Some(if code % 2 == 1 { Self::Refusal { step: id } } else { Self::Overflow { value: id } })
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Argument {
    /// A buffer and an offset.
    Buffer {
        operand: Operand,
        is_half: bool,
    },
    Struct(Vec<u32>),
    /// A buffer of constants, and an offset.
    Table(Vec<u32>),
}

/// The arguments so far. Each method adds the next, or the next fields of a struct.
#[derive(Clone, Debug, Default)]
pub(crate) struct Arguments(Vec<Argument>);

impl Deref for Arguments {
    type Target = [Argument];

    fn deref(&self) -> &[Argument] {
        &self.0
    }
}

impl Arguments {
    pub(super) fn with(mut self, argument: Argument) -> Self {
        self.0.push(argument);
        self
    }

    pub(super) fn buffer(self, operand: Operand) -> Self {
        self.with(Argument::Buffer { operand, is_half: false })
    }

    /// These operands, and then absent ones up to a count.
    pub(super) fn buffers(self, operands: impl IntoIterator<Item = Operand>, count: usize) -> Self {
        operands.into_iter().chain(std::iter::repeat(Operand::Absent)).take(count).fold(self, Self::buffer)
    }

    pub(super) fn value(self, value: ValueId) -> Self {
        self.buffer(Operand::Value(value))
    }

    pub(super) fn values(self, values: &[ValueId], count: usize) -> Self {
        self.buffers(values.iter().copied().map(Operand::Value), count)
    }

    /// Begins a struct that follows another.
    pub(super) fn next_struct(self) -> Self {
        self.with(Argument::Struct(Vec::new()))
    }

    /// `uint` fields. Negative numbers may be given wrapped.
    pub(super) fn words(mut self, words: impl IntoIterator<Item = usize>) -> Self {
        let words = words.into_iter().map(|word| word as u32);
        match self.0.last_mut() {
            Some(Argument::Struct(fields)) => fields.extend(words),
            _ => self.0.push(Argument::Struct(words.collect())),
        }
        self
    }

    pub(super) fn floats(self, floats: impl IntoIterator<Item = f32>) -> Self {
        self.words(floats.into_iter().map(|float| float.to_bits() as usize))
    }

    pub(super) fn divisor(self, value: usize) -> Self {
        self.words(divisor(value))
    }

    pub(super) fn axis(self, axis: &Axis) -> Self {
        let arguments = [axis.input, axis.output, axis.kernel, axis.stride].into_iter().fold(self, Self::divisor);
        arguments.words([axis.pad, axis.dilation])
    }

    /// The `OUTPUT_PARAMETERS` of `common.cl`: a node's first output and its epilogue.
    pub(super) fn output(self, plan: &Plan, node: &Node) -> Self {
        let (Epilogue { bias, addend, relu, gate }, tensor) = (node.epilogue, plan.tensor(node.outputs[0]));
        let (stride, channels) = bias.map_or((1, 1), |_| (tensor.strides()[1], tensor.shape[1]));
        let operands =
            [Some(node.outputs[0]), bias, addend, gate].map(|value| value.map_or(Operand::Absent, Operand::Value));
        let flags = [bias.is_some(), addend.is_some(), relu, gate.is_some()].map(usize::from);
        let arguments = self.buffers(operands, 4).buffer(Operand::Fault).divisor(stride).divisor(channels);
        arguments.words(flags).words([Fault::Overflow { value: node.outputs[0] }.code()])
    }

    /// The same for the workspace, with no epilogue.
    pub(super) fn workspace_output(self) -> Self {
        self.buffers([Operand::Workspace(0)], 5).divisor(1).divisor(1).words([0; 5])
    }

    /// Marks the values in fp16, and tells whether there are any.
    pub(super) fn mark_halves(&mut self, plan: &Plan) -> bool {
        let mut has_halves = false;
        for argument in &mut self.0 {
            if let Argument::Buffer { operand: Operand::Value(value), is_half } = argument {
                *is_half = plan.tensor(*value).dtype == DType::F16;
                has_halves |= *is_half;
            }
        }
        has_halves
    }
}

/// The `Divisor` of `common.cl`.
pub(super) fn divisor(value: usize) -> [usize; 3] {
    let Divisor { value, multiplier, shift } = Divisor::new(value);
    [value, multiplier, shift]
}
