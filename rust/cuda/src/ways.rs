//! The ways to run a convolution or a matrix product.

use std::collections::HashMap;

use ferrocaffe_engine::ir::{Axis, DType, Epilogue, MatMul, Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Precision, Result, shape};

use crate::cublas::{Algorithm, Product};
use crate::cudnn::Engines;
use crate::kernels::{self, Launch};
use crate::routine::{Call, Routine};
use crate::session::Resources;

/// cuDNN convolves over at most three axes.
const MAX_CUDNN_AXES: usize = 3;

/// Up to so many groups may run one after the other.
const MAX_SEPARATE_GROUPS: usize = 8;

const MAX_ALGORITHMS: usize = 8;

/// An engine whose scratch memory exceeds its operands by more than this is passed over.
const GENEROUS_WORKSPACE_BYTES: usize = 64 << 20;

/// A family of ways. Where a library does not do the epilogue, or its gate, a kernel of ours follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Our own kernel, for one filter for each channel.
    Depthwise,
    /// A cuDNN engine for each group in turn: its engines for a few wide groups can be a hundred times slower.
    GroupByGroup,
    Engine,
    FusedGroupByGroup,
    FusedEngine,
    /// cuBLASLt. A convolution with a 1x1 window is a matrix product too.
    Product,
    /// Our own kernel, for what cuDNN cannot do.
    Direct,
    /// Our own kernel for tensor cores. It only runs where timing chose it, since each of its variants must be compiled.
    Tiled,
    /// Our own kernel for filter gradients in TF32, on the cards that can run it.
    FilterGradient,
    /// Our own kernel for the other passes in TF32, on the same cards, where a window is more than one pixel wide.
    Shifted,
    /// Our own kernel, for a matrix product of little arithmetic.
    SmallProduct,
}

impl Kind {
    /// In the order in which to guess.
    pub const ALL: [Self; 11] = [
        Self::Depthwise,
        Self::GroupByGroup,
        Self::Engine,
        Self::FusedGroupByGroup,
        Self::FusedEngine,
        Self::Product,
        Self::Direct,
        Self::Tiled,
        Self::FilterGradient,
        Self::Shifted,
        Self::SmallProduct,
    ];

    /// How many variants our own kernel has; 0 for a library's.
    pub(crate) fn variants(self) -> usize {
        match self {
            Self::Depthwise => kernels::DEPTHWISE_VARIANTS,
            Self::Tiled => kernels::TILED_VARIANTS,
            Self::FilterGradient => kernels::FILTER_GRADIENT_VARIANTS,
            Self::Shifted => kernels::SHIFTED_VARIANTS,
            Self::Direct | Self::SmallProduct => 1,
            _ => 0,
        }
    }

    pub(crate) fn is_ours(self) -> bool {
        self.variants() > 0
    }

    fn is_fused(self) -> bool {
        matches!(self, Self::FusedGroupByGroup | Self::FusedEngine | Self::Product)
    }

    fn separates_groups(self) -> bool {
        matches!(self, Self::GroupByGroup | Self::FusedGroupByGroup)
    }
}

/// One way: its kind, and its place among the library's suggestions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Way(Kind, usize);

impl Way {
    pub fn to_bytes(self) -> Vec<u8> {
        format!("{:?} {}", self.0, self.1).into_bytes()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (name, index) = str::from_utf8(bytes).ok()?.split_once(' ')?;
        Some(Self(Kind::ALL.into_iter().find(|kind| format!("{kind:?}") == name)?, index.parse().ok()?))
    }
}

