//! Evaluates a formula for one block after another.
//!
//! A term whose operands are those of the block before, such as a learning rate or the statistics of a channel, is not
//! computed again.

use std::marker::PhantomData;

use super::arithmetic::chain;
use super::blocks::Cursor;
use super::code::{Action, Code, MAX_TERMS, REGISTER, Terms};
use crate::kernel::{Call, Ptr};
use crate::mixed::Conversion;
use crate::simd::{self, Vector};

/// One task's state between blocks.
pub struct Interpreter<'a, V> {
    code: &'a Code,
    call: &'a Call<'a>,
    scratch: Ptr,
    /// Where each term's values are.
    places: [Ptr; MAX_TERMS],
    /// The size of the block before, and where it started in the operand of each instruction that reads one.
    size: [usize; 2],
    offsets: [usize; MAX_TERMS],
    vector: PhantomData<V>,
}

impl<'a, V: Vector> Interpreter<'a, V> {
    pub fn new(code: &'a Code, call: &'a Call<'a>, scratch: Ptr) -> Self {
        Self {
            code,
            call,
            scratch,
            places: [Ptr::NULL; MAX_TERMS],
            size: [0; 2],
            offsets: [0; MAX_TERMS],
            vector: PhantomData,
        }
    }

    /// Writes a block of every output.
    pub unsafe fn map(&mut self, cursor: &Cursor<'_>) {
        // SAFETY: the caller vouches for the block, which is dense in the outputs.
        unsafe {
            self.evaluate(cursor, self.call.outputs);
            for &(term, output) in &self.code.copies {
                let (from, to, count) = (self.places[term], self.call.outputs[output], self.size[0] * self.size[1]);
                match &self.code.narrowings[output] {
                    Some(narrowing) => narrowing.run::<V>(from, narrowing.to.at(to, cursor.output_offset()), count),
                    None => from.0.copy_to((to + cursor.output_offset()).0, count),
                }
            }
        }
    }

    /// Where the terms' values are for a block. No output is written.
    pub unsafe fn terms(&mut self, cursor: &Cursor<'_>) -> &[Ptr] {
        // SAFETY: by the caller.
        unsafe { self.evaluate(cursor, &[]) };
        &self.places
    }

    unsafe fn evaluate(&mut self, cursor: &Cursor<'_>, outputs: &[Ptr]) {
        let size = cursor.size();
        let (count, resized) = (size[0] * size[1], size != self.size);
        let mut changed: Terms = 0;
        self.size = size;
        for register in if resized { 0 } else { self.code.fixed }..self.code.instructions.len() {
            let instruction = &self.code.instructions[register];
            let output = instruction.output.and_then(|output| outputs.get(output));
            let mut to = output.map_or(self.scratch + register * REGISTER, |&to| to + cursor.output_offset());
            let is_stale = match instruction.action {
                Action::Dense(operand) | Action::Gather(operand) | Action::Coordinate(operand) => {
                    std::mem::replace(&mut self.offsets[register], cursor.offsets[operand]) != cursor.offsets[operand]
                }
                _ => instruction.reads & changed != 0 || output.is_some(),
            };
            if !is_stale && !resized {
                continue;
            }
            let offset = self.offsets[register];
            let strides = &self.code.blocks.strides;
            let places = &self.places;
            // SAFETY: the caller vouches for the block in every operand, and a register has room for it.
            unsafe {
                match instruction.action {
                    Action::Constant(mut value) => gather::<V>(Ptr(&raw mut value), [0; 2], size, to),
                    Action::Dense(input) => to = self.call.inputs[input] + offset,
                    Action::Gather(input) => match &self.code.widenings[input] {
                        Some(widening) => widen::<V>(
                            widening,
                            widening.from.at(self.call.inputs[input], offset),
                            strides[input],
                            size,
                            to,
                        ),
                        None => gather::<V>(self.call.inputs[input] + offset, strides[input], size, to),
                    },
                    Action::Coordinate(operand) => count_up(offset, strides[operand], size, to),
                    Action::Apply(function, terms) => function(terms.map(|term| places[term]), to, count),
                    Action::Chain(first, ref links) => chain::<V>(places[first], links, places, to, count),
                }
            }
            self.places[instruction.term] = to;
            changed |= 1 << instruction.term;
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

/// [`gather`] for a narrow input.
unsafe fn widen<V: Vector>(
    widening: &Conversion,
    from: Ptr,
    strides: [usize; 2],
    [rows, columns]: [usize; 2],
    to: Ptr,
) {
    // SAFETY: by the caller.
    unsafe {
        match strides {
            [row, 1] if row == columns => widening.run::<V>(from, to, rows * columns),
            [row, 1] => widening.rows::<V>(from, to, [rows, columns], [row, columns]),
            _ => {
                for index in 0..rows * columns {
                    let at = index / columns * strides[0] + index % columns * strides[1];
                    (to + index).write(widening.from.read(widening.from.at(from, at)));
                }
            }
        }
    }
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
