//! An axis of a chart: its range, and round numbers along it.

/// Positive values that differ by more than this factor are easier to read on a logarithmic axis.
const LOGARITHMIC_RATIO: f64 = 8.0;

pub struct Scale {
    low: f64,
    high: f64,
    pub is_logarithmic: bool,
    pub ticks: Vec<f64>,
}

impl Scale {
    /// Exactly this range.
    pub fn exact(low: f64, high: f64) -> Scale {
        let high = high.max(low + 1.0);
        let step = round_step(high - low).max(1.0).floor();
        Scale { low, high, is_logarithmic: false, ticks: multiples(step, (low / step).ceil(), (high / step).floor()) }
    }

    /// This range, widened to round numbers.
    pub fn linear(low: f64, high: f64) -> Scale {
        let is_flat = high - low <= 1e-5 * high.abs();
        let (low, high) = if is_flat { (low.min(0.0), high.max(0.0)) } else { (low, high) };
        let high = if low == high { 1.0 } else { high };
        let step = round_step(high - low);
        // A learning rate of 0.01, as an f32, must not reach into the next step.
        let (first, last) = ((low / step + 1e-4).floor(), (high / step - 1e-4).ceil());
        Scale { low: first * step, high: last * step, is_logarithmic: false, ticks: multiples(step, first, last) }
    }

    /// Logarithmic if the range calls for it, else linear.
    pub fn suited(low: f64, high: f64) -> Scale {
        if low <= 0.0 || high < LOGARITHMIC_RATIO * low {
            return Scale::linear(low, high);
        }
        let (first, last) = (low.log10().floor() as i32, high.log10().ceil() as i32);
        let leading: &[f64] = if last - first <= 3 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let decades = (first..=last).step_by(((last - first) / 8 + 1) as usize);
        let (low, high) = (low / 1.25, high * 1.25);
        let ticks = decades.flat_map(|decade| leading.iter().map(move |digit| digit * 10_f64.powi(decade)));
        Scale { low, high, is_logarithmic: true, ticks: ticks.filter(|tick| (low..=high).contains(tick)).collect() }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub fn fraction(&self, value: f64) -> f64 {
        let warp = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        (warp(value.max(self.low).min(self.high)) - warp(self.low)) / (warp(self.high) - warp(self.low))
    }
}

/// The round step that cuts a range into at most six parts.
fn round_step(range: f64) -> f64 {
    let unit = 10_f64.powf((range / 6.0).log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * unit).find(|step| range / step <= 6.0).unwrap_or(10.0 * unit)
}

fn multiples(step: f64, first: f64, last: f64) -> Vec<f64> {
    (first as i64..=last as i64).take(12).map(|index| index as f64 * step).collect()
}

#[cfg(test)]
mod tests {
    use ferrocaffe_engine::random::Rng;

    use super::*;

    #[test]
    fn any_range_gets_a_few_ticks_in_order() {
        let mut rng = Rng::new(5);
        let mut number = || (rng.below(2001) as f64 - 300.0) * 10_f64.powi(rng.below(60) as i32 - 30);
        let random = std::iter::repeat_with(|| (number(), number())).take(2000);
        for (a, b) in [(0.0, 0.0), (0.01, 0.01), (-3.0, -3.0), (1.0, 1.0001)].into_iter().chain(random) {
            let scale = Scale::suited(a.min(b), a.max(b));
            let places: Vec<f64> = scale.ticks.iter().map(|&tick| scale.fraction(tick)).collect();
            assert!((2..=12).contains(&places.len()) && places.is_sorted_by(|a, b| a < b), "{a} {b}: {places:?}");
            assert!((0.0..=1.0).contains(&scale.fraction(a)));
        }
    }
}
