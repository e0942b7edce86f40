//! The rules of a graph that hold for every target: single assignment, order, and each operation's contract.
//!
//! Nothing here trusts its input: an index is checked before it is used, and arithmetic saturates.

use itertools::Itertools;

use super::{
    Axis, Convolution, DType, Epilogue, Formula, Graph, Layout, Lrn, Node, Op, Parts, PoolMethod, Pooling, Tensor,
    Term, ValueId,
};
use crate::shape;
use crate::{Error, Result, ensure, error};

impl Graph {
    /// Fails with an internal error unless the graph is well formed. `target_rules` sees each well-formed node.
    pub fn verify(&self, target_rules: impl Fn(&Node) -> Result<()>) -> Result<()> {
        let mut is_defined = vec![false; self.values.len()];
        let define = |is_defined: &mut [bool], value: ValueId| {
            ensure!(is_defined.get(value) == Some(&false), Internal, "%{value} does not exist, or is defined twice");
            is_defined[value] = true;
            Ok(())
        };
        let read = |is_defined: &[bool], value: ValueId| {
            ensure!(is_defined.get(value) == Some(&true), Internal, "%{value} is read before it is defined");
            Ok(())
        };
        self.sources.iter().try_for_each(|source| define(&mut is_defined, source.value))?;
        for (index, node) in self.nodes.iter().enumerate() {
            let mut check = || {
                node.operands().try_for_each(|value| read(&is_defined, value))?;
                node.outputs.iter().try_for_each(|&value| define(&mut is_defined, value))?;
                let exists = |value| value < self.values.len();
                let has_values = node.all_parts().iter().all(|part| part.values().all(exists));
                ensure!(has_values, Internal, "a value of one of its parts does not exist");
                node.verify(|value| &self.values[value])?;
                target_rules(node)
            };
            check().map_err(|error| node.blame(index, error))?;
        }
        let sources = self.sources.iter().map(|source| source.value);
        for value in sources.chain(self.outputs.iter().map(|output| output.value)) {
            read(&is_defined, value)?;
            let tensor = &self.values[value];
            let is_plain = tensor.layout == Layout::RowMajor && tensor.dtype == DType::F32 && tensor.gap == 0;
            ensure!(is_plain, Internal, "%{value} is in a slot, but is {tensor}");
        }
        Ok(())
    }
}

impl Node {
    pub(crate) fn blame(&self, index: usize, error: Error) -> Error {
        error.within(format_args!("{} number {index}, of layer '{}'", self.summary(), self.layer))
    }

