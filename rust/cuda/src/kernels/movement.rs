//! Launches that move elements without arithmetic.

use ferrocaffe_engine::ir::{IndexRange, Node, Op, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape::{MAX_AXES, MAX_COUNT};
use ferrocaffe_gpu::copy::{self, CopyAxis};

use super::{BLOCK, File, Launch, Params, Pointer, pack_width, widest_pack};

/// As in `copy.cu`.
const JOINED_INPUTS: usize = 6;

/// A row of so many elements keeps most of a block busy by itself.
const LONG_ROW: usize = 512;

/// The floats in a cache line.
const RUN: usize = 32;

pub(super) fn copy(plan: &Plan, node: &Node, offsets: &[isize]) -> Launch {
    let input = plan.tensor(node.inputs[0]);
    strided(plan, node, &input.shape, &input.strides(), offsets)
}

pub(super) fn permute(plan: &Plan, node: &Node, order: &[usize]) -> Launch {
    let strides = plan.tensor(node.inputs[0]).permuted_strides(order);
    strided(plan, node, &plan.tensor(node.outputs[0]).shape, &strides, &vec![0; order.len()])
}

#[derive(Clone, Copy)]
struct Loop {
    axis: CopyAxis,
    output_stride: usize,
}

/// A long row of a transposition would use one element of each sector that it reads. So the threads take a run of it,
/// and then the axis along which the input is dense. Returns the length of a row that was cut.
fn cut_long_row(loops: &mut Vec<Loop>) -> Option<usize> {
    let row = loops.first()?.axis;
    let dense = loops.iter().position(|each| each.axis.stride == 1).filter(|&dense| dense > 0)?;
    let runs = row.size.div_ceil(RUN);
    let threads = loops[1..].iter().fold(runs * RUN, |threads, each| threads * each.axis.size);
    if row.size < LONG_ROW || !row.is_whole() || loops.len() == MAX_AXES || threads > MAX_COUNT {
        return None;
    }
    let part = |size, step| Loop {
        axis: CopyAxis { size, offset: 0, limit: size, stride: step * row.stride },
        output_stride: step,
    };
    let dense = loops.remove(dense);
    loops.splice(..1, [part(RUN, 1), dense, part(runs, RUN)]);
    Some(row.size)
}

/// A window of an input with these sizes and strides.
fn strided(plan: &Plan, node: &Node, sizes: &[usize], strides: &[usize], offsets: &[isize]) -> Launch {
    let axes = copy::axes(plan.tensor(node.outputs[0]), sizes, strides, offsets);
    let output_stride = |at: usize| axes[..at].iter().map(|axis| axis.size).product();
    let mut loops = Vec::from_iter((0..axes.len()).map(|at| Loop { axis: axes[at], output_stride: output_stride(at) }));
    let row_length = cut_long_row(&mut loops);
    let (depth, elements) = (loops.len().max(1), loops.iter().map(|each| each.axis.size).product::<usize>());
    loops.resize(MAX_AXES, Loop { axis: CopyAxis::UNIT, output_stride: 1 });

    let inner = loops[0].axis;
    let width = pack_width(widest_pack(plan, node), &[row_length.unwrap_or(inner.size)]);
    let packs_match =
        inner.stride == 1 && pack_width(widest_pack(plan, node), &[inner.limit, inner.offset.unsigned_abs()]) >= width;
    let params = Params::default().output(plan, node).value(node.inputs[0]);
    let mut params = params.words([elements / width, depth, packs_match.into(), row_length.unwrap_or(MAX_COUNT)]);
    for Loop { axis: CopyAxis { size, offset, limit, stride }, output_stride } in loops {
        params = params.divisor(size).words([offset as usize, limit, stride, output_stride]);
    }
    Launch::packed(File::Copy, "copy", width, elements, params)
}

pub(super) fn concat(plan: &Plan, node: &Node, axis: usize) -> Vec<Launch> {
    let output = plan.tensor(node.outputs[0]);
    // The inputs lie in memory as the output does, whatever their own layout is called.
    let inner = output.strides()[axis];
    let run_of = |&input: &ValueId| plan.tensor(input).shape[axis] * inner;
    let (output_run, mut end) = (output.shape[axis] * inner, 0);
    let join = |inputs: &[ValueId]| {
        let (start, mut ends) = (end, [0; JOINED_INPUTS]);
        for (at, own_end) in ends.iter_mut().enumerate() {
            end += inputs.get(at).map_or(0, run_of);
            *own_end = end - start;
        }
        let count = output.count() / output_run * (end - start);
        let width = pack_width(widest_pack(plan, node), &[&ends[..], &[output_run, start]].concat());
        let params = Params::default().output(plan, node);
        let params = (0..JOINED_INPUTS).fold(params, |params, at| params.optional(inputs.get(at).copied()));
        let params = params.words(ends).words([count / width]).divisor(end - start).words([output_run, start]);
        Launch::packed(File::Copy, "join", width, count, params).typed(plan, node, Some(inputs[0]))
    };
    let of_one_type = node.inputs.chunk_by(|&a, &b| plan.tensor(a).dtype == plan.tensor(b).dtype);
    of_one_type.flat_map(|inputs| inputs.chunks(JOINED_INPUTS)).map(join).collect()
}

/// A gather or a scatter.
pub(super) fn table(plan: &Plan, node: &Node, multiprocessors: usize) -> Launch {
    let input = plan.tensor(node.inputs[0]);
    let output = plan.tensor(node.outputs[0]);
    let (indices, columns) = (plan.tensor(node.inputs[1]).count(), output.shape[1]);
    let (table_rows, threads) = match node.op {
        Op::Gather => (input.shape[0], output.count()),
        // Every owner reads all the indices, so there are only enough of them to fill the card.
        _ => (output.shape[0], (multiprocessors * 4 * BLOCK / columns).clamp(1, output.shape[0]) * columns),
    };
    let params = Params::default().value(node.outputs[0]).value(node.inputs[0]).value(node.inputs[1]);
    Launch::new(File::Indices, node.op.name(), threads, params.words([threads, table_rows, indices]).divisor(columns))
}

pub(super) fn check_indices(plan: &Plan, node: &Node, range: &IndexRange, step: usize) -> Launch {
    let count = plan.tensor(node.inputs[0]).count();
    let params = Params::default().pointer(Pointer::Fault).value(node.inputs[0]).words([count, range.limit, step]);
    let ignored = range.ignored.map_or(f32::NAN, |ignored| ignored as f32);
    Launch::new(File::Indices, "check_indices", count, params.floats([ignored]))
}
