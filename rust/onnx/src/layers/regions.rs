//! The proposals and the pooling of two-stage detectors, and YOLO's boxes. All pairs are of an x and a y.

use ferrocaffe_engine::layers::forks::proposal::Proposal;
use ferrocaffe_engine::layers::forks::text_proposal::{BASE, TextProposal};
use ferrocaffe_engine::{Result, ensure};

use super::Tops;
use super::boxes::best;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, BOOL, FLOAT, INT64};

fn require_one_image(io: &Io<'_, '_>) -> Result<()> {
    let images = io.pin(&io.shape()[0]);
    ensure!(images == 1, Shape, "it is exported for one image, not for {images}");
    Ok(())
}

/// Each pixel's place, as height x width x 1 x 2.
fn pixels(map: Value<'_>) -> Value<'_> {
    let unit = |x, y| map.graph.floats("axis", &[2], &[x, y]);
    map.positions(3).reshape(&[1, -1, 1, 1]) * unit(1.0, 0.0)
        + map.positions(2).reshape(&[-1, 1, 1, 1]) * unit(0.0, 1.0)
}

/// One image's map as height x width x boxes x so many values.
fn by_box(map: Value<'_>, values: usize) -> Value<'_> {
    map.squeeze(0).transpose([1, 2, 0]).reshape(&[0, 0, -1, values as i64])
}

/// These columns of `im_info`.
fn info<'g>(io: &Io<'_, 'g>, columns: impl IntoIterator<Item = usize>) -> Value<'g> {
    io.bottoms[2].reshape(&[-1]).gather(0, io.graph.integers(columns))
}

/// Corners within the image, as rows.
fn clipped<'g>(io: &Io<'_, 'g>, corners: &[Value<'g>]) -> Value<'g> {
    io.graph.concat(corners, 3).reshape(&[-1, 4]).with("Min", info(io, [1, 0, 1, 0]) - 1.0).apply("Relu")
}

/// The scores for an object, of so many anchors, in the order of [`by_box`].
fn objectness<'g>(io: &Io<'_, 'g>, anchors: usize) -> Value<'g> {
    by_box(io.x().slice(1, anchors as i64, i64::MAX), 1).reshape(&[-1])
}

/// The indices of the boxes that stay, best first.
fn suppress<'g>(boxes: Value<'g>, scores: Value<'g>, most: usize, overlap: f32) -> Value<'g> {
    let graph = boxes.graph;
    let overlap = graph.floats("threshold", &[1], &[overlap.clamp(0.0, 1.0)]);
    let operands = [scores.unsqueeze(0).unsqueeze(0), graph.integers([most]), overlap];
    boxes.unsqueeze(0).then("NonMaxSuppression", &operands, &[]).slice(1, 2, 3).squeeze(1)
}

fn where_true<'g>(rows: Value<'g>, condition: Value<'g>) -> Value<'g> {
    rows.then("Compress", &[condition], &[Attribute::int("axis", 0)])
}

pub fn proposal<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    require_one_image(io)?;
    let (graph, layer) = (io.graph, Proposal::of(io.definition())?);
    let anchors = graph.floats("anchors", &[layer.anchors.len(), 4], layer.anchors.as_flattened()).split(1, 2);
    let (size, offsets) = (anchors[1] - anchors[0] + 1.0, by_box(io.bottoms[1], 4).split(3, 2));
    let centre = offsets[0] * size + (pixels(io.x()) * layer.stride + anchors[0] + size * 0.5);
    let half = offsets[1].apply("Exp") * size * 0.5;
    let boxes = clipped(io, &[centre - half, centre + half]);

    let least = info(io, layer.scale_columns(io.pin(&io.product(&io.bottom_shapes[2])))) * layer.min_size;
    let sides = boxes.slice(1, 2, 4) - boxes.slice(1, 0, 2) + 1.0;
    let is_large = sides.is("GreaterOrEqual", least).reduce("ReduceMin", [1], false).cast(BOOL);
    let (scores, order) = best(where_true(objectness(io, layer.anchors.len()), is_large), 0, layer.entering);
    let boxes = where_true(boxes, is_large).gather(0, order);
    let outlines = boxes + graph.floats("border", &[4], &[0.0, 0.0, 1.0, 1.0]);
    let kept = suppress(outlines, scores, layer.remaining, layer.threshold);
    let scores = scores.gather(0, kept);
    Ok(vec![
        boxes.gather(0, kept).pad(&[0, 1], &[0, 0], 0.0),
        if layer.is_python { scores.unsqueeze(1) } else { scores },
    ])
}

