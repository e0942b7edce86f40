//! The output transform, and the epilogue.

use std::ops::Range;

use super::tiles::{Images, Planes, Tiles};
use super::transforms::{both_axes, output_transform};
use crate::epilogue::Epilogue;
use crate::kernel::{Call, Ptr, pieces};
use crate::mixed::Writer;
use crate::simd::Vector;

#[derive(Clone, Copy)]
pub struct Destination {
    pub images: Images,
    pub tiles: Tiles,
    /// For bf16, where there is no gate.
    pub writer: Writer,
}

impl Destination {
    /// Stores some channels of some tiles, times the call's factors. The products start with the first of both.
    pub unsafe fn store<V: Vector, const T: usize, const A: usize, const IS_BF16: bool>(
        self,
        call: &Call<'_>,
        products: Planes,
        tiles: Range<usize>,
        channels: Range<usize>,
    ) {
        let (Self { images, writer, .. }, Call { epilogue, factors, .. }) = (self, *call);
        V::enter(
            #[inline(always)]
            move || {
                for (index, tile) in self.tiles.iter(tiles).enumerate() {
                    let (height, width) = (images.height - tile.top, images.width - tile.left);
                    for some in pieces(channels.clone(), V::LANES) {
                        let first = products.start + index * products.row + (some.start - channels.start);
                        // SAFETY: the caller vouches for the products, and only pixels inside the image are stored.
                        unsafe {
                            let of_channels = |all: Option<Ptr>| all.map(|all| all + some.start);
                            let factor = load_or(of_channels(factors), some.len(), 1.0);
                            let bias = load_or::<V>(of_channels(epilogue.bias), some.len(), 0.0);
                            both_axes!(
                                A => T,
                                |y, x| V::load(first + (y * A + x) * products.plane),
                                |line| output_transform(line),
                                |y, row| if y < height {
                                    let start = images.offset(tile.image, tile.top + y, tile.left) + some.start;
                                    // Pixels beyond the image repeat the last.
                                    let (mut pixels, mut strips) = ([start; T], [[row[0].mul_add(factor, bias)]; T]);
                                    for x in 1..T {
                                        (pixels[x], strips[x]) = match x < width {
                                            true => (start + x * images.pixel, [row[x].mul_add(factor, bias)]),
                                            false => (pixels[x - 1], strips[x - 1]),
                                        };
                                    }
                                    match IS_BF16 {
                                        true => writer.store(pixels, strips, some.len()),
                                        false => Epilogue { bias: None, ..epilogue }.store_rows(pixels, strips, some.len()),
                                    }
                                }
                            );
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
unsafe fn load_or<V: Vector>(from: Option<Ptr>, count: usize, otherwise: f32) -> V {
    // SAFETY: by the caller.
    if let Some(from) = from { unsafe { V::load_up_to(from, count) } } else { V::splat(otherwise) }
}
