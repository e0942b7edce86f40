//! The algorithms that can run a convolution or a matrix product.

use std::collections::HashMap;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{DType, Epilogue, Node, Op, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_gpu::Gemm;

use crate::algo::{Algo, AlgoFamily};
use crate::cublas::{Algorithm, Product};
use crate::cudnn::Engines;
use crate::kernels::Launch;
use crate::resources::Resources;
use crate::routine::{Call, Unloaded};

/// cuDNN convolves over at most three axes.
const MAX_CUDNN_AXES: usize = 3;

/// Up to so many groups may run one after the other.
const MAX_SEPARATE_GROUPS: usize = 8;

const MAX_CUBLAS_ALGORITHMS: usize = 8;

/// An engine whose scratch memory exceeds its operands by more than this is passed over.
const GENEROUS_WORKSPACE_BYTES: usize = 64 << 20;

/// The candidates for one step. A library is asked only for the lists that are needed.
pub(crate) struct Candidates<'a> {
    resources: &'a Resources,
    plan: &'a Plan,
    step: usize,
    engines: HashMap<AlgoFamily, Engines>,
    algorithms: Option<Vec<Algorithm>>,
}

impl<'a> Candidates<'a> {
    pub fn new(resources: &'a Resources, plan: &'a Plan, step: usize) -> Self {
        Self { resources, plan, step, engines: HashMap::new(), algorithms: None }
    }

