//! Launches that slide a window: pooling, LRN, resampling, and convolution without tiles.

use ferrocaffe_engine::ir::{Axis, Convolution, DType, Lrn, Node, Op, PoolMethod, Pooling, Regions, Resampling};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{Arguments, Hardware, Launch, file_named, width_for};

/// The widest LRN window that the packed kernels hold in registers.
const PACKED_LRN_SIZE: usize = 5;

/// The most positions along an axis for which pooling is unrolled.
const UNROLLED_SPAN: usize = 3;

/// The direct kernels have room for at least so many axes, so that there are few of them.
const USUAL_AXES: usize = 3;

pub(super) fn pool(plan: &Plan, node: &Node, hardware: &Hardware, pooling: &Pooling) -> Launch {
    let Pooling { method, channels, rows, columns, .. } = *pooling;
    let is_gradient = matches!(node.op, Op::PoolGradient(_));
    let argmax = if is_gradient { &node.inputs[1..] } else { &node.outputs[1..] };
    let argmax_kind = argmax.first().map_or(0, |&value| if plan.tensor(value).dtype == DType::U8 { 1 } else { 2 });
    let span = |axis: Axis| if is_gradient { axis.kernel.div_ceil(axis.stride) } else { axis.kernel };
    let is_unrolled = |&span: &usize| hardware.is_gpu && span <= UNROLLED_SPAN && method != PoolMethod::Stochastic;
    let span = Some(span(rows).max(span(columns))).filter(is_unrolled).unwrap_or(0);
    let method = match method {
        PoolMethod::Average => 1,
        PoolMethod::Stochastic if !is_gradient => 2,
        _ => 0,
    };
    let width = width_for(&[channels]);
    let packs = plan.tensor(node.outputs[0]).count() / width;
    let arguments = Arguments::default().output(plan, node).values(argmax, 1);
    let arguments = arguments.values(&node.inputs, if is_gradient { 1 } else { 2 });
    let arguments = arguments.words([packs, argmax_kind]).divisor(channels).axis(&rows).axis(&columns);
    let entry = if is_gradient { "pool_gradient" } else { "pool" };
    Launch::new(file_named!("pool.cl"), entry, hardware.group, width, packs, arguments).defining([
        ("METHOD", method),
        ("IS_GRADIENT", is_gradient.into()),
        ("SPAN", span),
    ])
}

pub(super) fn lrn(plan: &Plan, node: &Node, hardware: &Hardware, lrn: &Lrn) -> Launch {
    let output = plan.tensor(node.outputs[0]);
    let channels = output.shape[1];
    let width = if lrn.size <= PACKED_LRN_SIZE { width_for(&[channels]) } else { 1 };
    let packs = output.count() / width;
    let arguments = Arguments::default().output(plan, node).values(&node.inputs, 2).words([packs]).divisor(channels);
    let arguments =
        arguments.words([(lrn.size / 2).min(channels)]).floats([lrn.alpha / lrn.size as f32, lrn.beta, lrn.k]);
    let entry = if let Op::Lrn(_) = node.op { "lrn" } else { "lrn_gradient" };
    Launch::new(file_named!("lrn.cl"), entry, hardware.group, width, packs, arguments)
}

pub(super) fn repack(plan: &Plan, node: &Node, hardware: &Hardware, geometry: &Convolution) -> Launch {
    let (width, count) = (width_for(&[geometry.filters]), plan.tensor(node.outputs[0]).count());
    let (entry, packs) =
        if let Op::Repack(_) = node.op { ("repack", count / width) } else { ("repack_gradient", count) };
    let arguments = Arguments::default().output(plan, node).value(node.inputs[0]).words([packs]);
    let arguments =
        geometry.axes.iter().fold(arguments.divisor(geometry.channels).divisor(geometry.filters), Arguments::axis);
    Launch::new(file_named!("repack.cl"), entry, hardware.group, width, packs, arguments)
}

pub(crate) fn direct_convolution(plan: &Plan, node: &Node, hardware: &Hardware, geometry: &Convolution) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let (entry, items) = match node.op {
        Op::Convolve(_) => ("convolve", count),
        Op::ConvolveInputGradient(_) => ("convolve_input_gradient", count),
        Op::ConvolveFilterGradient(_) => ("convolve_filter_gradient", count * hardware.group),
        _ => (node.op.name(), count),
    };
    let channels_last = geometry.axes.len() == 2 && node.op.convolution().is_some();
    let mut arguments = Arguments::default().output(plan, node).values(&node.inputs, 2).words([count, geometry.batch]);
    arguments = arguments.divisor((geometry.filters / geometry.groups).max(1));
    for shape in [geometry.input_shape(), geometry.filter_shape(), geometry.output_shape()] {
        arguments = arguments.divisor(shape[1].max(1)).divisor(shape::count(&shape[2..])).words([channels_last.into()]);
    }
    let is_idle = |axis: &&Axis| [axis.input, axis.output, axis.kernel, axis.pad] == [1, 1, 1, 0];
    let mut axes = Vec::from_iter(geometry.axes.iter().rev().filter(|axis| !is_idle(axis)));
    axes.resize(axes.len().max(USUAL_AXES), &Axis::UNIT);
    let arguments = axes.iter().copied().fold(arguments, Arguments::axis);
    let launch = Launch::new(file_named!("direct_convolution.cl"), entry, hardware.group, 1, items, arguments);
    // Without tiles, a multiply-add takes many times as long.
    Launch { products: node.op.products().saturating_mul(16), ..launch.defining([("AXES", axes.len())]) }
}

pub(super) fn resample(plan: &Plan, node: &Node, hardware: &Hardware, resampling: &Resampling) -> Launch {
    let Resampling { axis, input_step, output_step, reach } = *resampling;
    let (inputs, output) = (plan.tensor(node.inputs[0]).shape[axis], plan.tensor(node.outputs[0]));
    let [_, outputs, inner] = shape::around(&output.shape, axis);
    let arguments = Arguments::default().value(node.outputs[0]).value(node.inputs[0]);
    let arguments =
        arguments.words([output.count(), inputs, input_step, output_step, reach]).divisor(outputs).divisor(inner);
    Launch::new(file_named!("sampling.cl"), "resample", hardware.group, 1, output.count(), arguments)
}

pub(super) fn pool_regions(plan: &Plan, node: &Node, hardware: &Hardware, regions: &Regions) -> Launch {
    let (images, count) = (&plan.tensor(node.inputs[0]).shape, plan.tensor(node.outputs[0]).count());
    let arguments = Arguments::default().values(&node.outputs, 2).values(&node.inputs, 2);
    let arguments = arguments.words([count, images[0], images[1], images[2]]).floats([regions.scale]);
    let arguments = arguments.divisor(regions.rows).divisor(regions.columns).divisor(images[3]);
    Launch::new(file_named!("sampling.cl"), "pool_regions", hardware.group, 1, count, arguments)
}
