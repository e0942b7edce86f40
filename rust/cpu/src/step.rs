//! A kernel in a program: finds its operands, its scratch and its packed filter.

use std::sync::Arc;

use ferrocaffe_engine::ir::{Node, ValueId};
use ferrocaffe_engine::memory::{Derived, Fingerprint, HostBuffer, Lineage};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Result, ensure, reference};

use crate::depth_first::Member;
use crate::epilogue::Epilogue;
use crate::folded::{self, Factored};
use crate::kernel::{Call, Kernel, LINE, Ptr, Site};
use crate::threads::Pool;

/// What all steps of one run have in common.
#[derive(Clone, Copy)]
pub struct RunContext<'a> {
    pub plan: &'a Plan,
    pub address: &'a dyn Fn(ValueId) -> Address,
    pub scratch: Ptr,
    pub pool: &'a Pool,
}

pub struct Step {
    /// `None` leaves the operation to the reference loops.
    kernel: Option<Box<dyn Kernel>>,
    filter: Filter,
    /// Room for the addresses of the inputs and the outputs.
    operands: Vec<Ptr>,
    layout: ScratchLayout,
}

/// A step's scratch holds its packed filter or its factors, then the kernel's shared part, then a part for each thread.
struct ScratchLayout {
    shared_start: usize,
    per_thread_start: usize,
    per_thread: usize,
}

impl ScratchLayout {
    fn call<'a>(&self, operands: &'a [Ptr], node: &Node, epilogue: Epilogue, context: RunContext<'a>) -> Call<'a> {
        let (inputs, outputs) = operands.split_at(node.inputs.len());
        let shared = context.scratch + self.shared_start;
        let (per_thread, per_thread_stride) = (context.scratch + self.per_thread_start, self.per_thread);
        Call { inputs, outputs, epilogue, factors: None, shared, per_thread, per_thread_stride, pool: context.pool }
    }
}

/// Where the packed form of the second input is.
enum Filter {
    Unpacked,
    /// It is made in every run, at the start of the scratch.
    InScratch,
    Prepacked(Prepacked),
    /// Nowhere: the kernel gets the filter without its factors, and their product at the start of the scratch.
    Factored(Factored),
}

/// A stable filter. It is packed at its first use, which spares a backward pass that never runs.
struct Prepacked {
    method: Fingerprint,
    elements: usize,
    /// The step that computes the filter, if the plan has no place for that.
    producer: Option<usize>,
    lineages: Option<Lineages>,
    claim: Derived,
}

#[derive(Clone, Copy)]
struct Lineages {
    filter: Lineage,
    packed: Lineage,
}

impl Step {
    pub fn new(site: Site<'_>, kernel: Option<Box<dyn Kernel>>) -> Result<Self> {
        let Site { plan, node, instructions, .. } = site;
        let producer = folded::producer(plan, node);
        let takes_factors = producer.is_some() && kernel.as_ref().is_some_and(|kernel| kernel.takes_factors());
        let (filter, in_scratch) = match kernel.as_ref().and_then(|kernel| kernel.packing()) {
            Some(packing) if site.is_stable(1) => {
                let groups = node.op.convolution().map(|geometry| geometry.groups);
                let method = Fingerprint::of((packing, node.op.name(), groups, site.input(1), instructions));
                let (elements, claim) = (packing.elements, Derived::default());
                (Filter::Prepacked(Prepacked { method, elements, producer, lineages: None, claim }), 0)
            }
            Some(packing) => (Filter::InScratch, packing.elements),
            None => match takes_factors.then(|| Factored::of(plan, node)).flatten() {
                Some(factored) => (Filter::Factored(factored), site.input(1).shape[0]),
                None => (Filter::Unpacked, 0),
            },
        };
        let is_provided = producer.is_none() || matches!(filter, Filter::Prepacked(_) | Filter::Factored(_));
        ensure!(is_provided, Internal, "layer '{}': a filter is neither stored nor packed", node.layer);
        let scratch = kernel.as_ref().map(|kernel| kernel.scratch()).unwrap_or_default();
        let [shared_start, shared, per_thread] =
            [in_scratch, scratch.shared, scratch.per_thread].map(|size| size.next_multiple_of(LINE));
        let operands = vec![Ptr::NULL; node.inputs.len() + node.outputs.len()];
        Ok(Self {
            kernel,
            filter,
            operands,
            layout: ScratchLayout { shared_start, per_thread_start: shared_start + shared, per_thread },
        })
    }

    pub fn scratch_elements(&self, threads: usize) -> usize {
        self.layout.per_thread.saturating_mul(threads).saturating_add(self.layout.per_thread_start)
    }

    pub fn note_lineages(&mut self, node: &Node, lineages: &[Lineage]) {
        if let Filter::Prepacked(prepacked) = &mut self.filter {
            let filter = lineages[node.inputs[1]];
            if prepacked.lineages.is_none_or(|known| known.filter != filter) {
                prepacked.lineages = Some(Lineages { filter, packed: Lineage::derived(prepacked.method, &[filter]) });
            }
        }
    }

