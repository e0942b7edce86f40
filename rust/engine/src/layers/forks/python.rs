//! The Python layers that are built in, and the settings in their `param_str`.

use ferrocaffe_proto::schema::LayerParameter;

use crate::{Result, ensure, error};

/// Whose `ProposalLayer` a Python layer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Script {
    FasterRcnn,
    Ssh,
    Ctpn,
}

impl Script {
    pub fn of(layer: &LayerParameter) -> Option<Self> {
        let is_python = layer.r#type() == "Python";
        let python = layer.python_param.as_ref().filter(|python| is_python && python.layer() == "ProposalLayer")?;
        match python.module() {
            "rpn.proposal_layer" => Some(Self::FasterRcnn),
            "SSH.layers.proposal_layer" => Some(Self::Ssh),
            "layers.text_proposal_layer" => Some(Self::Ctpn),
            _ => None,
        }
    }
}

/// The numbers under each of these keys, from the YAML that such layers have: a mapping to numbers and lists of them.
pub(super) fn settings<const N: usize>(layer: &LayerParameter, keys: [&str; N]) -> Result<[Vec<f32>; N]> {
    let text = layer.python_param.as_ref().map_or("", |python| python.param_str()).replace("!!python/tuple", "");
    let (mut values, mut latest) = ([const { Vec::new() }; N], None);
    let words = text.split(|letter: char| letter.is_whitespace() || "{}[](),:'\"".contains(letter));
    for word in words.filter(|word| !matches!(*word, "" | "-")) {
        if let Some(key) = keys.iter().position(|key| *key == word) {
            latest = Some(key);
            continue;
        }
        let unknown = || error!(Definition, "param_str has '{word}', where only numbers for {keys:?} are known");
        let (key, number) = latest.zip(word.parse::<f32>().ok()).ok_or_else(unknown)?;
        values[key].push(number);
    }
    Ok(values)
}

/// A setting that is one whole number, if it is given.
pub(super) fn whole_number(key: &str, values: &[f32]) -> Result<Option<u32>> {
    let is_whole = values.len() <= 1 && values.iter().all(|&value| value >= 1.0 && value.fract() == 0.0);
    ensure!(is_whole, Definition, "{key} is {values:?}, but must be one whole number of at least 1");
    Ok(values.first().map(|&value| value as u32))
}
