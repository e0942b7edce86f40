//! Fast division by a number that is known before the launch.

/// Granlund and Montgomery's method: below 2^31, `n / value` is `(((n * multiplier) >> 32) + n) >> shift`.
#[derive(Clone, Copy, Debug)]
pub struct Divisor {
    pub value: usize,
    pub multiplier: usize,
    pub shift: usize,
}

impl Divisor {
    pub fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().trailing_zeros() as usize;
        Self { value, multiplier: (((1 << shift) - value) << 32) / value + 1, shift }
    }
}

#[cfg(test)]
mod tests {
    use ferrocaffe_engine::random::Rng;
    use ferrocaffe_engine::shape::MAX_COUNT;

    use super::Divisor;

    #[test]
    fn the_multiplier_divides_exactly() {
        let mut rng = Rng::new(1);
        for _ in 0..20_000 {
            let bits = rng.below(31);
            let value = 1 + rng.below(MAX_COUNT >> bits);
            let Divisor { multiplier, shift, .. } = Divisor::new(value);
            assert!(u32::try_from(multiplier).is_ok());
            for number in [0, value - 1, value, MAX_COUNT, MAX_COUNT / value * value - 1, rng.below(MAX_COUNT)] {
                assert_eq!((((number * multiplier) >> 32) + number) >> shift, number / value, "{number} / {value}");
            }
        }
    }
}
