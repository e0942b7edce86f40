//! A convolution as a cuDNN operation graph, the engines that can run it, and their execution.

use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::{
    cudnnBackendBehaviorNote_t as Behaviour, cudnnBackendHeurMode_t as Heuristic, cudnnBackendNumericalNote_t as Note,
    cudnnConvolutionMode_t, cudnnDataType_t, cudnnPointwiseMode_t as Pointwise,
};
use ferrocaffe_engine::ir::{Axis, Convolution, DType, Layout, Node, Op, Tensor};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Precision, Result, Shape, error, shape};

use super::{Attribute, Descriptor, Handle, Library, Setting, Type};

/// How many of its suggestions a heuristic is asked for.
const SUGGESTIONS: usize = 48;

const FLOAT: Setting<'static> = Setting::Member(Type::CUDNN_TYPE_DATA_TYPE, cudnnDataType_t::CUDNN_DATA_FLOAT as u32);

const HALF: Setting<'static> = Setting::Member(Type::CUDNN_TYPE_DATA_TYPE, cudnnDataType_t::CUDNN_DATA_HALF as u32);

const BFLOAT16: Setting<'static> =
    Setting::Member(Type::CUDNN_TYPE_DATA_TYPE, cudnnDataType_t::CUDNN_DATA_BFLOAT16 as u32);

/// The tensors of a graph that are in memory. Their numbers are their ids.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    First = 1,
    Second,
    Result,
    Bias,
    Addend,
}

const FIRST_VIRTUAL_ID: i64 = 100;

struct GraphBuilder {
    library: &'static Library,
    layout: Layout,
    /// Of the tensors in memory.
    dtype: DType,
    /// The images in memory have so many times the channels that the graph sees.
    groups_apart: usize,
    /// By role, the gap of a tensor that is a view.
    gaps: [usize; 5],
    operations: Vec<Arc<Descriptor>>,
}

impl GraphBuilder {
    /// A tensor in memory, or with no role one that passes between fused operations.
    fn tensor(&self, shape: &Shape, role: Option<Role>, is_image: bool) -> Result<Arc<Descriptor>> {
        let mut whole = shape.clone();
        whole[1] *= if is_image && role.is_some() { self.groups_apart } else { 1 };
        whole[1] += role.map_or(0, |role| self.gaps[role as usize - 1]);
        let signed = |values: &[usize]| values.iter().map(|&value| value as i64).collect::<Vec<_>>();
        // The layout is stated even where both coincide: cuDNN picks its engines by the strides.
        let strides = Tensor { layout: self.layout, ..Tensor::row_major(whole) }.strides();
        let id = role.map_or(FIRST_VIRTUAL_ID + self.operations.len() as i64, |role| role as i64);
        let data_type = match role.map(|_| self.dtype) {
            Some(DType::Bf16) => BFLOAT16,
            Some(DType::F16) => HALF,
            _ => FLOAT,
        };
        let settings = [
            (CUDNN_ATTR_TENSOR_DATA_TYPE, data_type),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Setting::Integers(&signed(shape))),
            (CUDNN_ATTR_TENSOR_STRIDES, Setting::Integers(&signed(&strides))),
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Setting::Integers(&[id])),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Setting::Integers(&[16])),
            (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Setting::Flag(role.is_none())),
        ];
        Descriptor::new(self.library, CUDNN_BACKEND_TENSOR_DESCRIPTOR, &settings)
    }

    fn window(&self, geometry: &Convolution) -> Result<Arc<Descriptor>> {
        let each = |field: fn(&Axis) -> usize| geometry.axes.iter().map(|axis| field(axis) as i64).collect::<Vec<_>>();
        let mode = cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION as u32;
        let settings = [
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, FLOAT),
            (CUDNN_ATTR_CONVOLUTION_CONV_MODE, Setting::Member(Type::CUDNN_TYPE_CONVOLUTION_MODE, mode)),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Setting::Integers(&[geometry.axes.len() as i64])),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Setting::Integers(&each(|axis| axis.pad))),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Setting::Integers(&each(|axis| axis.pad))),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, Setting::Integers(&each(|axis| axis.dilation))),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Setting::Integers(&each(|axis| axis.stride))),
        ];
        Descriptor::new(self.library, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, &settings)
    }

    /// Adds a convolution or one of its gradients. Returns its result and that shape.
    fn convolution(
        &mut self,
        op: &Op,
        geometry: &Convolution,
        result: Option<Role>,
    ) -> Result<(Arc<Descriptor>, Shape)> {
        let image = (geometry.input_shape(), true);
        let filter = (geometry.filter_shape(), false);
        let features = (geometry.output_shape(), true);
        let (kind, [window, alpha, beta], tensors) = match op {
            Op::Convolve(_) => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                ],
                [
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, image),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, filter),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, features),
                ],
            ),
            Op::ConvolveInputGradient(_) => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                ],
                [
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, features),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, filter),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, image),
                ],
            ),
            _ => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                ],
                [
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, image),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, features),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, filter),
                ],
            ),
        };
        let [(first, first_form), (second, second_form), (output, (shape, is_image))] = tensors;
        let operand = |(shape, is_image), role| self.tensor(&shape, Some(role), is_image);
        let result = self.tensor(&shape, result, is_image)?;
        let settings: [(Attribute, _); _] = [
            (window, Setting::Children(&[&self.window(geometry)?])),
            (first, Setting::Children(&[&operand(first_form, Role::First)?])),
            (second, Setting::Children(&[&operand(second_form, Role::Second)?])),
            (output, Setting::Children(&[&result])),
            (alpha, Setting::Float(1.0)),
            (beta, Setting::Float(0.0)),
        ];
        self.operations.push(Descriptor::new(self.library, kind, &settings)?);
        Ok((result, shape))
    }

    /// Adds a sum with `other`, or with none a ReLU.
    fn pointwise(
        &mut self,
        input: &Arc<Descriptor>,
        other: Option<&Arc<Descriptor>>,
        result: &Arc<Descriptor>,
    ) -> Result<()> {
        let mode = if other.is_some() { Pointwise::CUDNN_POINTWISE_ADD } else { Pointwise::CUDNN_POINTWISE_RELU_FWD };
        let function = [
            (CUDNN_ATTR_POINTWISE_MODE, Setting::Member(Type::CUDNN_TYPE_POINTWISE_MODE, mode as u32)),
            (CUDNN_ATTR_POINTWISE_MATH_PREC, FLOAT),
        ];
        let function = Descriptor::new(self.library, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &function)?;
        let (function, input, result) = ([&function], [input], [result]);
        let mut settings = vec![
            (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, Setting::Children(&function)),
            (CUDNN_ATTR_OPERATION_POINTWISE_XDESC, Setting::Children(&input)),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, Setting::Children(&result)),
        ];
        settings.extend(
            other.is_some().then_some((CUDNN_ATTR_OPERATION_POINTWISE_BDESC, Setting::Children(other.as_slice()))),
        );
        self.operations.push(Descriptor::new(self.library, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, &settings)?);
        Ok(())
    }
}