pub fn text_proposal<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let TextProposal { stride, centres, heights } = TextProposal::of(io.definition())?;
    let anchors = heights.len();
    let [centres, heights] = [centres, heights].map(|values| io.graph.floats("anchors", &[anchors, 1], &values));
    let (offsets, place) = (by_box(io.bottoms[1], 2).split(3, 2), (pixels(io.x()) * stride).split(3, 2));
    let height = offsets[1].apply("Exp") * heights;
    let top = offsets[0] * heights + (centres + place[1]) - height * 0.5;
    let left = place[0].with("Expand", top.apply("Shape"));
    Ok(vec![clipped(io, &[left, top, left + (BASE - 1) as f32, top + height]), objectness(io, anchors).unsqueeze(1)])
}

pub fn psroi_pooling<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (graph, x, param) = (io.graph, io.x(), io.definition().psroi_pooling_param.unwrap_or_default());
    let (outputs, bins) = (i64::from(param.output_dim()), i64::from(param.group_size()));
    let regions = io.bottoms[1].reshape(&[-1, 5, 1]).split(1, 5);
    let bin = graph.floats("bins", &[bins as usize, 1], &(0..bins).map(|bin| bin as f32).collect::<Vec<_>>());
    // Each pixel's share in the mean of each bin, as regions x bins x pixels.
    let [columns, rows] = [(1, 3), (2, 2)].map(|(column, axis)| {
        let rounded = |place: Value<'g>| (place + place.apply("Sign") * 0.5).cast(INT64).cast(FLOAT);
        let start = rounded(regions[column]) * param.spatial_scale();
        let end = (rounded(regions[column + 2]) + 1.0) * param.spatial_scale();
        let (size, pixel) = ((end - start).with("Max", graph.scalar(0.1)) / bins as f32, x.positions(axis));
        let is_inside = (pixel + 1.0).is("Greater", bin * size + start) * pixel.is("Less", (bin + 1.0) * size + start);
        is_inside / is_inside.reduce("ReduceSum", [2], true).with("Max", graph.scalar(1.0))
    });
    let is_own = regions[0].apply("Floor").is("Equal", x.positions(0).unsqueeze(1));
    let shaped = |value: Value<'g>, first: &[i64], rest: &[usize]| {
        value.with("Reshape", graph.concat(&[graph.signed(first), x.sizes(rest.iter().copied())], 0))
    };
    let planes = shaped(x, &[0, outputs, bins, bins], &[2, 3]).transpose([2, 0, 4, 1, 3, 5]);
    let pooled: Vec<Value<'g>> = (0..bins)
        .map(|bin| {
            let mask = (is_own * rows.slice(1, bin, bin + 1)).flatten(1);
            let strips = mask.with("MatMul", planes.slice(0, bin, bin + 1).flatten(3));
            (shaped(strips, &[0, outputs, 1, bins], &[3]) * columns.unsqueeze(1).unsqueeze(1)).reduce(
                "ReduceSum",
                [4],
                false,
            )
        })
        .collect();
    Ok(vec![graph.concat(&pooled, 2)])
}

/// Boxes of one place suppress each other, so only the best class of each can stay.
pub fn yolo<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    require_one_image(io)?;
    let (graph, param) = (io.graph, io.definition().yolov3_detection_output_param.clone().unwrap_or_default());
    ensure!(param.nms_threshold() < 1.0, Definition, "it is exported only with an nms_threshold below 1");
    let mut rows = Vec::new();
    for ((&map, masks), &scale) in
        io.bottoms.iter().zip(param.mask.chunks(param.num_box() as usize)).zip(&param.anchors_scale)
    {
        let anchors: Vec<f32> =
            masks.iter().flat_map(|&mask| &param.biases[2 * mask as usize..][..2]).copied().collect();
        let (values, sides) = (by_box(map, 5 + param.num_classes() as usize), map.sizes([3, 2]).cast(FLOAT));
        let centre = pixels(map) + values.slice(3, 0, 2).apply("Sigmoid");
        let half = values.slice(3, 2, 4).apply("Exp") * graph.floats("anchors", &[masks.len(), 2], &anchors)
            / (2.0 * scale as f32);
        let scores = values.slice(3, 5, i64::MAX).apply("Sigmoid") * values.slice(3, 4, 5).apply("Sigmoid");
        let label = scores.then("ArgMax", &[], &[Attribute::int("axis", 3)]).cast(FLOAT) + 1.0;
        let columns = [label, scores.reduce("ReduceMax", [3], true), (centre - half) / sides, (centre + half) / sides];
        rows.push(graph.concat(&columns, 3).reshape(&[-1, 6]));
    }
    let (rows, score) = (graph.concat(&rows, 0), |rows: Value<'g>| rows.slice(1, 1, 2).squeeze(1));
    let rows = where_true(rows, score(rows).with("Greater", graph.scalar(param.confidence_threshold())));
    let kept = suppress(rows.slice(1, 2, 6), score(rows), i32::MAX as usize, param.nms_threshold().next_down());
    Ok(vec![rows.gather(0, kept).pad(&[0, 1], &[0, 0], 0.0).with("Unsqueeze", graph.integers([0, 1]))])
}
