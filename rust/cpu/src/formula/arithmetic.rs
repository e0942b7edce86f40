//! The loops that compute terms for a block.
//!
//! Cheap terms form chains, in which each takes the value of the one before. A chain is interpreted for several vectors
//! at once, which stay in registers. Any other term has a loop of its own.

use ferrocaffe_engine::ir::{Binary, Term, Unary};

use crate::kernel::Ptr;
use crate::simd::{Vector, load_strip, math, store_strip};

/// What a link of a chain does with the running value and its operand.
#[derive(Clone, Copy)]
pub enum Operation {
    Add,
    Subtract,
    SubtractFrom,
    Multiply,
    Divide,
    Max,
    Min,
    Greater,
    Less,
    GreaterOrEqual,
    Equal,
    GatedBy,
    Gates,
    Relu,
    /// Multiplies what is not positive.
    Leak,
}

impl Operation {
    /// The operation for a running value that is the function's first operand, and that for its second.
    pub fn of(function: Binary) -> [Option<Self>; 2] {
        match function {
            Binary::Add => [Some(Self::Add); 2],
            Binary::Sub => [Some(Self::Subtract), Some(Self::SubtractFrom)],
            Binary::Mul => [Some(Self::Multiply); 2],
            Binary::Div => [Some(Self::Divide), None],
            Binary::Pow => [None; 2],
            Binary::Max => [Some(Self::Max), None],
            Binary::Min => [Some(Self::Min), None],
            Binary::Greater => [Some(Self::Greater), Some(Self::Less)],
            Binary::GreaterOrEqual => [Some(Self::GreaterOrEqual), None],
            Binary::Equal => [Some(Self::Equal); 2],
            Binary::Gate => [Some(Self::GatedBy), Some(Self::Gates)],
        }
    }
}

/// An operation, and the index of its operand among the places.
pub type Link = (Operation, usize);

/// Computes `count` elements of a chain that starts with those at `first`.
///
/// # Safety
/// Every place that is used must have so many elements.
pub unsafe fn chain<V: Vector>(first: Ptr, links: &[Link], places: &[Ptr], to: Ptr, count: usize) {
    const AT_ONCE: usize = 8;
    V::enter(
        #[inline(always)]
        // SAFETY: by the caller.
        move || unsafe {
            let mut at = 0;
            while at + AT_ONCE * V::LANES <= count {
                store_strip(follow::<V, AT_ONCE>(first, links, places, at, V::LANES), to + at, V::LANES);
                at += AT_ONCE * V::LANES;
            }
            while at < count {
                store_strip(follow::<V, 1>(first, links, places, at, count - at), to + at, count - at);
                at += V::LANES;
            }
        },
    );
}

#[inline(always)]
unsafe fn follow<V: Vector, const N: usize>(
    first: Ptr,
    links: &[Link],
    places: &[Ptr],
    at: usize,
    last: usize,
) -> [V; N] {
    // SAFETY: by the caller.
    let mut values = unsafe { load_strip::<V, N>(first + at, last) };
    let (zero, one) = (V::zero(), V::splat(1.0));
    for &(operation, operand) in links {
        let place = places[operand] + at;
        macro_rules! each {
            (|$a:ident, $b:pat_param| $value:expr) => {
                for j in 0..N {
                    // SAFETY: by the caller.
                    let ($a, $b) = (values[j], unsafe { V::load_up_to(place + j * V::LANES, last) });
                    values[j] = $value;
                }
            };
        }
        match operation {
            Operation::Add => each!(|a, b| a + b),
            Operation::Subtract => each!(|a, b| a - b),
            Operation::SubtractFrom => each!(|a, b| b - a),
            Operation::Multiply => each!(|a, b| a * b),
            Operation::Divide => each!(|a, b| a / b),
            Operation::Max => each!(|a, b| a.max(b)),
            Operation::Min => each!(|a, b| a.min(b)),
            Operation::Greater => each!(|a, b| a.if_greater(b, one, zero)),
            Operation::Less => each!(|a, b| b.if_greater(a, one, zero)),
            Operation::GreaterOrEqual => each!(|a, b| a.if_at_least(b, one, zero)),
            Operation::Equal => each!(|a, b| a.if_equal(b, one, zero)),
            Operation::GatedBy => each!(|a, b| b.if_greater(zero, a, zero)),
            Operation::Gates => each!(|a, b| a.if_greater(zero, b, zero)),
            Operation::Leak => each!(|a, b| a.if_greater(zero, a, a * b)),
            Operation::Relu => each!(|a, _| a.max(zero)),
        }
    }
    values
}

/// Computes so many elements of a term from its operands. Every place must have that many.
pub type Function = unsafe fn([Ptr; 3], Ptr, usize);

macro_rules! function {
    (|$a:pat_param, $b:pat_param, $c:pat_param| $value:expr) => {
        |[a, b, c]: [Ptr; 3], to: Ptr, count: usize| {
            V::enter(
                #[inline(always)]
                // SAFETY: by whoever calls the `Function`.
                move || unsafe {
                    let mut at = 0;
                    while at < count {
                        let rest = count - at;
                        let $a = V::load_up_to(a + at, rest);
                        let $b = V::load_up_to(b + at, rest);
                        let $c = V::load_up_to(c + at, rest);
                        V::store_up_to($value, to + at, rest);
                        at += V::LANES;
                    }
                },
            )
        }
    };
}

pub fn unary<V: Vector>(function: Unary) -> Function {
    match function {
        Unary::Abs => function!(|x, _, _| math::abs(x)),
        Unary::Exp => function!(|x, _, _| math::exp(x)),
        Unary::Ln => function!(|x, _, _| math::ln(x)),
        Unary::Sqrt => function!(|x, _, _| x.sqrt()),
        Unary::Tanh => function!(|x, _, _| math::tanh(x)),
        Unary::Trunc => function!(|x, _, _| x.trunc()),
        Unary::Relu => function!(|x, _, _| x.max(V::zero())),
    }
}

pub fn power<V: Vector>(exponent: Term) -> Function {
    match exponent {
        Term::Constant(2.0) => function!(|a, _, _| a * a),
        Term::Constant(-1.0) => function!(|a, _, _| V::splat(1.0) / a),
        Term::Constant(0.5) => function!(|a, _, _| math::pow_half(a)),
        Term::Constant(-0.5) => function!(|a, _, _| V::splat(1.0) / math::pow_half(a)),
        _ => function!(|a, b, _| math::pow(a, b)),
    }
}

pub fn select<V: Vector>() -> Function {
    function!(|test, yes, no| test.if_equal(V::zero(), no, yes))
}
