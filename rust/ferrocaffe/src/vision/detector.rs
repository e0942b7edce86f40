use ferrocaffe_data::preprocess::Prepared;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Net, NetBlob, Result, ensure};
use ferrocaffe_proto::headroom;

use super::{Classification, Found, ImageModel, Photo, Preprocessor, default_output, output_names, two_stage};
use crate::model::blob_index;
use crate::{Predictor, Tensor};

/// Image, class, score, left, top, right, bottom.
const ROW: usize = 7;
/// With the corners of a quadrilateral, as in TextBoxes++.
const LONG_ROW: usize = 15;
const ROWS: &str = "the rows of a DetectionOutput layer";

/// An object that was found.
#[derive(Clone, Debug, PartialEq)]
pub struct Detection {
    pub class: Classification,
    /// Left, top, right and bottom, in pixels of the photo and within it.
    pub corners: [f32; 4],
}

/// Finds objects in photos, with a model that ends in a DetectionOutput layer or YOLO's, or with a two-stage one such
/// as Faster R-CNN. Any thread may use it.
pub struct Detector(ImageModel);

impl Detector {
    /// `labels` has the names by class, from the background on; any may be missing. The detections are in the blob
    /// `output`, or else in the one output that has their shape. For a two-stage model it names the classes' scores.
    pub fn new(
        predictor: Predictor,
        preprocessor: Preprocessor,
        labels: Vec<String>,
        output: Option<&str>,
    ) -> Result<Self> {
        let model = match two_stage::im_info_shape(&predictor) {
            None => ImageModel::new(predictor, preprocessor, labels, None, |net| Ok(vec![choose_output(net, output)?])),
            im_info => {
                let choose = |net: &Net| two_stage::choose_outputs(net, output);
                ImageModel::new(predictor, preprocessor.with_shapes_of_photos(), labels, im_info, choose)
            }
        };
        model.map(Self)
    }

    /// Reports, for each photo in turn, the objects whose score is at least `threshold` or why it cannot be used. They
    /// come in the order of the net's rows, or from a two-stage model best first. An error of `photos`, of the net or of
    /// `report` ends the call.
    pub fn detect(
        &self,
        photos: impl IntoIterator<Item = Result<Photo>>,
        threshold: f32,
        report: impl FnMut(Result<Found<Detection>>) -> Result<()>,
    ) -> Result<()> {
        self.0.run(photos, |outputs, photo| self.objects(&outputs, photo, threshold), report)
    }

    pub(crate) fn labels(&self) -> &[String] {
        &self.0.labels
    }

    pub(crate) fn model(&self) -> &ImageModel {
        &self.0
    }

    pub(crate) fn objects(&self, outputs: &[Tensor], photo: &Prepared, threshold: f32) -> Result<Vec<Detection>> {
        if let [scores, offsets, regions] = outputs {
            return two_stage::objects(&self.0, [scores, offsets, regions], photo, threshold);
        }
        let rows = outputs[0].values.chunks_exact(outputs[0].shape[3]).filter_map(<[f32]>::first_chunk::<ROW>);
        let rows = rows.filter(|&&[_, _, score, ..]| score >= threshold);
        let count = rows.clone().count();
        let _room = headroom::claim(count * (2 * size_of::<Detection>() + self.0.label_bytes), 1 + count)?;
        let detection = |&[_, class, score, corners @ ..]: &[f32; ROW]| Detection {
            class: self.0.classification(class as i32, score),
            corners: self.0.preprocessor.box_in_photo(photo, corners),
        };
        Ok(rows.map(detection).collect())
    }
}

/// Whether a [`Detector`] could read its outputs.
pub fn is_detector(net: &Net) -> bool {
    net.outputs().any(holds_rows) || two_stage::is_two_stage(net.inputs().map(|input| &input.name))
}

fn holds_rows(blob: &NetBlob) -> bool {
    matches!(blob.blob.shape()[..], [1, 1, _, ROW | LONG_ROW])
}

pub(crate) fn choose_output(net: &Net, named: Option<&str>) -> Result<String> {
    let Some(name) = named else {
        ensure!(
            net.outputs().any(holds_rows),
            InvalidArgument,
            "none of the outputs {} holds detections. A net that ends in offsets and scores needs PriorBox and \
             DetectionOutput layers added to its definition",
            output_names(net)
        );
        return default_output(net, ROWS, holds_rows);
    };
    let output = &net.blobs()[blob_index(net, name)?];
    let shape = describe(&output.blob.shape());
    ensure!(holds_rows(output), InvalidArgument, "'{name}' has shape {shape}, so it does not hold {ROWS}");
    Ok(name.to_owned())
}
