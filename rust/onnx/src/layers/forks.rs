//! Layers from Caffe's forks, other than those for boxes, regions and optical flow.

use ferrocaffe_engine::ir::PoolMethod;
use ferrocaffe_engine::layers::forks::bn::{Bn, Statistics};
use ferrocaffe_engine::layers::forks::dense_block::{self, Kind};
use ferrocaffe_engine::layers::forks::pooling_3d::Pooling3d;
use ferrocaffe_engine::{Result, ensure};

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, FLOAT, INT64};
use crate::sizes::Size;

pub fn axpy<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let mut factors = io.shape()[..2].to_vec();
    factors.resize(io.top_shapes[0].len(), io.size(1));
    Ok(vec![io.bottoms[1] * io.reshape(io.x(), io.shape(), &factors) + io.bottoms[2]])
}

pub fn relu6<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let own = io.definition().relu6_param.and_then(|param| param.negative_slope);
    let clipped = io.x().clip(0.0, 6.0);
    Ok(vec![match own.unwrap_or(io.definition().relu_param.unwrap_or_default().negative_slope()) {
        0.0 => clipped,
        slope => clipped + io.x().with("Min", io.graph.scalar(0.0)) * slope,
    }])
}

pub fn normalize<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let layer = io.definition();
    let given = [&layer.norm_param, &layer.normalize_param, &layer.normalize_bbox_param].into_iter().flatten().next();
    let param = given.cloned().unwrap_or_default();
    if let Some(kind) = &param.normalize_type {
        let sums = io.x().reduce(if kind == "L1" { "ReduceL1" } else { "ReduceSumSquare" }, [1], true) + 1e-6;
        return Ok(vec![io.as_top(io.x() / sums.power(if kind == "L1" { 1.0 } else { 0.5 }), io.shape())]);
    }
    let squares = io.x().reduce("ReduceSumSquare", 1..if param.across_spatial() { io.shape().len() } else { 2 }, true);
    Ok(vec![io.x() / (squares + param.eps()).apply("Sqrt") * io.aligned_param(0, "scale", 1)?])
}

pub fn permute<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let first: Vec<usize> =
        io.definition().permute_param.iter().flat_map(|param| &param.order).map(|&axis| axis as usize).collect();
    let order: Vec<usize> =
        first.iter().copied().chain((0..io.shape().len()).filter(|axis| !first.contains(axis))).collect();
    Ok(vec![if order.is_sorted() { io.x() } else { io.x().transpose(order) }])
}

pub fn shuffle_channel<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (shape, groups) = (io.shape(), io.definition().shuffle_channel_param.unwrap_or_default().group() as usize);
    let channels = [io.size(groups), io.size(io.pin(&shape[1]) / groups)];
    let mut grouped = [&shape[..1], &channels, &shape[2..]].concat();
    let dealt = io.reshape(io.x(), shape, &grouped).transpose([0, 2, 1].into_iter().chain(3..grouped.len()));
    grouped.swap(1, 2);
    Ok(vec![io.as_top(dealt, &grouped)])
}

pub fn roi_pooling<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().roi_pooling_param.unwrap_or_default();
    let bins = Attribute::ints("pooled_shape", [param.pooled_h() as usize, param.pooled_w() as usize]);
    let scale = Attribute::float("spatial_scale", param.spatial_scale());
    Ok(vec![io.x().then("MaxRoiPool", &[io.bottoms[1].reshape(&[-1, 5])], &[bins, scale])])
}

/// The top's height and width: constants if they are fixed, or else what `formula` computes.
fn top_image<'g>(io: &Io<'_, 'g>, formula: impl FnOnce() -> Value<'g>) -> Value<'g> {
    let fixed: Option<Vec<usize>> = io.top_shapes[0][2..].iter().map(Size::fixed).collect();
    fixed.map_or_else(formula, |sizes| io.graph.integers(sizes))
}

fn resize<'g>(io: &Io<'_, 'g>, x: Value<'g>, image: Value<'g>, attributes: &[Attribute]) -> Value<'g> {
    let sizes = io.graph.concat(&[io.integers(&io.shape()[..2]), image], 0);
    x.then("Resize", &[io.graph.omitted(), io.graph.omitted(), sizes], attributes)
}

