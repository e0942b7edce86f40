//! Does the BatchNorm after a widening 1x1 convolution on that convolution's narrow side.
//!
//! With `u` the input less its mean, the output less its mean is `W u`. Its variance follows from `W` and the covariance
//! of `u`, so BatchNorm and Scale fold into the filter even in training. Their gradient is `a g + b W u + c`, with `g` the
//! gradient that reaches them and the rest numbers for each channel, and the convolution's gradients distribute over
//! that sum. Neither the wide image nor its gradient is ever computed.

use std::collections::{HashMap, HashSet};

use super::prune;
use crate::Result;
use crate::ir::{Axis, Binary, Builder, Convolution, Graph, Node, Op, Term, ValueId, Var};
use crate::shape;

/// Rewrites the convolutions that `gains` accepts, unless something needs their output as it is.
pub(super) fn rewrite(graph: Graph, gains: fn(&Convolution) -> bool) -> Result<Graph> {
    let measured: HashSet<ValueId> =
        graph.nodes.iter().filter(|node| node.op == Op::Moments).map(|node| node.inputs[0]).collect();
    let suits = |node: &&Node| {
        matches!(&node.op, Op::Convolve(geometry) if measured.contains(&node.outputs[0])
            && (geometry.groups, geometry.axes.len()) == (1, 2)
            && geometry.axes.iter().all(Axis::is_pointwise)
            && gains(geometry))
    };
    let mut chosen: HashSet<ValueId> = graph.nodes.iter().filter(suits).map(|node| node.outputs[0]).collect();
    // The old nodes stay until they are pruned, so whatever cannot be rewritten shows by keeping its convolution alive.
    while !chosen.is_empty() {
        let mut attempt = rewritten(graph.clone(), &chosen)?;
        prune(&mut attempt);
        let (producers, count) = (attempt.producers(), chosen.len());
        chosen.retain(|&image| producers[image].is_none());
        if chosen.len() == count {
            return Ok(attempt);
        }
    }
    Ok(graph)
}

fn rewritten(mut graph: Graph, chosen: &HashSet<ValueId>) -> Result<Graph> {
    let (nodes, mut names) = (std::mem::take(&mut graph.nodes), Vec::from_iter(0..graph.values.len()));
    let builder = Builder::continuing(graph);
    let mut rewriter = Rewriter::new(&builder);
    for mut node in nodes {
        builder.enter(node.layer.clone(), node.stage);
        node.operands_mut().for_each(|value| *value = names[*value]);
        if let Some(results) = rewriter.replacement(&node) {
            node.outputs.iter().zip(results).for_each(|(&value, result)| names[value] = result.id());
            continue;
        }
        if !rewriter.follow(&node) {
            node.operands_mut().for_each(|value| *value = rewriter.computed(*value));
        }
        if let (Op::Convolve(geometry), true) = (&node.op, node.outputs.iter().any(|value| chosen.contains(value))) {
            rewriter.begin(&node, geometry);
        }
        builder.append(node);
    }
    let mut graph = builder.finish()?;
    graph.outputs.iter_mut().for_each(|output| output.value = names[output.value]);
    Ok(graph)
}

/// One convolution, and what is known on its narrow side.
struct Widening<'g> {
    geometry: Convolution,
    input: ValueId,
    output: ValueId,
    filter: Var<'g>,
    input_mean: Var<'g>,
    centred: Var<'g>,
    /// The sums over all pixels of the products of two centred channels.
    scatter: Var<'g>,
    /// The one wide value that is computed after all, and its replacement.
    computed: Option<(ValueId, ValueId)>,
    /// The filter's gradient for the centred input, by the output's gradient.
    correlations: HashMap<ValueId, Var<'g>>,
}

impl<'g> Widening<'g> {
    fn pixels(&self) -> f32 {
        (self.centred.count() / self.geometry.channels) as f32
    }

    fn square_geometry(&self) -> Convolution {
        Convolution { filters: self.geometry.channels, ..self.geometry.clone() }
    }

