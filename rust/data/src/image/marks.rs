//! Boxes with captions, drawn onto a picture.

use std::ops::Range;

use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster, get_raster_width};

use super::Image;

const WEIGHT: FontWeight = FontWeight::Bold;
const GLYPH_HEIGHT: RasterHeight = RasterHeight::Size32;
const GLYPH_WIDTH: usize = get_raster_width(WEIGHT, GLYPH_HEIGHT);

/// A letter's pixel is the mean of so many samples of its glyph along each axis.
const SAMPLES: usize = 4;
const LEAST_TEXT_HEIGHT: usize = 14;
/// Text and lines grow with the picture, so that they look the same when it is scaled to a screen.
const LINES_OF_TEXT: usize = 36;

/// Blue, green, red. All are light enough for black letters.
const COLOURS: [[u8; 3]; 8] = [
    [64, 170, 255],
    [110, 230, 60],
    [255, 200, 70],
    [200, 130, 255],
    [70, 230, 250],
    [255, 160, 180],
    [120, 120, 255],
    [210, 230, 90],
];

/// A box around something in a picture.
#[derive(Clone, Debug)]
pub struct Mark {
    /// Left, top, right and bottom, in pixels. What lies outside the picture is cut off.
    pub corners: [usize; 4],
    /// Marks of one class have one colour.
    pub class: usize,
    pub caption: String,
}

impl Image {
    /// Draws the marks. Earlier ones cover later ones, and no line covers a caption.
    pub fn mark(&mut self, marks: &[Mark]) {
        let text_height = (self.height.max(self.width) / LINES_OF_TEXT).max(LEAST_TEXT_HEIGHT);
        let line = text_height / 7;
        for mark in marks.iter().rev() {
            let ([left, top, right, bottom], colour) = (self.inside(mark.corners), COLOURS[mark.class % COLOURS.len()]);
            let sides =
                |start: usize, end: usize| [start..end.min(start + line), end.saturating_sub(line).max(start)..end];
            for (rows, columns) in sides(top, bottom).into_iter().zip(sides(left, right)) {
                self.paint(rows, left..right, |_, _| colour);
                self.paint(top..bottom, columns, |_, _| colour);
            }
        }
        marks.iter().rev().for_each(|mark| self.caption(mark, text_height));
    }

    fn inside(&self, corners: [usize; 4]) -> [usize; 4] {
        std::array::from_fn(|at| corners[at].min([self.width, self.height][at % 2]))
    }

    /// It stands on its box, or hangs inside where there is no room above.
    fn caption(&mut self, mark: &Mark, height: usize) {
        let glyph = |letter| get_raster(letter, WEIGHT, GLYPH_HEIGHT).or(get_raster('?', WEIGHT, GLYPH_HEIGHT));
        let glyphs: Vec<_> = mark.caption.chars().take(self.width).filter_map(glyph).collect();
        let (margin, colour) = (height / 4, COLOURS[mark.class % COLOURS.len()]);
        let width = glyphs.len() * GLYPH_WIDTH * height / GLYPH_HEIGHT.val() + 2 * margin;
        let [left, top, ..] = self.inside(mark.corners);
        let (left, top) = (left.min(self.width.saturating_sub(width)), top.checked_sub(height).unwrap_or(top));
        let ink = |row: usize, column: usize, sample: usize| {
            let in_glyphs =
                |pixel: usize, sample: usize| (pixel * SAMPLES + sample) * GLYPH_HEIGHT.val() / (height * SAMPLES);
            let (y, x) = (in_glyphs(row, sample / SAMPLES), in_glyphs(column.checked_sub(margin)?, sample % SAMPLES));
            glyphs.get(x / GLYPH_WIDTH)?.pixel(x % GLYPH_WIDTH, y).map(usize::from)
        };
        self.paint(top..top + height, left..left + width, |row, column| {
            let samples = (0..SAMPLES * SAMPLES).filter_map(|sample| ink(row - top, column - left, sample));
            let paper = 255 - samples.sum::<usize>() / (SAMPLES * SAMPLES);
            colour.map(|value| (usize::from(value) * paper / 255) as u8)
        });
    }

    fn paint(&mut self, rows: Range<usize>, columns: Range<usize>, colour: impl Fn(usize, usize) -> [u8; 3]) {
        for row in rows.start..rows.end.min(self.height) {
            for column in columns.start..columns.end.min(self.width) {
                let pixel = &mut self.pixels[(row * self.width + column) * self.channels..][..self.channels];
                pixel.iter_mut().zip(colour(row, column)).for_each(|(value, new)| *value = new);
            }
        }
    }
}