    /// Checks the node against the contract of its [`Op`]. All its values must exist.
    pub(crate) fn verify<'a>(&self, tensor: impl Fn(ValueId) -> &'a Tensor) -> Result<()> {
        if let Op::Fusion(parts) = &self.op {
            ensure!(self.parts_fit(parts), Internal, "its parts do not make up the fusion");
        }
        self.all_parts().iter().try_for_each(|part| part.verify_part(&tensor))
    }

    /// Whether each part reads the one before, and together they have the node's operands and outputs.
    fn parts_fit(&self, parts: &[Node]) -> bool {
        if parts.len() < 2 || parts.iter().any(|part| part.outputs.is_empty() || part.op.is_alias()) {
            return false;
        }
        let Parts { pointwise, prologue, main, post_op, filter_prologue, filter_gradient } = self.parts();
        let own = Self::fusion(parts.to_vec(), &Vec::from_iter(self.hidden()));
        let feeds =
            |map: &Node, next: &Node| matches!(map.op, Op::Map(_)) && next.inputs.get(..1) == Some(&map.outputs);
        let is_twin = |wgrad: &Node| {
            matches!((&main.op, &wgrad.op), (Op::ConvolveInputGradient(a), Op::ConvolveFilterGradient(b)) if a == b)
                && wgrad.inputs.get(1) == main.inputs.first()
                && filter_prologue.is_none_or(|map| feeds(map, wgrad))
        };
        let is_passed_on = |value| parts.iter().any(|part| part.inputs.contains(&value));
        (&own.inputs, own.epilogue, &own.outputs) == (&self.inputs, self.epilogue, &self.outputs)
            && parts.len()
                == 1 + [pointwise, prologue, post_op, filter_prologue, filter_gradient].iter().flatten().count()
            && pointwise.is_none_or(
                |first| matches!(first.outputs[..], [image] if prologue.unwrap_or(main).inputs.contains(&image)),
            )
            && prologue.is_none_or(|map| feeds(map, main))
            && post_op.is_none_or(|_| main.outputs.len() == 1)
            && filter_gradient.is_none_or(is_twin)
            && self.hidden().all(is_passed_on)
    }

    fn verify_part<'a>(&self, tensor: &dyn Fn(ValueId) -> &'a Tensor) -> Result<()> {
        let inputs: Vec<&Tensor> = self.inputs.iter().map(|&value| tensor(value)).collect();
        let outputs: Vec<&Tensor> = self.outputs.iter().map(|&value| tensor(value)).collect();
        let shapes = |tensors: &[&'a Tensor]| Vec::from_iter(tensors.iter().map(|tensor| &tensor.shape[..]));
        let broken = if !shapes_fit(&self.op, &shapes(&inputs), &shapes(&outputs)) {
            "shapes"
        } else if !self.values().all(|value| has_layout(tensor(value))) || !layouts_fit(&self.op, &inputs, &outputs) {
            "layouts"
        } else if !self.dtypes_fit(tensor) {
            "dtypes"
        } else if !self.epilogue_fits(tensor) {
            "epilogue"
        } else {
            return Ok(());
        };
        Err(self.misfit(broken, tensor))
    }

    pub(crate) fn misfit<'a>(&self, what: &str, tensor: impl Fn(ValueId) -> &'a Tensor) -> Error {
        let operands = self.operands().map(&tensor).join(", ");
        let outputs = self.outputs.iter().map(|&value| tensor(value)).join(", ");
        error!(Internal, "wrong {what} in ({operands}) -> ({outputs}) for {:?}", self.op)
    }

    /// The argmax of pooling that the node reads or writes.
    pub(crate) fn argmax(&self) -> Option<ValueId> {
        match self.op {
            Op::Pool(_) | Op::LrnPool(..) => self.outputs.get(1).copied(),
            Op::PoolGradient(_) => self.inputs.get(1).copied(),
            Op::LrnPoolGradient(..) => self.inputs.get(2).copied(),
            _ => None,
        }
    }

    fn dtypes_fit<'a>(&self, tensor: impl Fn(ValueId) -> &'a Tensor) -> bool {
        let dtype = |value| tensor(value).dtype;
        let bytes = self.values().filter(|&value| dtype(value) == DType::U8);
        let has_byte_argmax = self.argmax().is_some_and(|argmax| dtype(argmax) == DType::U8);
        let are_f32 = |values: &[ValueId]| values.iter().all(|&value| dtype(value) == DType::F32);
        let fits_a_byte = |pooling: &Pooling| pooling.taps() <= usize::from(u8::MAX);
        bytes.count() == usize::from(has_byte_argmax)
            && match &self.op {
                Op::Reduce { .. } | Op::Moments => are_f32(&self.outputs),
                Op::Convolve(_) => are_f32(&self.outputs[1..]),
                Op::Pool(pooling) if has_byte_argmax => fits_a_byte(pooling),
                Op::Pool(_) => are_f32(&self.outputs[1..]),
                Op::LrnPool(_, pooling) | Op::LrnPoolGradient(_, pooling) => {
                    self.argmax().is_none() || (has_byte_argmax && fits_a_byte(pooling))
                }
                op if op.is_alias() => self.values().map(dtype).all_equal(),
                _ => true,
            }
    }

    fn epilogue_fits<'a>(&self, tensor: impl Fn(ValueId) -> &'a Tensor) -> bool {
        let Epilogue { bias, addend, gate, .. } = self.epilogue;
        let Some(output) = self.outputs.first().map(|&value| tensor(value)) else { return self.epilogue.is_empty() };
        let is_like_output = |value| tensor(value).shape == output.shape && tensor(value).is(output.layout);
        bias.is_none_or(|bias| output.shape.get(1..2) == Some(&tensor(bias).shape))
            && [addend, gate].into_iter().flatten().all(is_like_output)
            && match self.op {
                _ if self.op.is_alias() => self.epilogue.is_empty(),
                Op::Reduce { .. } => self.outputs.len() == 1 || self.epilogue.is_empty(),
                Op::Convolve(_) => self.outputs.len() == 1 || self.epilogue.is_at_most_a_bias(),
                _ => true,
            }
    }
}

