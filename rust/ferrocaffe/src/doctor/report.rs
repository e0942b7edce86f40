//! What the doctor found, as text and as JSON.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// It grows only if a key changes its meaning or goes away.
const JSON_FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Ok,
    /// Worth knowing, but the host is healthy.
    Note,
    Problem,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub status: Status,
    pub subject: String,
    pub message: String,
    /// There is one unless the status is `Ok`.
    pub remedy: Option<String>,
    /// The message's figures, and more, for programs.
    pub facts: Map<String, Value>,
}

impl Finding {
    pub(super) fn ok(subject: impl ToString, message: impl ToString) -> Self {
        let (subject, message) = (subject.to_string(), message.to_string());
        Self { status: Status::Ok, subject, message, remedy: None, facts: Map::new() }
    }

    pub(super) fn problem(subject: impl ToString, message: impl ToString, remedy: impl ToString) -> Self {
        Self { status: Status::Problem, remedy: Some(remedy.to_string()), ..Self::ok(subject, message) }
    }

    pub(super) fn note(subject: impl ToString, message: impl ToString, remedy: impl ToString) -> Self {
        Self { status: Status::Note, ..Self::problem(subject, message, remedy) }
    }

    pub(super) fn with(mut self, fact: &str, value: impl Into<Value>) -> Self {
        self.facts.insert(fact.to_owned(), value.into());
        self
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = format!("\n{:25}", "");
        write!(f, "{:8} {:15} {}", self.status, self.subject, self.message.replace('\n', &indent))?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "{indent}Remedy: {remedy}"))
    }
}

#[derive(Clone, Debug)]
pub struct Report {
    pub seeds: RangeInclusive<u64>,
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn problems(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.status == Status::Problem)
    }

    pub fn is_healthy(&self) -> bool {
        self.problems().next().is_none()
    }

    /// The last line of the text.
    pub fn verdict(&self) -> String {
        let verdict = match self.problems().count() {
            0 => "healthy".to_owned(),
            1 => "1 problem".to_owned(),
            count => format!("{count} problems"),
        };
        format!("Ferrocaffe {}, seed {}: {verdict}", env!("CARGO_PKG_VERSION"), super::describe_seeds(&self.seeds))
    }

    pub fn to_json(&self) -> String {
        let report = json!({
            "format": JSON_FORMAT,
            "version": env!("CARGO_PKG_VERSION"),
            "healthy": self.is_healthy(),
            "seeds": { "first": self.seeds.start(), "last": self.seeds.end() },
            "findings": self.findings,
        });
        format!("{report:#}")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|finding| writeln!(f, "{finding}"))?;
        f.write_str(&self.verdict())
    }
}
