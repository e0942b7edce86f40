//! The notation in which layers and solvers write their arithmetic.

use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{
    Binary, Builder, Convolution, Epilogue, Formula, IndexRange, Lrn, MatMul, Op, PoolMethod, Pooling, Reduction, Term,
    Unary, ValueId,
};
use crate::shape::{self, Shape, describe};

/// A value in a graph under construction. Each method adds a node; the planner fuses them later.
///
/// Elementwise operands have the same number of axes, or one element. An axis of size 1 broadcasts.
#[derive(Clone, Copy)]
pub struct Var<'g> {
    builder: &'g Builder,
    id: ValueId,
}

/// Its shape, for a message.
impl fmt::Display for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(&self.shape()))
    }
}

/// A [`Var`] or a number.
pub trait Operand<'g>: Copy {
    fn into_var(self, builder: &'g Builder) -> Var<'g>;

    /// The number, if it is one.
    fn number(self) -> Option<f32> {
        None
    }
}

impl<'g> Operand<'g> for Var<'g> {
    fn into_var(self, _: &'g Builder) -> Var<'g> {
        self
    }
}

impl<'g> Operand<'g> for f32 {
    fn into_var(self, builder: &'g Builder) -> Var<'g> {
        builder.constant(self)
    }

    fn number(self) -> Option<f32> {
        Some(self)
    }
}

macro_rules! unary_methods {
    ($($method:ident => $function:ident),*) => {$(
        pub fn $method(self) -> Self {
            self.map(Term::Unary(Unary::$function, 0), &[self])
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident => $function:ident),*) => {$(
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            self.binary(Binary::$function, other)
        }
    )*};
}

impl<'g> Var<'g> {
    pub(super) fn new(builder: &'g Builder, id: ValueId) -> Self {
        Self { builder, id }
    }

    pub fn id(&self) -> ValueId {
        self.id
    }

    pub fn builder(&self) -> &'g Builder {
        self.builder
    }

    pub fn shape(&self) -> Shape {
        self.builder.shape_of(self.id)
    }

    pub fn count(&self) -> usize {
        shape::count(&self.shape())
    }

    pub(super) fn require_shape(&self, expected: &[usize]) {
        let misfit = || format!("expected shape {}, but got {self}", describe(expected));
        self.builder.require(self.shape() == expected, misfit);
    }

    /// The size along an axis; a missing axis is a misfit.
    pub(super) fn size(&self, axis: usize) -> Option<usize> {
        let size = self.shape().get(axis).copied();
        self.builder.require(size.is_some(), || format!("shape {self} has no axis {axis}"));
        size
    }

    pub(super) fn matrix_shape(&self) -> [usize; 2] {
        let shape = self.shape().try_into().ok();
        self.builder.require(shape.is_some(), || format!("shape {self} is not a matrix"));
        shape.unwrap_or([0; 2])
    }

    // Elementwise arithmetic.

    unary_methods!(abs => Abs, exp => Exp, ln => Ln, sqrt => Sqrt, tanh => Tanh, trunc => Trunc, relu => Relu);
    binary_methods!(pow => Pow, max => Max, min => Min, gate => Gate);
    binary_methods!(greater => Greater, greater_or_equal => GreaterOrEqual, equal => Equal);

    /// `yes` where this is not zero, else `no`.
    pub fn select(self, yes: impl Operand<'g>, no: impl Operand<'g>) -> Self {
        self.map(Term::Select(0, 1, 2), &[self, yes.into_var(self.builder), no.into_var(self.builder)])
    }

    /// -1, 0 or 1.
    pub fn sign(self) -> Self {
        self.greater(0.0) - self.builder.constant(0.0).greater(self)
    }

    /// Zeros of this shape. They do not depend on this value.
    pub fn zeros_like(self) -> Self {
        self.builder.filled(&self.shape(), 0.0)
    }

    pub fn square(self) -> Self {
        self * self
    }

