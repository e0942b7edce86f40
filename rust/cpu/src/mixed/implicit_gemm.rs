//! Convolution, dgrad and InnerProduct in int8 or bf16: an implicit GEMM whose rows are pixels.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;

use super::format::Storage;
use super::geometry::Product;
use super::microkernels::{Ahead, Block, MAX_ROWS, MAX_WIDTH, Microkernel, TILE, Word};
use super::packing::{Panel, Panels};
use super::partition::{CACHED_FILTER, Partition};
use super::requantize::{Requantizer, Scaling, Sums};
use super::staging::{Depth, Pixels, Staging};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, Scratch, Site, pieces};
use crate::simd::Vector;

/// A block's sums, and what a wider vector may read beyond them.
const SUMS: usize = MAX_ROWS * MAX_WIDTH + LINE;

/// A fused microkernel takes several blocks at once, as long as so many bytes of pixels stay in L1.
const MOST_FUSED_BLOCKS: usize = 4;
const CACHED_PIXELS: usize = 12 << 10;

pub fn compile<V: Vector>(site: Site<'_>, product: Product) -> Box<dyn Kernel> {
    let requantizer = Requantizer::new(site);
    let is_int8 = requantizer.input.storage == Storage::Codes;
    let microkernel = if is_int8 { Microkernel::for_int8(site) } else { Microkernel::for_bf16(site) };
    let depth = Depth::new(&product, &microkernel);
    let staging = Staging::new(&product, depth, requantizer.input, microkernel.has_tiles);
    let panels = Panels::new(&product, depth, &microkernel, staging.zero());
    let partition = Partition::new(&product, &panels, &microkernel, site.threads);
    let runs = (0..product.phases()).map(|phase| staging.runs(&product, phase, partition.most_rows())).collect();
    let capacity =
        (staging.positions(&product, partition.most_rows()).min(usize::MAX / 256) + TILE).next_multiple_of(LINE);
    let gemm =
        Gemm { product, microkernel, words: depth.words, staging, panels, partition, runs, capacity, requantizer };
    Box::new(ImplicitGemm::<V>(gemm, PhantomData))
}

struct ImplicitGemm<V>(Gemm, PhantomData<V>);

struct Gemm {
    product: Product,
    microkernel: Microkernel,
    words: usize,
    staging: Staging,
    panels: Panels,
    partition: Partition,
    /// Those of each phase.
    runs: Vec<Vec<usize>>,
    /// The most rows that a task's blocks have.
    capacity: usize,
    requantizer: Requantizer,
}

/// Where the parts of a thread's scratch start, after the sums.
struct Layout {
    factors: usize,
    offsets: usize,
    pixels: usize,
    copy: usize,
}

/// A phase of some rows and of some panels of one group.
struct Work<'a> {
    image: Ptr,
    phase: usize,
    pixels: &'a Pixels<'a>,
    panels: Range<usize>,
    /// From the first panel's first channel on.
    scaling: Scaling,
    sums: Ptr,
}

impl<V: Vector> Kernel for ImplicitGemm<V> {
    fn scratch(&self) -> Scratch {
        let Gemm { staging, product, partition, .. } = &self.0;
        Scratch { shared: 0, per_thread: self.0.layout().copy + staging.bytes(product, partition.most_rows()) / 4 }
    }

    fn packing(&self) -> Option<Packing> {
        Some(self.0.panels.packing(&self.0.product))
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        let Gemm { panels, product, microkernel, .. } = &self.0;
        call.parallel_ranges::<V>(
            panels.groups * panels.count,
            4 * microkernel.width * panels.depth(),
            #[inline(always)]
            |part, _| {
                for index in part {
                    // SAFETY: by the caller.
                    unsafe { panels.pack(product, call.inputs[1], index, to) };
                }
            },
        );
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let gemm = &self.0;
        call.parallel_for::<V>(
            gemm.partition.tasks(),
            #[inline(always)]
            // SAFETY: by the caller; tasks differ in their rows or their channels.
            |task, scratch| unsafe { gemm.task(call, task, scratch, Requantizer::store::<V>) },
        );
        Ok(())
    }
}