    /// The step's main part, which is all that a library runs.
    fn node(&self) -> &'a Node {
        self.plan.steps[self.step].node.parts().main
    }

    fn dtype(&self) -> DType {
        self.plan.tensor(self.node().outputs[0]).dtype
    }

    /// The part of the epilogue that the library does.
    fn fused_part(&self, family: AlgoFamily) -> Epilogue {
        if family.is_fused() { Epilogue { gate: None, ..self.node().epilogue } } else { Epilogue::default() }
    }

    /// The launches of all our own algorithms that autotuning times.
    pub fn own_launches(&self) -> Vec<Launch> {
        let Resources { gpu, precision, .. } = self.resources;
        let families = AlgoFamily::ALL.into_iter().filter(|&family| family != AlgoFamily::Direct);
        families.flat_map(|family| family.all_launches(self.plan, self.step, *precision, &gpu.card)).collect()
    }

    /// Whether a library may have algorithms of this family.
    pub fn is_possible(&self, family: AlgoFamily) -> bool {
        let op = &self.node().op;
        let is_ours = || op.convolution().is_some() || !self.own_launches().is_empty();
        if self.plan.steps[self.step].node.parts().pointwise.is_some()
            || self.resources.gpu.own_kernels_only && is_ours()
        {
            return false;
        }
        // The libraries' epilogues take a bias only in the result's dtype.
        if self.fused_part(family).bias.is_some_and(|bias| self.plan.tensor(bias).dtype != self.dtype()) {
            return false;
        }
        if family == AlgoFamily::CublasLt {
            let is_whole = |value: ValueId| self.plan.values[value].first_channel.is_none();
            return Gemm::of(op).is_some() && self.node().values().all(is_whole);
        }
        let Some(geometry) = op.convolution() else { return false };
        let is_aligned = |channels: usize| (channels / geometry.groups * self.dtype().bytes()).is_multiple_of(16);
        let separable = geometry.axes.len() == 2
            && (2..=MAX_SEPARATE_GROUPS).contains(&geometry.groups)
            && [geometry.channels, geometry.filters].into_iter().all(is_aligned);
        let fusable = matches!(op, Op::Convolve(_)) && !self.fused_part(family).is_empty();
        geometry.axes.len() <= MAX_CUDNN_AXES
            && (fusable || !family.is_fused())
            && (separable || !family.separates_groups())
    }

    /// The engines of one family; none where cuDNN refuses the graph.
    fn engines(&mut self, family: AlgoFamily) -> Result<&Engines> {
        let node = Node { epilogue: self.fused_part(family), ..self.node().clone() };
        let handle = self.resources.cudnn(0)?;
        if !self.engines.contains_key(&family) {
            self.resources.gpu.memory.make_headroom()?;
        }
        Ok(self.engines.entry(family).or_insert_with(|| {
            let Resources { precision, is_repeatable, .. } = *self.resources;
            let found = Engines::find(handle, self.plan, &node, family.separates_groups(), precision, is_repeatable);
            found.inspect_err(|cause| log::debug!("{cause}")).unwrap_or_default()
        }))
    }

    fn product(&self) -> Result<Option<(Product, bool)>> {
        let library = self.resources.gpu.libraries.cublas;
        let epilogue = self.fused_part(AlgoFamily::CublasLt);
        let new = |Gemm { shape, swapped }| {
            Ok((Product::new(library, &shape, &epilogue, self.dtype(), self.resources.precision)?, swapped))
        };
        Gemm::of(&self.node().op).map(new).transpose()
    }

    fn algorithms(&mut self) -> Result<&[Algorithm]> {
        if self.algorithms.is_none() {
            let handle = self.resources.cublas()?;
            self.resources.gpu.memory.make_headroom()?;
            let found = self.product()?.map(|(product, _)| product.algorithms(handle, MAX_CUBLAS_ALGORITHMS));
            self.algorithms = found.and_then(|found| found.inspect_err(|cause| log::debug!("{cause}")).ok());
        }
        Ok(self.algorithms.get_or_insert_default())
    }

    fn call(&mut self, Algo { family, index }: Algo) -> Result<Option<Call>> {
        if family == AlgoFamily::CublasLt {
            let algorithm = self.algorithms()?.get(index).copied();
            let call = |((product, swapped), algorithm)| Call::Product { product, algorithm, swapped };
            return Ok(self.product()?.zip(algorithm).map(call));
        }
        let (node, handle) = (self.node(), self.resources.cudnn(0)?);
        let operands: usize =
            node.inputs.iter().chain(&node.outputs).map(|&value| self.plan.tensor(value).bytes()).sum();
        let (memory, engines) = (&self.resources.gpu.memory, self.engines(family)?);
        memory.make_headroom()?;
        let engine = engines.build(handle, index).ok();
        let engine = engine.filter(|engine| engine.workspace_bytes <= operands + GENEROUS_WORKSPACE_BYTES);
        let runs = node.op.convolution().filter(|_| family.separates_groups()).map_or(1, |geometry| geometry.groups);
        let dtype = self.dtype();
        Ok(engine.map(|engine| Call::Convolution { engine, fused: family.is_fused(), runs, dtype }))
    }

    /// The routine of an algorithm, or `None` if it turns out not to serve.
    pub fn build(&mut self, algo @ Algo { family, index }: Algo) -> Result<Option<Unloaded>> {
        let (gpu, plan, node) = (&self.resources.gpu, self.plan, &self.plan.steps[self.step].node);
        if family.is_ours() {
            let launches = family.launches(index, plan, self.step, self.resources.precision, &gpu.card);
            return Ok(launches.map(|launches| Unloaded::new(plan, node, launches)));
        }
        if !self.is_possible(family) {
            return Ok(None);
        }
        let done = self.fused_part(family);
        Ok(self.call(algo)?.map(|call| Unloaded::around_call(gpu, plan, node, call, done)))
    }

    /// Up to `most` usable algorithms of one family, in the library's order.
    pub fn usable(&mut self, family: AlgoFamily, most: usize) -> Result<Vec<(Algo, Unloaded)>> {
        let suggested = match family {
            _ if family.is_ours() => {
                family.shortlist(self.plan, self.step, self.resources.precision, &self.resources.gpu.card)
            }
            _ if !self.is_possible(family) => Vec::new(),
            AlgoFamily::CublasLt => (0..self.algorithms()?.len()).collect(),
            _ => (0..self.engines(family)?.len()).collect(),
        };
        let build = |algo| self.build(algo).transpose().map(|routine| Ok((algo, routine?)));
        suggested.into_iter().map(|index| Algo { family, index }).filter_map(build).take(most).collect()
    }
}
