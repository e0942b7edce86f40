//! SSD's PriorBox and DetectionOutput.

use ferrocaffe_engine::layers::forks::detection_output::{POLYGON, has_objectness};
use ferrocaffe_engine::{Device, Net, NetOptions, Result};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::prior_box_parameter::CodeType;
use ferrocaffe_proto::schema::{DetectionOutputParameter, NetParameter, PriorBoxParameter};
use ferrocaffe_proto::text;

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, FLOAT};

/// The score of what is not to be found.
const LOWEST: f32 = f32::NEG_INFINITY;

/// A step so long that a box's size hardly shows beside it.
const LONG_STEP: f32 = (1_u64 << 40) as f32;

/// The engine's boxes and variances for an image of one pixel: `offset * step + reach` for each coordinate.
fn boxes_of_one_pixel(param: &PriorBoxParameter, step: f32) -> Result<Vec<f32>> {
    let layers = "layer { type: 'Input' top: 'pixel' input_param { shape { dim: [1, 1, 1, 1] } } }
                  layer { type: 'PriorBox' bottom: 'pixel' top: 'boxes' }";
    let mut definition: NetParameter = text::parse(layers.as_bytes(), "one pixel")?;
    let own = definition.layer[1].prior_box_param.insert(param.clone());
    (own.img_size, own.img_h, own.img_w, own.clip) = (Some(1), None, None, Some(false));
    (own.step, own.step_h, own.step_w) = (Some(step), None, None);
    let options = NetOptions { device: Some(Device::Cpu), ..NetOptions::default() };
    let net = Net::new(&definition, options)?;
    net.forward()?;
    net.blobs()[1].blob.data().to_vec()
}

/// Runtimes fold this into a constant where the sizes are fixed. All pairs are of an x and a y.
pub fn prior_box<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (graph, param) = (io.graph, io.definition().prior_box_param.clone().unwrap_or_default());
    let (near, far) = (boxes_of_one_pixel(&param, f32::MIN_POSITIVE)?, boxes_of_one_pixel(&param, LONG_STEP)?);
    let (reaches, variances) = near.split_at(near.len() / 2);
    let offsets: Vec<f32> = reaches.iter().zip(far).map(|(reach, far)| (far - reach) / LONG_STEP).collect();
    let pairs = |role, values: &[f32]| graph.floats(role, &[values.len() / 2, 2], values);
    let size_of = |bottom: usize| io.integers(&[3, 2].map(|axis| io.bottom_shapes[bottom][axis].clone()));

    let grid = size_of(0);
    let image = match (param.img_w.or(param.img_size), param.img_h.or(param.img_size)) {
        (Some(width), Some(height)) => pairs("image", &[width as f32, height as f32]),
        _ => size_of(1).cast(FLOAT),
    };
    let step = match (param.step_w.or(param.step), param.step_h.or(param.step)) {
        (Some(across), Some(down)) => pairs("step", &[across, down]),
        _ => image / grid.cast(FLOAT),
    };
    let count_to = |axis: i64| {
        let end = grid.slice(0, axis, axis + 1).cast(FLOAT).squeeze(0);
        graph.node("Range", &[graph.scalar(0.0), end, graph.scalar(1.0)], &[])
    };
    let pixels = count_to(0).reshape(&[1, -1, 1, 1]) * pairs("x", &[1.0, 0.0])
        + count_to(1).reshape(&[-1, 1, 1, 1]) * pairs("y", &[0.0, 1.0]);
    let boxes = ((pixels + pairs("offsets", &offsets)) * step + pairs("reaches", reaches)) / image;
    let boxes = if param.clip() { boxes.clip(0.0, 1.0) } else { boxes };
    let rows = [boxes, pairs("variances", variances).with("Expand", boxes.apply("Shape"))];
    Ok(vec![graph.concat(&rows.map(|row| row.reshape(&[1, 1, -1])), 1)])
}

/// What a box's far edges gain where they are pixels that belong to it.
fn border(param: &DetectionOutputParameter) -> f32 {
    if param.normalized_bbox() { 0.0 } else { 1.0 }
}

/// The near and the far corners of boxes that lie along the last of so many axes.
fn corners(boxes: Value<'_>, axes: usize) -> (Value<'_>, Value<'_>) {
    let halves = boxes.split(axes - 1, 2);
    (halves[0], halves[1])
}

/// Prior boxes, moved by offsets that have been multiplied by their variances.
fn moved<'g>(priors: Value<'g>, shifts: Value<'g>, param: &DetectionOutputParameter) -> Value<'g> {
    let (graph, (near, far)) = (priors.graph, corners(priors, 4));
    let size = far - near + border(param);
    match param.code_type() {
        CodeType::Corner => priors + shifts,
        CodeType::CornerSize => priors + shifts * graph.concat(&[size; 2], 3),
        CodeType::CenterSize => {
            let (moves, growths) = corners(shifts, 4);
            let (centre, half) = (near + size * (moves + 0.5), growths.apply("Exp") * size * 0.5);
            graph.concat(&[centre - half, centre + half], 3)
        }
    }
}

/// The coordinates in a set of offsets, and in a detection.
fn coordinates(param: &DetectionOutputParameter) -> i64 {
    4 + if param.use_polygon() { POLYGON.len() as i64 } else { 0 }
}

