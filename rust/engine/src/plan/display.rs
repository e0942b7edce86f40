//! A plan as text, one step a line.

use std::fmt;

use super::{Location, Plan, PlanData};
use crate::ir::{Slot, ValueId};

impl PlanData {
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
        self.0.fmt(f)
    }
}

impl fmt::Display for PlanData {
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
            let stage = format!("{:?}", node.stage).to_lowercase();
            let call = node.describe(|value| self.describe_result(value));
            write!(f, "{index:4} {stage:8} stream {} {:16} {call}", step.stream, node.layer)?;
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