    pub(super) fn binary(self, function: Binary, other: impl Operand<'g>) -> Self {
        if let (Binary::Add | Binary::Sub, Some(0.0)) | (Binary::Mul | Binary::Div | Binary::Pow, Some(1.0)) =
            (function, other.number())
        {
            return self;
        }
        let other = other.into_var(self.builder);
        if function == Binary::Add && self.shape() == other.shape() {
            if self.builder.is_zero(other.id) {
                return self;
            } else if self.builder.is_zero(self.id) {
                return other;
            }
        }
        let result = self.map(Term::Binary(function, 0, 1), &[self, other]);
        if matches!(function, Binary::Add | Binary::Sub | Binary::Mul) {
            self.builder.notes.borrow_mut().arithmetic.insert(result.id, (function, [self.id, other.id]));
        }
        result
    }

    fn map(self, term: Term, inputs: &[Self]) -> Self {
        let shape = inputs.iter().fold(Shape::new(), |shape, input| self.broadcast_shape(shape, input.shape()));
        self.builder.node(Op::Map(Formula::of_inputs(inputs.len(), term)), inputs, shape)
    }

    /// The shape that both broadcast to.
    fn broadcast_shape(&self, a: Shape, b: Shape) -> Shape {
        let (short, long) = if a.len() <= b.len() { (&a, &b) } else { (&b, &a) };
        let misfit = || format!("shapes {} and {} do not fit together", describe(&a), describe(&b));
        if short.len() < long.len() {
            // One element fits anything. Should the longer shape be that element, the shorter has the say.
            self.builder.require(shape::count(short) == 1 || shape::count(long) == 1, misfit);
            return if shape::count(short) == 1 { long.clone() } else { short.clone() };
        }
        self.builder.require(a.iter().zip(&b).all(|(&a, &b)| a == b || a == 1 || b == 1), misfit);
        a.iter().zip(&b).map(|(&a, &b)| if a == 1 { b } else { a }).collect()
    }

    // Reductions.

    /// Folds the axes where `shape` has size 1. It is the transpose of [`Var::broadcast`].
    pub fn reduce_to(self, reduction: Reduction, shape: &[usize]) -> Self {
        let domain = self.shape();
        if shape::count(shape) == 1 && shape.len() != domain.len() {
            return self.reduce_to(reduction, &vec![1; domain.len()]).reshape(shape);
        }
        if domain == shape {
            return self;
        }
        self.require_shape(&self.broadcast_shape(domain.clone(), shape.to_vec()));
        self.builder.require(domain.len() == shape.len(), || format!("cannot reduce to {}", describe(shape)));
        self.builder.node(Op::Reduce { reduction, formula: Formula::identity(), domain }, &[self], shape.to_vec())
    }

    pub fn sum_to(self, shape: &[usize]) -> Self {
        self.reduce_to(Reduction::Sum, shape)
    }

    /// The sum along the given axes, which stay, with size 1.
    pub fn sum_along(self, axes: &[usize]) -> Self {
        let size = |(axis, size)| if axes.contains(&axis) { 1 } else { size };
        self.sum_to(&self.shape().into_iter().enumerate().map(size).collect::<Shape>())
    }

    /// The sum of everything, as a scalar.
    pub fn sum(self) -> Self {
        self.sum_to(&[])
    }

    /// The sum along every axis but 1: the gradient of a bias.
    pub fn sum_per_channel(self) -> Self {
        self.sum_along(&(0..self.shape().len()).filter(|&axis| axis != 1).collect::<Vec<_>>())
    }

    /// The mean and the variance along every axis but 1. They are zeros if there is nothing to average.
    pub fn moments(self) -> [Self; 2] {
        let statistic = shape::per_channel(&self.shape());
        if self.count() == 0 {
            return [self.builder.filled(&statistic, 0.0); 2];
        }
        self.builder.push(Op::Moments, &[self], Epilogue::default(), [statistic.clone(), statistic])
    }

    // Moving elements.

