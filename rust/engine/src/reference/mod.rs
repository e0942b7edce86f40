//! Every operation as plain loops: the oracle for the fast paths.
//!
//! It accepts any plan, so the passes can be checked here for a target whose hardware is absent. Each operand is first
//! copied into row-major order, and sums are taken in f64.

mod detection;
mod elementwise;
mod indexing;
mod products;
mod rounding;
mod sampling;
mod windows;

use std::sync::Arc;

use half::f16;

use crate::ir::{Binary, DType, Node, Op, Tensor, Unary, ValueId, fp16_overflow};
use crate::memory::try_zeros;
use crate::plan::{Plan, Stage, Target};
use crate::shape::{self, Shape};
use crate::{Address, Backend, Bindings, BufferHandle, Device, Precision, Program, Result, Session, error};

/// The backend that runs plain loops on the calling thread.
#[derive(Clone, Copy, Debug)]
pub struct Reference {
    pub target: Target,
}

impl Default for Reference {
    /// The oracle: nothing is fused.
    fn default() -> Self {
        Self { target: Target { takes_box_matching: true, ..Target::UNFUSED } }
    }
}

// SAFETY: it runs any plan, in host memory.
unsafe impl Backend for Reference {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "CPU: reference loops".to_owned()
    }

    fn target(&self) -> Target {
        self.target
    }

    fn open(&self, _: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(*self))
    }
}

// SAFETY: the program holds the plan that it was made from.
unsafe impl Session for Reference {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        Ok(Box::new(Interpreter { plan }))
    }
}

struct Interpreter {
    plan: Arc<Plan>,
}

// SAFETY: only `load` and `store` touch the buffers, within their tensors.
unsafe impl Program for Interpreter {
    unsafe fn run(&mut self, stage: Stage, bindings: &Bindings) -> Result<f32> {
        let plan = &self.plan;
        let mut loss = 0.0_f32;
        let loss_buffer = BufferHandle::from_host(&raw mut loss);
        let address = |value| bindings.locate(plan, value, loss_buffer).address();
        for index in adversarial_order(plan, stage) {
            // SAFETY: the caller vouches for the bindings, and `loss` outlives the loop.
            unsafe { run_node(plan, &plan.steps[index].node, &address)? };
        }
        Ok(loss)
    }
}

/// The steps in the order furthest from the plan's that streams and waits allow, so that a missing wait shows.
fn adversarial_order(plan: &Plan, stage: Stage) -> Vec<usize> {
    let mut streams: Vec<Vec<usize>> = Vec::new();
    for index in plan.stage(stage).rev() {
        let stream = plan.steps[index].stream;
        streams.resize(streams.len().max(stream + 1), Vec::new());
        streams[stream].push(index);
    }
    let mut done = vec![false; plan.steps.len()];
    std::iter::from_fn(|| {
        let heads = streams.iter().filter_map(|stream| stream.last().copied());
        let next = heads.filter(|&index| plan.steps[index].waits.iter().all(|&earlier| done[earlier])).max()?;
        done[next] = true;
        streams[plan.steps[next].stream].pop()
    })
    .collect()
}

/// A value in row-major order.
struct Array {
    shape: Shape,
    values: Vec<f32>,
}

impl Array {
    fn zeros(shape: &Shape) -> Result<Self> {
        Ok(Self { shape: shape.clone(), values: try_zeros(shape::count(shape))? })
    }
}

/// Runs one step of a plan on host memory. A fast backend may use it for operations that are not worth a kernel.
///
/// # Safety
/// `address` must give valid host memory of the planned size for each operand and output of the node.
pub unsafe fn run_node(plan: &Plan, node: &Node, address: &dyn Fn(ValueId) -> Address) -> Result<()> {
    let room = |value| Ok((value, try_zeros::<f32>(plan.tensor(value).count())?));
    let mut scratch = node.hidden().map(room).collect::<Result<Vec<_>>>()?;
    let hidden = Vec::from_iter(scratch.iter_mut().map(|(value, floats)| (*value, floats.as_mut_ptr() as Address)));
    let address = |value| hidden.iter().find(|(own, _)| *own == value).map_or_else(|| address(value), |&(_, at)| at);
    // SAFETY: a part's values are the node's, or hidden ones, which are dense.
    node.all_parts().iter().try_for_each(|part| unsafe { run_part(plan, part, &address) })
}

