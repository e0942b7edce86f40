//! SSD's offsets from prior boxes, in the notation of the IR.
//!
//! Boxes and offsets have the shape 2 x 2 x images x boxes x sets: the two corners, then x and y. Any of the last three
//! axes may have size 1. So the long axes vary fastest, and a corner is one block of memory.

use ferrocaffe_proto::schema::prior_box_parameter::CodeType;

use crate::ir::Var;
use crate::layers::axes;
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure};

/// From rows of four numbers, of which there are images x boxes x sets.
pub(super) fn to_planes(rows: Var<'_>, sizes: [usize; 3]) -> Var<'_> {
    rows.reshape(&[shape::count(&sizes), 4]).permute(&[1, 0]).reshape(&[&[2, 2], &sizes[..]].concat())
}

pub(super) fn to_rows(planes: Var<'_>) -> Var<'_> {
    planes.reshape(&[4, planes.count() / 4]).permute(&[1, 0])
}

/// The number of boxes in the top of a PriorBox layer. The row of variances need not be there if it is not used.
pub(super) fn count_priors(shape: &[usize], uses_variances: bool) -> Result<usize> {
    let rows = if uses_variances { 2..=2 } else { 1..=2 };
    let corners = shape.get(2..).map_or(1, shape::count);
    let fits = corners.is_multiple_of(4) && shape[0] > 0 && rows.contains(&shape[1]);
    ensure!(fits, Shape, "its prior boxes have shape {}, not 1x2x(4 for each box)", describe(shape));
    Ok(corners / 4)
}

/// Fails unless a bottom has so many values for each image and prior box.
pub(super) fn check_bottom(noun: &str, shape: &Shape, [images, boxes]: [usize; 2], each: usize) -> Result<()> {
    ensure!(
        axes::as_rows(shape)? == [images, boxes * each],
        Shape,
        "its {noun} have shape {}, but {images} images and {boxes} prior boxes need {images}x{}",
        describe(shape),
        boxes * each
    );
    Ok(())
}

/// The boxes, in row 0, or their variances, in row 1, of the top of a PriorBox layer.
pub(super) fn of_priors(priors: Var<'_>, row: usize, boxes: usize) -> Var<'_> {
    to_planes(priors.reshape(&[priors.count()]).slice(0, 4 * boxes * row, 4 * boxes), [1, boxes, 1])
}

fn corners(boxes: Var<'_>) -> [Var<'_>; 2] {
    [0, 1].map(|corner| boxes.slice(0, corner, 1))
}

#[derive(Clone, Copy)]
pub(super) struct Coding<'g> {
    pub kind: CodeType,
    /// What offsets are multiplied by, if anything.
    pub variances: Option<Var<'g>>,
    /// 1 if corners are pixels that belong to the box, or else 0.
    pub border: f32,
}

impl<'g> Coding<'g> {
    pub fn decode(self, offsets: Var<'g>, priors: Var<'g>) -> Var<'g> {
        let [start, end] = corners(priors);
        let size = end - start + self.border;
        let scaled = || self.variances.map_or(offsets, |variances| offsets * variances);
        match self.kind {
            CodeType::Corner => priors + scaled(),
            CodeType::CornerSize => priors + scaled() * size,
            CodeType::CenterSize => {
                let [mut shift, mut growth] = corners(offsets);
                if let Some([of_shift, of_growth]) = self.variances.map(corners) {
                    (shift, growth) = (shift * of_shift, growth * of_growth);
                }
                let side = offsets.builder().coordinate(&offsets.shape(), 0) - 0.5;
                start + size * (shift + 0.5) + growth.exp() * size * side
            }
        }
    }

    /// The inverse of [`Coding::decode`].
    pub fn encode(self, boxes: Var<'g>, priors: Var<'g>) -> Var<'g> {
        let [start, end] = corners(priors);
        let size = end - start + self.border;
        let offsets = match self.kind {
            CodeType::Corner => boxes - priors,
            CodeType::CornerSize => (boxes - priors) / size,
            CodeType::CenterSize => {
                let [own_start, own_end] = corners(boxes);
                let shift = ((own_start + own_end) * 0.5 - start) / size - 0.5;
                boxes.builder().coordinate(&boxes.shape(), 0).select(((own_end - own_start) / size).ln(), shift)
            }
        };
        self.variances.map_or(offsets, |variances| offsets / variances)
    }
}
