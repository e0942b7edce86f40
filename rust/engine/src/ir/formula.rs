//! Arithmetic on single elements, as straight-line code.

use std::hash::{Hash, Hasher};

/// A function of one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Abs,
    Exp,
    Ln,
    Sqrt,
    Tanh,
    /// Rounds towards zero, as Caffe does to read a label.
    Trunc,
    /// Zero for a negative number. NaN stays NaN, so that divergence shows in the loss.
    Relu,
}

impl Unary {
    #[inline]
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Abs => x.abs(),
            Self::Exp => x.exp(),
            Self::Ln => x.ln(),
            Self::Sqrt => x.sqrt(),
            Self::Tanh => x.tanh(),
            Self::Trunc => x.trunc(),
            Self::Relu => Binary::Max.apply(x, 0.0),
        }
    }
}

/// A function of two numbers. Comparisons give 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    /// The first number unless the second is greater.
    Max,
    /// The first number unless the second is less.
    Min,
    Greater,
    GreaterOrEqual,
    Equal,
    /// The first number where the second is positive, else zero: the gradient of [`Unary::Relu`].
    Gate,
}

impl Binary {
    #[inline]
    pub fn apply(self, a: f32, b: f32) -> f32 {
        let either = |condition: bool, yes: f32, no: f32| if condition { yes } else { no };
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => a.powf(b),
            Self::Max => either(b > a, b, a),
            Self::Min => either(b < a, b, a),
            Self::Greater => either(a > b, 1.0, 0.0),
            Self::GreaterOrEqual => either(a >= b, 1.0, 0.0),
            Self::Equal => either(a == b, 1.0, 0.0),
            Self::Gate => either(b > 0.0, a, 0.0),
        }
    }
}

/// One line of a formula. Operands are the indices of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    /// The element of the node's input with this index.
    Input(usize),
    Constant(f32),
    /// The element's position along this axis.
    Coordinate(usize),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    /// The second operand where the first is not zero, else the third.
    Select(usize, usize, usize),
}

impl Hash for Term {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match *self {
            Self::Input(index) | Self::Coordinate(index) => index.hash(state),
            Self::Constant(value) => value.to_bits().hash(state),
            Self::Unary(function, x) => (function, x).hash(state),
            Self::Binary(function, a, b) => (function, a, b).hash(state),
            Self::Select(test, yes, no) => (test, yes, no).hash(state),
        }
    }
}

impl Term {
    /// The same term with its operands renumbered.
    pub fn renumbered(self, new_index: impl Fn(usize) -> usize) -> Self {
        match self {
            Self::Input(_) | Self::Constant(_) | Self::Coordinate(_) => self,
            Self::Unary(function, x) => Self::Unary(function, new_index(x)),
            Self::Binary(function, a, b) => Self::Binary(function, new_index(a), new_index(b)),
            Self::Select(test, yes, no) => Self::Select(new_index(test), new_index(yes), new_index(no)),
        }
    }
}

/// Terms in evaluation order, and the term that gives each output of the node.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Formula {
    pub terms: Vec<Term>,
    pub results: Vec<usize>,
}

impl Formula {
    /// One term applied to the node's inputs, which are its operands 0, 1 and so on.
    pub fn of_inputs(inputs: usize, term: Term) -> Self {
        Self { terms: (0..inputs).map(Term::Input).chain([term]).collect(), results: vec![inputs] }
    }

    /// The node's one input, unchanged.
    pub fn identity() -> Self {
        Self { terms: vec![Term::Input(0)], results: vec![0] }
    }

    /// The axes of the coordinate terms, in order.
    pub fn coordinate_axes(&self) -> impl Iterator<Item = usize> {
        self.terms.iter().filter_map(|term| if let Term::Coordinate(axis) = term { Some(*axis) } else { None })
    }

    /// Whether evaluating it again costs less than storing and loading its result.
    pub fn is_cheap(&self) -> bool {
        !self.terms.iter().any(|term| {
            matches!(
                term,
                Term::Unary(Unary::Exp | Unary::Ln | Unary::Sqrt | Unary::Tanh, _)
                    | Term::Binary(Binary::Div | Binary::Pow, ..)
            )
        })
    }
}
