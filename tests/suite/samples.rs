//! A small use of every layer type that computes something, for the gradient checker and the fuzzer.

use ferrocaffe_engine::random::Rng;
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN};

/// The values that suit a bottom.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    Any,
    Positive,
    /// Whole numbers below this. They have no gradient.
    Below(usize),
    /// 0 for the first of the time steps, and now and then for others.
    Indicators,
    /// Corners of boxes that overlap, which also serve as variances.
    Priors,
    /// The rows of AnnotatedData for two images and the classes 1 and 2.
    Objects,
}

use Values::{Any, Below, Indicators, Objects, Positive, Priors};

impl Values {
    pub fn draw(self, rng: &mut Rng, shape: &[usize]) -> Vec<f32> {
        let value = |index: usize| match self {
            Any => 3.0 * rng.uniform() - 1.5,
            Positive => 0.5 + rng.uniform(),
            Below(limit) => rng.below(limit) as f32,
            Indicators => f32::from(Some(&index) >= shape.get(1) && rng.below(4) > 0),
            Priors => 0.1 + 0.3 * rng.uniform() + if index % 4 < 2 { 0.0 } else { 0.5 },
            Objects => match index % 8 {
                0 => rng.below(2) as f32,
                1 => 1.0 + rng.below(2) as f32,
                field @ 3..7 => 0.4 * rng.uniform() + if field < 5 { 0.0 } else { 0.5 },
                _ => 0.0,
            },
        };
        (0..shape.iter().product()).map(value).collect()
    }
}

type Bottom = (&'static [usize], Values);

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub kind: &'static str,
    pub settings: &'static str,
    pub bottoms: &'static [Bottom],
    pub tops: usize,
}

const fn sample(kind: &'static str, bottoms: &'static [Bottom], settings: &'static str) -> Sample {
    Sample { kind, settings, bottoms, tops: 1 }
}

const IMAGE: Bottom = (&[2, 4, 5, 3], Any);
const POSITIVE_IMAGE: Bottom = (&[2, 4, 5, 3], Positive);
const PLACES: Bottom = (&[2, 2, 5, 3], Any);
const CLIPS: Bottom = (&[2, 2, 3, 4, 3], Any);
const SCORES: Bottom = (&[5, 4], Any);
const LABELS: Bottom = (&[5], Below(4));
const PIXEL_LABELS: Bottom = (&[2, 1, 5, 3], Below(4));
const SEQUENCE: Bottom = (&[4, 2, 3], Any);
const INDICATORS: Bottom = (&[4, 2], Indicators);
const STATIC_INPUT: Bottom = (&[2, 5], Any);
const OBJECTS: Bottom = (&[1, 1, 3, 8], Objects);
const BOXES: &[Bottom] = &[(&[2, 36], Any), (&[2, 27], Any), (&[1, 2, 36], Priors), OBJECTS];
const RECURRENT: &str = "recurrent_param { num_output: 3 }";
const WINDOW: &str = "convolution_param { num_output: 6 kernel_size: 2 stride: 2 pad: 1 dilation: 2 group: 2 axis: 1 }";
const VOLUME: &str = "convolution_param { num_output: 3 kernel_size: 2 kernel_size: 1 kernel_size: 2 }";

