//! Runs a case that has tensors.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_engine::layers::MemoryData;
use ferrocaffe_engine::{Blob, Net, Solver};
use ferrocaffe_proto::{files, hdf5, weights};
use ferrocaffe_tests::nets::{self, blob};
use ferrocaffe_tests::{Executor, Outcome, Tensor, TensorFile, environment};

const GIVEN_ROLES: [&str; 3] = ["input", "top_diff", "memory"];

/// A plan is remade once its dropped blobs were read, and a GPU replays it from its third run on.
const ROUNDS_UNTIL_WARM: usize = 4;

#[derive(Clone)]
pub struct Case {
    pub folder: PathBuf,
    pub file: TensorFile,
    /// Whether to use what Caffe's upgrade tools wrote.
    pub upgraded: bool,
}

/// Results that no blob holds at the end, by key.
type Recorded = BTreeMap<String, Tensor>;

impl Case {
    pub fn run(&self, executor: Executor) -> Outcome {
        let run = || match self.file.setting("kind") {
            Some("net") => self.run_net(executor),
            Some("solver") => self.run_solver(executor),
            Some("data") => self.run_data(executor),
            other => Err(format!("unknown kind {other:?}").into()),
        };
        let text = String::from_utf8_lossy(&fs::read(self.folder.join("net.prototxt"))?).into_owned();
        let names_files = text.contains("source:") || text.contains("file_name:");
        if names_files { environment::in_copy_of(&self.folder, run) } else { run() }
    }

    fn number(&self, key: &str) -> Outcome<usize> {
        Ok(self.file.setting(key).unwrap_or("0").parse()?)
    }

    fn path(&self, role: &str, default: Option<&str>) -> Option<PathBuf> {
        let upgraded = self.file.setting(&format!("upgraded_{role}")).filter(|_| self.upgraded);
        upgraded.or(self.file.setting(role)).or(default).map(|name| self.folder.join(name))
    }

    fn load_weights(&self, net: &Net) -> Outcome {
        self.path("weights", None).map_or(Ok(()), |path| Ok(net.load_weights(&path).map(drop)?))
    }

    fn build(&self, executor: Executor) -> Outcome<Net> {
        let mut definition = files::read_net(&self.path("net", Some("net.prototxt")).unwrap())?;
        let stages = self.file.setting("stages").unwrap_or("").split_terminator(',').map(str::to_owned).collect();
        let level = self.file.setting("level").unwrap_or("0").parse()?;
        definition.state = Some(super::state(self.file.setting("phase").ok_or("no phase")?, level, stages));
        let net = Net::new(&definition, executor.options())?;
        self.load_weights(&net)?;
        Ok(net)
    }

    fn set_inputs(&self, net: &Net) -> Outcome {
        self.file.with_role("input").try_for_each(|(name, tensor)| tensor.write_to(&blob(net, name)?))
    }

    fn set_top_diffs(&self, net: &Net) -> Outcome {
        self.file.with_role("top_diff").try_for_each(|(name, diff)| Ok(blob(net, name)?.diff().set(&diff.values)?))
    }

    /// Runs the case again and again, with two calls for the passes and then with one, unless it leaves state behind.
    fn run_net(&self, executor: Executor) -> Outcome {
        let net = self.build(executor)?;
        let has_state = net.layers().iter().any(|layer| matches!(layer.type_name(), "LSTM" | "RNN" | "HDF5Output"));
        let backward = self.file.setting("backward") == Some("true");
        let warm = if executor == Executor::Reference { 1 } else { ROUNDS_UNTIL_WARM };
        let rounds = if has_state { 1 } else { warm * (1 + usize::from(backward)) };
        let weights = net.params().iter().map(|param| Tensor::data_of(&param.blob)).collect::<Outcome<Vec<_>>>()?;
        for round in 0..rounds {
            let mut loss = 0.0;
            for _ in 0..self.number("iterations")? {
                self.set_inputs(&net)?;
                if round >= warm {
                    self.set_top_diffs(&net)?;
                    loss = net.forward_backward()?;
                    continue;
                }
                loss = net.forward()?;
                if backward {
                    self.set_top_diffs(&net)?;
                    net.backward()?;
                }
            }
            let recorded = Recorded::from([("loss".to_owned(), Tensor::scalar(loss))]);
            self.compare(&net, &recorded, &format!("round {round}"))?;
            net.clear_param_diffs()?;
            net.params().iter().zip(&weights).try_for_each(|(param, weights)| weights.write_to(&param.blob))?;
        }
        Ok(())
    }