/// The engines that cuDNN suggests for a graph, the most promising first.
#[derive(Default)]
pub(crate) struct Engines(Vec<Arc<Descriptor>>);

impl Engines {
    /// For a convolution or a gradient of one, with an epilogue that has no gate. With `one_group` the graph is that
    /// of a single group, whose channels lie among the others'.
    pub fn find(
        handle: &Handle,
        plan: &Plan,
        node: &Node,
        one_group: bool,
        precision: Precision,
        is_repeatable: bool,
    ) -> Result<Self> {
        let Node { op, inputs, epilogue, outputs, .. } = node;
        let dtype = plan.tensor(outputs[0]).dtype;
        let tensors = [Some(inputs[0]), Some(inputs[1]), Some(outputs[0]), epilogue.bias, epilogue.addend];
        let gaps = tensors.map(|value| value.map_or(0, |value| plan.tensor(value).gap));
        let geometry = op.convolution().ok_or_else(|| error!(Internal, "{} is not a convolution", op.name()))?;
        let layout = if geometry.axes.len() == 2 { Layout::ChannelsLast } else { Layout::RowMajor };
        let groups_apart = if one_group { geometry.groups } else { 1 };
        let [channels, filters, groups] =
            [geometry.channels, geometry.filters, geometry.groups].map(|count| count / groups_apart);
        let geometry = &Convolution { channels, filters, groups, ..geometry.clone() };
        let mut builder =
            GraphBuilder { library: handle.library, layout, dtype, groups_apart, gaps, operations: Vec::new() };
        // The precompiled engines know this order: the addend, the bias, the activation.
        let sums = [epilogue.addend.map(|_| Role::Addend), epilogue.bias.map(|_| Role::Bias)];
        let stages: Vec<Option<Role>> =
            sums.into_iter().flatten().map(Some).chain(epilogue.relu.then_some(None)).collect();
        let (mut value, shape) = builder.convolution(op, geometry, stages.is_empty().then_some(Role::Result))?;
        let channels = shape::per_channel(&shape);
        for (index, &role) in stages.iter().enumerate() {
            let operand = |role| match role {
                Role::Bias => builder.tensor(&channels, Some(role), false),
                _ => builder.tensor(&shape, Some(role), true),
            };
            let other = role.map(operand);
            let result = builder.tensor(&shape, (index + 1 == stages.len()).then_some(Role::Result), true)?;
            builder.pointwise(&value, other.transpose()?.as_ref(), &result)?;
            value = result;
        }
        let settings = [
            (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Setting::Handle(handle)),
            (CUDNN_ATTR_OPERATIONGRAPH_OPS, Setting::Children(&builder.operations.iter().collect::<Vec<_>>())),
        ];
        let graph = Descriptor::new(handle.library, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &settings)?;
        let heuristics = [Heuristic::CUDNN_HEUR_MODE_A, Heuristic::CUDNN_HEUR_MODE_FALLBACK];
        let suggested = heuristics.into_iter().flat_map(|mode| suggestions(&graph, mode).unwrap_or_default());
        Ok(Self(
            suggested
                .filter(|configuration| is_suitable(configuration, precision, is_repeatable).unwrap_or(false))
                .collect(),
        ))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// An engine may still turn out not to support the graph.
    pub fn build(&self, handle: &Handle, index: usize) -> Result<ExecutionPlan> {
        let configuration = self.0.get(index).ok_or_else(|| error!(Device, "cuDNN has no engine {index} here"))?;
        let settings = [
            (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Setting::Handle(handle)),
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Setting::Children(&[configuration])),
        ];
        let plan = Descriptor::new(handle.library, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &settings)?;
        let mut bytes = [0_i64];
        // SAFETY: the attribute is a 64-bit integer.
        unsafe { plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, Type::CUDNN_TYPE_INT64, &mut bytes)? };
        Ok(ExecutionPlan { plan, workspace_bytes: bytes[0] as usize })
    }
}