/// All boxes, as images x priors x locations x coordinates.
fn decode<'g>(io: &Io<'_, 'g>, param: &DetectionOutputParameter, locations: usize) -> Value<'g> {
    let graph = io.graph;
    let row = |index: i64| io.bottoms[2].slice(0, 0, 1).slice(1, index, index + 1).reshape(&[1, -1, 1, 4]);
    let shifts = |offsets: Value<'g>| if param.variance_encoded_in_target() { offsets } else { offsets * row(1) };
    let priors = io.bottoms.get(4).map_or(row(0), |first| moved(row(0), shifts(first.reshape(&[0, -1, 1, 4])), param));
    let offsets = io.x().reshape(&[0, -1, locations as i64, coordinates(param)]);
    let boxes = moved(priors, shifts(if param.use_polygon() { offsets.slice(3, 0, 4) } else { offsets }), param);
    let boxes = match (param.clip(), param.normalized_bbox()) {
        (false, _) => boxes,
        (true, true) => boxes.clip(0.0, 1.0),
        (true, false) => boxes.with("Min", io.bottoms[3].sizes([3, 2, 3, 2]).cast(FLOAT) - 1.0).apply("Relu"),
    };
    if !param.use_polygon() {
        return boxes;
    }
    let (near, far) = corners(priors, 4);
    let units = graph.concat(&[(far - near) * row(1).slice(3, 0, 2); 4], 3);
    graph.concat(&[boxes, priors.gather(3, graph.integers(POLYGON)) + offsets.slice(3, 4, i64::MAX) * units], 3)
}

/// The greatest along an axis, best first, and their positions: `limit` of them, or all there are.
pub fn best(scores: Value<'_>, axis: usize, limit: usize) -> (Value<'_>, Value<'_>) {
    let count = scores.sizes([axis]).with("Min", scores.graph.integers([limit]));
    let best = scores.graph.node_with_outputs("TopK", &[scores, count], &[Attribute::int("axis", axis)], 2);
    (best[0], best[1])
}

/// Each image's scores, less those of boxes that overlap a better one. Both come by image, label and candidate.
fn suppress<'g>(scores: Value<'g>, boxes: Value<'g>, param: &DetectionOutputParameter, most: usize) -> Value<'g> {
    let (graph, (near, far)) = (scores.graph, corners(boxes, 4));
    // ONNX would turn an inverted box round, but for Caffe it has no area.
    let far = graph.node("Where", &[far.with("Less", near), near, far + border(param)], &[]);
    // Each label has boxes of its own, so it is an item of the operator's batch.
    let lists = scores.flatten(2).unsqueeze(1);
    let outlines = graph.concat(&[near, far], 3).flatten(2).reshape(&[0, -1, 4]);
    let overlap = param.nms_param.unwrap_or_default().nms_threshold().min(1.0);
    let [overlap, threshold] =
        [overlap, param.confidence_threshold()].map(|limit| graph.floats("threshold", &[1], &[limit]));
    let chosen = graph.node("NonMaxSuppression", &[outlines, lists, graph.integers([most]), overlap, threshold], &[]);
    let nothing = graph.scalar(LOWEST).with("Expand", lists.apply("Shape"));
    let survivors = nothing.then("ScatterND", &[chosen, lists.with("GatherND", chosen)], &[]);
    survivors.with("Reshape", scores.apply("Shape")).flatten(1)
}

pub fn detection_output<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (graph, param) = (io.graph, io.definition().detection_output_param.clone().unwrap_or_default());
    let classes = param.num_classes() as usize;
    let locations = if param.share_location() { 1 } else { classes };
    let [per_class, per_image] =
        [param.nms_param.and_then(|nms| nms.top_k).filter(|&count| count > 0), param.keep_top_k]
            .map(|limit| limit.filter(|&count| count >= 0).unwrap_or(i32::MAX) as usize);

    let _room = headroom::claim(2 * classes * size_of::<f32>(), 2)?;
    let handicap = |label: usize| if label as i64 == i64::from(param.background_label_id()) { LOWEST } else { 0.0 };
    let handicaps = graph.floats("background", &[classes], &(0..classes).map(handicap).collect::<Vec<_>>());
    let mut all_scores = io.bottoms[1].reshape(&[0, -1, classes as i64]) + handicaps;
    if has_objectness(io.definition()) {
        let objectness = io.bottoms[3].reshape(&[0, -1, 2]).slice(2, 1, 2);
        let is_rejected = objectness.with("Less", graph.scalar(param.objectness_score()));
        all_scores = graph.node("Where", &[is_rejected, graph.scalar(LOWEST), all_scores], &[]);
    }
    let (scores, priors) = best(all_scores.transpose([0, 2, 1]), 2, per_class);
    let own_location = graph.integers((0..classes).map(|label| label % locations)).unsqueeze(1);
    let rows = (priors * graph.integers([locations]) + own_location).unsqueeze(3);
    let all_boxes = decode(io, &param, locations).reshape(&[0, -1, coordinates(&param)]);
    let boxes = all_boxes.then("GatherND", &[rows], &[Attribute::int("batch_dims", 1)]);

    let (kept, places) = best(suppress(scores, boxes.slice(3, 0, 4), &param, per_image), 1, per_image);
    // Each is an image and a rank within it.
    let found = kept.with("Greater", graph.scalar(LOWEST)).apply("NonZero").transpose([1, 0]);
    let (images, places) = (found.slice(1, 0, 1), places.with("GatherND", found).unsqueeze(1));
    let columns = [
        graph.concat(&[images, places / scores.sizes([2])], 1).cast(FLOAT),
        kept.with("GatherND", found).unsqueeze(1),
        boxes.reshape(&[0, -1, coordinates(&param)]).with("GatherND", graph.concat(&[images, places], 1)),
    ];
    Ok(vec![graph.concat(&columns, 1).with("Unsqueeze", graph.integers([0, 1]))])
}