    /// Numbers for each output channel, shaped to stretch along the filter's rows.
    fn by_row(&self, numbers: Var<'g>) -> Var<'g> {
        numbers.reshape(&[self.geometry.filters, 1, 1, 1])
    }

    fn row_sums(&self, values: Var<'g>) -> Var<'g> {
        values.sum_along(&[1, 2, 3]).reshape(&[1, self.geometry.filters, 1, 1])
    }

    fn scaled_filter(&self, factors: Option<Var<'g>>) -> Var<'g> {
        times(self.filter, factors.map(|factors| self.by_row(factors)))
    }

    fn matrix(&self, filter: Var<'g>) -> Var<'g> {
        filter.reshape(&filter.shape()[..2])
    }

    /// Its terms may cancel, so it is a sum in f32 and no product on tensor cores.
    fn variance(&self) -> Var<'g> {
        let Convolution { channels, filters, .. } = self.geometry;
        let scatter = self.scatter.reshape(&[1, channels, channels, 1]);
        let terms = self.filter * scatter * self.filter.reshape(&[filters, 1, channels, 1]);
        (self.row_sums(terms) * self.pixels().recip()).max(0.0)
    }

    fn correlation(&mut self, gradient: Var<'g>) -> Var<'g> {
        let correlate = || self.centred.convolve_filter_gradient(gradient, &self.geometry);
        *self.correlations.entry(gradient.id()).or_insert_with(correlate)
    }
}

/// A wide value as `slope W u + offset + weight other`. An absent factor is 1, and an absent summand 0.
#[derive(Clone, Copy)]
struct Form<'g> {
    /// An index into [`Rewriter::widenings`].
    origin: usize,
    slope: Option<Var<'g>>,
    offset: Option<Var<'g>>,
    other: Option<Var<'g>>,
    weight: Option<Var<'g>>,
}

fn times<'g>(value: Var<'g>, factor: Option<Var<'g>>) -> Var<'g> {
    factor.map_or(value, |factor| value * factor)
}

fn plus<'g>(value: Var<'g>, summand: Option<Var<'g>>) -> Var<'g> {
    summand.map_or(value, |summand| value + summand)
}

impl<'g> Form<'g> {
    fn scaled(self, factor: Var<'g>) -> Self {
        let [slope, weight] = [self.slope, self.weight].map(|old| Some(times(factor, old)));
        Self { slope, weight: self.other.and(weight), offset: self.offset.map(|offset| offset * factor), ..self }
    }

    fn shifted(self, summand: Var<'g>) -> Self {
        Self { offset: Some(plus(summand, self.offset)), ..self }
    }
}

struct Rewriter<'g> {
    builder: &'g Builder,
    widenings: Vec<Widening<'g>>,
    forms: HashMap<ValueId, Form<'g>>,
    /// The elementwise products of an ordinary value and a form, which only a sum can use.
    products: HashMap<ValueId, (Var<'g>, Form<'g>)>,
    /// The ordinary values that are another less a number for each channel.
    differences: HashMap<ValueId, [Var<'g>; 2]>,
    channel_sums: HashMap<ValueId, Var<'g>>,
}

impl<'g> Rewriter<'g> {
    fn new(builder: &'g Builder) -> Self {
        let (forms, products, differences, channel_sums) = Default::default();
        Self { builder, widenings: Vec::new(), forms, products, differences, channel_sums }
    }

    fn begin(&mut self, convolution: &Node, geometry: &Convolution) {
        let [input, filter] = [0, 1].map(|index| self.builder.var(convolution.inputs[index]));
        let input_mean = input.sum_per_channel() * ((input.count() / geometry.channels) as f32).recip();
        let centred = input - input_mean;
        let square = Convolution { filters: geometry.channels, ..geometry.clone() };
        let widening = Widening {
            geometry: geometry.clone(),
            input: input.id(),
            output: convolution.outputs[0],
            filter,
            input_mean,
            centred,
            scatter: centred.convolve_filter_gradient(centred, &square),
            computed: None,
            correlations: HashMap::new(),
        };
        let bias = convolution.epilogue.bias.map(|bias| self.builder.var(bias).reshape(&[1, geometry.filters, 1, 1]));
        let offset = Some(plus(widening.row_sums(filter * input_mean), bias));
        let form = Form { origin: self.widenings.len(), slope: None, offset, other: None, weight: None };
        self.forms.insert(widening.output, form);
        self.widenings.push(widening);
    }

    /// Notes what a node gives. Returns whether that is a form, or a product with one.
    fn follow(&mut self, node: &Node) -> bool {
        if self.sums_channels(node) {
            self.channel_sums.insert(node.inputs[0], self.builder.var(node.outputs[0]));
        }
        let (Some(Term::Binary(function, ..)), &[first, second]) = (node.single_term(), &node.inputs[..]) else {
            return false;
        };
        let (result, [left, right]) = (node.outputs[0], [first, second].map(|value| self.builder.var(value)));
        let (is_per_channel, is_whole) =
            (right.shape() == shape::per_channel(&left.shape()), right.shape() == left.shape());
        let simple = self.forms.get(&second).copied().filter(|form| form.other.is_none() && is_whole);
        let form = match (function, self.forms.get(&first).copied(), simple) {
            (Binary::Mul, Some(form), _) if is_per_channel => form.scaled(right),
            (Binary::Add, Some(form), _) if is_per_channel => form.shifted(right),
            (Binary::Sub, Some(form), _) if is_per_channel => match form.offset.map(|offset| offset.id()) {
                Some(offset) if offset == second => Form { offset: None, ..form },
                _ => form.shifted(-right),
            },
            (Binary::Sub, None, Some(form)) if !self.products.contains_key(&first) => {
                let negated = form.scaled(self.builder.filled(&shape::per_channel(&left.shape()), -1.0));
                match self.differences.get(&first) {
                    Some(&[whole, shift]) => Form { other: Some(whole), ..negated.shifted(-shift) },
                    None => Form { other: Some(left), ..negated },
                }
            }
            (Binary::Mul, None, Some(form)) => {
                self.products.insert(result, (left, form));
                return true;
            }
            (Binary::Sub, None, None) if is_per_channel => {
                self.differences.insert(result, [left, right]);
                return false;
            }
            _ => return false,
        };
        self.forms.insert(result, form);
        true
    }

    fn sums_channels(&self, node: &Node) -> bool {
        node.sums_channels(|value| self.builder.var(value).shape())
    }

    fn channel_sum(&mut self, value: Var<'g>) -> Var<'g> {
        *self.channel_sums.entry(value.id()).or_insert_with(|| value.sum_per_channel())
    }

    /// The sum of a form over all pixels, to which the centred part adds nothing.
    fn total(&mut self, form: Form<'g>) -> Option<Var<'g>> {
        let offsets = form.offset.map(|offset| offset * self.widenings[form.origin].pixels());
        Some(plus(times(self.channel_sum(form.other?), form.weight), offsets))
    }

    /// A node's results, if they can be had from the narrow side.
    fn replacement(&mut self, node: &Node) -> Option<Vec<Var<'g>>> {
        let form_at = |index: usize| self.forms.get(node.inputs.get(index)?).copied();
        let result = match (&node.op, form_at(0), form_at(1)) {
            (Op::Moments, Some(form), _) if self.widenings[form.origin].output == node.inputs[0] => {
                return Some(vec![form.offset?, self.widenings[form.origin].variance()]);
            }
            (Op::ConvolveInputGradient(geometry), Some(form), _) if node.epilogue.is_empty() => {
                let Widening { geometry: own, filter, .. } = &self.widenings[form.origin];
                (own == geometry && filter.id() == node.inputs[1]).then(|| self.input_gradient(form))??
            }
            (Op::ConvolveFilterGradient(geometry), _, Some(form)) => {
                let Widening { geometry: own, input, .. } = &self.widenings[form.origin];
                (own == geometry && *input == node.inputs[0]).then(|| self.filter_gradient(form))??
            }
            (_, Some(form), _) if self.sums_channels(node) => self.total(form)?,
            _ if self.sums_channels(node) => {
                let &(weights, form) = self.products.get(&node.inputs[0])?;
                self.weighted_total(weights, form)
            }
            _ => return None,
        };
        Some(vec![result])
    }

    fn weighted_total(&mut self, weights: Var<'g>, form: Form<'g>) -> Var<'g> {
        let offsets = form.offset.map(|offset| offset * self.channel_sum(weights));
        let widening = &mut self.widenings[form.origin];
        let terms = widening.correlation(weights) * widening.filter;
        plus(times(widening.row_sums(terms), form.slope), offsets)
    }

    fn input_gradient(&self, form: Form<'g>) -> Option<Var<'g>> {
        let (widening, other) = (&self.widenings[form.origin], form.other?);
        let direct = other.convolve_input_gradient(widening.scaled_filter(form.weight), None, &widening.geometry);
        let (square, sloped) = (widening.square_geometry(), widening.matrix(widening.scaled_filter(form.slope)));
        let mixing = widening.matrix(widening.filter).matmul(true, sloped, false, None).reshape(&square.filter_shape());
        let spread = |offset| widening.scaled_filter(Some(offset)).sum_per_channel().reshape(&[square.filters]);
        Some(direct + widening.centred.convolve(mixing, form.offset.map(spread), &square))
    }

    fn filter_gradient(&mut self, form: Form<'g>) -> Option<Var<'g>> {
        let total = self.total(form)?;
        let widening = &mut self.widenings[form.origin];
        let direct = widening.correlation(form.other?);
        let [filter, scatter] = [widening.filter, widening.scatter].map(|values| widening.matrix(values));
        let own = filter.matmul(false, scatter, false, None).reshape(&direct.shape());
        let [weight, slope] = [form.weight, form.slope].map(|factors| factors.map(|factors| widening.by_row(factors)));
        Some(times(direct, weight) + times(own, slope) + widening.by_row(total) * widening.input_mean)
    }

    /// What stands for an operand of an ordinary node. One form of each convolution may be a convolution of its own.
    fn computed(&mut self, value: ValueId) -> ValueId {
        let Some(form) = self.forms.get(&value).filter(|form| form.other.is_none()) else { return value };
        let widening = &mut self.widenings[form.origin];
        let (known, replacement) = widening.computed.unwrap_or_else(|| {
            let bias = form.offset.map(|offset| offset.reshape(&[widening.geometry.filters]));
            (value, widening.centred.convolve(widening.scaled_filter(form.slope), bias, &widening.geometry).id())
        });
        widening.computed = Some((known, replacement));
        if known == value { replacement } else { value }
    }
}
