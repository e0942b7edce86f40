//! Evaluates a formula for one block.
//!
//! Each term has a block of scratch, but an input that lies dense in memory is read in place, and a result is written
//! in place where that overwrites no input too early. A term whose operands are those of the block before, such as a
//! learning rate or the statistics of a channel, is not computed again.

use std::marker::PhantomData;

use ferrocaffe_engine::ir::{Binary, Formula, Tensor, Term, Unary, Walk};
use ferrocaffe_engine::{Result, ensure};

use super::blocks::{Blocks, Cursor, MAX_OPERANDS};
use crate::kernel::{Call, LINE, Ptr, Site};
use crate::simd::{self, Vector, math};

const MAX_TERMS: usize = u128::BITS as usize;

/// Computes so many elements of a term from its operands.
type Function = unsafe fn(Ptr, Ptr, Ptr, Ptr, usize);

#[derive(Clone, Copy)]
enum Action {
    Constant(f32),
    /// The operand with this index is read where it lies.
    Dense(usize),
    Gather(usize),
    Coordinate(usize),
    Apply(Function, [usize; 3]),
}

struct Instruction {
    action: Action,
    /// The terms that it reads, as bits.
    reads: u128,
    /// The output that it writes in place of its scratch.
    output: Option<usize>,
}

/// A compiled formula.
pub struct Code<V> {
    pub blocks: Blocks,
    instructions: Vec<Instruction>,
    /// The term and the output of each result that is not written in place.
    copies: Vec<(usize, usize)>,
    capacity: usize,
    cycles_per_vector: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Code<V> {
    pub fn new(site: Site<'_>, formula: &Formula, domain: &[usize]) -> Result<Self> {
        let Site { plan, node, .. } = site;
        let inputs: Vec<&Tensor> = node.inputs.iter().map(|&value| plan.tensor(value)).collect();
        let walk = Walk::of_formula(formula, domain, &inputs, site.output(0));
        let fits = formula.terms.len() <= MAX_TERMS && walk.strides.len() <= MAX_OPERANDS;
        ensure!(fits, Internal, "layer '{}': a formula of {} terms is too long", node.layer, formula.terms.len());
        let capacity = if formula.terms.len() <= 12 { 512 } else { 256 };
        let blocks = Blocks::new(walk, capacity);

        let shares_memory = |term: usize, output: usize| match formula.terms[term] {
            Term::Input(input) => {
                plan.values[node.inputs[input]].location == plan.values[node.outputs[output]].location
            }
            _ => false,
        };
        let mut coordinates = inputs.len()..;
        let mut instructions = Vec::new();
        for (index, &term) in formula.terms.iter().enumerate() {
            let is_copied_late =
                formula.results.contains(&index) && (0..node.outputs.len()).any(|o| shares_memory(index, o));
            let action = match term {
                Term::Constant(value) => Action::Constant(value),
                Term::Input(input) if blocks.is_dense(input) && !is_copied_late => Action::Dense(input),
                Term::Input(input) => Action::Gather(input),
                Term::Coordinate(_) => Action::Coordinate(coordinates.next().unwrap_or(0)),
                Term::Unary(function, x) => Action::Apply(unary::<V>(function), [x; 3]),
                Term::Binary(function, a, b) => Action::Apply(binary::<V>(function, formula.terms[b]), [a, b, b]),
                Term::Select(test, yes, no) => Action::Apply(select::<V>(), [test, yes, no]),
            };
            let reads = if let Action::Apply(_, terms) = action {
                terms.iter().fold(0, |bits, term| bits | 1 << term)
            } else {
                0
            };
            instructions.push(Instruction { action, reads, output: None });
        }

        let mut copies = Vec::new();
        for (output, &result) in formula.results.iter().enumerate() {
            let is_read_later = |term: usize| {
                term > result || instructions[result + 1..].iter().any(|later| later.reads >> term & 1 == 1)
            };
            let too_early = (0..instructions.len()).any(|term| shares_memory(term, output) && is_read_later(term));
            match &mut instructions[result] {
                Instruction { action: Action::Apply(..), output: place @ None, .. } if !too_early => {
                    *place = Some(output)
                }
                _ => copies.push((result, output)),
            }
        }
        let cycles_per_vector = formula.terms.len() * if formula.is_cheap() { 2 } else { 5 };
        Ok(Self { blocks, instructions, copies, capacity, cycles_per_vector, vector: PhantomData })
    }

    /// The room for one term. A gather may overshoot by a vector, and the odd line spreads terms over the cache.
    pub fn register(&self) -> usize {
        self.capacity + LINE
    }

    pub fn scratch(&self) -> usize {
        self.instructions.len() * self.register()
    }

    pub fn block_cycles(&self) -> usize {
        50 + self.blocks.size[0] * self.blocks.size[1] * self.cycles_per_vector / 8
    }
}

/// One task's state between blocks.
pub struct Interpreter<'a, V> {
    code: &'a Code<V>,
    call: &'a Call<'a>,
    scratch: Ptr,
    /// Where each term's values are.
    places: [Ptr; MAX_TERMS],
    /// The size of the block before, and where it started in the operand of each term that reads one.
    size: [usize; 2],
    offsets: [usize; MAX_TERMS],
}

