//! Elementwise steps. A formula is interpreted a term at a time, over blocks that fit L1.

mod arithmetic;
mod blocks;
mod code;
mod interpreter;
mod reduce;

use std::marker::PhantomData;
use std::sync::Arc;

use ferrocaffe_engine::ir::{Formula, IndexRange};
use ferrocaffe_engine::{Result, random};

use crate::kernel::{Call, Kernel, Scratch, Site};
use crate::simd::Vector;
use blocks::Cursor;
use code::Code;
use interpreter::Interpreter;
pub use reduce::reduce;

pub fn map<V: Vector>(site: Site<'_>, formula: &Formula) -> Result<Box<dyn Kernel>> {
    Ok(Box::new(Map::<V>(Code::new::<V>(site, formula, &site.output(0).shape)?, PhantomData)))
}

struct Map<V>(Code, PhantomData<V>);

impl<V: Vector> Kernel for Map<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.0.scratch() }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let code = &self.0;
        call.parallel_ranges::<V>(code.blocks.count(), code.block_cycles(), |part, scratch| {
            let mut interpreter = Interpreter::<V>::new(code, call, scratch);
            let mut cursor = Cursor::new(&code.blocks, part.start);
            for _ in part {
                // SAFETY: by the caller; the block is the task's own.
                unsafe { interpreter.map(&cursor) };
                cursor.advance();
            }
        });
        Ok(())
    }
}

pub fn random<V: Vector>(site: Site<'_>, stream: u32) -> Box<dyn Kernel> {
    Box::new(Random::<V> { stream, count: site.output(0).count(), vector: PhantomData })
}

struct Random<V> {
    stream: u32,
    count: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Random<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        // SAFETY: the input is a key of two elements.
        let key = random::key_from_elements(&unsafe { [call.inputs[0].read(), (call.inputs[0] + 1).read()] });
        let (stream, output) = (self.stream, call.outputs[0]);
        call.parallel_ranges::<V>(
            self.count,
            3,
            #[inline(always)]
            |part, _| {
                for index in part {
                    // SAFETY: by the caller; the element is the task's own.
                    unsafe { (output + index).write(random::uniform_at(key, stream, index as u32)) };
                }
            },
        );
        Ok(())
    }
}

pub fn check_indices(site: Site<'_>, range: &IndexRange) -> Box<dyn Kernel> {
    Box::new(CheckIndices { range: range.clone(), layer: site.node.layer.clone(), count: site.input(0).count() })
}

struct CheckIndices {
    range: IndexRange,
    layer: Arc<str>,
    count: usize,
}

impl Kernel for CheckIndices {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        // SAFETY: the input has so many elements.
        let mut values = (0..self.count).map(|index| unsafe { (call.inputs[0] + index).read() });
        values
            .find(|&value| !self.range.admits(value))
            .map_or(Ok(()), |value| Err(self.range.refusal(&self.layer, value)))
    }
}
