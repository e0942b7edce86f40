//! Input layers in place of any data layer, with shapes for the tops that the caller says nothing about.

use std::collections::HashMap;

use ferrocaffe_engine::layers::forks::objects;
use ferrocaffe_engine::{Net, NetOptions, Result, Shape, shape};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter};

use super::inputs::{is_data_layer, is_input, make_input};
use super::{for_inspection, prune};

/// Makes Input layers of all that feeds the net, gives their first tops these shapes, and returns the number of tops.
/// The rest follow the first shape's batch size. Those of data layers get the shapes that their readers need.
pub fn reshape_sources(net: &mut NetParameter, first: &Shape, further: &[Shape]) -> Result<usize> {
    let batch = first.first().copied().unwrap_or(1);
    let has_input = net.layer.iter().any(|layer| is_input(layer) || is_data_layer(layer));
    let is_source = |layer: &&mut LayerParameter| {
        is_input(layer) || is_data_layer(layer) || (layer.r#type() == "DummyData" && !has_input)
    };
    let mut given = [first].into_iter().chain(further).cloned();
    let (mut old_batch, mut count, mut labels) = (None, 0, Vec::new());
    for layer in net.layer.iter_mut().filter(is_source) {
        let defined = layer.input_param.take().unwrap_or_default().shape;
        let shape_of = |(top, name): (usize, &String)| {
            let mut own = defined.get(top).or(defined.first()).map(|own| own.dim.clone());
            let size = own.as_ref().map_or(Some(batch as i64), |own| own.first().copied());
            if size.is_some_and(|size| size == *old_batch.get_or_insert(size)) {
                own.iter_mut().for_each(|own| own[0] = batch as i64);
            }
            match (given.next(), own) {
                (Some(given), _) => Ok(given),
                (None, Some(own)) => shape::from_signed(&own),
                (None, None) => Ok(by_convention(layer.r#type(), name, batch).unwrap_or_else(|| {
                    labels.push(name.clone());
                    vec![batch]
                })),
            }
        };
        let shapes: Vec<Shape> = layer.top.iter().enumerate().map(shape_of).collect::<Result<_>>()?;
        count += shapes.len();
        make_input(layer, shapes);
    }
    // A net that cannot be built says why when its caller builds it.
    let needed = needed_by_losses(net, &labels).unwrap_or_default();
    for layer in net.layer.iter_mut().filter(|layer| is_input(layer)) {
        for (top, own) in layer.top.iter().zip(layer.input_param.iter_mut().flat_map(|param| &mut param.shape)) {
            needed.get(top).into_iter().for_each(|sizes| own.dim = sizes.iter().map(|&size| size as i64).collect());
        }
    }
    Ok(count)
}

/// The shapes that SSD's and R-CNN's data layers give their further tops.
fn by_convention(kind: &str, top: &str, batch: usize) -> Option<Shape> {
    match (kind, top) {
        ("AnnotatedData", _) => Some(vec![1, 1, batch, objects::ROW]),
        (_, "im_info") => Some(vec![batch, 3]),
        (_, "gt_boxes" | "rois") => Some(vec![batch, 5]),
        _ => None,
    }
}

/// The shapes of those labels that a loss compares with each pixel, or with each value, of its first bottom.
fn needed_by_losses(net: &NetParameter, labels: &[String]) -> Result<HashMap<String, Shape>> {
    const BY_VALUE: [&str; 3] = ["EuclideanLoss", "SigmoidCrossEntropyLoss", "SmoothL1Loss"];
    let is_reader = |layer: &&LayerParameter| {
        let is_known = BY_VALUE.contains(&layer.r#type()) || layer.r#type() == "SoftmaxWithLoss";
        is_known && layer.bottom.iter().skip(1).any(|bottom| labels.contains(bottom))
    };
    let losses: Vec<&LayerParameter> = net.layer.iter().filter(is_reader).collect();
    let mut needed = HashMap::new();
    if losses.is_empty() {
        return Ok(needed);
    }
    let predictions: Vec<String> = losses.iter().map(|loss| loss.bottom[0].clone()).collect();
    let built = Net::new(&prune(for_inspection(net)?, &predictions)?, NetOptions::default())?;
    for loss in losses {
        let Some(mut sizes) = built.blob(&loss.bottom[0]).map(|blob| blob.shape()) else { continue };
        if !BY_VALUE.contains(&loss.r#type()) {
            let axis = shape::axis_index(&sizes, loss.softmax_param.unwrap_or_default().axis())?;
            sizes[axis] = 1;
            if shape::count(&sizes[1..]) == 1 {
                sizes.truncate(1);
            }
        }
        let own = loss.bottom[1..].iter().filter(|bottom| labels.contains(bottom));
        needed.extend(own.map(|label| (label.clone(), sizes.clone())));
    }
    Ok(needed)
}
