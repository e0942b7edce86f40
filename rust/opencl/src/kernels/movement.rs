//! Launches that move elements without arithmetic.

use ferrocaffe_engine::ir::{IndexRange, Node, Op, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_gpu::copy::{self, CopyAxis};

use super::{Arguments, Fault, Hardware, Launch, Operand, file_named, width_for};

/// As in `copy.cl`.
const JOINED_INPUTS: usize = 4;

/// Kernels have room for at least so many axes, so that there are few of them.
const USUAL_AXES: usize = 4;

const SCATTER_GROUPS_PER_COMPUTE_UNIT: usize = 4;

pub(super) fn copy(plan: &Plan, node: &Node, hardware: &Hardware, offsets: &[isize]) -> Launch {
    let (input, output) = (plan.tensor(node.inputs[0]), plan.tensor(node.outputs[0]));
    strided(plan, node, hardware, copy::axes(output, &input.shape, &input.strides(), offsets))
}

pub(super) fn permute(plan: &Plan, node: &Node, hardware: &Hardware, order: &[usize]) -> Launch {
    let (strides, output) = (plan.tensor(node.inputs[0]).permuted_strides(order), plan.tensor(node.outputs[0]));
    strided(plan, node, hardware, copy::axes(output, &output.shape, &strides, &vec![0; order.len()]))
}

fn strided(plan: &Plan, node: &Node, hardware: &Hardware, mut axes: Vec<CopyAxis>) -> Launch {
    axes.resize(axes.len().max(USUAL_AXES), CopyAxis::UNIT);
    let (inner, width) = (axes[0], width_for(&[axes[0].size]));
    let packs = plan.tensor(node.outputs[0]).count() / width;
    let packs_match = inner.stride == 1 && width_for(&[inner.limit, inner.offset.unsigned_abs()]) >= width;
    let mut arguments =
        Arguments::default().output(plan, node).value(node.inputs[0]).words([packs, packs_match.into()]);
    for &CopyAxis { size, offset, limit, stride } in &axes {
        arguments = arguments.divisor(size).words([offset as usize, limit, stride]);
    }
    Launch::new(file_named!("copy.cl"), "copy", hardware.group, width, packs, arguments)
        .defining([("AXES", axes.len())])
}

pub(super) fn concat(plan: &Plan, node: &Node, hardware: &Hardware, axis: usize) -> Vec<Launch> {
    let output = plan.tensor(node.outputs[0]);
    // The inputs lie in memory as the output does, whatever their own layout is called.
    let inner = output.strides()[axis];
    let run_of = |&input: &ValueId| plan.tensor(input).shape[axis] * inner;
    let (output_run, mut end) = (output.shape[axis] * inner, 0);
    let join = |inputs: &[ValueId]| {
        let start = end;
        let ends: [usize; JOINED_INPUTS] = std::array::from_fn(|at| {
            end += inputs.get(at).map_or(0, run_of);
            end - start
        });
        let width = width_for(&[&ends[..], &[output_run, start]].concat());
        let packs = output.count() / output_run * (end - start) / width;
        let arguments = Arguments::default().output(plan, node).values(inputs, JOINED_INPUTS);
        let arguments = arguments.words([packs]).words(ends).divisor(end - start).words([output_run, start]);
        Launch::new(file_named!("copy.cl"), "join", hardware.group, width, packs, arguments)
            .defining([("AXES", USUAL_AXES)])
    };
    node.inputs.chunks(JOINED_INPUTS).map(join).collect()
}

/// A gather or a scatter.
pub(super) fn table(plan: &Plan, node: &Node, hardware: &Hardware) -> Launch {
    let (input, output) = (plan.tensor(node.inputs[0]), plan.tensor(node.outputs[0]));
    let (indices, columns) = (plan.tensor(node.inputs[1]).count(), output.shape[1]);
    // Every owner reads all the indices, so there are only enough of them to fill the device.
    let owners = hardware.compute_units * SCATTER_GROUPS_PER_COMPUTE_UNIT * hardware.group / columns;
    let (table_rows, items) = match node.op {
        Op::Gather => (input.shape[0], output.count()),
        _ => (output.shape[0], owners.clamp(1, output.shape[0]) * columns),
    };
    let arguments = Arguments::default().value(node.outputs[0]).values(&node.inputs, 2);
    let arguments = arguments.words([items, table_rows, indices]).divisor(columns);
    Launch::new(file_named!("indices.cl"), node.op.name(), hardware.group, 1, items, arguments)
}

/// A pick or a place.
pub(super) fn positions(plan: &Plan, node: &Node, hardware: &Hardware) -> Launch {
    let (positions, output) = (plan.tensor(node.inputs[1]), plan.tensor(node.outputs[0]));
    let (entry, items, matrix) = match node.op {
        Op::Place { sums } => {
            (if sums { "place_sums" } else { "place_last" }, output.shape[0] * hardware.group, output)
        }
        _ => ("pick", output.count(), plan.tensor(node.inputs[0])),
    };
    let arguments = Arguments::default().value(node.outputs[0]).values(&node.inputs, 2);
    let arguments = arguments.words([positions.count(), matrix.shape[1]]).divisor(positions.shape[1]);
    Launch::new(file_named!("sampling.cl"), entry, hardware.group, 1, items, arguments)
}

pub(super) fn check_indices(plan: &Plan, node: &Node, hardware: &Hardware, range: &IndexRange, step: usize) -> Launch {
    let count = plan.tensor(node.inputs[0]).count();
    let arguments = Arguments::default().buffer(Operand::Fault).value(node.inputs[0]).words([
        count,
        range.limit,
        Fault::Refusal { step }.code(),
    ]);
    let arguments = arguments.floats([range.ignored.map_or(f32::NAN, |ignored| ignored as f32)]);
    Launch::new(file_named!("indices.cl"), "check_indices", hardware.group, 1, count, arguments)
}