/// It covers the number of inputs and outputs, and the operation's own parameters.
fn shapes_fit(op: &Op, inputs: &[&[usize]], outputs: &[&[usize]]) -> bool {
    let are_all = |shapes: &[&[usize]], expected: &[usize]| shapes.iter().all(|&shape| shape == expected);
    match (op, inputs, outputs) {
        (Op::Map(formula), _, &[domain, ..]) => {
            // One element is the same under any number of axes.
            let fits = |&output: &&[usize]| output == domain || [output, domain].map(shape::count) == [1; 2];
            formula_fits(formula, domain, inputs, outputs.len()) && outputs.iter().all(fits)
        }
        (Op::Reduce { formula, domain, .. }, _, &[output, ..]) => {
            formula_fits(formula, domain, inputs, outputs.len())
                && broadcasts(output, domain)
                && are_all(outputs, output)
        }
        (Op::Moments, &[input], [_, _]) => are_all(outputs, &shape::per_channel(input)),
        (Op::MatMul(product), &[left, right], &[output]) => {
            let stored = |rows, columns, is_transposed| if is_transposed { [columns, rows] } else { [rows, columns] };
            left == stored(product.rows, product.depth, product.left_transposed)
                && right == stored(product.depth, product.columns, product.right_transposed)
                && output == [product.rows, product.columns]
        }
        (Op::Convolve(geometry), &[image, filter], &[features]) => convolution_fits(geometry, image, filter, features),
        (Op::Convolve(geometry), &[image, filter], &[features, _, _]) => {
            convolution_fits(geometry, image, filter, features) && are_all(&outputs[1..], &shape::per_channel(features))
        }
        (Op::ConvolveInputGradient(geometry), &[features, filter], &[image])
        | (Op::ConvolveFilterGradient(geometry), &[image, features], &[filter]) => {
            convolution_fits(geometry, image, filter, features)
        }
        (Op::ConvolvePlanes(geometry), &[image, filter], &[features]) => {
            geometry.axes.len() == 2 && geometry.groups == 1 && convolution_fits(geometry, image, filter, features)
        }
        (Op::Unfold(geometry), &[image], &[columns]) | (Op::Fold(geometry), &[columns], &[image]) => {
            windows_fit(geometry) && image == geometry.input_shape() && columns == geometry.columns_shape()
        }
        (Op::Repack(geometry), &[image], &[packed]) | (Op::RepackGradient(geometry), &[packed], &[image]) => {
            matches!(&geometry.axes[..], [rows, columns] if advances(rows) && advances(columns))
                && geometry.channels.saturating_mul(geometry.taps()) <= geometry.filters
                && image == geometry.input_shape()
                && packed == geometry.output_shape()
        }
        (Op::Pool(pooling), &[image, ref fractions @ ..], [_] | [_, _]) => {
            fractions.len() == usize::from(pooling.method == PoolMethod::Stochastic)
                && (outputs.len() == 1 || pooling.method != PoolMethod::Average)
                && pooling_fits(pooling, image, outputs)
                && pooling_fits(pooling, image, fractions)
        }
        (Op::PoolGradient(pooling), [_, argmax @ ..], &[image]) => {
            argmax.len() == usize::from(pooling.method != PoolMethod::Average) && pooling_fits(pooling, image, inputs)
        }
        (Op::Lrn(lrn), [_], &[image]) | (Op::LrnGradient(lrn), [_, _], &[image]) => {
            lrn_fits(lrn, image) && are_all(inputs, image)
        }
        (Op::LrnPool(lrn, pooling), &[image], [_] | [_, _]) => {
            lrn_fits(lrn, image) && pooling_fits(pooling, image, outputs)
        }
        (Op::LrnPoolGradient(lrn, pooling), &[gradient, image, argmax], &[output]) => {
            lrn_fits(lrn, image) && pooling_fits(pooling, image, &[gradient, argmax]) && output == image
        }
        (&Op::Softmax { axis }, &[input], &[output]) => axis < input.len() && input == output,
        (&Op::TopK { axis }, &[input], &[values, positions]) => {
            differ_only_along(axis, input, values) && values[axis] <= input[axis] && positions == values
        }
        (Op::Copy { offsets }, &[input], &[output]) => {
            [input.len(), output.len()] == [offsets.len(); 2]
                && offsets.iter().all(|offset| offset.unsigned_abs() <= shape::MAX_COUNT)
        }
        (&Op::Concat { axis }, _, &[output]) => {
            inputs.iter().all(|input| differ_only_along(axis, input, output))
                && output.get(axis) == Some(&inputs.iter().map(|input| input[axis]).fold(0, usize::saturating_add))
        }
        (Op::Join, _, _) => shapes_fit(&Op::Concat { axis: 1 }, inputs, outputs),
        (&Op::Slice { first }, &[whole], &[part]) => {
            differ_only_along(1, whole, part) && first.saturating_add(part[1]) <= whole[1]
        }
        (Op::Gather, &[&[_, columns], indices], &[rows]) | (Op::Scatter, &[rows, indices], &[&[_, columns]]) => {
            rows == [shape::count(indices), columns]
        }
        (Op::Permute { order }, &[input], &[output]) => {
            [input.len(), output.len()] == [order.len(); 2]
                && (0..order.len()).all(|axis| order.contains(&axis))
                && order.iter().zip(output).all(|(&axis, &size)| input[axis] == size)
        }
        (Op::Resample(resampling), &[input], &[output]) => {
            resampling.reach > 0 && differ_only_along(resampling.axis, input, output)
        }
        (Op::Pick, &[&[rows, _], positions], &[values]) | (Op::Place { .. }, &[values, positions], &[&[rows, _]]) => {
            matches!(values, &[own_rows, _] if own_rows == rows) && positions == values
        }
        (Op::PoolRegions(regions), &[&[_, _, _, channels], &[count, 5]], [_, _]) => {
            are_all(outputs, &[count, regions.rows, regions.columns, channels])
        }
        (Op::MatchBoxes(_), &[&[4, sets, boxes], owners, &[4, objects]], &[&[images, _], _]) => {
            (sets == 1 || sets == images) && shape::count(owners) == objects && are_all(outputs, &[images, boxes])
        }
        (Op::MarkGreatest, &[matrix @ &[rows, _], counts], &[marks]) => counts == [rows, 1] && marks == matrix,
        (Op::SuppressBoxes(_), &[&[4, images, boxes, sets], scores @ &[_, _, classes]], &[output @ &[_, rows, _]]) => {
            (sets == 1 || sets == classes)
                && scores == [images, boxes, classes]
                && output == [images, rows.min(super::Selection::MAX_ROWS), super::Selection::ROW]
        }
        (Op::Random { .. }, [[2]], [_]) | (Op::CheckIndices(_), [_], []) => true,
        (Op::Reshape, &[input], &[output]) => shape::count(input) == shape::count(output),
        _ => false,
    }
}