/// # Safety
/// As for [`run_node`].
unsafe fn run_part(plan: &Plan, node: &Node, address: &dyn Fn(ValueId) -> Address) -> Result<()> {
    // SAFETY: every value that is loaded is an operand of the node, or an output that it has stored.
    let operand = |value: ValueId| unsafe { load(plan.tensor(value), address(value)) };
    let mut inputs = node.inputs.iter().map(|&value| operand(value)).collect::<Result<Vec<_>>>()?;
    if let [_, filter] = &mut inputs[..]
        && plan.tensor(node.inputs[1]).dtype == DType::F32
    {
        rounding::round_filter(&node.op, plan.tensor(node.inputs[0]).dtype, filter);
    }
    let zeros = |&value: &ValueId| Array::zeros(&plan.tensor(value).shape);
    let mut outputs = node.outputs.iter().map(zeros).collect::<Result<Vec<_>>>()?;
    compute(node, &inputs, &mut outputs)?;

    if let Some(output) = outputs.first_mut() {
        if let Some(bias) = node.epilogue.bias.map(operand).transpose()? {
            let [_, channels, inner] = shape::around(&output.shape, 1);
            output.values.iter_mut().enumerate().for_each(|(i, value)| *value += bias.values[i / inner % channels]);
        }
        let combine = |output: &mut Array, function: Binary, other: Option<ValueId>| {
            let Some(other) = other.map(operand).transpose()? else { return Result::<()>::Ok(()) };
            for (value, other) in output.values.iter_mut().zip(other.values) {
                *value = function.apply(*value, other);
            }
            Ok(())
        };
        combine(output, Binary::Add, node.epilogue.addend)?;
        if node.epilogue.relu {
            output.values.iter_mut().for_each(|value| *value = Unary::Relu.apply(*value));
        }
        combine(output, Binary::Gate, node.epilogue.gate)?;
    }
    for (index, &value) in node.outputs.iter().enumerate() {
        if index == 1 && matches!(node.op, Op::Convolve(_)) {
            // The moments are of the image as it was stored.
            elementwise::moments(&operand(node.outputs[0])?, &mut outputs[1..]);
        }
        let array = &outputs[index];
        if plan.tensor(value).dtype == DType::F16 && !array.values.iter().all(|&own| f16::from_f32(own).is_finite()) {
            return Err(fp16_overflow(&node.layer));
        }
        // SAFETY: the value is an output of the node.
        unsafe { store(array, plan.tensor(value), address(value)) };
    }
    Ok(())
}

fn compute(node: &Node, inputs: &[Array], outputs: &mut [Array]) -> Result<()> {
    match &node.op {
        Op::Map(formula) => elementwise::map(formula, inputs, outputs),
        Op::Reduce { reduction, formula, domain } => {
            elementwise::reduce(*reduction, formula, domain, inputs, outputs)?;
        }
        Op::Moments => elementwise::moments(&inputs[0], outputs),
        Op::Softmax { axis } => elementwise::softmax(*axis, &inputs[0], &mut outputs[0]),
        Op::Random { stream } => elementwise::random(*stream, &inputs[0], &mut outputs[0]),
        Op::MatMul(product) => products::matmul(product, &inputs[0], &inputs[1], &mut outputs[0]),
        Op::Convolve(_) | Op::ConvolvePlanes(_) | Op::ConvolveInputGradient(_) | Op::ConvolveFilterGradient(_) => {
            products::convolve(&node.op, &inputs[0], &inputs[1], &mut outputs[0])?;
        }
        Op::Unfold(geometry) | Op::Repack(geometry) => products::unfold(geometry, &inputs[0], &mut outputs[0]),
        Op::Fold(geometry) | Op::RepackGradient(geometry) => products::fold(geometry, &inputs[0], &mut outputs[0]),
        Op::Pool(pooling) => windows::pool(pooling, inputs, outputs),
        Op::PoolGradient(pooling) => windows::pool_gradient(pooling, &inputs[0], inputs.get(1), &mut outputs[0]),
        Op::Lrn(lrn) => windows::lrn(lrn, &inputs[0], &mut outputs[0]),
        Op::LrnGradient(lrn) => windows::lrn_gradient(lrn, &inputs[0], &inputs[1], &mut outputs[0]),
        Op::LrnPool(lrn, pooling) => {
            let mut normalised = Array::zeros(&inputs[0].shape)?;
            windows::lrn(lrn, &inputs[0], &mut normalised);
            windows::pool(pooling, &[normalised], outputs);
        }
        Op::LrnPoolGradient(lrn, pooling) => {
            let mut spread = Array::zeros(&inputs[1].shape)?;
            windows::pool_gradient(pooling, &inputs[0], inputs.get(2), &mut spread);
            windows::lrn_gradient(lrn, &inputs[1], &spread, &mut outputs[0]);
        }
        Op::TopK { axis } => indexing::top_k(*axis, &inputs[0], outputs),
        Op::Copy { offsets } => indexing::copy(offsets, &inputs[0], &mut outputs[0]),
        Op::Concat { axis } => indexing::concat(*axis, inputs, &mut outputs[0]),
        Op::Gather => indexing::gather(&inputs[0], &inputs[1], &mut outputs[0]),
        Op::Scatter => indexing::scatter(&inputs[0], &inputs[1], &mut outputs[0]),
        Op::Permute { order } => sampling::permute(order, &inputs[0], &mut outputs[0]),
        Op::Resample(resampling) => sampling::resample(*resampling, &inputs[0], &mut outputs[0]),
        Op::Pick => sampling::pick(&inputs[0], &inputs[1], &mut outputs[0]),
        Op::Place { sums } => sampling::place(*sums, &inputs[0], &inputs[1], &mut outputs[0]),
        Op::PoolRegions(regions) => sampling::pool_regions(regions, &inputs[0], &inputs[1], outputs),
        Op::MatchBoxes(matching) => detection::match_boxes(*matching, inputs, outputs)?,
        Op::MarkGreatest => detection::mark_greatest(&inputs[0], &inputs[1], &mut outputs[0])?,
        Op::SuppressBoxes(selection) => detection::suppress_boxes(*selection, &inputs[0], &inputs[1], &mut outputs[0]),
        Op::CheckIndices(range) => range.check(&node.layer, &inputs[0].values)?,
        Op::Reshape | Op::Slice { .. } | Op::Join | Op::Fusion(_) => {
            return Err(error!(Internal, "{} was planned as a part of a step", node.op.name()));
        }
    }
    Ok(())
}

