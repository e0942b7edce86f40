//! A graph as text, one node a line.

use std::fmt;

use itertools::Itertools;

use super::{Graph, Node, Op, ValueId};

impl Node {
    /// The operation and its epilogue, such as `convolve+bias+relu`, or a fusion's parts, such as `map>pool`.
    pub fn summary(&self) -> String {
        if let Op::Fusion(parts) = &self.op {
            return parts.iter().map(Self::summary).join(">");
        }
        let epilogue = &self.epilogue;
        let parts = [
            (true, self.op.name()),
            (epilogue.bias.is_some(), "bias"),
            (epilogue.addend.is_some(), "add"),
            (epilogue.relu, "relu"),
            (epilogue.gate.is_some(), "gate"),
            (self.moments().is_some() && self.op != Op::Moments, "moments"),
        ];
        parts.iter().filter(|(present, _)| *present).map(|&(_, name)| name).join("+")
    }

    /// The summary, the operands, and the outputs in the words of `result`.
    pub(crate) fn describe(&self, result: impl Fn(ValueId) -> String) -> String {
        let operands = self.operands().map(|value| format!("%{value}")).join(", ");
        format!("{}({operands}) -> {}", self.summary(), self.outputs.iter().copied().map(result).join(", "))
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let typed = |value: ValueId| match self.values.get(value) {
            Some(tensor) => format!("%{value} {tensor}"),
            None => format!("%{value}"),
        };
        writeln!(f, "{} nodes", self.nodes.len())?;
        for source in &self.sources {
            writeln!(f, "     {:?} -> {}", source.slot, typed(source.value))?;
        }
        for (index, node) in self.nodes.iter().enumerate() {
            writeln!(f, "{index:4} {:8} {:16} {}", node.stage, node.layer, node.describe(typed))?;
        }
        self.outputs.iter().try_for_each(|output| writeln!(f, "     %{} -> {:?}", output.value, output.slot))
    }
}