    /// The same elements, in row-major order, under another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self;
        }
        let misfit = || format!("cannot reshape {self} to {}", describe(shape));
        self.builder.require(self.count() == shape::count(shape), misfit);
        if self.builder.is_zero(self.id) {
            return self.builder.filled(shape, 0.0);
        }
        self.builder.node(Op::Reshape, &[self], shape.to_vec())
    }

    /// Repeats the elements along each axis of size 1.
    pub fn broadcast(self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self;
        }
        let fits = self.count() == 1 || self.broadcast_shape(self.shape(), shape.to_vec()) == shape;
        self.builder.require(fits, || format!("cannot broadcast {self} to {}", describe(shape)));
        self.builder.node(Op::Map(Formula::identity()), &[self], shape.to_vec())
    }

    /// The box of `shape` that starts at `offsets`. What lies outside this value is 0, so negative offsets pad.
    pub fn window(self, offsets: &[isize], shape: &[usize]) -> Self {
        if self.shape() == shape && offsets.iter().all(|&offset| offset == 0) {
            return self;
        }
        let fits = offsets.len() == shape.len()
            && self.shape().len() == shape.len()
            && offsets.iter().all(|offset| offset.unsigned_abs() <= shape::MAX_COUNT);
        self.builder.require(fits, || format!("cannot take {} from {self}", describe(shape)));
        self.builder.node(Op::Copy { offsets: offsets.to_vec() }, &[self], shape.to_vec())
    }

    /// `length` positions along an axis, from `start` on.
    pub fn slice(self, axis: usize, start: usize, length: usize) -> Self {
        let Some(size) = self.size(axis) else { return self };
        self.builder.require(start + length <= size, || format!("cannot take {length} from {start} of {size}"));
        let (mut offsets, mut shape) = (vec![0; self.shape().len()], self.shape());
        (offsets[axis], shape[axis]) = (start as isize, length);
        self.window(&offsets, &shape)
    }

    /// The rows of this matrix that `indices` name.
    pub fn gather(self, indices: Self) -> Self {
        self.builder.node(Op::Gather, &[self, indices], vec![indices.count(), self.matrix_shape()[1]])
    }

    /// A matrix of `rows` rows, each the sum of the rows of this one whose index names it.
    pub fn scatter(self, indices: Self, rows: usize) -> Self {
        let columns = self.matrix_shape()[1];
        self.require_shape(&[indices.count(), columns]);
        self.builder.node(Op::Scatter, &[self, indices], vec![rows, columns])
    }

    /// Makes the pass fail if an element is outside the range.
    pub fn check_indices(self, range: IndexRange) {
        self.builder.push(Op::CheckIndices(range), &[self], Epilogue::default(), []);
    }

    /// Uniform numbers in [0, 1), with this value as their key.
    pub fn random(self, stream: u32, shape: &[usize]) -> Self {
        self.require_shape(&[2]);
        self.builder.node(Op::Random { stream }, &[self], shape.to_vec())
    }

    // Products.

    /// The product of two matrices, each transposed first if asked, plus a bias for each column.
    pub fn matmul(self, left_transposed: bool, right: Self, right_transposed: bool, bias: Option<Self>) -> Self {
        let oriented = |[a, b]: [usize; 2], transposed| if transposed { [b, a] } else { [a, b] };
        let [rows, depth] = oriented(self.matrix_shape(), left_transposed);
        let [_, columns] = oriented(right.matrix_shape(), right_transposed);
        right.require_shape(&oriented([depth, columns], right_transposed));
        let product = MatMul { rows, columns, depth, left_transposed, right_transposed };
        self.builder.biased_node(Op::MatMul(product), &[self, right], bias, vec![rows, columns])
    }

    pub fn convolve(self, filter: Self, bias: Option<Self>, geometry: &Convolution) -> Self {
        self.require_shape(&geometry.input_shape());
        filter.require_shape(&geometry.filter_shape());
        self.builder.biased_node(Op::Convolve(geometry.clone()), &[self, filter], bias, geometry.output_shape())
    }

    /// The input's gradient, given this gradient of the output. With a bias it is Caffe's deconvolution.
    pub fn convolve_input_gradient(self, filter: Self, bias: Option<Self>, geometry: &Convolution) -> Self {
        self.require_shape(&geometry.output_shape());
        filter.require_shape(&geometry.filter_shape());
        let op = Op::ConvolveInputGradient(geometry.clone());
        self.builder.biased_node(op, &[self, filter], bias, geometry.input_shape())
    }

    /// The filter's gradient, given this input.
    pub fn convolve_filter_gradient(self, output_gradient: Self, geometry: &Convolution) -> Self {
        self.require_shape(&geometry.input_shape());
        output_gradient.require_shape(&geometry.output_shape());
        let op = Op::ConvolveFilterGradient(geometry.clone());
        self.builder.node(op, &[self, output_gradient], geometry.filter_shape())
    }

    // Windows and axes.

    pub fn unfold(self, geometry: &Convolution) -> Self {
        self.require_shape(&geometry.input_shape());
        self.builder.node(Op::Unfold(geometry.clone()), &[self], geometry.columns_shape())
    }

    pub fn fold(self, geometry: &Convolution) -> Self {
        self.require_shape(&geometry.columns_shape());
        self.builder.node(Op::Fold(geometry.clone()), &[self], geometry.input_shape())
    }

    /// The pooled values and, unless averaging, the argmax. Stochastic pooling takes one fraction for each output.
    pub fn pool(self, geometry: &Pooling, fractions: Option<Self>) -> (Self, Option<Self>) {
        let shape = geometry.output_shape();
        self.require_shape(&geometry.input_shape());
        self.builder.require(self.count() > 0 || shape::count(&shape) == 0, || "cannot pool an empty image".into());
        self.require_companion(fractions, geometry.method == PoolMethod::Stochastic, &shape);
        let inputs: Vec<Self> = [self].into_iter().chain(fractions).collect();
        if geometry.method == PoolMethod::Average {
            return (self.builder.node(Op::Pool(*geometry), &inputs, shape), None);
        }
        let shapes = [shape.clone(), shape];
        let [pooled, argmax] = self.builder.push(Op::Pool(*geometry), &inputs, Epilogue::default(), shapes);
        (pooled, Some(argmax))
    }

    pub fn pool_gradient(self, geometry: &Pooling, argmax: Option<Self>) -> Self {
        self.require_shape(&geometry.output_shape());
        self.require_companion(argmax, geometry.method != PoolMethod::Average, &geometry.output_shape());
        let inputs: Vec<Self> = [self].into_iter().chain(argmax).collect();
        self.builder.node(Op::PoolGradient(*geometry), &inputs, geometry.input_shape())
    }

    fn require_companion(self, companion: Option<Self>, needed: bool, shape: &[usize]) {
        self.builder.require(companion.is_some() == needed, || "wrong operands for this kind of pooling".into());
        companion.inspect(|companion| companion.require_shape(shape));
    }

    pub fn lrn(self, lrn: Lrn) -> Self {
        self.require_four_axes();
        self.builder.node(Op::Lrn(lrn), &[self], self.shape())
    }

    /// The gradient of this input of [`Var::lrn`].
    pub fn lrn_gradient(self, output_gradient: Self, lrn: Lrn) -> Self {
        self.require_four_axes();
        output_gradient.require_shape(&self.shape());
        self.builder.node(Op::LrnGradient(lrn), &[self, output_gradient], self.shape())
    }

    pub(super) fn require_four_axes(self) {
        self.builder.require(self.shape().len() == 4, || format!("shape {self} lacks four axes"));
    }

    pub fn softmax(self, axis: usize) -> Self {
        self.size(axis);
        self.builder.node(Op::Softmax { axis }, &[self], self.shape())
    }

    /// The `k` greatest values along an axis, and their positions.
    pub fn top_k(self, axis: usize, k: usize) -> (Self, Self) {
        let Some(size) = self.size(axis) else { return (self, self) };
        self.builder.require(k <= size, || format!("cannot take the top {k} of {size}"));
        let mut shape = self.shape();
        shape[axis] = k;
        let shapes = [shape.clone(), shape];
        self.builder.push(Op::TopK { axis }, &[self], Epilogue::default(), shapes).into()
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'g, T: Operand<'g>> $operator<T> for Var<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$operator, other)
            }
        }

        impl<'g> $operator<Var<'g>> for f32 {
            type Output = Var<'g>;

            fn $method(self, other: Var<'g>) -> Var<'g> {
                match Binary::$operator {
                    commutative @ (Binary::Add | Binary::Mul) => other.binary(commutative, self),
                    function => other.builder.constant(self).binary(function, other),
                }
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Var<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1.0
    }
}