/// Samples whose gradients are those of their outputs.
pub const DIFFERENTIABLE: &[Sample] = &[
    sample("AbsVal", &[IMAGE], ""),
    sample("AutoCrop", &[IMAGE, (&[1, 1, 3, 2], Any)], "crop_param { offset: 1 }"),
    sample("Axpy", &[(&[2, 4, 1, 1], Any), IMAGE, IMAGE], ""),
    sample("BatchNorm", &[IMAGE], "batch_norm_param { eps: 0.001 }"),
    sample("BatchNorm", &[(&[6], Any)], ""),
    sample("BatchNorm", &[IMAGE], "batch_norm_param { use_global_stats: true }"),
    sample("BatchNorm", &[IMAGE], "batch_norm_param { scale_bias: true }"),
    sample("BatchNorm", &[IMAGE], "batch_norm_param { scale_bias: true use_global_stats: true }"),
    sample("BatchReindex", &[SCORES, (&[7], Below(5))], ""),
    sample("Bias", &[IMAGE], "bias_param { axis: 1 num_axes: 2 }"),
    sample("Bias", &[IMAGE, (&[5, 3], Any)], "bias_param { axis: -2 }"),
    sample("BN", &[IMAGE], "bn_param { bn_mode: INFERENCE }"),
    sample("BN", &[IMAGE], "bn_param { bn_mode: LEARN }"),
    sample("BN", &[IMAGE], "bn_param { frozen: true }"),
    sample("BN", &[SCORES], "bn_param { momentum: 0.5 eps: 0.01 }"),
    sample("BNLL", &[IMAGE], ""),
    // Its centres follow a rule that is no gradient.
    sample("CenterLoss", &[SCORES, LABELS], "param { lr_mult: 0 } center_loss_param { num_output: 4 }"),
    sample("ChannelNorm", &[IMAGE], ""),
    sample("Clip", &[IMAGE], "clip_param { min: -0.5 max: 1 }"),
    sample("Concat", &[IMAGE, (&[2, 1, 5, 3], Any), IMAGE], "concat_param { axis: 1 }"),
    sample("ContrastiveLoss", &[SCORES, SCORES, (&[5], Below(2))], "contrastive_loss_param { margin: 3 }"),
    sample(
        "ContrastiveLoss",
        &[SCORES, SCORES, (&[5], Below(2))],
        "contrastive_loss_param { margin: 7 legacy_version: true }",
    ),
    sample("Convolution", &[IMAGE], WINDOW),
    sample("Convolution", &[(&[2, 2, 3, 2, 4], Any)], VOLUME),
    sample(
        "Convolution3D",
        &[CLIPS],
        "convolution_param { num_output: 2 kernel_size: 2 kernel_depth: 3 temporal_pad: 1 }",
    ),
    sample("ConvolutionDepthwise", &[IMAGE], "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }"),
    sample(
        "Correlation",
        &[IMAGE, IMAGE],
        "correlation_param { pad: 2 kernel_size: 3 max_displacement: 1 stride_1: 2 }",
    ),
    sample("Crop", &[IMAGE, (&[1, 2, 3, 2], Any)], "crop_param { axis: 1 offset: 1 }"),
    sample("Deconvolution", &[IMAGE], WINDOW),
    sample("Deconvolution", &[(&[2, 2, 3, 2, 2], Any)], VOLUME),
    sample("DenseBlock", &[(&[1, 2, 3, 2], Any)], "phase: TEST denseblock_param { numTransition: 2 growthRate: 2 }"),
    sample("DepthwiseConvolution", &[IMAGE], "convolution_param { num_output: 8 kernel_size: 2 group: 4 }"),
    sample("Downsample", &[IMAGE], "downsample_param { top_height: 3 top_width: 2 }"),
    sample("Dropout", &[IMAGE], "dropout_param { dropout_ratio: 0.3 }"),
    sample("Dropout", &[IMAGE], "dropout_param { dropout_ratio: 0.3 scale_train: false }"),
    sample("Eltwise", &[IMAGE, IMAGE], "eltwise_param { coeff: 2 coeff: -0.5 }"),
    sample("Eltwise", &[IMAGE, IMAGE, IMAGE], "eltwise_param { operation: PROD }"),
    sample("Eltwise", &[IMAGE, IMAGE, IMAGE], "eltwise_param { operation: MAX }"),
    sample("ELU", &[IMAGE], "elu_param { alpha: 0.7 }"),
    sample("Embed", &[LABELS], "embed_param { input_dim: 4 num_output: 3 }"),
    sample("EuclideanLoss", &[SCORES, (&[5, 2, 2], Any)], ""),
    sample("Exp", &[IMAGE], "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    sample("ExpMax", &[IMAGE], ""),
    sample("Filter", &[(&[8, 3], Any), (&[8, 1], Below(2))], ""),
    sample("Flatten", &[IMAGE], "flatten_param { axis: 1 end_axis: 2 }"),
    sample("Flip", &[IMAGE], "flip_param { flip_height: true }"),
    sample("FlowWarp", &[IMAGE, PLACES], ""),
    sample("Grid", &[IMAGE], ""),
    sample("HingeLoss", &[SCORES, LABELS], ""),
    sample("HingeLoss", &[SCORES, LABELS], "hinge_loss_param { norm: L2 }"),
    sample("Im2col", &[IMAGE], "convolution_param { kernel_size: 2 stride: 2 pad: 1 dilation: 1 }"),
    sample("InfogainLoss", &[SCORES, LABELS, (&[4, 4], Below(3))], ""),
    sample("InfogainLoss", &[IMAGE, PIXEL_LABELS, (&[4, 4], Below(3))], "loss_param { ignore_label: 1 }"),
    sample("InnerProduct", &[IMAGE], "inner_product_param { num_output: 3 axis: 2 }"),
    sample("InnerProduct", &[SCORES], "inner_product_param { num_output: 3 transpose: true }"),
    sample("InnerProduct", &[SCORES], "inner_product_param { num_output: 3 transpose: true normalize: true }"),
    sample("Interp", &[IMAGE], "interp_param { height: 7 width: 2 }"),
    sample(
        "Interp",
        &[(&[1, 2, 8, 6], Any)],
        "interp_param { zoom_factor: 3 shrink_factor: 2 pad_beg: -1 pad_end: -2 }",
    ),
    sample("Interp", &[(&[2, 3, 1, 4], Any), (&[1, 1, 3, 1], Below(2))], ""),
    sample("LabelSpecificAdd", &[SCORES, LABELS], "label_specific_add_param { bias: -0.3 }"),
    sample("Log", &[POSITIVE_IMAGE], "log_param { base: 3 scale: 2 shift: 0.5 }"),
    sample("LRN", &[IMAGE], "lrn_param { local_size: 3 alpha: 2 k: 2 }"),
    sample("LRN", &[IMAGE], "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
    sample("Lstm", &[SEQUENCE], "lstm_param { num_output: 2 }"),
    sample("LSTM", &[SEQUENCE, INDICATORS], RECURRENT),
    sample("LSTM", &[SEQUENCE, INDICATORS, STATIC_INPUT], RECURRENT),
    Sample { tops: 2, ..sample("LSTMUnit", &[(&[1, 4, 2], Any), (&[1, 4, 8], Any), (&[1, 4], Below(2))], "") },
    sample("MarginInnerProduct", &[SCORES, LABELS], "margin_inner_product_param { num_output: 4 type: QUADRUPLE }"),
    sample(
        "MultiBoxLoss",
        BOXES,
        "multibox_loss_param { num_classes: 3 code_type: CENTER_SIZE overlap_threshold: 0.6 neg_overlap: 0.6 }",
    ),
    sample(
        "MultiBoxLoss",
        BOXES,
        "multibox_loss_param { num_classes: 3 conf_loss_type: LOGISTIC mining_type: HARD_EXAMPLE sample_size: 4 }",
    ),
    sample("MultinomialLogisticLoss", &[(&[5, 4], Positive), LABELS], ""),
    sample(
        "MultiStageMeanfield",
        &[(&[1, 2, 3, 4], Any), (&[1, 2, 3, 4], Any), (&[1, 3, 3, 4], Below(9))],
        "multi_stage_meanfield_param { num_iterations: 2 theta_alpha: 3 theta_beta: 4 theta_gamma: 2 }",
    ),
    sample("MVN", &[IMAGE], ""),
    sample("MVN", &[IMAGE], "mvn_param { across_channels: true normalize_variance: false }"),
    sample("NegSquare", &[IMAGE], ""),
    sample("Normalize", &[IMAGE], "normalize_param { normalize_type: 'L1' }"),
    sample("Normalize", &[SCORES], "normalize_param { normalize_type: 'L2' }"),
    sample("Normalize", &[IMAGE], "norm_param { across_spatial: false channel_shared: false eps: 0.01 }"),
    sample("NormalizeBBox", &[IMAGE], ""),
    sample("Parameter", &[], "parameter_param { shape { dim: 2 dim: 3 } }"),
    sample("Permute", &[IMAGE], "permute_param { order: 0 order: 2 order: 3 order: 1 }"),
    sample("Permute", &[(&[2, 3, 2, 4, 2], Any)], "permute_param { order: 3 order: 1 }"),
    sample("Pooling", &[IMAGE], "pooling_param { kernel_size: 3 stride: 2 pad: 1 }"),
    sample("Pooling", &[IMAGE], "pooling_param { pool: AVE kernel_size: 2 stride: 2 pad: 1 round_mode: FLOOR }"),
    sample("Pooling", &[POSITIVE_IMAGE], "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 1 }"),
    sample("Pooling3D", &[CLIPS], "pooling_param { kernel_size: 2 stride: 2 kernel_depth: 2 temporal_stride: 1 }"),
    sample(
        "Pooling3D",
        &[CLIPS],
        "pooling_param { pool: AVE kernel_size: 2 pad: 1 kernel_depth: 2 temporal_stride: 2 }",
    ),
    sample("Power", &[POSITIVE_IMAGE], "power_param { power: 0.7 scale: 2 shift: 1 }"),
    sample("Power", &[IMAGE], "power_param { power: 2 scale: -1 }"),
    sample("PReLU", &[IMAGE], ""),
    sample("PReLU", &[SCORES], "prelu_param { channel_shared: true }"),
    sample(
        "PSROIPooling",
        &[(&[2, 8, 5, 3], Any), (&[9, 5], Below(2))],
        "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 2 }",
    ),
    sample("Reduction", &[IMAGE], "reduction_param { operation: MEAN axis: 2 coeff: 3 }"),
    sample("Reduction", &[IMAGE], "reduction_param { operation: ASUM axis: -1 }"),
    sample("Reduction", &[SCORES], "reduction_param { operation: SUMSQ }"),
    sample("ReLU", &[IMAGE], "relu_param { negative_slope: 0.1 }"),
    sample("ReLU6", &[IMAGE], "relu6_param { negative_slope: 0.1 }"),
    sample("Reorg", &[(&[2, 4, 4, 2], Any)], "reorg_param { stride: 2 }"),
    sample("Resample", &[IMAGE], "resample_param { height: 7 width: 2 type: CUBIC }"),
    sample("Resample", &[IMAGE], "resample_param { factor: 2 type: NEAREST }"),
    sample("Reshape", &[IMAGE], "reshape_param { shape { dim: 0 dim: -1 dim: 1 } axis: 1 num_axes: 2 }"),
    sample("Reverse", &[SEQUENCE], "reverse_param { axis: 1 }"),
    sample("RNN", &[SEQUENCE, INDICATORS], RECURRENT),
    sample("RNN", &[SEQUENCE, INDICATORS, STATIC_INPUT], RECURRENT),
    sample(
        "ROIPooling",
        &[IMAGE, (&[9, 5], Below(2))],
        "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 3 }",
    ),
    sample("Scale", &[IMAGE], "scale_param { axis: 1 num_axes: 1 bias_term: true }"),
    sample("Scale", &[IMAGE, (&[2, 4], Any)], "scale_param { axis: 0 bias_term: true }"),
    sample("ShuffleChannel", &[(&[2, 6, 2, 3], Any)], "shuffle_channel_param { group: 3 }"),
    sample("ShuffleChannel", &[(&[2, 6, 5], Any)], "shuffle_channel_param { group: 2 }"),
    sample("Sigmoid", &[IMAGE], ""),
    sample(
        "SigmoidCrossEntropyLoss",
        &[SCORES, (&[5, 4], Below(3))],
        "loss_param { ignore_label: 2 normalization: VALID }",
    ),
    Sample { tops: 0, ..sample("Silence", &[SCORES], "") },
    Sample { tops: 3, ..sample("Slice", &[IMAGE], "slice_param { axis: 2 slice_point: 1 slice_point: 3 }") },
    sample("SmoothL1Loss", &[SCORES, SCORES], "smooth_l1_loss_param { sigma: 2 }"),
    sample("SmoothL1Loss", &[SCORES, SCORES, (&[5, 4], Below(3)), (&[5, 4], Below(3))], ""),
    sample("Softmax", &[IMAGE], "softmax_param { axis: 1 }"),
    sample("SoftmaxWithLoss", &[IMAGE, PIXEL_LABELS], "loss_param { ignore_label: 1 } softmax_param { axis: 1 }"),
    sample(
        "SoftmaxWithLoss",
        &[SCORES, LABELS],
        "loss_param { weight_by_label_freqs: true class_weighting: [1, 2, 0.5, 3] }",
    ),
    Sample { tops: 3, ..sample("Split", &[SCORES], "") },
    sample("SPP", &[IMAGE], "spp_param { pyramid_height: 2 }"),
    sample("SPP", &[IMAGE], "spp_param { pyramid_height: 2 pool: AVE }"),
    sample("Swish", &[IMAGE], "swish_param { beta: 1.5 }"),
    sample("TanH", &[IMAGE], ""),
    sample("Threshold", &[IMAGE], "threshold_param { threshold: 0.2 }"),
    sample("Tile", &[IMAGE], "tile_param { axis: 2 tiles: 3 }"),
    sample("Tile", &[(&[2, 1, 3, 2], Any)], "tile_param { tiles: 3 }"),
    sample("Transpose", &[SEQUENCE], "transpose_param { dim: 2 dim: 0 dim: 1 }"),
    sample("Upsample", &[IMAGE], "upsample_param { scale_h: 2 scale_w: 3 }"),
    sample(
        "Upsample",
        &[(&[2, 4, 1, 1], Any), (&[2, 4, 1, 1], Below(6))],
        "upsample_param { upsample_h: 2 upsample_w: 3 }",
    ),
    sample("Warp", &[IMAGE, PLACES], ""),
];

/// The rest, but for the layers that read and write files.
pub const OTHERS: &[Sample] = &[
    Sample { tops: 2, ..sample("Accuracy", &[SCORES, LABELS], "accuracy_param { top_k: 2 axis: 1 }") },
    sample("ArgMax", &[IMAGE], "argmax_param { top_k: 2 out_max_val: true }"),
    sample("ArgMax", &[IMAGE], "argmax_param { top_k: 2 axis: 1 }"),
    sample(
        "DetectionOutput",
        &[(&[2, 20], Any), (&[2, 15], Any), (&[1, 2, 20], Positive)],
        "detection_output_param { num_classes: 3 keep_top_k: 4 code_type: CENTER_SIZE nms_param { top_k: 3 eta: 0.9 } }",
    ),
    sample(
        "PriorBox",
        &[IMAGE, IMAGE],
        "prior_box_param { min_size: 2 max_size: 3 aspect_ratio: 2 step: 2 variance: 0.1 }",
    ),
    sample("DetectionEvaluate", &[(&[1, 1, 4, 7], Below(2)), OBJECTS], "detection_evaluate_param { num_classes: 3 }"),
    sample("CTCGreedyDecoder", &[SEQUENCE], "ctc_decoder_param { blank_index: 1 }"),
    sample(
        "DetectionOutput",
        &[(&[2, 60], Any), (&[2, 15], Any), (&[1, 2, 20], Positive), (&[2, 10], Any), (&[2, 20], Any)],
        "detection_output_param { num_classes: 3 code_type: CENTER_SIZE use_polygon: true objectness_score: 0.5 }",
    ),
    Sample {
        tops: 2,
        ..sample(
            "Proposal",
            &[IMAGE, (&[2, 8, 5, 3], Any), (&[2, 3], Positive)],
            "proposal_param { ratio: 1 scale: 2 scale: 3 base_size: 4 feat_stride: 4 min_size: 0 post_nms_topn: 6 }",
        )
    },
    sample(
        "Yolov3DetectionOutput",
        &[(&[2, 7, 3, 4], Any)],
        "yolov3_detection_output_param { num_classes: 2 num_box: 1 mask_group_num: 1 mask: 0 biases: 9 biases: 5 anchors_scale: 8 }",
    ),
    sample("DummyData", &[], "dummy_data_param { shape { dim: 2 dim: 3 } data_filler { type: 'gaussian' sparse: 1 } }"),
    sample("Input", &[], "input_param { shape { dim: 2 dim: 3 } }"),
    Sample {
        tops: 2,
        ..sample("MemoryData", &[], "memory_data_param { batch_size: 2 channels: 1 height: 3 width: 3 }")
    },
    Sample { tops: 2, ..sample("Pooling", &[IMAGE], "pooling_param { kernel_h: 2 kernel_w: 3 pad_h: 1 pad_w: 0 }") },
    Sample {
        tops: 3,
        ..sample(
            "LSTM",
            &[SEQUENCE, INDICATORS, (&[1, 2, 3], Any), (&[1, 2, 3], Any)],
            "recurrent_param { num_output: 3 expose_hidden: true }",
        )
    },
];

impl Sample {
    pub fn top_names(&self, in_place: bool) -> Vec<String> {
        (0..self.tops).map(|top| if in_place && top == 0 { "x0".to_owned() } else { format!("y{top}") }).collect()
    }

    /// A training net of the layer on inputs called `x0`, `x1` and so on.
    pub fn definition(&self, in_place: bool) -> String {
        let names: Vec<String> = (0..self.bottoms.len()).map(|bottom| format!("x{bottom}")).collect();
        let inputs: String =
            names.iter().zip(self.bottoms).map(|(name, (shape, _))| nets::input(name, shape)).collect();
        let layer =
            nets::layer("subject", self.kind, &names.join(" "), &self.top_names(in_place).join(" "), self.settings);
        [TRAIN, FORCE_BACKWARD, &inputs, &layer].concat()
    }
}
