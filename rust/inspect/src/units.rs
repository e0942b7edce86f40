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

/// Three significant digits, in the largest unit that is no larger than the count.
fn in_units(count: u64, step: f64, units: &[&str]) -> String {
    let (mut value, mut unit) = (count as f64, 0);
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = if unit == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

/// `61.0 M`.
pub fn abbreviated(count: u64) -> String {
    in_units(count, 1000.0, &["", " k", " M", " G", " T", " P", " E"])
}

/// `233 MiB`.
pub fn bytes(count: u64) -> String {
    in_units(count, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"])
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
        assert_eq!([999, 1000, 999_600, 60_965_024].map(abbreviated), ["999", "1.00 k", "1.00 M", "61.0 M"]);
        assert_eq!([4, 1010, 243_860_096].map(bytes), ["4 B", "0.99 KiB", "233 MiB"]);
        assert_eq!([0.012_345_6, 12_345.6, -2.5, 1e-7].map(rounded), ["0.01235", "12,346", "-2.5", "1e-07"]);
    }
}
