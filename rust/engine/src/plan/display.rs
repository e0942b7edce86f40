//! A plan as text, one step a line.

use std::fmt;

use super::{Location, Plan, PlanData, Step};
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
        let Self { steps, arena_bytes, constants_bytes, .. } = self;
        writeln!(f, "{} steps, arena {arena_bytes} bytes, constants {constants_bytes} bytes", steps.len())?;
        for (index, Step { node, stream, waits }) in steps.iter().enumerate() {
            let call = node.describe(|value| self.describe_result(value));
            write!(f, "{index:4} {:8} stream {stream} {:16} {call}", node.stage, node.layer)?;
            if !waits.is_empty() {
                write!(f, " after {waits:?}")?;
            }
            if self.chains.iter().any(|chain| chain.contains(&index) && chain.contains(&(index + 1))) {
                write!(f, " by rows")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
