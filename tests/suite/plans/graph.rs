//! Random nets with losses.

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, Shape};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, layer, pick};
use ferrocaffe_tests::{Executor, Outcome};

pub const CLASSES: usize = 3;
const FILLERS: &str = "weight_filler { type: 'xavier' } bias_filler { type: 'uniform' min: -0.3 max: 0.3 }";

#[derive(Clone, Copy, Debug)]
pub struct Style {
    /// Large enough for vector and multi-block kernels.
    pub large: bool,
    /// Without kinks, at which rounding could change a gradient.
    pub smooth: bool,
}

/// A net on the inputs `data` and `label`.
pub struct Graph {
    header: String,
    layers: String,
    /// Shapes of `data` that the net takes; it is built with the first.
    pub shapes: Vec<Shape>,
}

struct Grower {
    rng: Rng,
    style: Style,
    graph: Graph,
    images: Vec<String>,
    added: usize,
}

impl Graph {
    pub fn random(seed: u64, style: Style) -> Outcome<Self> {
        let mut rng = Rng::new(seed);
        let (batch, size) = if style.large { (3..6, 13..24) } else { (1..4, 3..10) };
        let [batch, height, width] = [batch, size.clone(), size].map(|range| range.start + rng.below(range.len()));
        let header =
            [pick(&mut rng, &[TRAIN, TRAIN, "state { phase: TEST }\n"]), pick(&mut rng, &["", FORCE_BACKWARD])]
                .concat();
        let graph = Self { header, layers: String::new(), shapes: Vec::new() };
        let mut grower = Grower { rng, style, graph, images: vec!["data".to_owned()], added: 0 };
        let channels = grower.channels();
        grower.graph.shapes.push(vec![batch, channels, height, width]);
        while grower.added < if style.large { 6 } else { 9 } {
            grower.grow()?;
        }
        grower.add_losses()?;

        let mut graph = grower.graph;
        let param_shapes = |net: Net| net.params().iter().map(|param| param.blob.shape()).collect::<Vec<_>>();
        let needed = param_shapes(graph.build()?);
        for shape in
            [vec![batch + 1, channels, height, width], vec![batch.div_ceil(2), channels, height + 2, width + 1]]
        {
            if nets::net(&graph.definition(&shape), Executor::Reference).is_ok_and(|net| param_shapes(net) == needed) {
                graph.shapes.push(shape);
            }
        }
        Ok(graph)
    }

    pub fn definition(&self, shape: &[usize]) -> String {
        [self.header.as_str(), &nets::input("data", shape), &nets::input("label", &shape[..1]), &self.layers].concat()
    }

    fn build(&self) -> ferrocaffe_engine::Result<Net> {
        nets::net(&self.definition(&self.shapes[0]), Executor::Reference)
    }
}

impl Grower {
    fn channels(&mut self) -> usize {
        pick(&mut self.rng, if self.style.large { &[3, 16, 24, 32, 37, 64] } else { &[1, 2, 3, 4, 5, 8] })
    }

    /// Adds a random layer or block, unless it does not fit.
    fn grow(&mut self) -> Outcome {
        let net = self.graph.build()?;
        let latest = self.images[self.images.len() - 1].clone();
        let from = if self.rng.below(4) == 0 { pick(&mut self.rng, &self.images) } else { latest };
        let (name, length) = (format!("b{}", self.added), self.graph.layers.len());
        let channels = nets::blob(&net, &from)?.shape()[1];
        let (text, in_place) = self.block(&name, &from, channels);
        self.graph.layers += &text;
        let most = if self.style.large { 200_000 } else { 3000 };
        let is_fit = |net: Net| net.blobs().iter().all(|named| (1..most).contains(&named.blob.count()));
        if text.is_empty() || !self.graph.build().is_ok_and(is_fit) {
            self.graph.layers.truncate(length);
            return Ok(());
        }
        self.images.extend((!in_place).then_some(name));
        self.added += 1;
        Ok(())
    }

