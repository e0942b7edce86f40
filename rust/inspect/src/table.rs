//! Tables for a terminal.

use std::ops::Range;

use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

pub fn column_widths(rows: &[Vec<String>]) -> Vec<usize> {
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|text| text.width()).max().unwrap_or(0);
    (0..rows[0].len()).map(width).collect()
}

/// A line for each row. The columns of `numbers` are aligned on the right.
pub fn aligned(rows: &[Vec<String>], numbers: Range<usize>) -> Vec<String> {
    let widths = column_widths(rows);
    let line = |row: &Vec<String>| {
        let cell = |(column, text): (usize, &String)| {
            let gap = " ".repeat(widths[column] - text.width());
            if numbers.contains(&column) { gap + text } else { text.clone() + &gap }
        };
        row.iter().enumerate().map(cell).join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