pub fn interp<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().interp_param.unwrap_or_default();
    let (start, end) = (-i64::from(param.pad_beg()), i64::from(param.pad_end()));
    let crop = |x: Value<'g>, axis| x.slice(axis, start, if end == 0 { i64::MAX } else { end });
    let x = if (start, end) == (0, 0) { io.x() } else { [2, 3].into_iter().fold(io.x(), crop) };
    let image = top_image(io, || match io.bottoms.get(1) {
        Some(model) => model.sizes([2, 3]),
        None => {
            let [one, shrink, zoom] =
                [1, param.shrink_factor(), param.zoom_factor()].map(|number| io.graph.signed(&[number.into()]));
            (x.sizes([2, 3]) - one) / shrink * zoom + one
        }
    });
    let corners = Attribute::text("coordinate_transformation_mode", "align_corners");
    Ok(vec![resize(io, x, image, &[Attribute::text("mode", "linear"), corners])])
}

pub fn upsample<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (graph, param) = (io.graph, io.definition().upsample_param.unwrap_or_default());
    let factors = [param.scale_h, param.scale_w].map(|own| own.map_or(param.scale(), |own| own as f32));
    let less = [param.pad_out_h(), param.pad_out_w()].map(usize::from);
    let image =
        top_image(io, || io.x().sizes([2, 3]) * graph.integers(factors.map(|by| by as usize)) - graph.integers(less));
    if let Some(&mask) = io.bottoms.get(1) {
        return Ok(vec![unpool(io, mask, image)]);
    }
    if param.upsample_h.is_some() || less != [0; 2] {
        return Ok(vec![resize(io, io.x(), image, &[Attribute::text("mode", "nearest")])]);
    }
    // This is the form for which runtimes have a fast path.
    let settings = [("mode", "nearest"), ("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")];
    let scales = graph.floats("scales", &[4], &[[1.0; 2], factors].concat());
    Ok(vec![io.x().then(
        "Resize",
        &[graph.omitted(), scales],
        &settings.map(|(name, value)| Attribute::text(name, value)),
    )])
}

/// Each plane gets a spare element, on which a position of -1 lands.
fn unpool<'g>(io: &Io<'_, 'g>, mask: Value<'g>, image: Value<'g>) -> Value<'g> {
    let (graph, planes) = (io.graph, io.integers(&io.shape()[..2]));
    let length = image.reduce("ReduceProd", [0], true) + graph.integers([1]);
    let zeros = graph.scalar(0.0).with("Expand", graph.concat(&[planes, length], 0));
    let [positions, values] = [mask.cast(INT64), io.x()].map(|blob| blob.reshape(&[0, 0, -1]));
    let placed = zeros.then("ScatterElements", &[positions, values], &[Attribute::int("axis", 2)]);
    placed.slice(2, 0, -1).with("Reshape", graph.concat(&[planes, image], 0))
}

pub fn transpose<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let order = io.definition().transpose_param.iter().flat_map(|param| &param.dim);
    Ok(vec![io.x().transpose(order.map(|&axis| axis as usize))])
}

pub fn reverse<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    Ok(vec![io.x().reversed(io.axis(io.definition().reverse_param.unwrap_or_default().axis())?)])
}

pub fn flip<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().flip_param.unwrap_or_default();
    let axes = param.flip_height().then_some(2).into_iter().chain(param.flip_width().then_some(3));
    Ok(vec![axes.fold(io.x(), Value::reversed)])
}

pub fn reorg<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let stride = i64::from(io.definition().reorg_param.unwrap_or_default().stride());
    let [channels, height, width] = [1, 2, 3].map(|axis| io.pin(&io.shape()[axis]) as i64);
    let dealt = io.x().reshape(&[0, -1, stride, width, stride]).transpose([0, 2, 4, 1, 3]);
    Ok(vec![dealt.reshape(&[0, channels * stride * stride, height / stride, width / stride])])
}

pub fn bn<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (Bn { statistics, eps }, axes) = (Bn::of(io.definition())?, io.shape().len());
    let channels = io.layer.params()[0].count();
    if statistics == Statistics::Stored {
        let roles = ["scale", "bias", "mean", "variance"].into_iter().enumerate();
        let operands =
            roles.map(|(index, role)| io.param_shaped(index, role, &[channels])).collect::<Result<Vec<_>>>()?;
        return Ok(vec![io.x().then("BatchNormalization", &operands, &[Attribute::float("epsilon", eps)])]);
    }
    let mean = |values: Value<'g>| values.reduce("ReduceMean", (0..axes).filter(|&axis| axis != 1), true);
    let (centre, shape) = (mean(io.x()), [vec![channels], vec![1; axes - 2]].concat());
    let variance = mean((io.x() - centre).power(2.0));
    let y = if statistics == Statistics::None { io.x() } else { (io.x() - centre) / (variance + eps).apply("Sqrt") };
    let y = y * io.param_shaped(0, "scale", &shape)? + io.param_shaped(1, "bias", &shape)?;
    Ok([y].into_iter().chain([centre, variance].map(|moment| moment.reshape(&[1, -1, 1, 1]))).collect())
}