    /// Layers from one image to another called `name`, and whether they work in place instead.
    fn block(&mut self, name: &str, from: &str, channels: usize) -> (String, bool) {
        let other = pick(&mut self.rng, &self.images);
        let in_place = from != "data" && self.rng.below(2) == 0;
        let top = if in_place { from } else { name };
        let new = |kind, bottoms: &str, settings: &str| (layer(name, kind, bottoms, name, settings), false);
        let then = |kind: &str, on: &str, settings: &str| layer(&format!("{name}_{kind}"), kind, on, on, settings);
        let activation = if self.style.smooth { "TanH" } else { "ReLU" };
        match if self.added == 0 { 0 } else { self.rng.below(17) } {
            0..=3 => {
                let (kind, filters) =
                    (pick(&mut self.rng, &["Convolution", "Convolution", "Deconvolution"]), self.channels());
                let (text, _) = new(kind, from, &self.convolution(channels, filters));
                (text + &pick(&mut self.rng, &[then(activation, name, ""), String::new()]), false)
            }
            4 | 5 => {
                let branch = format!("{name}_branch");
                let kernel = pick(&mut self.rng, &["kernel_size: 1", "kernel_size: 3 pad: 1"]);
                let settings = format!("convolution_param {{ num_output: {channels} {kernel} {FILLERS} }}");
                let (sum, _) = new("Eltwise", &format!("{from} {branch}"), "");
                (layer(&branch, "Convolution", from, &branch, &settings) + &sum + &then(activation, name, ""), false)
            }
            6 | 7 => {
                let stored = pick(&mut self.rng, &["", "", "use_global_stats: true"]);
                let normalise =
                    layer(name, "BatchNorm", from, top, &format!("batch_norm_param {{ eps: 0.3 {stored} }}"));
                let scale = "scale_param { bias_term: true filler { type: 'uniform' min: 0.4 max: 1 } }";
                (normalise + &then("Scale", top, scale) + &then(activation, top, ""), in_place)
            }
            8 | 9 => new("Pooling", from, &self.pooling()),
            10 => new("Concat", &format!("{from} {other}"), pick(&mut self.rng, &["", "", "concat_param { axis: 3 }"])),
            11 => {
                let operation = pick(&mut self.rng, &["coeff: 0.5 coeff: -1", "operation: PROD"]);
                new("Eltwise", &format!("{from} {other}"), &format!("eltwise_param {{ {operation} }}"))
            }
            // With one Dropout, a pass draws one key whether or not it is cut into layers.
            12 if !self.graph.layers.contains("Dropout") => (layer(name, "Dropout", from, top, ""), in_place),
            13 => {
                let (kind, settings) = pick(&mut self.rng, &REARRANGING);
                new(kind, from, settings)
            }
            14 => {
                let rest = format!("{name}_rest");
                let slice = layer(name, "Slice", from, &format!("{rest} {name}"), "slice_param { slice_point: 1 }");
                pick(&mut self.rng, &[(slice, false), new("Crop", &format!("{other} {from}"), "")])
            }
            15 => {
                let window = pick(&mut self.rng, &["stride: 2", "stride: [3, 1]", ""]);
                let filters = pick(&mut self.rng, &[channels, channels.div_ceil(3)]);
                let settings =
                    format!("convolution_param {{ num_output: {filters} kernel_size: 1 {window} {FILLERS} }}");
                let branches = ["left", "right"].map(|side| format!("{name}_{side}"));
                let convolutions = branches.each_ref().map(|top| layer(top, "Convolution", from, top, &settings));
                (convolutions.concat() + &new("Eltwise", &branches.join(" "), "").0, false)
            }
            _ => {
                let (kind, settings) = pick(&mut self.rng, &ELEMENTWISE[..if self.style.smooth { 5 } else { 8 }]);
                (layer(name, kind, from, top, settings), in_place)
            }
        }
    }