/// A step as a matrix product, and whether its second input is the left matrix.
fn as_product(op: &Op) -> Option<(MatMul, bool)> {
    if let Op::MatMul(product) = op {
        return Some((*product, false));
    }
    let is_pointwise = |axis: &Axis| axis.kernel == 1 && axis.input == axis.output && axis.pad == 0;
    let geometry = op.convolution().filter(|geometry| geometry.groups == 1 && geometry.axes.len() == 2)?;
    let (channels, filters) = (geometry.channels, geometry.filters);
    let pixels = shape::count(&geometry.output_shape()) / filters;
    let product =
        |rows, columns, depth| MatMul { rows, columns, depth, left_transposed: false, right_transposed: false };
    geometry.axes.iter().all(is_pointwise).then(|| match op {
        Op::Convolve(_) => (MatMul { right_transposed: true, ..product(pixels, filters, channels) }, false),
        Op::ConvolveInputGradient(_) => (product(pixels, channels, filters), false),
        _ => (MatMul { left_transposed: true, ..product(filters, channels, pixels) }, true),
    })
}

/// The ways of one step. A library is asked only for the lists that are needed.
pub(crate) struct Ways<'a> {
    resources: &'a Resources,
    plan: &'a Plan,
    step: usize,
    engines: HashMap<Kind, Engines>,
    algorithms: Option<Vec<Algorithm>>,
}

impl<'a> Ways<'a> {
    pub fn new(resources: &'a Resources, plan: &'a Plan, step: usize) -> Self {
        Self { resources, plan, step, engines: HashMap::new(), algorithms: None }
    }

