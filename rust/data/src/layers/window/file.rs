//! The window file of R-CNN. For each image: `# index`, its path, its channels, height and width, the number of
//! windows, and for each window `label overlap x1 y1 x2 y2`.

use std::path::{Path, PathBuf};

use ferrocaffe_proto::encoding;
use ferrocaffe_proto::headroom;

use crate::lists::{for_each_line, line_error};
use crate::{Error, Result};

const HEADER_NUMBERS: usize = 4;
const WINDOW_NUMBERS: usize = 6;

#[derive(Default)]
pub struct WindowFile {
    pub images: Vec<PathBuf>,
    pub windows: Vec<Window>,
}

#[derive(Clone, Copy)]
pub struct Window {
    /// An index into [`WindowFile::images`].
    pub image: usize,
    pub label: i32,
    pub overlap: f32,
    /// The first and the last column.
    pub columns: [i32; 2],
    pub rows: [i32; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Expected {
    Hash,
    Index,
    Path,
    Header,
    Windows { left: usize },
}

impl WindowFile {
    pub fn read(path: &Path) -> Result<WindowFile> {
        let (mut file, mut expected, mut numbers) = (WindowFile::default(), Expected::Hash, Vec::new());
        for_each_line(path, |line_number, line| {
            // A path on a line of its own may hold spaces.
            let is_path = expected == Expected::Path && !line.last().is_some_and(u8::is_ascii_digit);
            for word in line.split(|byte| byte.is_ascii_whitespace() && !is_path).filter(|word| !word.is_empty()) {
                headroom::try_reserve(&mut file.images, 1)?;
                headroom::try_reserve(&mut file.windows, 1)?;
                let next = file.take(word, expected, &mut numbers);
                expected = next.map_err(|wanted| line_error(path, line_number, word, wanted))?;
            }
            Ok(())
        })?;
        match expected {
            Expected::Hash if file.images.is_empty() => Err(Error::format(path.display(), "the window file is empty")),
            Expected::Hash => Ok(file),
            _ => Err(Error::format(path.display(), "the window file ends in the middle of an image's entry")),
        }
    }

    /// Takes one word and says what comes next. The error is what the word should have been.
    fn take(&mut self, word: &[u8], expected: Expected, numbers: &mut Vec<f64>) -> Result<Expected, &'static str> {
        let number = std::str::from_utf8(word).ok().and_then(|word| word.parse::<f64>().ok());
        let number = number.filter(|number| number.is_finite());
        let windows = |left: usize| if left == 0 { Expected::Hash } else { Expected::Windows { left } };
        match expected {
            Expected::Hash if word == b"#" => Ok(Expected::Index),
            Expected::Hash => Err("\"#\" and an image's index"),
            Expected::Index => number.map(|_| Expected::Path).ok_or("an image's index"),
            Expected::Path => {
                self.images.push(encoding::path(word));
                Ok(Expected::Header)
            }
            Expected::Header => {
                numbers.push(number.filter(|&number| number >= 0.0).ok_or("an image's size or number of windows")?);
                let Some(&[.., count]) = numbers.first_chunk::<HEADER_NUMBERS>() else { return Ok(expected) };
                numbers.clear();
                Ok(windows(count as usize))
            }
            Expected::Windows { left } => {
                numbers.push(number.ok_or("a window's label, overlap or corner")?);
                let Some(&window) = numbers.first_chunk::<WINDOW_NUMBERS>() else { return Ok(expected) };
                numbers.clear();
                let ([label, _, x1, y1, x2, y2], overlap) = (window.map(|number| number as i32), window[1] as f32);
                self.windows.push(Window {
                    image: self.images.len() - 1,
                    label,
                    overlap,
                    columns: [x1, x2],
                    rows: [y1, y2],
                });
                Ok(windows(left - 1))
            }
        }
    }
}
