//! ONNX Runtime in a process of its own, and its comparison with a net.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use ferrocaffe_engine::{Net, Shape, shape};
use ferrocaffe_tests::nets::blob;
use ferrocaffe_tests::{Outcome, Tensor, environment};
use serde_json::{Value, json};

pub const TOLERANCE: f64 = 1e-4;

pub type Tensors = BTreeMap<String, Tensor>;

pub struct Runtime {
    child: Child,
    answers: BufReader<ChildStdout>,
    /// Of the loaded model: each input's sizes, with `None` for a free one.
    pub inputs: BTreeMap<String, Vec<Option<usize>>>,
    pub operators: Vec<String>,
}

impl Runtime {
    pub fn start() -> Runtime {
        let mut command = Command::new(environment::onnx_python().unwrap());
        command.args(["-c", include_str!("onnx_runtime.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        Runtime { child, answers, inputs: BTreeMap::new(), operators: Vec::new() }
    }

    fn ask(&mut self, request: &Value) -> Outcome<Value> {
        self.child.stdin.as_ref().ok_or("no input")?.write_all(format!("{request}\n").as_bytes())?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let answer: Value = serde_json::from_str(&line)?;
        answer.get("error").map_or(Ok(()), Err)?;
        Ok(answer)
    }

    /// Also has ONNX's checker look at the model.
    pub fn load(&mut self, model: &Path) -> Outcome {
        let mut answer = self.ask(&json!(model))?;
        let inputs: BTreeMap<String, Vec<Value>> = serde_json::from_value(answer["inputs"].take())?;
        let sizes = |dims: Vec<Value>| dims.iter().map(|dim| dim.as_u64().map(|size| size as usize)).collect();
        self.inputs = inputs.into_iter().map(|(name, dims)| (name, sizes(dims))).collect();
        self.operators = serde_json::from_value(answer["operators"].take())?;
        Ok(())
    }

    pub fn run(&mut self, inputs: &Tensors) -> Outcome<Tensors> {
        let bits =
            |tensor: &Tensor| json!([tensor.shape, tensor.values.iter().map(|x| x.to_bits()).collect::<Vec<_>>()]);
        let request = self.inputs.keys().map(|name| (name.clone(), bits(&inputs[name]))).collect();
        let outputs = self.ask(&Value::Object(request))?["outputs"].take();
        let outputs: BTreeMap<String, (Shape, Vec<u32>)> = serde_json::from_value(outputs)?;
        let tensor =
            |(shape, bits): (Shape, Vec<u32>)| Tensor { shape, values: bits.into_iter().map(f32::from_bits).collect() };
        Ok(outputs.into_iter().map(|(name, output)| (name, tensor(output))).collect())
    }

    /// Compares the loaded model's outputs with the net's. False if the net refuses the inputs.
    pub fn agrees(&mut self, net: &Net, inputs: &Tensors) -> Outcome<bool> {
        inputs.iter().try_for_each(|(name, tensor)| tensor.write_to(&blob(net, name)?))?;
        if net.forward().is_err() {
            return Ok(false);
        }
        let shapes: Vec<&Shape> = inputs.values().map(|input| &input.shape).collect();
        for (name, output) in self.run(inputs)? {
            // An output that would have an input's name has a suffix.
            let expected = Tensor::data_of(&blob(net, &name).or_else(|_| blob(net, name.trim_end_matches("_2")))?)?;
            output.check_against(&expected, TOLERANCE, &format!("{name} for {shapes:?}"))?;
        }
        Ok(true)
    }

    /// The inputs with each free size changed, and their values repeated to fill them.
    pub fn resized(&self, inputs: &Tensors, change: impl Fn(usize, usize) -> usize) -> Tensors {
        let resize = |(name, input): (&String, &Tensor)| {
            let is_free = |axis: usize| self.inputs.get(name).is_some_and(|sizes| sizes[axis].is_none());
            let sizes = input.shape.iter().enumerate();
            let shape: Shape =
                sizes.map(|(axis, &size)| if is_free(axis) { change(axis, size) } else { size }).collect();
            let values = input.values.iter().copied().cycle().take(shape::count(&shape)).collect();
            (name.clone(), Tensor { shape, values })
        };
        inputs.iter().map(resize).collect()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}