    /// The scratch of one thread, if the step can be a member of a chain.
    pub fn scratch_in_chain(&self) -> Option<usize> {
        let can_be =
            self.kernel.as_ref()?.by_rows().is_some() && matches!(self.filter, Filter::Unpacked | Filter::Prepacked(_));
        can_be.then_some(self.layout.per_thread)
    }

    /// The step as a member of a chain, once it has been prepared for this run.
    pub fn member(&self, epilogue: Epilogue, packed: Option<&HostBuffer>) -> Option<Member<'_>> {
        let filter = packed.map_or(Ptr::NULL, |packed| Ptr(packed.as_ptr()));
        Some(Member { kernel: self.kernel.as_ref()?.by_rows()?, inputs: [self.operands[0], filter], epilogue })
    }

    /// Finds the operands. Returns the epilogue, and the packed filter if one is kept.
    ///
    /// # Safety
    /// As for [`Step::run`].
    pub unsafe fn prepare(
        &mut self,
        node: &Node,
        earlier: &mut [Self],
        context: RunContext<'_>,
    ) -> Result<(Epilogue, Option<Arc<HostBuffer>>)> {
        let place = |value| Ptr::at((context.address)(value));
        for (operand, &value) in self.operands.iter_mut().zip(node.inputs.iter().chain(&node.outputs)) {
            *operand = place(value);
        }
        let epilogue = Epilogue {
            output: node.outputs.first().map_or(Ptr::NULL, |&output| place(output)),
            bias: node.epilogue.bias.map(place),
            addend: node.epilogue.addend.map(place),
            relu: node.epilogue.relu,
            gate: node.epilogue.gate.map(place),
        };
        let (Filter::Prepacked(prepacked), Some(kernel)) = (&mut self.filter, &self.kernel) else {
            return Ok((epilogue, None));
        };
        let call = self.layout.call(&self.operands, node, epilogue, context);
        let lineage = prepacked.lineages.map_or_else(Lineage::unique, |lineages| lineages.packed);
        let producer = prepacked.producer;
        // SAFETY: by the caller. A packed filter has the room that its kernel asked for.
        let packed = prepacked.claim.on_host(lineage, prepacked.elements * size_of::<f32>(), |to| unsafe {
            let made = producer.map(|index| Self::make(&mut earlier[..=index], context)).transpose()?;
            let filter = made.as_ref().map_or(call.inputs[1], |buffer| Ptr(buffer.as_ptr()));
            kernel.pack(&Call { inputs: &[call.inputs[0], filter], ..call }, Ptr::at(to.raw()));
            Ok(())
        })?;
        Ok((epilogue, Some(packed)))
    }

    /// # Safety
    /// The node must be this step's, and `earlier` the steps before it. The addresses must be valid for the plan, and
    /// the scratch large enough for any of its steps.
    pub unsafe fn run(&mut self, node: &Node, earlier: &mut [Self], context: RunContext<'_>) -> Result<()> {
        // SAFETY: by the caller.
        let (epilogue, packed) = unsafe { self.prepare(node, earlier, context)? };
        let Some(kernel) = &mut self.kernel else {
            // SAFETY: by the caller.
            return unsafe { reference::run_node(context.plan, node, context.address) };
        };
        let call = self.layout.call(&self.operands, node, epilogue, context);
        let place = |value| Ptr::at((context.address)(value));
        // SAFETY: by the caller. A packed filter is held during the run.
        unsafe {
            let (filter, factors) = match (&self.filter, &packed) {
                (_, Some(packed)) => (Ptr(packed.as_ptr()), None),
                (Filter::InScratch, _) => {
                    kernel.pack(&call, context.scratch);
                    (context.scratch, None)
                }
                (Filter::Factored(Factored { filter, factors }), _) => {
                    let products =
                        std::slice::from_raw_parts_mut(context.scratch.0, context.plan.tensor(*filter).shape[0]);
                    products.fill(1.0);
                    for factor in factors.iter().map(|&factor| place(factor)) {
                        products.iter_mut().enumerate().for_each(|(at, product)| *product *= (factor + at).read());
                    }
                    (place(*filter), Some(context.scratch))
                }
                _ => return kernel.run(&call),
            };
            kernel.run(&Call { inputs: &[call.inputs[0], filter], factors, ..call })
        }
    }

    /// Runs the last of these steps, whose output is made on demand.
    unsafe fn make(steps: &mut [Self], context: RunContext<'_>) -> Result<HostBuffer> {
        let node = &context.plan.steps[steps.len() - 1].node;
        let output = HostBuffer::new(context.plan.tensor(node.outputs[0]).count())?;
        let address =
            |value| if value == node.outputs[0] { output.as_ptr() as Address } else { (context.address)(value) };
        let (earlier, last) = steps.split_at_mut(steps.len() - 1);
        // SAFETY: by the caller; the output has its planned size.
        unsafe { last[0].run(node, earlier, RunContext { address: &address, ..context })? };
        Ok(output)
    }
}
