//! Layers that choose, move or repeat elements.

use super::{Tops, either};
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, BOOL, FLOAT, INT64};
use crate::sizes::Size;

pub fn concat<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().concat_param.unwrap_or_default();
    Ok(vec![io.graph.concat(&io.bottoms, io.axis(either(param.axis, param.concat_dim))?)])
}

pub fn slice<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().slice_param.clone().unwrap_or_default();
    let axis = io.axis(either(param.axis, param.slice_dim))?;
    if param.slice_point.is_empty() {
        return Ok(io.x().split(axis, io.top_shapes.len()));
    }
    let bounds: Vec<i64> =
        [0].into_iter().chain(param.slice_point.into_iter().map(i64::from)).chain([i64::MAX]).collect();
    Ok(bounds.windows(2).map(|bounds| io.x().slice(axis, bounds[0], bounds[1])).collect())
}

pub fn crop<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().crop_param.clone().unwrap_or_default();
    let axes = io.axis(param.axis())?..io.shape().len();
    let offset = |index| param.offset.get(index).or(param.offset.first()).map_or(0, |&offset| offset as usize);
    let starts = io.graph.integers((0..axes.len()).map(offset));
    let fixed: Option<Vec<usize>> = io.top_shapes[0][axes.clone()].iter().map(Size::fixed).collect();
    let ends = match fixed {
        Some(sizes) => io.graph.integers(sizes.into_iter().enumerate().map(|(index, size)| offset(index) + size)),
        None => starts + io.bottoms[1].sizes(axes.clone()),
    };
    Ok(vec![io.x().then("Slice", &[starts, ends, io.graph.integers(axes)], &[])])
}

pub fn tile<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().tile_param.unwrap_or_default();
    let mut repeats = vec![1; io.shape().len()];
    repeats[io.axis(param.axis())?] = param.tiles() as usize;
    Ok(vec![io.x().with("Tile", io.graph.integers(repeats))])
}

pub fn batch_reindex<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    Ok(vec![io.x().gather(0, io.bottoms[1].cast(INT64))])
}

pub fn filter<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (filtered, selector) = io.bottoms.split_at(io.top_shapes.len());
    let chosen = selector[0].reshape(&[-1]).cast(BOOL);
    Ok(filtered.iter().map(|bottom| bottom.then("Compress", &[chosen], &[Attribute::int("axis", 0)])).collect())
}

/// DummyData with constant fillers.
pub fn constants<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let fillers = io.definition().dummy_data_param.clone().unwrap_or_default().data_filler;
    let constant = |(top, shape): (usize, &Vec<Size>)| {
        let value = fillers.get(top).or(fillers.first()).map_or(0.0, |filler| filler.value());
        io.graph.scalar(value).with("Expand", io.integers(shape))
    };
    Ok(io.top_shapes.iter().enumerate().map(constant).collect())
}

pub fn arg_max<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().argmax_param.unwrap_or_default();
    let (k, with_values) = (param.top_k() as usize, param.out_max_val());
    if let Some(axis) = param.axis {
        let [positions, values] = greatest(io.x(), io.axis(axis)?, k);
        return Ok(vec![if with_values { values } else { positions }]);
    }
    let parts = &greatest(io.x().flatten(1), 1, k)[..1 + usize::from(with_values)];
    Ok(vec![io.as_top(io.graph.concat(parts, 1), &[io.shape()[0].clone(), io.size(parts.len() * k)])])
}

/// The positions and the values of the `k` greatest. Of equal ones Caffe takes the later first, and ONNX the earlier.
fn greatest(x: Value<'_>, axis: usize, k: usize) -> [Value<'_>; 2] {
    let (graph, along) = (x.graph, Attribute::int("axis", axis));
    if k == 1 {
        let position = x.then("ArgMax", &[], &[along, Attribute::int("select_last_index", 1)]);
        return [position.cast(FLOAT), x.reduce("ReduceMax", [axis], true)];
    }
    let best = graph.node_with_outputs("TopK", &[x.reversed(axis), graph.integers([k])], &[along], 2);
    [(x.sizes([axis]) - graph.integers([1]) - best[1]).cast(FLOAT), best[0]]
}
