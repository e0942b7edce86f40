//! Layers from Caffe's forks, other than SSD's boxes.

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, INT64};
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