    fn convolution(&mut self, channels: usize, filters: usize) -> String {
        let (filters, group) = match self.rng.below(6) {
            0 => (channels, channels),
            1 => (filters, 2),
            _ => (filters, 1),
        };
        let window = pick(&mut self.rng, &WINDOWS);
        let bias = self.rng.below(4) > 0;
        format!("convolution_param {{ num_output: {filters} group: {group} {window} bias_term: {bias} {FILLERS} }}")
    }

    fn pooling(&mut self) -> String {
        let method = if self.style.smooth { "AVE" } else { pick(&mut self.rng, &["MAX", "MAX", "AVE"]) };
        let windows = [
            "kernel_size: 2 stride: 2",
            "kernel_size: 3 stride: 2",
            "kernel_size: 3 pad: 1",
            "kernel_h: 1 kernel_w: 3",
        ];
        format!("pooling_param {{ pool: {method} {} }}", pick(&mut self.rng, &windows))
    }

    /// Gives every loose end a loss whose gradient is about as large as its values, and adds a classifier.
    fn add_losses(&mut self) -> Outcome {
        let net = self.graph.build()?;
        let squares = "reduction_param { operation: SUMSQ } loss_weight: 0.5";
        for name in net.outputs().map(|output| &output.name).filter(|name| *name != "label") {
            self.graph.layers += &layer(&format!("{name}_loss"), "Reduction", name, &format!("{name}_loss"), squares);
        }
        let from = pick(&mut self.rng, &self.images);
        let summary = pick(&mut self.rng, &["global_pooling: true", "kernel_size: 1"]);
        self.graph.layers += &[
            layer("summary", "Pooling", &from, "summary", &format!("pooling_param {{ pool: AVE {summary} }}")),
            layer(
                "scores",
                "InnerProduct",
                "summary",
                "scores",
                &format!("inner_product_param {{ num_output: {CLASSES} {FILLERS} }}"),
            ),
            layer("loss", "SoftmaxWithLoss", "scores label", "loss", "loss_weight: 10"),
        ]
        .concat();
        Ok(())
    }
}

const WINDOWS: [&str; 7] = [
    "kernel_size: 1",
    "kernel_size: 3 pad: 1",
    "kernel_size: 3 pad: 1",
    "kernel_size: 3 stride: 2 pad: 1",
    "kernel_size: 1 stride: 2",
    "kernel_size: 2 dilation: 2",
    "kernel_h: 1 kernel_w: 5 pad_h: 0 pad_w: 2",
];

const REARRANGING: [(&str, &str); 13] = [
    ("Permute", "permute_param { order: [0, 2, 3, 1] }"),
    ("Permute", "permute_param { order: [0, 3, 1, 2] }"),
    ("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    ("Upsample", "upsample_param { scale_h: 2 scale_w: 1 }"),
    ("Interp", "interp_param { height: 6 width: 7 }"),
    ("Normalize", "norm_param { across_spatial: false channel_shared: false eps: 0.5 }"),
    ("LRN", "lrn_param { local_size: 3 }"),
    ("LRN", "lrn_param { local_size: 5 k: 2 }"),
    ("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
    ("Softmax", ""),
    ("MVN", "mvn_param { eps: 0.5 across_channels: true }"),
    ("Tile", "tile_param { tiles: 2 }"),
    ("Reshape", "reshape_param { shape { dim: 0 dim: 0 dim: 1 dim: -1 } }"),
];

/// The smooth ones come first.
const ELEMENTWISE: [(&str, &str); 8] = [
    ("Sigmoid", ""),
    ("Swish", ""),
    ("ELU", ""),
    ("Power", "power_param { scale: -0.7 shift: 0.2 }"),
    ("Bias", "bias_param { filler { type: 'uniform' } }"),
    ("ReLU", "relu_param { negative_slope: 0.2 }"),
    ("PReLU", ""),
    ("Clip", "clip_param { min: -0.5 max: 0.8 }"),
];
