//! The operations with which detectors match, mine and suppress boxes: their settings, and their notation.
//!
//! Boxes lie in planes: the first axis has the lefts, the tops, the rights and the bottoms.

use std::hash::{Hash, Hasher};

use super::{Epilogue, Op, Var};

/// SSD's matching of boxes with objects.
///
/// Each object takes one box, the pair with the greatest overlap first; of equal pairs, that with the earlier box and
/// then with the earlier object. Each box that is left takes the first object that it overlaps most, if that reaches
/// the threshold. An overlap up to [`Matching::LEAST_OVERLAP`] counts as 0, and matches nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matching {
    pub threshold: f32,
}

impl Matching {
    pub const LEAST_OVERLAP: f32 = 1e-6;
}

impl Hash for Matching {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.threshold.to_bits().hash(state);
    }
}

/// Non-maximum suppression for each image and class, and the best of what stays in each image.
///
/// Of equal scores, that of the lower class comes first, and then that of the earlier box.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Selection {
    /// Only greater scores take part.
    pub least_score: f32,
    /// A class that does not.
    pub background: Option<usize>,
    /// How many of a class's best enter the suppression.
    pub entering: usize,
    /// As in [`crate::boxes::Suppression`].
    pub threshold: f32,
    pub border: f32,
}

impl Selection {
    /// The most rows for an image, which a block of a GPU's threads can hold.
    pub const MAX_ROWS: usize = 1024;
    /// The class plus 1, the score, and the corners.
    pub const ROW: usize = 6;
}

impl Hash for Selection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { least_score, background, entering, threshold, border } = *self;
        (background, entering, [least_score, threshold, border].map(f32::to_bits)).hash(state);
    }
}

impl Var<'_> {
    /// [`Op::MatchBoxes`] of these boxes, in so many images.
    pub fn match_boxes(self, owners: Self, objects: Self, images: usize, matching: Matching) -> [Self; 2] {
        let (sets, boxes) = (self.size(1).unwrap_or(0), self.size(2).unwrap_or(0));
        self.require_shape(&[4, if sets == 1 { 1 } else { images }, boxes]);
        objects.require_shape(&[4, owners.count()]);
        self.builder().require(owners.count() > 0, || "there is no row of objects".into());
        let shapes = [vec![images, boxes], vec![images, boxes]];
        self.builder().push(Op::MatchBoxes(matching), &[self, owners, objects], Epilogue::default(), shapes)
    }

    /// [`Op::MarkGreatest`] of this matrix.
    pub fn mark_greatest(self, counts: Self) -> Self {
        counts.require_shape(&[self.matrix_shape()[0], 1]);
        self.builder().node(Op::MarkGreatest, &[self, counts], self.shape())
    }

    /// [`Op::SuppressBoxes`] of these boxes, with so many rows for each image.
    pub fn suppress_boxes(self, scores: Self, rows: usize, selection: Selection) -> Self {
        let [images, boxes, classes] = [0, 1, 2].map(|axis| scores.size(axis).unwrap_or(0));
        self.require_shape(&[4, images, boxes, if self.size(3) == Some(1) { 1 } else { classes }]);
        self.builder().node(Op::SuppressBoxes(selection), &[self, scores], vec![images, rows, Selection::ROW])
    }
}