type Store = unsafe fn(&Requantizer, &crate::epilogue::Epilogue, &Sums<'_>);

impl Gemm {
    fn layout(&self) -> Layout {
        let columns = self.panels.columns.next_multiple_of(LINE);
        let pixels = SUMS + 2 * columns;
        Layout {
            factors: SUMS,
            offsets: SUMS + columns,
            pixels,
            copy: pixels + 2 * self.capacity * size_of::<usize>() / 4,
        }
    }

    #[inline(always)]
    unsafe fn task(&self, call: &Call<'_>, task: usize, scratch: Ptr, store: Store) {
        let Self { product, staging, panels, microkernel, .. } = self;
        let ([rows, own], layout, packed) = (self.partition.locate(task), self.layout(), call.inputs[1]);
        let scaling = Scaling { factors: scratch + layout.factors, offsets: scratch + layout.offsets };
        let _tiles = microkernel.start(Microkernel::step(self.words));
        let mut listed = None;
        for group in own.start / panels.count..own.end.div_ceil(panels.count) {
            let chosen = own.start.max(group * panels.count)..own.end.min((group + 1) * panels.count);
            let channels = panels.panel(chosen.start).channels.start..panels.panel(chosen.end - 1).channels.end;
            // SAFETY: by the caller; the scratch has its layout's parts.
            unsafe {
                let image = staging.copy(
                    product,
                    call.inputs[0],
                    group,
                    rows.clone(),
                    self.partition.most_rows(),
                    scratch + layout.copy,
                );
                for phase in 0..product.phases() {
                    let pixels = match listed.take().filter(|_| product.phases() == 1) {
                        Some(pixels) => pixels,
                        None => staging.pixels(
                            product,
                            phase,
                            rows.clone(),
                            microkernel.has_tiles,
                            scratch + layout.pixels,
                            self.capacity,
                        ),
                    };
                    let [scales, excess] =
                        [panels.scales(packed), panels.excess(packed, phase)].map(|all| all + channels.start);
                    self.requantizer.prepare(&call.epilogue, channels.clone(), scales, excess, scaling);
                    self.multiply(
                        call,
                        &Work { image, phase, pixels: &pixels, panels: chosen.clone(), scaling, sums: scratch },
                        store,
                    );
                    listed = Some(pixels);
                }
            }
        }
    }

    /// Unless it is fused, each block's epilogue runs during the next block's products.
    #[inline(never)]
    unsafe fn multiply(&self, call: &Call<'_>, work: &Work<'_>, store: Store) {
        let Self { microkernel, panels, words, .. } = self;
        let (Pixels { sources, outputs }, runs, pitch) = (work.pixels, &self.runs[work.phase][..], self.staging.pitch);
        let first_channel = panels.panel(work.panels.start).channels.start;
        let ahead_of_pixel = microkernel.rows * self.product.across.phases.len() * panels.groups * panels.columns;
        let finish = |sums: Option<Sums<'_>>| {
            // SAFETY: by the caller.
            sums.inspect(|sums| unsafe { store(&self.requantizer, &call.epilogue, sums) });
        };
        let (mut pending, step) = (None, Microkernel::step(*words));
        let (fused, writer) =
            (microkernel.fused.filter(|_| call.epilogue.gate.is_none()), self.requantizer.writer(&call.epilogue));
        let most_blocks = if fused.is_some() { MOST_FUSED_BLOCKS } else { 1 };
        let height = microkernel.rows * (CACHED_PIXELS / (microkernel.rows * pitch)).clamp(1, most_blocks);
        let mut block = |rows: Range<usize>, panel: &Panel, ahead: Ahead| {
            let (image, width, sums) = (work.image, panel.width, work.sums);
            let filter = panels.at(call.inputs[1], panel, work.phase);
            let block = Block {
                image,
                rows: &sources[rows.clone()],
                pitch,
                runs,
                words: *words,
                step,
                panel: filter,
                width,
                ahead,
                sums,
            };
            let results = Sums {
                start: sums,
                stride: width,
                are_integers: microkernel.word != Word::Bf16,
                pixels: &outputs[rows],
                channel: panel.channels.start,
                count: panel.channels.len(),
                scaling: work.scaling.at(panel.channels.start - first_channel),
                ahead: ahead_of_pixel,
            };
            // SAFETY: by the caller.
            unsafe {
                if let Some(fused) = fused {
                    return fused(&block, &results, &writer);
                }
                (microkernel.multiply)(&block, &mut || finish(pending));
            }
            pending = Some(results);
        };
        let (panel_bytes, blocks) = (4 * microkernel.width * runs.len() * words, || pieces(0..sources.len(), height));
        let chosen = panels.all(work.panels.clone());
        if panel_bytes * work.panels.len() <= CACHED_FILTER {
            let is_streamed = self.staging.is_in_place && panels.groups == 1;
            let bytes = if is_streamed { (height * pitch).div_ceil(work.panels.len()) } else { 0 };
            for rows in blocks() {
                let mut next = work.image.add_bytes(sources[rows.start] + height * pitch);
                for panel in chosen.clone() {
                    block(rows.clone(), &panel, Ahead { start: next, bytes });
                    next = next.add_bytes(bytes);
                }
            }
        } else {
            let bytes = panel_bytes.div_ceil(sources.len().div_ceil(height).max(1));
            for panel in chosen {
                let mut next = panels.at(call.inputs[1], &panel, work.phase) + panels.depth() * panel.width;
                for rows in blocks() {
                    block(rows, &panel, Ahead { start: next, bytes });
                    next = next.add_bytes(bytes);
                }
            }
        }
        finish(pending);
    }
}
