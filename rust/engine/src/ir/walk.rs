//! The loops of an elementwise step, with as few levels as its operands allow.

use super::{Formula, Tensor};

/// Nested loops, outermost first, and how far each operand moves for one turn of each. There is at least one loop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Walk {
    pub sizes: Vec<usize>,
    /// By operand, then by loop, in elements.
    pub strides: Vec<Vec<usize>>,
}

impl Walk {
    /// Visits `domain` in its own memory order. Each operand gives its stride along every axis of the domain.
    pub fn new(domain: &Tensor, operands: &[Vec<usize>]) -> Self {
        let mut walk = Self { sizes: Vec::new(), strides: vec![Vec::new(); operands.len()] };
        for axis in domain.axis_order().into_iter().filter(|&axis| domain.shape[axis] != 1) {
            let size = domain.shape[axis];
            let continues =
                |(outer, operand): (&Vec<usize>, &Vec<usize>)| outer.last() == Some(&(operand[axis] * size));
            let mut outer_size = 1;
            if !walk.sizes.is_empty() && walk.strides.iter().zip(operands).all(continues) {
                outer_size = walk.sizes.pop().unwrap_or(1);
                walk.strides.iter_mut().for_each(|strides| strides.truncate(walk.sizes.len()));
            }
            walk.sizes.push(outer_size * size);
            walk.strides.iter_mut().zip(operands).for_each(|(strides, operand)| strides.push(operand[axis]));
        }
        if walk.sizes.is_empty() {
            walk.sizes.push(1);
            walk.strides.iter_mut().for_each(|strides| strides.push(0));
        }
        walk
    }

    /// The loops of a map or a reduction. The operands are the inputs, then the formula's coordinates in order
    /// (whose "offset" is the coordinate), then the output, whose stride is 0 along the loops that a reduction folds.
    ///
    /// A map is visited in its output's order, a reduction in that of its largest input.
    pub fn of_formula(formula: &Formula, domain: &[usize], inputs: &[&Tensor], output: &Tensor) -> Self {
        let axes = domain.len();
        let largest =
            inputs.iter().copied().filter(|input| input.shape.len() == axes).max_by_key(|input| input.count());
        let leader = if output.shape == domain { output } else { largest.unwrap_or(output) };
        let coordinate = |along| (0..axes).map(|axis| usize::from(axis == along)).collect();
        let mut operands: Vec<Vec<usize>> = inputs.iter().map(|input| input.broadcast_strides(axes)).collect();
        operands.extend(formula.coordinate_axes().map(coordinate));
        operands.push(output.broadcast_strides(axes));
        Self::new(&Tensor { shape: domain.to_vec(), ..leader.clone() }, &operands)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Layout;

    #[test]
    fn a_channel_operand_splits_the_loops_only_where_it_must() {
        let image = Tensor::row_major(vec![2, 3, 4, 5]);
        let channel = Tensor::row_major(vec![1, 3, 1, 1]);
        let walk = |image: &Tensor| Walk::new(image, &[image.broadcast_strides(4), channel.broadcast_strides(4)]);
        assert_eq!(walk(&image), Walk { sizes: vec![2, 3, 20], strides: vec![vec![60, 20, 1], vec![0, 1, 0]] });
        assert_eq!(
            walk(&image.with_layout(Layout::ChannelsLast)),
            Walk { sizes: vec![40, 3], strides: vec![vec![3, 1], vec![0, 1]] }
        );
    }
}
