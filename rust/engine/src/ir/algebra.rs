//! Lets a gradient look at how its operands were made, to spare passes over large values.
//!
//! BatchNorm and Scale need the same two sums, and both can do without the normalised image that passes between them.

use std::collections::HashMap;

use super::{Binary, ValueId, Var};
use crate::shape::Shape;

/// How many steps back [`Var::recomputed`] goes.
const RECOMPUTED_STEPS: usize = 3;

/// What a builder remembers of its graph.
#[derive(Default)]
pub(super) struct Notes {
    /// The values that are sums, differences or products, with their operands.
    pub arithmetic: HashMap<ValueId, (Binary, [ValueId; 2])>,
    sums: HashMap<(ValueId, Option<ValueId>, Shape), ValueId>,
}

impl<'g> Var<'g> {
    /// The operation and the operands, if this is a value combined with a smaller one that broadcasts over it.
    fn as_adjustment(self) -> Option<(Binary, Self, Self)> {
        let (function, operands) = *self.builder().notes.borrow().arithmetic.get(&self.id())?;
        let [whole, small] = operands.map(|id| Self::new(self.builder(), id));
        (whole.shape() == self.shape() && small.count() < self.count()).then_some((function, whole, small))
    }

    /// The same value, computed again if it only shifts and scales another. Then no memory need hold it until now.
    pub fn recomputed(self) -> Self {
        self.recomputed_within(RECOMPUTED_STEPS)
    }

    fn recomputed_within(self, steps: usize) -> Self {
        let Some((function, whole, small)) = self.as_adjustment().filter(|_| steps > 0) else { return self };
        whole.recomputed_within(steps - 1).binary(function, small.recomputed_within(steps - 1))
    }

    /// This value as another times a factor of that shape, if it was made so.
    pub fn factored(self, shape: &[usize]) -> (Self, Option<Self>) {
        match self.as_adjustment() {
            Some((Binary::Mul, whole, factor)) if factor.shape() == shape => (whole, Some(factor)),
            _ => (self, None),
        }
    }

    /// [`Var::sum_to`] of this value, times the weights if there are any. All who ask for one sum share it.
    pub fn shared_sum(self, weights: Option<Self>, shape: &[usize]) -> Self {
        let (notes, key) = (&self.builder().notes, (self.id(), weights.map(|weights| weights.id()), shape.to_vec()));
        if let Some(&known) = notes.borrow().sums.get(&key) {
            return Self::new(self.builder(), known);
        }
        let sum = weights.map_or(self, |weights| self * weights.recomputed()).sum_to(shape);
        notes.borrow_mut().sums.insert(key, sum.id());
        sum
    }
}