impl<'a, V: Vector> Interpreter<'a, V> {
    pub fn new(code: &'a Code<V>, call: &'a Call<'a>, scratch: Ptr) -> Self {
        Self { code, call, scratch, places: [Ptr::NULL; MAX_TERMS], size: [0; 2], offsets: [0; MAX_TERMS] }
    }

    /// Writes a block of every output.
    pub unsafe fn map(&mut self, cursor: &Cursor<'_>) {
        // SAFETY: the caller vouches for the block, which is dense in the outputs.
        unsafe {
            self.evaluate(cursor, self.call.outputs);
            for &(term, output) in &self.code.copies {
                let to = self.call.outputs[output] + cursor.output_offset();
                self.places[term].0.copy_to(to.0, self.size[0] * self.size[1]);
            }
        }
    }

    /// Where a term's values are for a block. No output is written.
    pub unsafe fn term(&mut self, cursor: &Cursor<'_>, term: usize) -> Ptr {
        // SAFETY: by the caller.
        unsafe { self.evaluate(cursor, &[]) };
        self.places[term]
    }

    unsafe fn evaluate(&mut self, cursor: &Cursor<'_>, outputs: &[Ptr]) {
        let size = cursor.size();
        let (count, resized) = (size[0] * size[1], size != self.size);
        let mut changed = 0_u128;
        self.size = size;
        for (index, instruction) in self.code.instructions.iter().enumerate() {
            let output = instruction.output.and_then(|output| outputs.get(output));
            let mut to = output.map_or(self.scratch + index * self.code.register(), |&to| to + cursor.output_offset());
            let is_stale = match instruction.action {
                Action::Dense(operand) | Action::Gather(operand) | Action::Coordinate(operand) => {
                    std::mem::replace(&mut self.offsets[index], cursor.offsets[operand]) != cursor.offsets[operand]
                }
                _ => instruction.reads & changed != 0 || output.is_some(),
            };
            if !is_stale && !resized {
                continue;
            }
            let (offset, strides) = (self.offsets[index], &self.code.blocks.strides);
            // SAFETY: the caller vouches for the block in every operand, and a register has room for it.
            unsafe {
                match instruction.action {
                    Action::Constant(value) => gather::<V>(Ptr((&raw const value).cast_mut()), [0; 2], size, to),
                    Action::Dense(input) => to = self.call.inputs[input] + offset,
                    Action::Gather(input) => gather::<V>(self.call.inputs[input] + offset, strides[input], size, to),
                    Action::Coordinate(operand) => count_up(offset, strides[operand], size, to),
                    Action::Apply(function, [a, b, c]) => {
                        function(self.places[a], self.places[b], self.places[c], to, count)
                    }
                }
            }
            self.places[index] = to;
            changed |= 1 << index;
        }
    }
}

/// Makes a block dense. It may write up to a vector too much.
unsafe fn gather<V: Vector>(from: Ptr, strides: [usize; 2], size: [usize; 2], to: Ptr) {
    let [rows, columns] = if strides == [0; 2] { [1, size[0] * size[1]] } else { size };
    V::enter(
        #[inline(always)]
        || {
            for row in 0..rows {
                let (from, to) = (from + row * strides[0], to + row * columns);
                // SAFETY: by the caller.
                unsafe {
                    match strides[1] {
                        0 => simd::fill::<V>(to, columns.next_multiple_of(V::LANES), from.read()),
                        1 => simd::copy::<V>(from, to, columns),
                        stride => (0..columns).for_each(|column| (to + column).write((from + column * stride).read())),
                    }
                }
            }
        },
    );
}

