//! A task's padded copy of its rows of one group, as the microkernel's words.
//!
//! Rows are sorted into a plane for each remainder by the stride, so that position `(y, x)` starts `y * row + x` pitches
//! into the copy. A tile of AMX may then run from one row into the next. The padding before a row also serves as that
//! after the row before.

use std::ops::Range;

use super::format::{Format, copy_bytes};
use super::geometry::Product;
use super::microkernels::{Microkernel, TILE, Word};
use super::requantize::NO_PIXEL;
use crate::kernel::Ptr;

/// How the depth is cut into runs of consecutive words.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Depth {
    pub word: Word,
    /// So many groups are taken as one, with zeros in its filter, to fill a vector.
    pub merged: usize,
    /// The channels of such a group.
    pub sources: usize,
    /// The neighbouring taps of a row that make one run, and its words, of which the last may be padding.
    pub taps: usize,
    pub words: usize,
}

impl Depth {
    pub fn new(product: &Product, microkernel: &Microkernel) -> Self {
        let divisors =
            (1..=product.groups.min(microkernel.lanes)).filter(|&count| product.groups.is_multiple_of(count));
        let elements = microkernel.word.elements();
        let cost = |merged: usize| {
            let words = (merged * product.sources).div_ceil(elements);
            (merged * product.columns).div_ceil(microkernel.lanes) * (words + 4) * (product.groups / merged)
        };
        let merged = divisors.min_by_key(|&merged| cost(merged)).unwrap_or(1);
        let (sources, phases) = (merged * product.sources, &product.across.phases);
        let is_run = |taps: &Vec<super::geometry::Tap>| {
            taps.len() == phases[0].len() && taps.windows(2).all(|pair| pair[0].offset + 1 == pair[1].offset)
        };
        let taps = if phases.iter().all(is_run) { phases[0].len().max(1) } else { 1 };
        let words = microkernel.run_length((taps * sources).div_ceil(elements));
        Self { word: microkernel.word, merged, sources, taps, words }
    }

    pub fn runs(&self, product: &Product, phase: usize) -> usize {
        let [down, across] = product.taps_of(phase);
        down.len() * across.len() / self.taps
    }
}

pub struct Staging {
    depth: Depth,
    format: Format,
    /// Whether the source is fit to be read where it lies.
    pub is_in_place: bool,
    /// The bytes of a pixel, and the positions of a row.
    pixel: usize,
    row: usize,
    /// The bytes between positions.
    pub pitch: usize,
    /// The remainders that any tap has.
    remainders: Vec<usize>,
    /// The rows beneath an image's last row of positions.
    halo: usize,
}

/// For each row of the microkernel's blocks: its bytes into the copy, and its first element in the output.
pub struct Pixels<'a> {
    pub sources: &'a [usize],
    pub outputs: &'a [usize],
}

impl Staging {
    pub fn new(product: &Product, depth: Depth, format: Format, has_tiles: bool) -> Self {
        let (down, across) = (&product.down, &product.across);
        let filled = depth.sources * depth.word.element_bytes();
        let is_in_place = product.is_pointwise
            && matches!(depth.word, Word::Bytes | Word::Bf16)
            && filled == 4 * depth.words
            && (down.sources >= TILE || !has_tiles);
        let pixel = match depth.taps {
            _ if is_in_place => product.groups * product.sources * format.bytes(),
            1 => 4 * depth.words,
            _ => filled,
        };
        // A run's padding meets zeros in the filter, but must not hold another image's infinities.
        let excess = (4 * depth.words).div_ceil(pixel) - depth.taps;
        let needed = (across.positions() - 1) * across.stride + across.reach() + 1 + excess;
        let shared = needed.saturating_sub(across.pad + across.sources).min(across.pad);
        let row = (needed - shared).div_ceil(across.stride).max(across.positions());
        let mut remainders: Vec<usize> = down.phases.iter().flatten().map(|tap| tap.offset % down.stride).collect();
        remainders.sort_unstable();
        remainders.dedup();
        Self {
            depth,
            format,
            is_in_place,
            pixel,
            row,
            pitch: pixel * across.stride,
            remainders,
            halo: down.reach() / down.stride,
        }
    }

    /// The most positions in a plane for so many rows, which may start anywhere in an image.
    pub fn positions(&self, product: &Product, rows: usize) -> usize {
        let images = ((rows - 1).div_ceil(product.down.positions()) + 1).min(product.images);
        (rows + images * self.halo).saturating_mul(self.row)
    }

