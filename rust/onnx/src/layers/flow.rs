//! The layers of FlowNet and LiteFlowNet.

use ferrocaffe_engine::layers::forks::correlation::Correlation;
use ferrocaffe_engine::layers::forks::resample::{Resample, Sampling};
use ferrocaffe_proto::schema::flow_warp_parameter::FillParameter;
use ferrocaffe_proto::schema::resample_parameter::ResampleType;

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, BOOL, FLOAT, INT64};

pub fn correlation<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let Correlation { margin, displacements, kernel, stride } = Correlation::of(io.definition())?;
    // With so much padding, every part starts after the first pixel and ends before the last.
    let pad = (1 + displacements[0].abs() - margin).max(0);
    let pads = [0, 0, pad as usize, pad as usize];
    let [first, second] = [0, 1].map(|bottom| io.bottoms[bottom].pad(&pads, &pads, 0.0));
    let part =
        |image: Value<'g>, axis, by: isize| image.slice(axis, (by + pad + margin) as i64, (by - pad - margin) as i64);
    let (first, mut products) = (part(part(first, 2, 0), 3, 0), Vec::new());
    for &down in &displacements {
        let rows = part(second, 2, down);
        products.extend(
            displacements.iter().map(|&across| (first * part(rows, 3, across)).reduce("ReduceMean", [1], true)),
        );
    }
    let (products, window) = (io.graph.concat(&products, 1), [("kernel_shape", kernel), ("strides", stride)]);
    Ok(vec![match (kernel, stride) {
        (1, 1) => products,
        _ => products.then("AveragePool", &[], &window.map(|(name, size)| Attribute::ints(name, [size; 2]))),
    }])
}

/// Each pixel's x and y, shaped to broadcast over images.
fn coordinates(image: Value<'_>) -> [Value<'_>; 2] {
    [image.positions(3), image.positions(2).unsqueeze(1)]
}

pub fn grid<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let plane = io.x().slice(1, 0, 1).apply("Shape");
    Ok(vec![io.graph.concat(&coordinates(io.x()).map(|coordinate| coordinate.with("Expand", plane)), 1)])
}

/// The pixels before and after each place, along one axis.
struct Neighbours<'g> {
    pixels: [Value<'g>; 2],
    weights: [Value<'g>; 2],
    is_inside: Value<'g>,
}

pub fn warp<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (graph, image, is_flow) = (io.graph, io.x(), io.layer.type_name() == "FlowWarp");
    let (given, zero) = (io.bottoms[1].split(1, 2), graph.scalar(0.0));
    let [across, down] = [0, 1].map(|axis| {
        let place = if is_flow { given[axis] + coordinates(image)[axis] } else { given[axis] };
        let (before, last) = (place.apply("Floor"), image.sizes([3 - axis]).cast(FLOAT) - 1.0);
        let is_inside = |pixel: Value<'g>| pixel.is("GreaterOrEqual", zero) - pixel.is("Greater", last);
        let (after, share) = (before + 1.0, place - before);
        let weights =
            [(before + 1.0 - place) * is_inside(before), share * is_inside(if is_flow { before } else { after })];
        let pixels = [before, after].map(|pixel| pixel.with("Min", last).apply("Relu"));
        Neighbours { pixels, weights, is_inside: is_inside(before) }
    });
    let (planes, width) = (image.reshape(&[0, 0, -1]), image.sizes([3]).cast(FLOAT));
    let taps = [(0, 0), (1, 0), (0, 1), (1, 1)].map(|(x, y)| {
        let index = (down.pixels[y] * width + across.pixels[x]).cast(INT64).reshape(&[0, 0, -1]);
        let index = index.with("Expand", planes.apply("Shape"));
        let values = planes.then("GatherElements", &[index], &[Attribute::int("axis", 2)]);
        values.with("Reshape", image.apply("Shape")) * (across.weights[x] * down.weights[y])
    });
    let sum = graph.node("Sum", &taps, &[]);
    Ok(vec![match io.definition().flow_warp_param.unwrap_or_default().fill_value() {
        FillParameter::NotANumber if is_flow => {
            (across.is_inside * down.is_inside).cast(BOOL).then("Where", &[sum, graph.scalar(f32::NAN)], &[])
        }
        _ => sum,
    }])
}

/// Products with matrices of weights, which runtimes fold into constants.
pub fn resample<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (graph, layer) = (io.graph, Resample::of(io.definition()));
    let [from, to] = [io.shape(), &io.top_shapes[0]].map(|shape| [2, 3].map(|axis| io.pin(&shape[axis])));
    let [down, across] = layer.samplings(from, to).map(|Sampling { inputs, outputs, start, step, reach }| {
        let count_to =
            |end: usize| graph.node("Range", &[0.0, end as f32, 1.0].map(|number| graph.scalar(number)), &[]);
        let (centre, input) = ((count_to(outputs) * step + start).unsqueeze(1), count_to(inputs));
        let distance = (centre - input).apply("Abs") / reach;
        let weights = match layer.kernel {
            ResampleType::Nearest => (centre + 0.5).apply("Floor").clip(0.0, (inputs - 1) as f32).is("Equal", input),
            ResampleType::Linear => (graph.scalar(1.0) - distance).apply("Relu"),
            ResampleType::Cubic => {
                let (near, far) = (distance.clip(0.0, 1.0), distance.clip(1.0, 2.0));
                // Each piece is 0 at the ends of the other.
                near * near * (near * 1.5 - 2.5) + 1.0 + (far * (far * (far * -0.5 + 2.5) - 4.0) + 2.0)
            }
        };
        let total = weights.reduce("ReduceSum", [1], true);
        weights / (total + total.is("Equal", graph.scalar(0.0)))
    });
    Ok(vec![down.with("MatMul", io.x().with("MatMul", across.transpose([1, 0])))])
}
