//! A small net for each family of kernels.
//!
//! No verdict may hang on the seed, so rounding must never tip a comparison. ReLU, max pooling and top-k therefore see
//! the input itself, numbers that every precision computes exactly, or a few that lie far apart.

use ferrocaffe_engine::Result;
use ferrocaffe_proto::schema::NetParameter;
use ferrocaffe_proto::text;

/// An input called `index` holds whole numbers below this.
pub const INDEX_LIMIT: usize = 10;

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
    pub family: &'static str,
    pub mode: Mode,
    /// Each input's name, and its shape after the batch axis.
    inputs: &'static [(&'static str, &'static [usize])],
    /// Each layer's type, bottoms, tops and settings.
    layers: &'static [[&'static str; 4]],
}

impl Case {
    pub fn definition(&self, batch: usize) -> Result<NetParameter> {
        let mut net = match self.mode {
            Mode::Inference => "state { phase: TEST }\n",
            _ => "state { phase: TRAIN } force_backward: true\n",
        }
        .to_owned();
        for (name, shape) in self.inputs {
            let shape = format!("input_param {{ shape {{ dim: {:?} }} }}", [&[batch], *shape].concat());
            net += &format!("layer {{ name: '{name}' type: 'Input' top: '{name}' {shape} }}\n");
        }
        for (position, [kind, bottoms, tops, settings]) in self.layers.iter().enumerate() {
            let [bottoms, tops] = [bottoms, tops].map(|names| names.split(' ').collect::<Vec<_>>());
            net += &format!(
                "layer {{ name: '{kind} {position}' type: '{kind}' bottom: {bottoms:?} top: {tops:?} {settings} }}\n"
            );
        }
        Ok(text::parse(net.as_bytes(), self.family)?)
    }
}

macro_rules! convolution {
    ($bottom:literal, $top:literal, $settings:literal) => {
        ["Convolution", $bottom, $top, concat!("convolution_param { ", $settings, " }")]
    };
}

const SCALE: &str = "scale_param { bias_term: true }";

