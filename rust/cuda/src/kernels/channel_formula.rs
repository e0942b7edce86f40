//! The formulas that are fused into other steps, as `channel_formula.cuh` takes them.

use ferrocaffe_engine::ir::{Epilogue, Formula, Node, Op, Parts, ValueId};
use ferrocaffe_engine::plan::{Fusions, Plan};
use ferrocaffe_gpu::formula::{constants, statements};

use super::Params;

/// A prologue or a post-op, or the lack of one.
#[derive(Default)]
pub(super) struct ChannelFormula<'a> {
    formula: Option<&'a Formula>,
    /// Each input, as `evaluate` calls it.
    arguments: Vec<String>,
    pub images: Vec<ValueId>,
    pub channel_inputs: Vec<ValueId>,
    /// A bit for each of those that is a single number.
    scalars: u32,
}

impl<'a> ChannelFormula<'a> {
    /// The prologue that makes this image. Without one, the image itself is the one to read.
    pub fn before(plan: &Plan, prologue: Option<&'a Node>, image: ValueId) -> Self {
        if prologue.is_some() {
            Self::new(plan, prologue, None)
        } else {
            Self { images: vec![image], ..Self::default() }
        }
    }

    /// The post-op that reads this result.
    pub fn after(plan: &Plan, post_op: Option<&'a Node>, result: ValueId) -> Self {
        Self::new(plan, post_op, Some(result))
    }

    fn new(plan: &Plan, part: Option<&'a Node>, own: Option<ValueId>) -> Self {
        let Some(Node { op: Op::Map(formula) | Op::Reduce { formula, .. }, inputs, .. }) = part else {
            return Self::default();
        };
        let mut fused = Self { formula: Some(formula), ..Self::default() };
        for &input in inputs {
            let tensor = plan.tensor(input);
            fused.arguments.push(if Some(input) == own {
                "own".into()
            } else if tensor.count() > 1 && tensor.count() > tensor.shape[1] {
                fused.images.push(input);
                format!("images[{}]", fused.images.len() - 1)
            } else {
                fused.scalars |= u32::from(tensor.count() == 1) << fused.channel_inputs.len();
                fused.channel_inputs.push(input);
                format!("channel[{}]", fused.channel_inputs.len() - 1)
            });
        }
        fused
    }

    pub fn results(&self) -> usize {
        self.formula.map_or(0, |formula| formula.results.len())
    }

    /// The struct that describes it.
    pub fn definition(&self, name: &str) -> String {
        let (results, channel_inputs, scalars) = (self.results(), self.channel_inputs.len(), self.scalars);
        let images = self.formula.map_or(0, |_| self.images.len());
        let body = self.formula.map_or(String::new(), |formula| {
            let arguments = self.arguments.join(", ");
            format!("  const float x[] = {{{arguments}}};\n{}", statements(formula, self.arguments.len()))
        });
        format!(
            "struct {name} {{\n\
             static constexpr u32 RESULTS = {results}, IMAGES = {images};\n\
             static constexpr u32 CHANNEL_INPUTS = {channel_inputs}, SCALARS = {scalars};\n\
             static DEVICE void evaluate(float own, const float* images, const float* channel, const float* constants, \
             float* y) {{\n{body}}}\n}};\n"
        )
    }
}

/// Tells a kernel a step's epilogue and its post-op.
pub(super) fn epilogue_definitions(parts: Parts<'_>, sums: &ChannelFormula<'_>) -> String {
    let Epilogue { bias, addend, relu, gate } = parts.main.epilogue;
    format!(
        "constexpr bool HAS_BIAS = {}, HAS_ADDEND = {}, HAS_RELU = {relu}, HAS_GATE = {}, TAKES_MOMENTS = {};\n{}",
        bias.is_some(),
        addend.is_some(),
        gate.is_some(),
        parts.moments().is_some(),
        sums.definition("Sums"),
    )
}

impl Params {
    /// Adds the `FormulaOperands` of `channel_formula.cuh`.
    pub(super) fn formula_operands(self, plan: &Plan, fused: &ChannelFormula<'_>) -> Self {
        let images = (0..Fusions::MAX_IMAGES).map(|index| fused.images.get(index).copied());
        let channel_inputs = (0..Fusions::MAX_CHANNEL_INPUTS).map(|index| fused.channel_inputs.get(index).copied());
        let numbers = fused.formula.into_iter().flat_map(constants).chain(std::iter::repeat(0.0));
        let params = images.clone().chain(channel_inputs).fold(self, Self::optional);
        let pitches = images.map(|image| image.map_or(0, |image| plan.tensor(image).pitch()));
        params.words(pitches).floats(numbers.take(Fusions::MAX_CONSTANTS))
    }
}
