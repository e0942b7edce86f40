//! Chooses the range that a blob's codes cover: the one with the least squared error, which may cut off rare values.

use ferrocaffe_engine::ir::Quantization;

const BINS: usize = 2048;

/// The ends that are tried on each side, as equal parts of the extreme.
const CANDIDATES: usize = 100;

/// Other photos reach further than the few that were seen, and the greatest values are the ones that decide.
const CLIPPING_WEIGHT: f64 = 8.0;

/// The least and the greatest value so far. It includes 0.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extremes {
    least: f32,
    most: f32,
}

impl Extremes {
    /// Returns whether they are all finite.
    pub fn add(&mut self, values: &[f32]) -> bool {
        let mut are_finite = true;
        for &value in values {
            (self.least, self.most) = (self.least.min(value), self.most.max(value));
            are_finite &= value.is_finite();
        }
        are_finite
    }
}

/// Of the values other than 0, which is exact in any range.
pub(super) struct Histogram {
    extremes: Extremes,
    counts: Vec<u64>,
}

impl Histogram {
    pub fn new(extremes: Extremes) -> Self {
        Self { extremes, counts: vec![0; BINS] }
    }

    fn bin_width(&self) -> f64 {
        (f64::from(self.extremes.most) - f64::from(self.extremes.least)) / BINS as f64
    }

    pub fn add(&mut self, values: &[f32]) {
        let (least, inverse) = (f64::from(self.extremes.least), self.bin_width().recip());
        for &value in values {
            self.counts[(((f64::from(value) - least) * inverse) as usize).min(BINS - 1)] += u64::from(value != 0.0);
        }
    }

    fn error(&self, least: f32, most: f32) -> f64 {
        let (least, most) = (f64::from(least), f64::from(most));
        let rounding = ((most - least) / 255.0).powi(2) / 12.0;
        let error = |(bin, &count): (usize, &u64)| {
            let value = f64::from(self.extremes.least) + (bin as f64 + 0.5) * self.bin_width();
            count as f64 * (rounding + CLIPPING_WEIGHT * (value - value.clamp(least, most)).powi(2))
        };
        self.counts.iter().enumerate().map(error).sum()
    }

    pub fn quantization(&self) -> Quantization {
        let best = |extreme: f32, error: &dyn Fn(f32) -> f64| {
            let ends = (1..=CANDIDATES).rev().map(|parts| extreme * (parts as f32 / CANDIDATES as f32));
            ends.map(|end| (error(end), end)).min_by(|a, b| a.0.total_cmp(&b.0)).map_or(extreme, |(_, end)| end)
        };
        let most = best(self.extremes.most, &|most| self.error(self.extremes.least, most));
        Quantization::covering(best(self.extremes.least, &|least| self.error(least, most)), most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range_for(values: &[f32]) -> [f32; 2] {
        let mut extremes = Extremes::default();
        assert!(extremes.add(values));
        let mut histogram = Histogram::new(extremes);
        histogram.add(values);
        [0, u8::MAX].map(|code| histogram.quantization().dequantize(code))
    }

    #[test]
    fn pixels_keep_their_codes_and_an_outlier_is_cut_off() {
        let pixels = Vec::from_iter((0..1 << 24).map(|index: u32| f32::from(index as u8)));
        assert_eq!(range_for(&pixels[..256]), [0.0, 255.0]);
        let [least, most] = range_for(&[&pixels[..], &[1000.0]].concat());
        assert!(least == 0.0 && (255.0..900.0).contains(&most), "{most}");
        assert_eq!(range_for(&[0.0; 4]), [0.0, 255.0]);
        assert!(!Extremes::default().add(&[1.0, f32::NAN]));
    }
}