    fn run_solver(&self, executor: Executor) -> Outcome {
        let mut param = files::read_solver(&self.path("solver", Some("solver.prototxt")).unwrap())?;
        param.net = param.net.map(|name| self.folder.join(name).display().to_string());
        let solver = Solver::new(&param, executor.options())?;
        self.load_weights(solver.net())?;
        if let Some(state) = self.path("restore", None) {
            solver.restore(&state)?;
        }
        self.set_inputs(solver.net())?;
        let values = (0..self.number("iterations")?).map(|_| solver.step(1)).collect::<Result<Vec<_>, _>>()?;
        let mut recorded = Recorded::from([("loss".to_owned(), Tensor { shape: vec![values.len()], values })]);
        if self.number("test_iterations")? > 0 {
            assert_eq!(param.test_iter, [self.number("test_iterations")? as i32]);
            for score in solver.test(0, &mut ())?.ok_or("the test was stopped")?.scores {
                let shape = blob(&solver.test_nets()[0], &score.name)?.shape();
                recorded.insert(format!("test_output/{}", score.name), Tensor { shape, values: score.values });
            }
        }
        self.compare(solver.net(), &recorded, "after training")
    }

    fn run_data(&self, executor: Executor) -> Outcome {
        let net = self.build(executor)?;
        if let Some(data) = self.file.tensors.get("memory/data") {
            let labels = &self.file.tensors["memory/label"].values;
            let (data, labels) = (nets::vector(&data.values)?, nets::vector(labels)?);
            net.layers()[0]
                .with_host_layer(|layer: &mut MemoryData| layer.reset_shared(&data, &labels, labels.count()))?;
        }
        let mut recorded = Recorded::new();
        for batch in 0..self.number("iterations")? {
            net.forward()?;
            for named in net.blobs() {
                recorded.insert(format!("batch/{batch}/{}", named.name), Tensor::data_of(&named.blob)?);
            }
        }
        self.compare(&net, &recorded, "after all batches")
    }

    fn compare(&self, net: &Net, recorded: &Recorded, when: &str) -> Outcome {
        let tolerance = self.file.setting("tolerance").ok_or("no tolerance")?.parse()?;
        for (key, expected) in &self.file.tensors {
            let (role, name) = key.split_once('/').unwrap_or((key, ""));
            let actual = match role {
                _ if GIVEN_ROLES.contains(&role) => continue,
                "output" => Tensor::data_of(&blob(net, name)?)?,
                "input_diff" => Tensor::diff_of(&blob(net, name)?)?,
                "param_diff" => Tensor::diff_of(&param(net, name)?)?,
                "param_after" => Tensor::data_of(&param(net, name)?)?,
                "blob_file" => {
                    let stored = weights::read_blob(&self.path("blob_file", None).ok_or("no blob_file")?)?;
                    Tensor { shape: stored.shape, values: stored.data }
                }
                "written" => {
                    let file = hdf5::Reader::open(Path::new(self.file.setting("writes").ok_or("no writes")?))?;
                    let dataset = file.root().required_dataset(name)?;
                    Tensor { shape: dataset.shape()?, values: dataset.read()? }
                }
                _ => recorded.get(key).ok_or_else(|| format!("nothing gave {key}"))?.clone(),
            };
            actual.check_against(expected, tolerance, &format!("{key}, {when}"))?;
        }
        Ok(())
    }
}

fn param(net: &Net, key: &str) -> Outcome<Blob> {
    let (layer, index) = key.rsplit_once('/').ok_or("no parameter index")?;
    let params = net.layer(layer).ok_or_else(|| format!("the net has no layer '{layer}'"))?.params();
    Ok(params.get(index.parse::<usize>()?).ok_or_else(|| format!("the net has no parameter {key}"))?.clone())
}
