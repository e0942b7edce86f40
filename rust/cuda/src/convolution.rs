//! The ways to run a convolution step: a cuDNN engine with or without the epilogue, or our direct kernel.

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{Epilogue, Op};
use ferrocaffe_engine::plan::Plan;

use crate::cudnn::Engines;
use crate::kernels;
use crate::routine::{Call, Routine};
use crate::session::Resources;

/// cuDNN convolves over at most three axes.
const MAX_CUDNN_AXES: usize = 3;

/// An engine that wants more scratch memory than this, or than its operands take, is passed over.
const GENEROUS_WORKSPACE_BYTES: usize = 64 << 20;

/// One way, by a name that means the same in every session on a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    /// The engine with this index, which also does the epilogue but for its gate.
    Fused(usize),
    /// The engine with this index, and then our kernel for the epilogue.
    Bare(usize),
    Direct,
}

/// The ways of one step. cuDNN is asked only for the lists that are needed.
pub(crate) struct Ways<'a> {
    resources: &'a Resources,
    plan: &'a Plan,
    step: usize,
    /// Bare, and fused.
    engines: [Option<Engines>; 2],
}

impl<'a> Ways<'a> {
    pub fn new(resources: &'a Resources, plan: &'a Plan, step: usize) -> Self {
        Self { resources, plan, step, engines: [None, None] }
    }

    /// The part of the epilogue that cuDNN does.
    fn fused_part(&self, fused: bool) -> Epilogue {
        if fused { Epilogue { gate: None, ..self.plan.steps[self.step].node.epilogue } } else { Epilogue::default() }
    }

    /// The engines of one kind; none where cuDNN refuses the graph.
    fn engines(&mut self, fused: bool) -> Result<&Engines> {
        let (op, epilogue) = (&self.plan.steps[self.step].node.op, self.fused_part(fused));
        let fusable = matches!(op, Op::Convolve(_)) && !epilogue.is_empty();
        let possible =
            op.convolution().is_some_and(|geometry| geometry.axes.len() <= MAX_CUDNN_AXES) && (fusable || !fused);
        let handle = self.resources.cudnn(0)?;
        Ok(self.engines[usize::from(fused)].get_or_insert_with(|| {
            let found = possible.then(|| Engines::find(handle, op, &epilogue, self.resources.precision));
            found.and_then(|found| found.inspect_err(|cause| log::debug!("{cause}")).ok()).unwrap_or_default()
        }))
    }

    /// The routine of a way, or `None` if its engine turns out not to serve.
    pub fn build(&mut self, way: Way) -> Result<Option<Routine>> {
        let (resources, plan) = (self.resources, self.plan);
        let (fused, index) = match way {
            Way::Fused(index) => (true, index),
            Way::Bare(index) => (false, index),
            Way::Direct => {
                let launches = kernels::launches(plan, self.step, resources.gpu.multiprocessors)?;
                return Routine::new(&resources.gpu, None, launches).map(Some);
            }
        };
        let (node, done) = (&plan.steps[self.step].node, self.fused_part(fused));
        let operands: usize = node.inputs.iter().chain(&node.outputs).map(|&value| plan.tensor(value).bytes()).sum();
        let engine = self.engines(fused)?.build(resources.cudnn(0)?, index).ok();
        let Some(engine) = engine.filter(|engine| engine.workspace_bytes <= operands.max(GENEROUS_WORKSPACE_BYTES))
        else {
            return Ok(None);
        };
        Routine::with_rest_of_epilogue(&resources.gpu, plan, node, Call::Convolution { engine, fused }, done).map(Some)
    }

    /// Up to `most` usable engines of one kind, in cuDNN's order.
    pub fn usable(&mut self, fused: bool, most: usize) -> Result<Vec<(Way, Routine)>> {
        let mut found = Vec::new();
        for index in 0..self.engines(fused)?.len() {
            if found.len() == most {
                break;
            }
            let way = if fused { Way::Fused(index) } else { Way::Bare(index) };
            found.extend(self.build(way)?.map(|routine| (way, routine)));
        }
        Ok(found)
    }
}
