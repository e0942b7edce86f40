//! Boxes of detectors: their overlap, their suppression, and the average precision of detections.

/// Left, top, right and bottom.
pub type Corners = [f32; 4];

/// `border` is 1 if corners are pixels that belong to the box, or else 0.
pub fn area([left, top, right, bottom]: &Corners, border: f32) -> f32 {
    if right < left || bottom < top { 0.0 } else { (right - left + border) * (bottom - top + border) }
}

/// What two boxes share. If that is nothing, it ends before it starts.
pub fn intersection(a: &Corners, b: &Corners) -> Corners {
    [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]
}

/// Intersection over union.
pub fn overlap(a: &Corners, b: &Corners, border: f32) -> f32 {
    let shared = area(&intersection(a, b), border);
    if shared > 0.0 { shared / (area(a, border) + area(b, border) - shared) } else { 0.0 }
}

/// The first of the candidates that overlap a box most, and their overlap.
pub fn closest<T>(corners: &Corners, candidates: impl Iterator<Item = (T, Corners)>, border: f32) -> Option<(T, f32)> {
    let overlaps = candidates.map(|(candidate, own)| (candidate, overlap(corners, &own, border)));
    overlaps.reduce(|best, other| if other.1 > best.1 { other } else { best })
}

/// The offsets from which [`regress`] makes `target`.
pub fn offsets(reference: &Corners, target: &Corners) -> Corners {
    std::array::from_fn(|at| {
        let axis = at % 2;
        let [own, other] = [reference, target].map(|corners| corners[axis + 2] - corners[axis] + 1.0);
        if at < 2 { (target[axis] - reference[axis] + 0.5 * (other - own)) / own } else { (other / own).ln() }
    })
}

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
        let (mut kept, mut threshold) = (Kept::default(), self.threshold);
        candidates.filter(move |(_, corners)| {
            let stays = kept.all_overlap_at_most(corners, self.border, threshold);
            if stays {
                kept.push(corners);
                threshold *= if threshold > 0.5 { self.eta } else { 1.0 };
            }
            stays
        })
    }
}

/// So many boxes are compared at once, without branches.
const LANES: usize = 16;

/// Boxes in chunks, each of which has an array for each of the four sides, so that the compiler vectorises.
#[derive(Default)]
struct Kept {
    chunks: Vec<[[f32; LANES]; 4]>,
    count: usize,
}

impl Kept {
    fn push(&mut self, corners: &Corners) {
        let (chunk, lane) = (self.count / LANES, self.count % LANES);
        // Spare lanes repeat the chunk's first box.
        self.chunks.resize(chunk + 1, corners.map(|side| [side; LANES]));
        self.chunks[chunk].iter_mut().zip(corners).for_each(|(sides, &side)| sides[lane] = side);
        self.count += 1;
    }

    fn all_overlap_at_most(&self, corners: &Corners, border: f32, threshold: f32) -> bool {
        self.chunks.iter().all(|[left, top, right, bottom]| {
            let overlap_of =
                |lane: usize| overlap(&[left[lane], top[lane], right[lane], bottom[lane]], corners, border);
            (0..LANES).map(|lane| u32::from(overlap_of(lane) <= threshold)).sum::<u32>() == LANES as u32
        })
    }
}

/// A detection, and whether it was the first to find its object.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    pub score: f32,
    pub is_right: bool,
}

/// How the curve of precision over recall becomes one number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AveragePrecision {
    /// The area under the curve.
    #[default]
    Integral,
    /// The same, with each precision raised to the best one at that recall or a higher one: VOC's since 2010.
    MaxIntegral,
    /// The mean of those raised precisions at so many recalls from 0 to 1: 11 in VOC 2007, and 101 in COCO.
    Points(usize),
}

impl AveragePrecision {
    /// By a solver's `ap_version`.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "Integral" => Self::Integral,
            "MaxIntegral" => Self::MaxIntegral,
            "11point" => Self::Points(11),
            "101point" => Self::Points(101),
            _ => return None,
        })
    }

    /// Of a class with so many objects. The verdicts must come best first.
    pub fn of(self, verdicts: &[Verdict], objects: usize) -> f64 {
        let mut right = verdicts.iter().filter(|verdict| verdict.is_right).count();
        let (mut best, mut sum) = (0.0, 0.0);
        for (rank, _) in verdicts.iter().enumerate().rev().filter(|(_, verdict)| verdict.is_right && objects > 0) {
            let precision = right as f64 / (rank + 1) as f64;
            best = precision.max(best);
            sum += match self {
                Self::Integral => precision,
                Self::MaxIntegral => best,
                Self::Points(points) => {
                    let reached = |right: usize| if right == 0 { 0 } else { 1 + right * (points - 1) / objects };
                    best * (reached(right) - reached(right - 1)) as f64 / points as f64
                }
            };
            right -= 1;
        }
        if matches!(self, Self::Points(_)) { sum } else { sum / objects.max(1) as f64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Rng;

    #[test]
    fn suppression_keeps_what_comparing_pair_by_pair_does() {
        for seed in 0..60 {
            let mut rng = Rng::new(seed);
            let mut random_box = |_| {
                let [left, top, width, height] = [40, 40, 14, 14].map(|limit| rng.below(limit) as f32);
                // Some end before they start, and some have a side that is no number.
                let corners = [left, top, left + width - 2.0, top + height - 2.0];
                corners.map(|side| if rng.below(200) == 0 { f32::NAN } else { side })
            };
            let boxes = Vec::from_iter((0..150).map(&mut random_box));
            let (threshold, border) = ([-1.0, 0.0, 0.3, 0.7, 1.0][seed as usize % 5], (seed % 2) as f32);
            let mut expected = Vec::<usize>::new();
            for (index, own) in boxes.iter().enumerate() {
                if expected.iter().all(|&better| overlap(&boxes[better], own, border) <= threshold) {
                    expected.push(index);
                }
            }
            let kept = Suppression { threshold, eta: 1.0, border }.apply(boxes.iter().copied().enumerate());
            assert_eq!(Vec::from_iter(kept.map(|(index, _)| index)), expected, "seed {seed}");
        }
    }
}