    /// With room for the padding after the last row, and for a tile that starts at the last position.
    fn plane_bytes(&self, product: &Product, rows: usize) -> usize {
        let positions = self.positions(product, rows).saturating_add(TILE);
        (positions.saturating_mul(self.pitch).min(usize::MAX / 256) + product.across.pad * self.pixel)
            .next_multiple_of(64)
    }

    pub fn bytes(&self, product: &Product, rows: usize) -> usize {
        if self.is_in_place { 0 } else { self.remainders.len() * self.plane_bytes(product, rows) }
    }

    /// Where each run of a phase starts, in a copy for up to so many rows.
    pub fn runs(&self, product: &Product, phase: usize, rows: usize) -> Vec<usize> {
        let ([down, across], stride) = (product.taps_of(phase), product.down.stride);
        let start = |offset: usize| {
            let plane = self.remainders.partition_point(|&remainder| remainder < offset % stride);
            plane * self.plane_bytes(product, rows) + offset / stride * self.row * self.pitch
        };
        let of_row = |row: usize| across.iter().step_by(self.depth.taps).map(move |tap| row + tap.offset * self.pixel);
        down.iter().flat_map(|tap| of_row(start(tap.offset))).collect()
    }

    /// The code of zero in the copy.
    pub fn zero(&self) -> f32 {
        self.format.zero - if self.depth.word == Word::SignedBytes { 128.0 } else { 0.0 }
    }

    /// Lists the pixels of a phase in some rows, in room for twice `capacity` numbers: [`Staging::positions`] and a tile.
    #[inline(always)]
    pub unsafe fn pixels<'a>(
        &self,
        product: &Product,
        phase: usize,
        rows: Range<usize>,
        has_tiles: bool,
        room: Ptr,
        capacity: usize,
    ) -> Pixels<'a> {
        let (down, across) = (&product.down, &product.across);
        // SAFETY: by the caller.
        let (sources, outputs) =
            unsafe { std::slice::from_raw_parts_mut(room.0.cast::<usize>(), 2 * capacity) }.split_at_mut(capacity);
        let (y_phase, x_phase) = (phase / across.phases.len(), phase % across.phases.len());
        let channels = product.groups * product.columns;
        let (width, step) =
            (across.results.saturating_sub(x_phase).div_ceil(across.phases.len()), across.phases.len() * channels);
        // In place, the last tile moves back into the source.
        let last_tile = if self.is_in_place { down.sources.saturating_sub(TILE) } else { usize::MAX };
        let (mut count, mut tile) = (0, 0..0);
        let mut add = |positions: Range<usize>, mut output: usize, step: usize| {
            if !has_tiles {
                let places = sources[count..].iter_mut().zip(&mut outputs[count..count + positions.len()]);
                for (index, (source, place)) in places.enumerate() {
                    (*source, *place) = ((positions.start + index) * self.pitch, output + index * step);
                }
                count += positions.len();
                return;
            }
            for position in positions {
                if position >= tile.end {
                    tile = position.min(last_tile)..position.min(last_tile) + TILE;
                    sources[count] = tile.start * self.pitch;
                    outputs[count..count + TILE].fill(NO_PIXEL);
                    count += TILE;
                }
                outputs[count + position - tile.end] = output;
                output += step;
            }
        };
        if product.is_pointwise {
            add(if self.is_in_place { rows.clone() } else { 0..rows.len() }, rows.start * channels, channels);
        } else {
            let mut start = 0;
            for (image, own) in segments(product, rows) {
                for y in own.map(|position| position * down.phases.len() + y_phase) {
                    if y < down.results {
                        add(
                            start..start + width,
                            ((image * down.results + y) * across.results + x_phase) * channels,
                            step,
                        );
                    }
                    start += self.row;
                }
                start += self.halo * self.row;
            }
        }
        Pixels { sources: &sources[..count], outputs: &outputs[..count] }
    }

    /// Copies a merged group's channels of what some rows read, in a copy for up to `most` rows. Returns its start.
    #[inline(always)]
    pub unsafe fn copy(
        &self,
        product: &Product,
        source: Ptr,
        group: usize,
        rows: Range<usize>,
        most: usize,
        room: Ptr,
    ) -> Ptr {
        let (down, across) = (&product.down, &product.across);
        let (source, channels) = (self.format.at(source, group * self.depth.sources), product.groups * product.sources);
        if self.is_in_place {
            return source;
        }
        if product.is_pointwise {
            // SAFETY: by the caller.
            unsafe { self.copy_pixels(self.format.at(source, rows.start * channels), channels, rows.len(), room) };
            return room;
        }
        let length = self.row * across.stride;
        let inside = across.pad.min(length)..length.min(across.pad + across.sources);
        for (plane, remainder) in self.remainders.iter().enumerate() {
            let mut to = room.add_bytes(plane * self.plane_bytes(product, most));
            // SAFETY: the caller vouches for the room, and only rows and columns of the source are read.
            unsafe {
                for (image, own) in segments(product, rows.clone()) {
                    for position in own.start..own.end + self.halo {
                        match (position * down.stride + remainder).checked_sub(down.pad).filter(|&y| y < down.sources) {
                            Some(y) => {
                                let from =
                                    self.format.at(source, (image * down.sources + y) * across.sources * channels);
                                self.fill(to, inside.start * self.pixel);
                                self.copy_pixels(from, channels, inside.len(), to.add_bytes(inside.start * self.pixel));
                                self.fill(to.add_bytes(inside.end * self.pixel), (length - inside.end) * self.pixel);
                            }
                            None => self.fill(to, length * self.pixel),
                        }
                        to = to.add_bytes(length * self.pixel);
                    }
                }
                self.fill(to, across.pad * self.pixel);
            }
        }
        room
    }

    #[inline(always)]
    unsafe fn fill(&self, to: Ptr, bytes: usize) {
        let zero = self.zero() as i16;
        // SAFETY: by the caller.
        unsafe {
            match self.depth.word {
                _ if bytes == 0 => {}
                Word::Shorts => std::slice::from_raw_parts_mut(to.0.cast::<i16>(), bytes / 2).fill(zero),
                _ => to.0.cast::<u8>().write_bytes(zero as u8, bytes),
            }
        }
    }

    /// The source's pixels are `channels` apart.
    #[inline(always)]
    unsafe fn copy_pixels(&self, from: Ptr, channels: usize, count: usize, to: Ptr) {
        let (sources, element) = (self.depth.sources, self.depth.word.element_bytes());
        let padding = self.pixel - sources * element;
        let (count, length) = if channels == sources && padding == 0 { (1, count * sources) } else { (count, sources) };
        // A small group's pixel is one move.
        let (is_copy, stride) =
            (matches!(self.depth.word, Word::Bytes | Word::Bf16) && padding == 0, channels * element);
        // SAFETY: by the caller.
        unsafe {
            match length * element {
                16 if is_copy => return gather_pixels::<16>(from, stride, count, to),
                32 if is_copy => return gather_pixels::<32>(from, stride, count, to),
                64 if is_copy => return gather_pixels::<64>(from, stride, count, to),
                _ => {}
            }
        }
        for pixel in 0..count {
            let (from, to) = (self.format.at(from, pixel * channels), to.add_bytes(pixel * self.pixel));
            // SAFETY: by the caller.
            unsafe {
                match self.depth.word {
                    Word::Bytes | Word::Bf16 => copy_bytes(from, to, length * element),
                    Word::SignedBytes => map_codes(from, to, length, |code| code ^ 0x80),
                    Word::Shorts => map_codes(from, to, length, i16::from),
                }
                self.fill(to.add_bytes(length * element), padding);
            }
        }
    }
}