pub fn dense_block<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (transitions, mut all) = (io.layer.params().len() / Kind::Divisor as usize, io.x());
    let divisor = io.param_values(Kind::Divisor as usize * transitions)?[0];
    let factor = if divisor == 0.0 { 0.0 } else { divisor.recip() };
    for transition in 0..transitions {
        let index = |kind: Kind| kind as usize * transitions + transition;
        let vector = |kind, role, factor: f32| {
            let values: Vec<f32> = io.param_values(index(kind))?.iter().map(|value| value * factor).collect();
            Result::<_>::Ok(io.graph.floats(role, &[values.len()], &values))
        };
        let operands = [
            vector(Kind::Scale, "scale", 1.0)?,
            vector(Kind::Shift, "bias", 1.0)?,
            vector(Kind::Mean, "mean", factor)?,
            vector(Kind::Variance, "variance", factor)?,
        ];
        let normalised = all.then("BatchNormalization", &operands, &[Attribute::float("epsilon", dense_block::EPS)]);
        let filter = io.param(index(Kind::Filter), "weights")?;
        let grown = normalised.apply("Relu").then("Conv", &[filter], &[Attribute::ints("pads", [1; 4])]);
        all = io.graph.concat(&[all, grown], 1);
    }
    Ok(vec![all])
}

/// Caffe's rounding up is padding at the end, which neither operator counts.
pub fn pooling_3d<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let sizes = io.shape().iter().enumerate().map(|(axis, size)| if axis < 2 { 1 } else { io.pin(size) });
    let [space, time] = Pooling3d::of(io.definition())?.geometries(&sizes.collect::<Vec<_>>())?;
    let axes = [time.rows, space.rows, space.columns];
    let after = axes.map(|axis| ((axis.output - 1) * axis.stride + axis.kernel).saturating_sub(axis.input + axis.pad));
    let is_max = space.method == PoolMethod::Max;
    let is_plain = axes.iter().zip(after).all(|(axis, after)| after < axis.kernel && (is_max || axis.pad == 0));
    ensure!(is_plain, Definition, "ONNX cannot express its padding");
    let attributes = [
        Attribute::ints("kernel_shape", axes.map(|axis| axis.kernel)),
        Attribute::ints("strides", axes.map(|axis| axis.stride)),
        Attribute::ints("pads", [axes.map(|axis| axis.pad), after].concat()),
    ];
    Ok(vec![io.x().then(if is_max { "MaxPool" } else { "AveragePool" }, &[], &attributes)])
}

/// Each label that stays is written to its place in the row. The others land on a spare first column.
pub fn ctc_decoder<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (graph, param) = (io.graph, io.definition().ctc_decoder_param.unwrap_or_default());
    let blank = usize::try_from(param.blank_index()).unwrap_or_else(|_| io.pin(&io.shape()[2]) - 1);
    let best = io.x().then("ArgMax", &[], &[Attribute::int("axis", 2), Attribute::int("keepdims", 0)]);
    let best = best.cast(FLOAT).transpose([1, 0]);
    let shifted = best.pad(&[0, 1], &[0, 0], -1.0);
    let differs = |other: Value<'g>| best.with("Equal", other).apply("Not").cast(FLOAT);
    let stays = differs(graph.scalar(blank as f32));
    let stays = if param.ctc_merge_repeated() { stays * differs(shifted.slice(1, 0, -1)) } else { stays };
    let places = (stays.with("CumSum", graph.integers([1]).squeeze(0)) * stays).cast(INT64);
    let rows = graph.scalar(-1.0).with("Expand", shifted.apply("Shape"));
    let rows = rows.then("ScatterElements", &[places, best], &[Attribute::int("axis", 1)]);
    Ok(vec![rows.slice(1, 1, i64::MAX).reshape(&[0, 0, 1, 1])])
}
