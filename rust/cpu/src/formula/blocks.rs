//! Cuts the loops of an elementwise step into blocks.

use ferrocaffe_engine::ir::Walk;
use ferrocaffe_engine::shape::MAX_AXES;

/// The most operands, coordinates and output included, that a step may have.
pub const MAX_OPERANDS: usize = 72;

/// A block is some iterations of the two innermost loops: either whole rows, or a piece of one row.
pub struct Blocks {
    /// The rows and columns of the two innermost loops, and of a whole block.
    whole: [usize; 2],
    pub size: [usize; 2],
    /// For each operand, the distance between rows and between columns. The output is the last.
    pub strides: Vec<[usize; 2]>,
    /// The loops over blocks, outermost first.
    loops: Vec<Loop>,
}

struct Loop {
    iterations: usize,
    strides: Vec<usize>,
    /// How far an iteration moves along the rows and the columns.
    progress: [usize; 2],
}

impl Blocks {
    pub fn new(mut walk: Walk, capacity: usize) -> Self {
        if walk.sizes.len() == 1 {
            walk.sizes.insert(0, 1);
            walk.strides.iter_mut().for_each(|strides| strides.insert(0, 0));
        }
        let outer = walk.sizes.len() - 2;
        let whole = [walk.sizes[outer], walk.sizes[outer + 1]];
        // A block that ends within the vectors of a chain is slower.
        let rows = capacity / whole[1];
        let rows = (rows.div_ceil(2)..=rows).max_by_key(|rows| (rows * whole[1]).trailing_zeros().min(7)).unwrap_or(1);
        let size = [rows.clamp(1, whole[0]), whole[1].min(capacity)];
        let level = |(index, &iterations): (usize, &usize)| {
            let (mut progress, mut step) = ([0; 2], 1);
            if let Some(axis) = index.checked_sub(outer) {
                (progress[axis], step) = (size[axis], size[axis]);
            }
            let strides = walk.strides.iter().map(|strides| strides[index] * step).collect();
            Loop { iterations: usize::div_ceil(iterations, step), strides, progress }
        };
        let loops = walk.sizes.iter().enumerate().map(level).filter(|level| level.iterations > 1).collect();
        let strides = walk.strides.iter().map(|strides| [strides[outer], strides[outer + 1]]).collect();
        Self { whole, size, strides, loops }
    }

    pub fn count(&self) -> usize {
        self.loops.iter().map(|level| level.iterations).product()
    }

    /// Whether an operand has more than one block.
    pub fn moves(&self, operand: usize) -> bool {
        self.loops.iter().any(|level| level.strides[operand] != 0)
    }

    /// Whether the operand's elements of any block follow each other in memory.
    pub fn is_dense(&self, operand: usize) -> bool {
        let [row, column] = self.strides[operand];
        (column == 1 || self.size[1] == 1) && (row == self.size[1] || self.size[0] == 1)
    }

    /// Reorders the loops so that blocks with the same outputs follow each other. Returns the size of such a group.
    pub fn group_by_output(&mut self) -> usize {
        let is_folded = |level: &Loop| level.strides.last() == Some(&0);
        self.loops.sort_by_key(is_folded);
        self.loops.iter().filter(|level| is_folded(level)).map(|level| level.iterations).product()
    }
}

/// A block, from which the next is found without division.
pub struct Cursor<'a> {
    blocks: &'a Blocks,
    iterations: [usize; MAX_AXES],
    corner: [usize; 2],
    /// Where the block starts in each operand.
    pub offsets: [usize; MAX_OPERANDS],
}

impl<'a> Cursor<'a> {
    pub fn new(blocks: &'a Blocks, mut index: usize) -> Self {
        let mut cursor = Self { blocks, iterations: [0; MAX_AXES], corner: [0; 2], offsets: [0; MAX_OPERANDS] };
        for (depth, level) in blocks.loops.iter().enumerate().rev() {
            cursor.advance_loop(depth, index % level.iterations);
            index /= level.iterations;
        }
        cursor
    }

    /// The arithmetic wraps, so a negated number of iterations goes back.
    #[inline]
    fn advance_loop(&mut self, depth: usize, iterations: usize) {
        let level = &self.blocks.loops[depth];
        let moved =
            |position: &mut usize, step: usize| *position = position.wrapping_add(step.wrapping_mul(iterations));
        moved(&mut self.iterations[depth], 1);
        self.corner.iter_mut().zip(level.progress).for_each(|(position, step)| moved(position, step));
        self.offsets.iter_mut().zip(&level.strides).for_each(|(offset, &stride)| moved(offset, stride));
    }

    #[inline]
    pub fn advance(&mut self) {
        for depth in (0..self.blocks.loops.len()).rev() {
            if self.iterations[depth] + 1 < self.blocks.loops[depth].iterations {
                return self.advance_loop(depth, 1);
            }
            self.advance_loop(depth, self.iterations[depth].wrapping_neg());
        }
    }

    /// The rows and columns of this block.
    #[inline]
    pub fn size(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.blocks.size[axis].min(self.blocks.whole[axis] - self.corner[axis]))
    }

    #[inline]
    pub fn output_offset(&self) -> usize {
        self.offsets[self.blocks.strides.len() - 1]
    }
}
