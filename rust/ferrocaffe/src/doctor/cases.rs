//! A small net for each family of kernels. `cases.prototxt` defines them.

use std::sync::LazyLock;

use ferrocaffe_proto::schema::{NetParameter, Phase};
use ferrocaffe_proto::text;

/// An input called `index` holds whole numbers below this.
pub const INDEX_LIMIT: usize = 10;

pub static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let lines = Vec::from_iter(include_str!("cases.prototxt").lines());
    lines.split(|line| line.is_empty()).map(|net| Case::parse(&net.join("\n"))).collect()
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Forward and backward, on numbers between -1 and 1.
    Training,
    /// The same on -1, 0 and 1, with biases of a half: every sum is exact, and none is zero.
    Exact,
    /// Forward only, in the TEST phase.
    Inference,
}

pub struct Case {
    pub family: String,
    pub mode: Mode,
    net: NetParameter,
}

impl Case {
    fn parse(definition: &str) -> Self {
        let mut net: NetParameter = text::parse(definition.as_bytes(), "cases.prototxt").expect("the cases are valid");
        let state = net.state.get_or_insert_default();
        let mode = match state.phase() {
            Phase::Test => Mode::Inference,
            Phase::Train if state.stage == ["exact"] => Mode::Exact,
            Phase::Train => Mode::Training,
        };
        net.force_backward = Some(mode != Mode::Inference);
        for (position, layer) in net.layer.iter_mut().filter(|layer| layer.input_param.is_none()).enumerate() {
            layer.name = Some(format!("{} {position}", layer.r#type()));
        }
        Self { family: net.name().to_owned(), mode, net }
    }

    pub fn definition(&self, batch: usize) -> NetParameter {
        let mut net = self.net.clone();
        let inputs = net.layer.iter_mut().filter_map(|layer| layer.input_param.as_mut());
        inputs.for_each(|input| input.shape[0].dim[0] = batch as i64);
        net
    }
}
