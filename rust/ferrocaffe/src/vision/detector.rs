use ferrocaffe_data::preprocess::Prepared;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Net, NetBlob, Result, ensure};
use ferrocaffe_proto::headroom;

use super::{Classification, Found, ImageModel, Photo, Preprocessor, default_output, output_names};
use crate::model::blob_index;
use crate::{Predictor, Tensor};

/// Image, class, score, left, top, right, bottom.
const ROW: usize = 7;
const ROWS: &str = "the rows of a DetectionOutput layer";

/// An object that was found.
#[derive(Clone, Debug, PartialEq)]
pub struct Detection {
    pub class: Classification,
    /// Left, top, right and bottom, in pixels of the photo and within it.
    pub corners: [f32; 4],
}

/// Finds objects in photos, with a model that ends in a DetectionOutput layer. Any thread may use it.
pub struct Detector(ImageModel);

impl Detector {
    /// `labels` has the names by class, from the background on; any may be missing. The detections are in the blob
    /// `output`, or else in the one output that has their shape.
    pub fn new(
        predictor: Predictor,
        preprocessor: Preprocessor,
        labels: Vec<String>,
        output: Option<&str>,
    ) -> Result<Self> {
        ImageModel::new(predictor, preprocessor, labels, |net| choose_output(net, output)).map(Self)
    }

    /// Reports, for each photo in turn, the objects whose score is at least `threshold` or why it cannot be used. They
    /// come in the order of the net's rows. An error of `photos`, of the net or of `report` ends the call.
    pub fn detect(
        &self,
        photos: impl IntoIterator<Item = Result<Photo>>,
        threshold: f32,
        report: impl FnMut(Result<Found<Detection>>) -> Result<()>,
    ) -> Result<()> {
        self.0.run(photos, |output, photo| self.objects(output, photo, threshold), report)
    }

    pub(crate) fn labels(&self) -> &[String] {
        &self.0.labels
    }

    /// The blob that it reads.
    pub(crate) fn output(&self) -> &str {
        &self.0.output
    }

    pub(crate) fn objects(&self, output: Tensor, photo: &Prepared, threshold: f32) -> Result<Vec<Detection>> {
        let rows = output.values.as_chunks::<ROW>().0.iter().filter(|&&[_, _, score, ..]| score >= threshold);
        let count = rows.clone().count();
        let _room = headroom::claim(count * (2 * size_of::<Detection>() + self.0.label_bytes), 1 + count)?;
        let detection = |&[_, class, score, corners @ ..]: &[f32; ROW]| Detection {
            class: self.0.classification(class as i32, score),
            corners: self.0.preprocessor.box_in_photo(photo, corners),
        };
        Ok(rows.map(detection).collect())
    }
}

/// Whether a [`Detector`] could read one of its outputs.
pub fn is_detector(net: &Net) -> bool {
    net.outputs().any(holds_rows)
}

fn holds_rows(blob: &NetBlob) -> bool {
    matches!(blob.blob.shape()[..], [1, 1, _, ROW])
}

fn choose_output(net: &Net, named: Option<&str>) -> Result<String> {
    let Some(name) = named else {
        ensure!(
            is_detector(net),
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
