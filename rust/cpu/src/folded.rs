//! Sees through a filter that the plan has folded factors into, so that a kernel can read the filter itself.

use ferrocaffe_engine::ir::{Binary, Node, Op, Term, ValueId};
use ferrocaffe_engine::plan::{Location, Plan};
use ferrocaffe_engine::shape;

/// The step that gives a node's second input on demand, if one does.
pub fn producer(plan: &Plan, node: &Node) -> Option<usize> {
    let Location::OnDemand(value) = plan.values[*node.inputs.get(1)?].location else { return None };
    plan.steps.iter().position(|step| step.node.outputs == [value])
}

/// A filter in memory, times some values that have a number for each of its output channels.
pub struct Factored {
    pub filter: ValueId,
    pub factors: Vec<ValueId>,
}

impl Factored {
    /// `None` if the node's filter is made on demand in some other way.
    pub fn of(plan: &Plan, node: &Node) -> Option<Self> {
        let folded = *node.inputs.get(1)?;
        let Some(producer) = producer(plan, node) else { return Some(Self { filter: folded, factors: Vec::new() }) };
        let Node { op: Op::Map(formula), inputs, .. } = &plan.steps[producer].node else { return None };
        let (mut pending, mut factors) = (formula.results.clone(), Vec::new());
        while let Some(term) = pending.pop() {
            match formula.terms[term] {
                Term::Input(input) if factors.len() < formula.terms.len() => factors.push(inputs[input]),
                Term::Binary(Binary::Mul, a, b) => pending.extend([a, b]),
                _ => return None,
            }
        }
        let tensor = plan.tensor(folded);
        let filter = factors.remove(factors.iter().position(|&value| plan.tensor(value) == tensor)?);
        let is_column = |&value: &ValueId| {
            let sizes = &plan.tensor(value).shape;
            sizes.len() == tensor.shape.len() && [sizes[0], shape::count(sizes)] == [tensor.shape[0]; 2]
        };
        factors.iter().all(is_column).then_some(Self { filter, factors })
    }
}