/// The source's pixels are `stride` bytes apart. The next group's line is prefetched.
#[inline(always)]
unsafe fn gather_pixels<const BYTES: usize>(from: Ptr, stride: usize, count: usize, to: Ptr) {
    for pixel in 0..count {
        from.add_bytes(pixel * stride + 64).prefetch();
        // SAFETY: by the caller.
        unsafe {
            to.0.cast::<[u8; BYTES]>().add(pixel).write(from.add_bytes(pixel * stride).0.cast::<[u8; BYTES]>().read())
        };
    }
}

#[inline(always)]
unsafe fn map_codes<T: Copy>(from: Ptr, to: Ptr, count: usize, convert: impl Fn(u8) -> T) {
    let (from, to, mut at) = (from.0.cast::<u8>(), to.0.cast::<T>(), 0);
    // SAFETY: by the caller.
    unsafe {
        while at + 16 <= count {
            let codes = from.add(at).cast::<[u8; 16]>().read();
            for (lane, code) in codes.into_iter().enumerate() {
                to.add(at + lane).write(convert(code));
            }
            at += 16;
        }
        for at in at..count {
            to.add(at).write(convert(from.add(at).read()));
        }
    }
}

/// Each image that has some of these rows, with its own numbers for them.
#[inline(always)]
fn segments(product: &Product, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let height = product.down.positions();
    (rows.start / height..rows.end.div_ceil(height))
        .map(move |image| (image, rows.start.saturating_sub(image * height)..height.min(rows.end - image * height)))
}