    fn node(&self) -> &'a Node {
        &self.plan.steps[self.step].node
    }

    fn dtype(&self) -> DType {
        self.plan.tensor(self.node().outputs[0]).dtype
    }

    /// The part of the epilogue that the library does.
    fn fused_part(&self, kind: Kind) -> Epilogue {
        if kind.is_fused() { Epilogue { gate: None, ..self.node().epilogue } } else { Epilogue::default() }
    }

    /// The launches of one of our own ways, if it can do the step.
    fn launches(&self, Way(kind, variant): Way) -> Option<Vec<Launch>> {
        let (plan, node, card) = (self.plan, self.node(), &self.resources.gpu.card);
        let mut launches = match kind {
            Kind::Tiled | Kind::FilterGradient | Kind::Shifted if self.resources.precision == Precision::Fp32 => {
                return None;
            }
            Kind::Tiled => return kernels::tiled(plan, node, variant, card),
            Kind::FilterGradient => kernels::filter_gradient(plan, node, variant, card)?,
            Kind::Shifted => vec![kernels::shifted(plan, node, variant, card)?],
            Kind::Depthwise => vec![kernels::depthwise(plan, node, variant)?],
            Kind::SmallProduct => vec![kernels::small_product(plan, node)?],
            Kind::Direct if node.op.convolution().is_some() => kernels::launches(plan, self.step, card).ok()?,
            _ => return None,
        };
        launches.extend(kernels::moments(plan, node, card));
        Some(launches)
    }

    /// The launches of all our own ways that take part in contests.
    pub fn own_launches(&self) -> Vec<Launch> {
        let kinds = Kind::ALL.into_iter().filter(|&kind| kind != Kind::Direct);
        let ways = kinds.flat_map(|kind| (0..kind.variants()).map(move |variant| Way(kind, variant)));
        ways.filter_map(|way| self.launches(way)).flatten().collect()
    }

    /// Whether a library may have ways of this kind.
    pub fn is_possible(&self, kind: Kind) -> bool {
        let op = &self.node().op;
        if self.resources.gpu.shuns_libraries && (op.convolution().is_some() || !self.own_launches().is_empty()) {
            return false;
        }
        let (Some(geometry), false) = (op.convolution(), kind == Kind::Product) else {
            return kind == Kind::Product && as_product(op).is_some();
        };
        let is_aligned = |channels: usize| (channels / geometry.groups * self.dtype().bytes()).is_multiple_of(16);
        let separable = geometry.axes.len() == 2
            && (2..=MAX_SEPARATE_GROUPS).contains(&geometry.groups)
            && [geometry.channels, geometry.filters].into_iter().all(is_aligned);
        let fusable = matches!(op, Op::Convolve(_)) && !self.fused_part(kind).is_empty();
        geometry.axes.len() <= MAX_CUDNN_AXES
            && (fusable || !kind.is_fused())
            && (separable || !kind.separates_groups())
    }

    /// The engines of one kind; none where cuDNN refuses the graph.
    fn engines(&mut self, kind: Kind) -> Result<&Engines> {
        let (op, epilogue, handle) = (&self.node().op, self.fused_part(kind), self.resources.cudnn(0)?);
        let dtype = self.dtype();
        if !self.engines.contains_key(&kind) {
            self.resources.gpu.memory.make_headroom()?;
        }
        Ok(self.engines.entry(kind).or_insert_with(|| {
            let found = Engines::find(handle, op, &epilogue, kind.separates_groups(), dtype, self.resources.precision);
            found.inspect_err(|cause| log::debug!("{cause}")).unwrap_or_default()
        }))
    }

    fn product(&self) -> Result<Option<(Product, bool)>> {
        let (library, epilogue) = (self.resources.gpu.libraries.cublas, self.fused_part(Kind::Product));
        let new = |(shape, swapped)| {
            Ok((Product::new(library, &shape, &epilogue, self.dtype(), self.resources.precision)?, swapped))
        };
        as_product(&self.node().op).map(new).transpose()
    }

    fn algorithms(&mut self) -> Result<&[Algorithm]> {
        if self.algorithms.is_none() {
            let handle = self.resources.cublas()?;
            self.resources.gpu.memory.make_headroom()?;
            let found = self.product()?.map(|(product, _)| product.algorithms(handle, MAX_ALGORITHMS));
            self.algorithms = found.and_then(|found| found.inspect_err(|cause| log::debug!("{cause}")).ok());
        }
        Ok(self.algorithms.get_or_insert_default())
    }

    fn call(&mut self, Way(kind, index): Way) -> Result<Option<Call>> {
        if kind == Kind::Product {
            let algorithm = self.algorithms()?.get(index).copied();
            let call = |((product, swapped), algorithm)| Call::Product { product, algorithm, swapped };
            return Ok(self.product()?.zip(algorithm).map(call));
        }
        let (node, handle) = (self.node(), self.resources.cudnn(0)?);
        let operands: usize =
            node.inputs.iter().chain(&node.outputs).map(|&value| self.plan.tensor(value).bytes()).sum();
        let (memory, engines) = (&self.resources.gpu.memory, self.engines(kind)?);
        memory.make_headroom()?;
        let engine = engines.build(handle, index).ok();
        let engine = engine.filter(|engine| engine.workspace_bytes <= operands + GENEROUS_WORKSPACE_BYTES);
        let runs = node.op.convolution().filter(|_| kind.separates_groups()).map_or(1, |geometry| geometry.groups);
        let dtype = self.dtype();
        Ok(engine.map(|engine| Call::Convolution { engine, fused: kind.is_fused(), runs, dtype }))
    }

    /// The routine of a way, or `None` if it turns out not to serve.
    pub fn build(&mut self, way @ Way(kind, _): Way) -> Result<Option<Routine>> {
        let (gpu, plan, node) = (&self.resources.gpu, self.plan, self.node());
        if kind.is_ours() {
            return self.launches(way).map(|launches| Routine::new(gpu, None, launches)).transpose();
        }
        if !self.is_possible(kind) {
            return Ok(None);
        }
        let done = self.fused_part(kind);
        self.call(way)?.map(|call| Routine::with_rest_of_epilogue(gpu, plan, node, call, done)).transpose()
    }

    /// Up to `most` usable ways of one kind, in the library's order.
    pub fn usable(&mut self, kind: Kind, most: usize) -> Result<Vec<(Way, Routine)>> {
        let suggested = match kind {
            _ if kind.is_ours() => kind.variants(),
            _ if !self.is_possible(kind) => 0,
            Kind::Product => self.algorithms()?.len(),
            _ => self.engines(kind)?.len(),
        };
        let build = |way| self.build(way).transpose().map(|routine| Ok((way, routine?)));
        (0..suggested).map(|index| Way(kind, index)).filter_map(build).take(most).collect()
    }
}
