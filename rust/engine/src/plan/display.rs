//! A plan as text, one step a line.

use std::fmt;

use super::{Location, Plan};
use crate::ir::{Node, Op, Slot, ValueId};

impl Node {
    /// The operation and its epilogue, such as `convolve+bias+relu`.
    pub fn summary(&self) -> String {
        let epilogue = &self.epilogue;
        let parts = [
            (true, self.op.name()),
            (epilogue.bias.is_some(), "bias"),
            (epilogue.addend.is_some(), "add"),
            (epilogue.relu, "relu"),
            (epilogue.gate.is_some(), "gate"),
            (self.moments().is_some() && self.op != Op::Moments, "moments"),
        ];
        parts.iter().filter(|(present, _)| *present).map(|&(_, name)| name).collect::<Vec<_>>().join("+")
    }
}

impl Plan {
    fn describe_result(&self, value: ValueId) -> String {
        let home = match self.values[value].location {
            Location::Slot(index) => match self.slots[index].slot {
                Slot::Diff(blob) => format!(" in diff {blob}"),
                Slot::Data(blob) => format!(" in blob {blob}"),
                Slot::Loss => String::new(),
            },
            Location::Loss => " as the loss".to_owned(),
            _ => String::new(),
        };
        format!("%{value} {}{home}", self.tensor(value))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} steps, arena {} bytes, constants {} bytes",
            self.steps.len(),
            self.arena_bytes,
            self.constants_bytes
        )?;
        for (index, step) in self.steps.iter().enumerate() {
            let node = &step.node;
            let operands: Vec<String> = node.operands().map(|value| format!("%{value}")).collect();
            let results: Vec<String> = node.outputs.iter().map(|&value| self.describe_result(value)).collect();
            let stage = format!("{:?}", node.stage).to_lowercase();
            write!(f, "{index:4} {stage:8} stream {} {:16} {}", step.stream, node.layer, node.summary())?;
            write!(f, "({}) -> {}", operands.join(", "), results.join(", "))?;
            if !step.waits.is_empty() {
                write!(f, " after {:?}", step.waits)?;
            }
            if self.chains.iter().any(|chain| chain.contains(&index) && chain.contains(&(index + 1))) {
                write!(f, " by rows")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
