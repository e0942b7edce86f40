//! Tells whether inputs may be joined along their first axis and run as one batch, and takes the results apart.
//!
//! It errs on the side of running them alone: a layer that is not known to keep items apart is taken to mix them.

use ferrocaffe_engine::layers::forks::bn::{Bn, Statistics};
use ferrocaffe_engine::layers::uses_global_stats;
use ferrocaffe_engine::{Net, NetLayer, Result, Shape, ensure};
use ferrocaffe_proto::headroom;

use crate::model::blob_index;
use crate::{Predictor, Tensor};

/// The values in a row of DetectionOutput. The first is the number of the image.
const ROW: usize = 7;

/// How an output of a batch divides among the requests that were joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Division {
    /// It does not depend on the items, and each request gets all of it.
    Shared,
    /// Into equal parts along the first axis.
    Items,
    /// By the images that its rows name, of which each request has so many.
    Detections { images: usize },
}

impl Division {
    /// One for each output, or `None` unless requests of these shapes get from a batch what they would get alone.
    pub fn of(predictor: &Predictor, shapes: &[Shape], outputs: &[String]) -> Option<Vec<Self>> {
        if shapes.is_empty() || shapes.iter().any(|shape| shape.first().is_none_or(|&items| items == 0)) {
            return None;
        }
        let net = predictor.net_for(shapes).ok()?;
        let shapes_with = |requests: usize| {
            predictor.prepare(&joined(shapes, requests)).and_then(|()| net.reshape()).ok()?;
            Some(net.blobs().iter().map(|named| named.blob.shape()).collect())
        };
        // Those of a request alone come last, to be the ones that stay.
        let [three, two, one] = net.exclusively(|| Some([shapes_with(3)?, shapes_with(2)?, shapes_with(1)?]))?;
        let mut trace = Trace { net: &net, shapes: [one, two, three], divisions: vec![None; net.blobs().len()] };
        for layer in net.layers() {
            let division = trace.through(layer);
            layer.tops.iter().for_each(|&top| trace.divisions[net.blobs()[top].root] = division);
        }
        outputs.iter().map(|name| trace.division(blob_index(&net, name).ok()?)).collect()
    }

    /// What one of so many requests gets of a batch's output.
    pub fn part(self, shape: &[usize], values: &[f32], request: usize, requests: usize) -> Result<Tensor> {
        let mut shape = shape.to_vec();
        let values = match self {
            Self::Shared => headroom::try_copy(values)?,
            Self::Items => {
                let divides = shape.first().is_some_and(|items| items.is_multiple_of(requests));
                ensure!(divides, Internal, "an output does not divide among {requests} requests");
                shape[0] /= requests;
                let count = values.len() / requests;
                headroom::try_copy(&values[request * count..][..count])?
            }
            Self::Detections { images } => {
                let (rows, first) = (values.as_chunks::<ROW>().0, (request * images) as f32);
                let start = |image: f32| rows.partition_point(|row| row[0] < image);
                let mut own = headroom::try_copy(&rows[start(first)..start(first + images as f32)])?;
                own.iter_mut().for_each(|row| row[0] -= first);
                shape = vec![1, 1, own.len(), ROW];
                own.into_flattened()
            }
        };
        Ok(Tensor { shape, values })
    }
}

/// The shapes of a batch of so many requests.
pub(crate) fn joined(shapes: &[Shape], requests: usize) -> Vec<Shape> {
    shapes.iter().map(|shape| scaled(shape, requests)).collect()
}

fn scaled(shape: &[usize], factor: usize) -> Shape {
    shape.iter().enumerate().map(|(axis, &size)| if axis == 0 { size.saturating_mul(factor) } else { size }).collect()
}

/// Follows the items through the layers.
struct Trace<'a> {
    net: &'a Net,
    /// Every blob's shape with one, two and three requests.
    shapes: [Vec<Shape>; 3],
    /// By root, since an in-place layer changes every blob that shares its memory. `None` where items are mixed.
    divisions: Vec<Option<Division>>,
}

impl Trace<'_> {
    /// A blob's division, if its shapes bear that out. This is what finds a Reshape, a Permute or a Reduction that
    /// involves the first axis.
    fn division(&self, blob: usize) -> Option<Division> {
        let [one, two, three] = self.shapes.each_ref().map(|shapes| &shapes[blob]);
        let root = self.net.blobs()[blob].root;
        self.divisions[root].filter(|division| match division {
            Division::Shared => one == two && one == three,
            Division::Items => one != two && scaled(one, 2) == *two && scaled(one, 3) == *three,
            Division::Detections { .. } => blob == root,
        })
    }

    /// The division of a layer's tops.
    fn through(&self, layer: &NetLayer) -> Option<Division> {
        let shape = |blob: usize| &self.shapes[1][blob];
        match layer.type_name() {
            "Input" => return Some(Division::Items),
            "Parameter" | "PriorBox" => return Some(Division::Shared),
            _ => {}
        }
        let bottoms: Vec<Division> = layer.bottoms.iter().map(|&blob| self.division(blob)).collect::<Option<_>>()?;
        let first = *layer.bottoms.first()?;
        let keeps_items_apart = match layer.type_name() {
            kind @ ("DetectionOutput" | "Yolov3DetectionOutput") => {
                let has_priors = kind == "DetectionOutput";
                let usual = |bottom| if has_priors && bottom == 2 { Division::Shared } else { Division::Items };
                let is_usual = bottoms.iter().copied().eq((0..bottoms.len()).map(usual))
                    && shape(layer.tops[0]).last() == Some(&ROW);
                return is_usual.then(|| Division::Detections { images: self.shapes[0][first][0] });
            }
            "BatchNorm" => uses_global_stats(&layer.definition),
            "BN" => !matches!(Bn::of(&layer.definition).ok()?.statistics, Statistics::OfBatch { .. }),
            "Softmax" => {
                let axis = layer.definition.softmax_param.as_ref().map_or(1, |param| param.axis());
                axis != 0 && i64::from(axis) != -(shape(first).len() as i64)
            }
            "AutoCrop" | "Concat" | "Crop" | "Slice" | "Tile" => {
                layer.tops.iter().all(|&top| shape(top).first() == shape(first).first())
            }
            kind => TOLD_BY_SHAPES.contains(&kind),
        };
        if !keeps_items_apart || bottoms.iter().any(|bottom| matches!(bottom, Division::Detections { .. })) {
            return None;
        }
        Some(if bottoms.contains(&Division::Items) { Division::Items } else { Division::Shared })
    }
}

/// The layers that keep items apart whenever their tops grow with the batch.
#[rustfmt::skip]
const TOLD_BY_SHAPES: &[&str] = &[
    "AbsVal", "ArgMax", "Axpy", "Bias", "BNLL", "Clip", "Convolution", "ConvolutionDepthwise", "Deconvolution",
    "DepthwiseConvolution", "Dropout", "Eltwise", "ELU", "Embed", "Exp", "Flatten", "Im2col", "InnerProduct", "Interp",
    "Log", "LRN", "MVN", "Normalize", "NormalizeBBox", "Permute", "Pooling", "Power", "PReLU", "Reduction", "ReLU",
    "ReLU6", "Reshape", "Scale", "ShuffleChannel", "Sigmoid", "Split", "SPP", "Swish", "TanH", "Threshold", "Upsample",
    "ChannelNorm", "Convolution3D", "Correlation", "DenseBlock", "Downsample", "ExpMax", "Flip", "FlowWarp", "Grid",
    "MultiStageMeanfield", "NegSquare", "Pooling3D", "Reorg", "Resample", "Warp",
];