fn suggestions(graph: &Arc<Descriptor>, mode: Heuristic) -> Result<Vec<Arc<Descriptor>>> {
    let settings = [
        (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Setting::Children(&[graph])),
        (CUDNN_ATTR_ENGINEHEUR_MODE, Setting::Member(Type::CUDNN_TYPE_HEUR_MODE, mode as u32)),
    ];
    let heuristic = Descriptor::new(graph.library, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &settings)?;
    heuristic.get_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, SUGGESTIONS)
}

/// Whether an engine keeps the precision, and needs no compiler: a new shape must not wait for one.
fn is_suitable(configuration: &Arc<Descriptor>, precision: Precision, is_repeatable: bool) -> Result<bool> {
    let engines = configuration.get_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let Some(engine) = engines.first() else { return Ok(false) };
    let notes = |name, of| {
        let mut notes = [0_u32; 32];
        // SAFETY: the attribute is a list of enum members.
        unsafe { engine.get(name, of, &mut notes) }.map(|count| notes[..count].to_vec())
    };
    let mut refused =
        vec![Note::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, Note::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION];
    if precision == Precision::Fp32 {
        refused.extend([Note::CUDNN_NUMERICAL_NOTE_TENSOR_CORE, Note::CUDNN_NUMERICAL_NOTE_FFT]);
    }
    // Winograd's transforms lose digits that direct sums keep, but fewer than TF32 does.
    if is_repeatable {
        refused.extend([Note::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, Note::CUDNN_NUMERICAL_NOTE_WINOGRAD]);
    }
    let numerical = notes(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, Type::CUDNN_TYPE_NUMERICAL_NOTE)?;
    let behaviour = notes(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, Type::CUDNN_TYPE_BEHAVIOR_NOTE)?;
    Ok(!refused.iter().any(|&note| numerical.contains(&(note as u32)))
        && !behaviour.contains(&(Behaviour::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32)))
}

pub(crate) struct ExecutionPlan {
    plan: Arc<Descriptor>,
    pub workspace_bytes: usize,
}

impl ExecutionPlan {
    /// Enqueues it on the handle's stream.
    ///
    /// # Safety
    /// Each tensor of the graph, and the workspace, must be valid at its address until the work has finished.
    pub unsafe fn execute(&self, handle: &Handle, tensors: &[(Role, Address)], workspace: Address) -> Result<()> {
        let (ids, addresses): (Vec<i64>, Vec<Address>) = tensors.iter().map(|&(role, at)| (role as i64, at)).unzip();
        let settings = [
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Setting::Integers(&ids)),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Setting::Pointers(&addresses)),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Setting::Pointers(&[workspace])),
        ];
        let library = handle.library;
        let pack = Descriptor::new(library, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &settings)?;
        // SAFETY: the caller vouches for the memory, and the descriptors are alive.
        library.check(
            unsafe { (library.functions.cudnnBackendExecute)(handle.raw, self.plan.raw, pack.raw) },
            "run a convolution",
        )
    }
}