/// Calls `visit` with the row-major index and the coordinates of each element of a shape.
fn for_each_position(shape: &[usize], mut visit: impl FnMut(usize, &[usize])) {
    let mut position = vec![0; shape.len()];
    for index in 0..shape::count(shape) {
        visit(index, &position);
        for (coordinate, &size) in position.iter_mut().zip(shape).rev() {
            *coordinate += 1;
            if *coordinate < size {
                break;
            }
            *coordinate = 0;
        }
    }
}

fn offset(position: &[usize], strides: &[usize]) -> usize {
    position.iter().zip(strides).map(|(coordinate, stride)| coordinate * stride).sum()
}

/// # Safety
/// `address` must hold the tensor.
unsafe fn load(tensor: &Tensor, address: Address) -> Result<Array> {
    let (strides, mut values) = (tensor.strides(), try_zeros(tensor.count())?);
    for_each_position(&tensor.shape, |index, position| {
        let at = offset(position, &strides);
        // SAFETY: a position of the shape lies within the tensor.
        values[index] = unsafe {
            match tensor.dtype {
                DType::F32 => *(address as *const f32).add(at),
                DType::Bf16 => f32::from_bits(u32::from(*(address as *const u16).add(at)) << 16),
                DType::F16 => (*(address as *const f16).add(at)).to_f32(),
                DType::U8 => f32::from(*(address as *const u8).add(at)),
                DType::Quantized(codes) => codes.dequantize(*(address as *const u8).add(at)),
            }
        };
    });
    Ok(Array { shape: tensor.shape.clone(), values })
}

/// # Safety
/// `address` must have room for the tensor.
unsafe fn store(array: &Array, tensor: &Tensor, address: Address) {
    let strides = tensor.strides();
    for_each_position(&tensor.shape, |index, position| {
        let at = offset(position, &strides);
        // SAFETY: a position of the shape lies within the tensor.
        unsafe {
            match tensor.dtype {
                DType::F32 => *(address as *mut f32).add(at) = array.values[index],
                DType::Bf16 => *(address as *mut u16).add(at) = to_bf16(array.values[index]),
                DType::F16 => *(address as *mut f16).add(at) = f16::from_f32(array.values[index]),
                DType::U8 => *(address as *mut u8).add(at) = array.values[index] as u8,
                DType::Quantized(codes) => *(address as *mut u8).add(at) = codes.quantize(array.values[index]),
            }
        }
    });
}

/// Rounds to the nearest, and a tie to the even one.
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}
