//! The tiles of a batch of images, and their input transforms.

use std::ops::Range;

use super::transforms::{both_axes, evaluate, input_transform};
use crate::kernel::{Ptr, pieces};
use crate::mixed::Storage;
use crate::simd::Vector;

/// Images in bf16 come here only on a processor that has it.
#[inline(always)]
pub const fn storage(is_bf16: bool) -> Storage {
    if is_bf16 { Storage::Bf16 { is_native: true } } else { Storage::F32 }
}

/// The tiles that cover the results of a batch, row by row.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub count: usize,
    side: usize,
    down: usize,
    across: usize,
}

/// A tile's image and its first pixel.
#[derive(Clone, Copy)]
pub struct Tile {
    pub image: usize,
    pub top: usize,
    pub left: usize,
}

impl Tiles {
    pub fn new(batch: usize, results: &Images, side: usize) -> Self {
        let (down, across) = (results.height.div_ceil(side), results.width.div_ceil(side));
        Self { count: batch * down * across, side, down, across }
    }

    #[inline(always)]
    pub fn iter(self, range: Range<usize>) -> impl Iterator<Item = Tile> {
        let (row, column) = (range.start / self.across, range.start % self.across);
        let mut next = Tile { image: row / self.down, top: row % self.down * self.side, left: column * self.side };
        range.map(move |_| {
            let tile = next;
            next.left += self.side;
            if next.left == self.across * self.side {
                (next.top, next.left) = (next.top + self.side, 0);
            }
            if next.top == self.down * self.side {
                (next.image, next.top) = (next.image + 1, 0);
            }
            tile
        })
    }
}

/// Channels-last images, as the tiles see them.
#[derive(Clone, Copy)]
pub struct Images {
    pub height: usize,
    pub width: usize,
    /// The distance between pixels.
    pub pixel: usize,
    /// The rows and columns of zeros before the first.
    pub pad: [usize; 2],
}

/// Where transformed tiles go: a plane for each point, with a row of channels for each tile.
#[derive(Clone, Copy)]
pub struct Planes {
    pub start: Ptr,
    pub plane: usize,
    pub row: usize,
}

/// Some channels of some tiles.
pub struct Source {
    /// The first of the channels, in the first pixel.
    pub start: Ptr,
    pub channels: usize,
    /// As many zeros as channels, which stand for every pixel outside the image.
    pub zeros: Ptr,
    pub tiles: Tiles,
    pub range: Range<usize>,
}

impl Images {
    #[inline(always)]
    pub fn offset(&self, image: usize, y: usize, x: usize) -> usize {
        ((image * self.height + y) * self.width + x) * self.pixel
    }

    #[inline(always)]
    fn pixels<const N: usize>(&self, source: &Source, tile: Tile, bytes: usize) -> [[Ptr; N]; N] {
        let mut pixels = [[source.zeros; N]; N];
        for row in 0..N {
            let y = (tile.top + row).wrapping_sub(self.pad[0]);
            for column in 0..if y < self.height { N } else { 0 } {
                let x = (tile.left + column).wrapping_sub(self.pad[1]);
                if x < self.width {
                    pixels[row][column] = source.start.add_bytes(self.offset(tile.image, y, x) * bytes);
                }
            }
        }
        pixels
    }

    /// Transforms the input under some tiles. Each row of the planes is filled up to whole vectors.
    pub unsafe fn transform_input<V: Vector, const A: usize, const IS_BF16: bool>(&self, source: &Source, to: Planes) {
        // SAFETY: by the caller.
        unsafe {
            self.transform::<V, A, A, IS_BF16>(
                source,
                to,
                #[inline(always)]
                |line| input_transform(line),
            )
        }
    }

    /// As [`Images::transform_input`], for the gradient of the tiles themselves.
    pub unsafe fn transform_gradient<V: Vector, const T: usize, const A: usize>(&self, source: &Source, to: Planes) {
        // SAFETY: by the caller.
        unsafe {
            self.transform::<V, T, A, false>(
                source,
                to,
                #[inline(always)]
                |line| evaluate(line),
            )
        }
    }

    #[inline(always)]
    unsafe fn transform<V: Vector, const N: usize, const A: usize, const IS_BF16: bool>(
        &self,
        source: &Source,
        to: Planes,
        along_axis: impl Fn([V; N]) -> [V; A],
    ) {
        V::enter(
            #[inline(always)]
            move || {
                let storage = storage(IS_BF16);
                for (index, tile) in source.tiles.iter(source.range.clone()).enumerate() {
                    let pixels = self.pixels::<N>(source, tile, storage.bytes());
                    for channels in pieces(0..source.channels, V::LANES) {
                        let first = to.start + index * to.row + channels.start;
                        // SAFETY: the caller vouches for the source and the planes; other pixels are the zeros.
                        unsafe {
                            both_axes!(
                                N => A,
                                |y, x| storage.load::<V, 1>(pixels[y][x].add_bytes(channels.start * storage.bytes()), channels.len())[0],
                                |line| along_axis(line),
                                |y, row| for x in 0..A {
                                    row[x].store(first + (y * A + x) * to.plane);
                                }
                            );
                        }
                    }
                }
            },
        );
    }
}
