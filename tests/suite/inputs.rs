//! Files as people really save them. `data/inputs/README.md` describes the table.

use std::fs;
use std::path::Path;

use ferrocaffe_engine::{Net, Result};
use ferrocaffe_proto::files;
use ferrocaffe_tests::{Executor, Outcome, Suite, Tensor, TensorFile, environment, logs, nets};
use log::Level;

#[derive(Clone)]
struct Row {
    case: String,
    definition: String,
    weights: String,
    expect: String,
    detail: String,
}

pub fn register(suite: &mut Suite) {
    let folder = environment::data().join("inputs");
    let table = fs::read_to_string(folder.join("expected.tsv")).expect("the table should be readable");
    for line in table.lines().skip(1) {
        let mut fields = line.split('\t').map(str::to_owned);
        let [case, definition, weights, expect, detail] = [(); 5].map(|()| fields.next().unwrap_or_default());
        let (row, folder) = (Row { case, definition, weights, expect, detail }, folder.clone());
        suite.add_on(&Executor::DEVICES, &format!("inputs::{}", row.case), move |executor| {
            environment::in_copy_of(&folder, || row.check(executor))
        });
    }
}

impl Row {
    fn check(&self, executor: Executor) -> Outcome {
        let input = TensorFile::read(Path::new("clean.safetensors"))?.tensors["input/data"].clone();
        let (result, warnings) = logs::capture(Level::Warn, || self.run(&input, executor));
        match self.expect.as_str() {
            "reference" => check_outputs(&result?, &self.detail),
            "same" => check_outputs(&result?, &format!("{}.safetensors", self.detail)),
            "error" => self.check_facts(&result.err().ok_or("there was no error")?.to_string()),
            "warning" => result.map(|_| self.check_facts(&warnings.join("\n")))?,
            other => Err(format!("unknown expectation {other}").into()),
        }
    }

    fn run(&self, input: &Tensor, executor: Executor) -> Result<Net> {
        let net = Net::new(&files::read_net(Path::new(&self.definition))?, executor.options())?;
        if self.weights != "-" {
            net.load_weights(Path::new(&self.weights))?;
        }
        net.inputs().try_for_each(|named| named.blob.data().set(&input.values))?;
        net.forward().map(|_| net)
    }

    fn check_facts(&self, message: &str) -> Outcome {
        let file = if self.definition == "clean.prototxt" { &self.weights } else { &self.definition };
        let rest = message.replace(file, "");
        let holds = |fact: &str| match fact.strip_prefix('"') {
            _ if fact == "<file>" => message.contains(file),
            Some(exact) => rest.contains(exact.trim_end_matches('"')),
            None => rest.to_lowercase().contains(&fact.to_lowercase()),
        };
        match self.detail.split("; ").find(|fact| !fact.split('|').any(holds)) {
            Some(fact) => Err(format!("{fact} is missing from: {message}").into()),
            None => Ok(()),
        }
    }
}

fn check_outputs(net: &Net, file: &str) -> Outcome {
    let expected = TensorFile::read(Path::new(file))?;
    assert!(expected.with_role("output").count() > 0);
    let mut outputs = expected.with_role("output");
    outputs.try_for_each(|(name, tensor)| Tensor::data_of(&nets::blob(net, name)?)?.check_against(tensor, 1e-5, name))
}