fn has_layout(tensor: &Tensor) -> bool {
    if tensor.layout == Layout::RowMajor { tensor.gap == 0 } else { tensor.shape.len() == 4 }
}

/// The layouts that a target prescribes are for it to check.
fn layouts_fit(op: &Op, inputs: &[&Tensor], outputs: &[&Tensor]) -> bool {
    match op {
        Op::Map(_) | Op::Reduce { .. } => outputs.iter().all(|output| output.layout == outputs[0].layout),
        Op::Concat { .. } | Op::Join | Op::Slice { .. } => inputs.iter().all(|input| input.is(outputs[0].layout)),
        // A channels-last image may only become the row-major value with its axes in that order, and the reverse.
        Op::Reshape => {
            let sizes = |tensor: &Tensor| Vec::from_iter(tensor.axis_order().iter().map(|&axis| tensor.shape[axis]));
            let (input, output) = (inputs[0], outputs[0]);
            [input.layout, output.layout] == [Layout::RowMajor; 2] || sizes(input) == sizes(output)
        }
        _ => true,
    }
}

fn formula_fits(formula: &Formula, domain: &[usize], inputs: &[&[usize]], outputs: usize) -> bool {
    let term_fits = |(index, term): (usize, &Term)| match *term {
        Term::Input(input) => input < inputs.len(),
        Term::Constant(_) => true,
        Term::Coordinate(axis) => axis < domain.len(),
        Term::Unary(_, x) => x < index,
        Term::Binary(_, a, b) => a.max(b) < index,
        Term::Select(test, yes, no) => test.max(yes).max(no) < index,
    };
    formula.terms.iter().enumerate().all(term_fits)
        && formula.results.len() == outputs
        && formula.results.iter().all(|&result| result < formula.terms.len())
        && inputs.iter().all(|input| broadcasts(input, domain) || shape::count(input) == 1)
}