unsafe fn count_up(start: usize, strides: [usize; 2], [rows, columns]: [usize; 2], to: Ptr) {
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: by the caller.
            unsafe {
                (to + row * columns + column).write((start + row * strides[0] + column * strides[1]) as i32 as f32)
            };
        }
    }
}

/// A [`Function`] from an expression in up to three vectors. `$unroll` vectors are computed in a turn of the loop.
macro_rules! function {
    ($unroll:literal, |$a:pat_param, $b:pat_param, $c:pat_param| $value:expr) => {
        |a: Ptr, b: Ptr, c: Ptr, to: Ptr, count: usize| {
            V::enter(
                #[inline(always)]
                // SAFETY: whoever calls a `Function` vouches for `count` elements in each place.
                move || unsafe {
                    let mut at = 0;
                    while $unroll > 1 && at + $unroll * V::LANES <= count {
                        for _ in 0..$unroll {
                            let ($a, $b, $c) = (V::load(a + at), V::load(b + at), V::load(c + at));
                            V::store($value, to + at);
                            at += V::LANES;
                        }
                    }
                    while at < count {
                        let rest = count - at;
                        let ($a, $b, $c) =
                            (V::load_up_to(a + at, rest), V::load_up_to(b + at, rest), V::load_up_to(c + at, rest));
                        V::store_up_to($value, to + at, rest);
                        at += V::LANES;
                    }
                },
            )
        }
    };
}

fn unary<V: Vector>(function: Unary) -> Function {
    match function {
        Unary::Abs => function!(4, |x, _, _| math::abs(x)),
        Unary::Exp => function!(1, |x, _, _| math::exp(x)),
        Unary::Ln => function!(1, |x, _, _| math::ln(x)),
        Unary::Sqrt => function!(1, |x, _, _| x.sqrt()),
        Unary::Tanh => function!(1, |x, _, _| math::tanh(x)),
        Unary::Trunc => function!(1, |x, _, _| x.trunc()),
        Unary::Relu => function!(4, |x, _, _| x.max(V::zero())),
    }
}

fn binary<V: Vector>(function: Binary, second: Term) -> Function {
    match (function, second) {
        (Binary::Add, _) => function!(4, |a, b, _| a + b),
        (Binary::Sub, _) => function!(4, |a, b, _| a - b),
        (Binary::Mul, _) => function!(4, |a, b, _| a * b),
        (Binary::Div, _) => function!(1, |a, b, _| a / b),
        (Binary::Pow, Term::Constant(2.0)) => function!(4, |a, _, _| a * a),
        (Binary::Pow, Term::Constant(-1.0)) => function!(1, |a, _, _| V::splat(1.0) / a),
        (Binary::Pow, Term::Constant(0.5)) => function!(1, |a, _, _| math::pow_half(a)),
        (Binary::Pow, Term::Constant(-0.5)) => function!(1, |a, _, _| V::splat(1.0) / math::pow_half(a)),
        (Binary::Pow, _) => function!(1, |a, b, _| math::pow(a, b)),
        (Binary::Max, _) => function!(4, |a, b, _| a.max(b)),
        (Binary::Min, _) => function!(4, |a, b, _| a.min(b)),
        (Binary::Greater, _) => function!(4, |a, b, _| a.if_greater(b, V::splat(1.0), V::zero())),
        (Binary::GreaterOrEqual, _) => function!(4, |a, b, _| a.if_at_least(b, V::splat(1.0), V::zero())),
        (Binary::Equal, _) => function!(4, |a, b, _| a.if_equal(b, V::splat(1.0), V::zero())),
        (Binary::Gate, _) => function!(4, |a, b, _| b.if_greater(V::zero(), a, V::zero())),
    }
}

fn select<V: Vector>() -> Function {
    function!(4, |test, yes, no| test.if_equal(V::zero(), no, yes))
}

/// The function that folds new values, its second operand, into totals.
pub fn fold<V: Vector>(function: Binary) -> Function {
    binary::<V>(function, Term::Input(0))
}