/// The slowest come first, so that the threads end together.
pub const CASES: &[Case] = &[
    Case {
        family: "formulas and sums over large images",
        mode: Mode::Training,
        inputs: &[("x", &[8, 32, 32])],
        layers: &[
            convolution!("x", "a", "num_output: 64 kernel_size: 1"),
            ["Scale", "a", "b", SCALE],
            ["Pooling", "b", "y", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }"],
        ],
    },
    Case {
        family: "convolution",
        mode: Mode::Training,
        inputs: &[("x", &[16, 10, 10])],
        layers: &[
            convolution!("x", "a", "num_output: 32 kernel_size: 3 pad: 1"),
            convolution!("a", "b", "num_output: 21 kernel_size: 1"),
            convolution!("b", "y", "num_output: 16 kernel_size: 3 stride: 2"),
        ],
    },
    Case {
        family: "convolution with ReLU and a sum",
        mode: Mode::Exact,
        inputs: &[("x", &[16, 8, 8])],
        layers: &[
            convolution!("x", "a", "num_output: 16 kernel_size: 3 pad: 1"),
            ["Eltwise", "a x", "b", ""],
            ["ReLU", "b", "b", ""],
            convolution!("b", "y", "num_output: 16 kernel_size: 1"),
        ],
    },
    Case {
        family: "a first layer",
        mode: Mode::Training,
        inputs: &[("x", &[3, 21, 21])],
        layers: &[
            convolution!("x", "a", "num_output: 16 kernel_size: 5 stride: 2"),
            ["LRN", "a", "b", "lrn_param { local_size: 5 alpha: 0.1 }"],
            ["Pooling", "b", "y", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"],
        ],
    },
    Case {
        family: "a first layer in inference",
        mode: Mode::Inference,
        inputs: &[("x", &[3, 37, 21])],
        layers: &[
            convolution!("x", "a", "num_output: 40 kernel_size: 3 stride: 2 pad: 1"),
            ["Pooling", "a", "y", "pooling_param { pool: AVE global_pooling: true }"],
        ],
    },
    Case {
        family: "grouped and transposed convolution",
        mode: Mode::Training,
        inputs: &[("x", &[16, 9, 9])],
        layers: &[
            convolution!("x", "a", "num_output: 16 kernel_size: 3 dilation: 2 group: 2"),
            ["Deconvolution", "a", "y", "convolution_param { num_output: 16 kernel_size: 2 stride: 2 }"],
        ],
    },
    Case {
        family: "convolution with batch normalisation",
        mode: Mode::Training,
        inputs: &[("x", &[16, 10, 10])],
        layers: &[
            convolution!("x", "a", "num_output: 32 kernel_size: 1 bias_term: false"),
            ["BatchNorm", "a", "a", ""],
            ["Scale", "a", "y", SCALE],
        ],
    },
    Case {
        family: "depthwise convolution",
        mode: Mode::Training,
        inputs: &[("x", &[32, 11, 11])],
        layers: &[
            convolution!("x", "a", "num_output: 32 group: 32 kernel_size: 3 pad: 1"),
            convolution!("a", "y", "num_output: 32 group: 32 kernel_size: 3 stride: 2"),
        ],
    },
    Case {
        family: "inference with folded statistics",
        mode: Mode::Inference,
        inputs: &[("x", &[16, 8, 8])],
        layers: &[
            convolution!("x", "y", "num_output: 16 kernel_size: 3 pad: 1"),
            ["BatchNorm", "y", "y", ""],
            ["Scale", "y", "y", SCALE],
        ],
    },
    Case {
        family: "matrix products",
        mode: Mode::Training,
        inputs: &[("x", &[16, 96])],
        layers: &[
            ["InnerProduct", "x", "a", "inner_product_param { num_output: 64 axis: 2 }"],
            ["InnerProduct", "a", "y", "inner_product_param { num_output: 33 axis: 2 transpose: true }"],
        ],
    },
    Case {
        family: "convolution over four axes",
        mode: Mode::Training,
        inputs: &[("x", &[3, 4, 3, 4, 3])],
        layers: &[convolution!("x", "y", "num_output: 16 kernel_size: 2")],
    },
    Case {
        family: "formulas",
        mode: Mode::Training,
        inputs: &[("x", &[16, 9, 9])],
        layers: &[
            ["Exp", "x", "a", ""],
            ["Power", "a", "b", "power_param { power: 0.7 shift: 0.5 }"],
            ["Log", "b", "c", ""],
            ["TanH", "c", "d", ""],
            ["ReLU", "x", "e", "relu_param { negative_slope: 0.25 }"],
            ["Eltwise", "d e", "y", "eltwise_param { operation: PROD }"],
        ],
    },
    Case {
        family: "batch normalisation",
        mode: Mode::Training,
        inputs: &[("x", &[16, 12, 12])],
        layers: &[["BatchNorm", "x", "y", ""]],
    },
    Case {
        family: "a long sum",
        mode: Mode::Training,
        inputs: &[("x", &[8192])],
        layers: &[["Reduction", "x", "y", "reduction_param { operation: SUMSQ }"]],
    },
    Case {
        family: "pooling",
        mode: Mode::Training,
        inputs: &[("x", &[8, 13, 12])],
        layers: &[
            ["Pooling", "x", "greatest", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }"],
            ["Pooling", "x", "nearby", "pooling_param { pool: MAX kernel_size: 3 pad: 1 }"],
            ["Pooling", "x", "mean", "pooling_param { pool: AVE kernel_size: 4 stride: 3 pad: 1 }"],
        ],
    },
    Case {
        family: "local response normalisation",
        mode: Mode::Training,
        inputs: &[("x", &[13, 7, 6])],
        layers: &[["LRN", "x", "y", "lrn_param { local_size: 7 alpha: 2 }"]],
    },
    Case {
        family: "local response normalisation with pooling",
        mode: Mode::Exact,
        inputs: &[("x", &[20, 9, 8])],
        layers: &[
            ["LRN", "x", "a", "lrn_param { local_size: 5 alpha: 0.5 }"],
            ["Pooling", "a", "y", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }"],
        ],
    },
    Case {
        family: "softmax and its loss",
        mode: Mode::Training,
        inputs: &[("x", &[INDEX_LIMIT, 40]), ("index", &[40])],
        layers: &[
            ["Softmax", "x", "y", "softmax_param { axis: 2 }"],
            // Labels that are computed are checked by a kernel.
            ["AbsVal", "index", "label", ""],
            ["SoftmaxWithLoss", "x label", "loss", "loss_param { normalization: NONE }"],
        ],
    },
    Case {
        family: "top-k",
        mode: Mode::Inference,
        inputs: &[("x", &[100, 6])],
        layers: &[["ArgMax", "x", "y", "argmax_param { axis: 1 top_k: 3 }"]],
    },
    Case {
        family: "copies",
        mode: Mode::Training,
        inputs: &[("x", &[6, 8, 7])],
        layers: &[
            ["Slice", "x", "a b", "slice_param { slice_point: 2 }"],
            ["Concat", "b a", "c", ""],
            ["Im2col", "c", "y", "convolution_param { kernel_size: 3 stride: 2 pad: 1 }"],
        ],
    },
    Case {
        family: "resampling and unpooling",
        mode: Mode::Training,
        inputs: &[("x", &[6, 6, 8])],
        layers: &[
            ["Interp", "x", "zoomed", "interp_param { zoom_factor: 4 }"],
            ["Pooling", "x", "a mask", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"],
            ["Upsample", "a mask", "unpooled", "upsample_param { scale: 2 }"],
        ],
    },
    Case {
        family: "pooling of regions",
        mode: Mode::Training,
        inputs: &[("x", &[30, INDEX_LIMIT, INDEX_LIMIT]), ("index", &[8, 5])],
        layers: &[
            // There must be an image for each index.
            ["Reshape", "x", "images", "reshape_param { shape { dim: [-1, 6, 0, 0] } }"],
            ["ROIPooling", "images index", "y", "roi_pooling_param { pooled_h: 2 pooled_w: 2 }"],
        ],
    },
    Case {
        family: "embedding",
        mode: Mode::Training,
        inputs: &[("index", &[24])],
        layers: &[["Embed", "index", "y", "embed_param { input_dim: 10 num_output: 20 }"]],
    },
    Case {
        family: "random numbers",
        mode: Mode::Training,
        inputs: &[("x", &[500])],
        layers: &[["Dropout", "x", "y", ""]],
    },
];
