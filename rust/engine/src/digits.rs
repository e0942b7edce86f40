//! Numbers as Caffe's log shows them.

/// A number as C++ streams print it: six significant digits, and an exponent only if it is very small or large.
pub fn six_digits(value: f32) -> String {
    ferrocaffe_proto::text::with_significant_digits(value.into(), 6)
}

#[cfg(test)]
mod tests {
    use super::six_digits;

    #[test]
    fn numbers_print_as_in_caffes_log() {
        let printed =
            [0.0, 1.0, 0.009_925_651, 2.402_584, 1e-5, 120_000.0, 1_234_567.0, -0.5, f32::NAN].map(six_digits);
        assert_eq!(printed, ["0", "1", "0.00992565", "2.40258", "1e-05", "120000", "1.23457e+06", "-0.5", "nan"]);
    }
}
