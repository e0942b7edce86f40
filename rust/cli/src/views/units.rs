//! Numbers as people read them.

use ferrocaffe_proto::text::with_significant_digits;

/// `1,234,567`.
pub fn grouped(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

/// Four significant digits, or all those before the point.
pub fn rounded(value: f64) -> String {
    if (1e3..1e9).contains(&value) { grouped(value.round() as u64) } else { with_significant_digits(value, 4) }
}

/// `1:02:05`.
pub fn duration(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short() {
        assert_eq!([0, 999, 1000, 60_965_024].map(grouped), ["0", "999", "1,000", "60,965,024"]);
        assert_eq!([0.012_345_6, 12_345.6, -2.5, 1e-7].map(rounded), ["0.01235", "12,346", "-2.5", "1e-07"]);
    }
}
