//! Short ways to write nets, fill them and judge their errors.

use std::fmt::Display;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Blob, Net, NetOptions, Solver};
use ferrocaffe_proto::text;

use crate::{Executor, Outcome};

pub const TRAIN: &str = "state { phase: TRAIN }\n";
pub const FORCE_BACKWARD: &str = "force_backward: true\n";

/// A layer's prototxt. Blob names are separated by spaces.
pub fn layer(name: &str, kind: &str, bottoms: &str, tops: &str, settings: &str) -> String {
    let list = |field: &str, names: &str| -> String {
        names.split_whitespace().map(|name| format!("{field}: '{name}' ")).collect()
    };
    format!("layer {{ name: '{name}' type: '{kind}' {}{}{settings} }}\n", list("bottom", bottoms), list("top", tops))
}

pub fn input(name: &str, shape: &[usize]) -> String {
    let sizes: String = shape.iter().map(|size| format!("dim: {size} ")).collect();
    layer(name, "Input", "", name, &format!("input_param {{ shape {{ {sizes}}} }}"))
}

pub fn net(definition: &str, executor: Executor) -> ferrocaffe_engine::Result<Net> {
    net_with(definition, executor.options())
}

pub fn net_with(definition: &str, options: NetOptions) -> ferrocaffe_engine::Result<Net> {
    Net::new(&text::parse(definition.as_bytes(), "net")?, options)
}

/// A solver with a fixed learning rate around a net.
pub fn solver(settings: &str, net: &str, executor: Executor) -> ferrocaffe_engine::Result<Solver> {
    let definition = format!("lr_policy: 'fixed' {settings} net_param {{ {net} }}");
    Solver::new(&text::parse(definition.as_bytes(), "solver")?, executor.options())
}

pub fn blob(net: &Net, name: &str) -> Outcome<Blob> {
    Ok(net.blob(name).ok_or_else(|| format!("the net has no blob '{name}'"))?)
}

/// A blob with one axis.
pub fn vector(values: &[f32]) -> Outcome<Blob> {
    let blob = Blob::new(&[values.len()])?;
    blob.data().set(values)?;
    Ok(blob)
}

pub fn data(net: &Net, name: &str) -> Outcome<Vec<f32>> {
    Ok(blob(net, name)?.data().to_vec()?)
}

pub fn set_data(net: &Net, name: &str, values: &[f32]) -> Outcome {
    Ok(blob(net, name)?.data().set(values)?)
}

/// The data of all parameters.
pub fn weights(net: &Net) -> Outcome<Vec<Vec<f32>>> {
    net.params().iter().map(|param| Ok(param.blob.data().to_vec()?)).collect()
}

/// Uniform numbers between -1 and 1.
pub fn noise(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.uniform() - 1.0).collect()
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.below(choices.len())].clone()
}

/// Fails unless the attempt did, with a message that has all these facts.
pub fn refused<T>(attempt: Result<T, impl Display>, facts: &[&str]) -> Outcome {
    let message = attempt.err().ok_or_else(|| format!("an error with {facts:?} was expected"))?.to_string();
    match facts.iter().find(|fact| !message.contains(**fact)) {
        Some(fact) => Err(format!("'{fact}' is missing from: {message}").into()),
        None => Ok(()),
    }
}
