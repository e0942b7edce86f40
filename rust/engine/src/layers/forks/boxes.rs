//! Boxes of detectors, and the suppression of those that overlap.

/// Left, top, right and bottom.
pub type Corners = [f32; 4];

/// R-CNN's decoding of a box in pixels: the offsets are two shifts in units of its size, and two logarithms of growth.
/// The result is clipped to an image of this width and height.
pub fn regress(reference: Corners, offsets: Corners, image: [f32; 2]) -> Corners {
    std::array::from_fn(|at| {
        let axis = at % 2;
        let size = reference[axis + 2] - reference[axis] + 1.0;
        let centre = offsets[axis] * size + (reference[axis] + 0.5 * size);
        let half = 0.5 * offsets[axis + 2].exp() * size;
        (if at < 2 { centre - half } else { centre + half }).min(image[axis] - 1.0).max(0.0)
    })
}

/// Non-maximum suppression.
#[derive(Clone, Copy, Debug)]
pub struct Suppression {
    /// A box goes if its intersection with a better one, over their union, exceeds this.
    pub threshold: f32,
    /// While the threshold is above 0.5, each box that stays multiplies it by this.
    pub eta: f32,
    /// 1 if corners are pixels that belong to the box, or else 0.
    pub border: f32,
}

impl Suppression {
    /// The candidates that stay. They must come best first, and are looked at only as far as the result is.
    pub fn apply<T>(self, candidates: impl Iterator<Item = (T, Corners)>) -> impl Iterator<Item = (T, Corners)> {
        let (mut kept, mut threshold) = (Vec::<Corners>::new(), self.threshold);
        candidates.filter(move |(_, corners)| {
            let stays = kept.iter().all(|better| self.overlap(better, corners) <= threshold);
            if stays {
                kept.push(*corners);
                threshold *= if threshold > 0.5 { self.eta } else { 1.0 };
            }
            stays
        })
    }

    fn area(&self, [left, top, right, bottom]: &Corners) -> f32 {
        if right < left || bottom < top { 0.0 } else { (right - left + self.border) * (bottom - top + self.border) }
    }

    fn overlap(&self, a: &Corners, b: &Corners) -> f32 {
        let shared = self.area(&[a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
        if shared > 0.0 { shared / (self.area(a) + self.area(b) - shared) } else { 0.0 }
    }
}