fn broadcasts(shape: &[usize], domain: &[usize]) -> bool {
    shape.len() == domain.len() && shape.iter().zip(domain).all(|(&size, &whole)| size == whole || size == 1)
}

fn differ_only_along(axis: usize, a: &[usize], b: &[usize]) -> bool {
    axis < a.len() && a.len() == b.len() && (0..a.len()).all(|other| other == axis || a[other] == b[other])
}

fn advances(axis: &Axis) -> bool {
    axis.kernel > 0 && axis.stride > 0 && axis.dilation > 0
}

/// Whether even the last window lies within the padded input.
fn windows_fit(geometry: &Convolution) -> bool {
    let fits = |axis: &Axis| {
        let last_start = axis.output.saturating_sub(1).saturating_mul(axis.stride);
        let last_tap = last_start.saturating_add((axis.kernel - 1).saturating_mul(axis.dilation));
        last_tap < axis.input.saturating_add(axis.pad.saturating_mul(2))
    };
    geometry.axes.len() >= 2 && geometry.axes.iter().all(|axis| advances(axis) && fits(axis))
}

fn convolution_fits(geometry: &Convolution, image: &[usize], filter: &[usize], features: &[usize]) -> bool {
    let Convolution { channels, filters, groups, .. } = *geometry;
    windows_fit(geometry)
        && [channels, filters].iter().all(|count| count.checked_rem(groups) == Some(0))
        && image == geometry.input_shape()
        && filter == geometry.filter_shape()
        && features == geometry.output_shape()
}

fn pooling_fits(pooling: &Pooling, image: &[usize], pooled: &[&[usize]]) -> bool {
    advances(&pooling.rows)
        && advances(&pooling.columns)
        && image == pooling.input_shape()
        && pooled.iter().all(|&shape| shape == pooling.output_shape())
}

fn lrn_fits(lrn: &Lrn, image: &[usize]) -> bool {
    lrn.size % 2 == 1 && image.len() == 4
}
