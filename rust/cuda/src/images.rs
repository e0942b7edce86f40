//! Makes a net's input of a batch of images: one upload of bytes and files, nvJPEG for the files, and one kernel.

use std::ops::Range;
use std::sync::Arc;

use ferrocaffe_engine::images::{Batch, ImageWriter, Item, Jpeg, Source};
use ferrocaffe_engine::shape::count;
use ferrocaffe_engine::{Address, BufferHandle, Result, error};
use parking_lot::Mutex;

use crate::compiler::on_compiler_threads;
use crate::driver::{Allocation, Event, Grid, PinnedBytes, Stream, gate};
use crate::gpu::Gpu;
use crate::kernels::{self, BLOCK, ImageOperands};
use crate::{libraries, nvjpeg};

/// The sizes of `Item` and `Taps` in `images.cu`.
const ITEM_BYTES: usize = 32;
const TAPS_BYTES: usize = 12;

/// The most that decoded files take at a time, unless one alone takes more.
const DECODED_BYTES: usize = 256 << 20;
const PITCH_ALIGNMENT: usize = 256;

const MAX_IDLE: usize = 4;

pub(crate) struct Images {
    /// Dropped before the card.
    idle: Mutex<Vec<Workspace>>,
    gpu: Arc<Gpu>,
}

/// What one thread needs to write a batch.
struct Workspace {
    decoder: Option<nvjpeg::Decoder>,
    staging: Option<PinnedBytes>,
    stream: Stream,
    fence: Event,
}

/// Where the parts of an upload begin. It starts with the items.
struct Layout {
    scales: usize,
    means: usize,
    /// The planes or the taps of each item that is given.
    sources: Vec<usize>,
    bytes: usize,
    /// The items that are decoded together, in turn into one buffer.
    rounds: Vec<Range<usize>>,
    /// Where each item that is given begins in that buffer.
    decoded: Vec<usize>,
    decoded_bytes: usize,
}

fn pitch(jpeg: &Jpeg) -> usize {
    jpeg.size[1].next_multiple_of(PITCH_ALIGNMENT)
}

impl Layout {
    fn of(batch: &Batch<'_>) -> Self {
        let [items, channels, height, width] = batch.shape;
        let scales = items * ITEM_BYTES;
        let means = scales + size_of_val(batch.scales);
        let mut bytes = means + size_of_val(batch.means);
        let (mut sources, mut rounds, mut decoded) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first, mut used, mut decoded_bytes) = (0, 0, 0);
        for (index, item) in batch.items.iter().enumerate() {
            let (uploaded, planes) = match item.source {
                Source::Planes { .. } => (channels * height * width, 0),
                Source::Jpeg(jpeg) => ((height + width) * TAPS_BYTES, channels * jpeg.size[0] * pitch(jpeg)),
            };
            if used > 0 && used + planes > DECODED_BYTES {
                rounds.push(first..index);
                (first, used) = (index, 0);
            }
            sources.push(bytes);
            decoded.push(used);
            bytes += uploaded.next_multiple_of(size_of::<u32>());
            used += planes;
            decoded_bytes = decoded_bytes.max(used);
        }
        rounds.push(first..items);
        Self { scales, means, sources, bytes, rounds, decoded, decoded_bytes }
    }

    /// Fills the upload, which will lie at `uploaded`.
    fn pack(&self, batch: &Batch<'_>, staging: &mut [u8], uploaded: Address, decoded: Address) {
        let [_, channels, height, width] = batch.shape;
        staging[..self.scales].fill(0);
        put(&mut staging[self.scales..], batch.scales.iter().chain(batch.means).map(|value| value.to_ne_bytes()));
        for (index, &Item { source, crop }) in batch.items.iter().enumerate() {
            let (own, out) = (uploaded + self.sources[index], &mut staging[self.sources[index]..]);
            let (addresses, [rows, pitch]) = match source {
                Source::Planes { bytes, size } if size == [height, width] => {
                    out[..channels * height * width].copy_from_slice(&bytes[..channels * height * width]);
                    ([own, 0], size)
                }
                Source::Planes { bytes, size } => {
                    for (row, out) in out.chunks_exact_mut(width).take(channels * height).enumerate() {
                        out.copy_from_slice(&bytes[(row / height * size[0] + row % height) * size[1]..][..width]);
                    }
                    ([own, 0], [height, width])
                }
                Source::Jpeg(jpeg) => {
                    for (taps, out) in jpeg.taps.iter().flatten().zip(out.chunks_exact_mut(TAPS_BYTES)) {
                        put(out, taps.positions.map(u32::to_ne_bytes));
                        put(&mut out[size_of_val(&taps.positions)..], taps.weights.map(u16::to_ne_bytes));
                    }
                    ([decoded + self.decoded[index], own], [jpeg.size[0], pitch(jpeg)])
                }
            };
            let first_mean = crop.top * batch.mean_strides[1] + crop.left * batch.mean_strides[2];
            let (pointers, words) = staging[index * ITEM_BYTES..].split_at_mut(2 * size_of::<u64>());
            put(pointers, addresses.map(|address| (address as u64).to_ne_bytes()));
            put(words, [rows * pitch, pitch, first_mean, crop.mirror.into()].map(|word| (word as u32).to_ne_bytes()));
        }
    }
}

fn put<const N: usize>(out: &mut [u8], fields: impl IntoIterator<Item = [u8; N]>) {
    out.as_chunks_mut().0.iter_mut().zip(fields).for_each(|(out, field)| *out = field);
}

impl Images {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self { idle: Mutex::default(), gpu }
    }

    fn new_decoder(&self) -> Result<nvjpeg::Decoder> {
        let (library, made) = (libraries::nvjpeg()?, Mutex::new(None));
        on_compiler_threads(1, || {
            self.gpu.context.bind()?;
            *made.lock() = Some(nvjpeg::Decoder::new(library, self.gpu.context)?);
            Ok(())
        })?;
        made.into_inner().ok_or_else(|| error!(Internal, "no decoder was made"))
    }

    /// # Safety
    /// As for [`ImageWriter::write`]. The stream must finish before the batch and any of the three buffers are given up.
    unsafe fn enqueue(
        &self,
        Workspace { decoder, staging, stream, fence }: &mut Workspace,
        batch: &Batch<'_>,
        layout: &Layout,
        [output, uploaded, decoded]: [Address; 3],
    ) -> Result<()> {
        let gpu = &self.gpu;
        let roomy = staging.take().filter(|staging| staging.len() >= layout.bytes);
        let grown = || PinnedBytes::new(gpu.context, layout.bytes + layout.bytes / 8);
        let staging = &mut staging.insert(roomy.map_or_else(grown, Ok)?)[..layout.bytes];
        layout.pack(batch, staging, uploaded, decoded);
        gpu.memory.order_before(stream, fence, &mut 0)?;
        // SAFETY: the buffer has the layout's size, and the caller waits for the stream.
        unsafe { stream.upload(uploaded, staging)? };

        for round in &layout.rounds {
            let job = |index: usize| match batch.items.get(index)?.source {
                Source::Jpeg(jpeg) => {
                    Some(nvjpeg::Job { jpeg, planes: decoded + layout.decoded[index], pitch: pitch(jpeg) })
                }
                Source::Planes { .. } => None,
            };
            let jobs: Vec<_> = round.clone().filter_map(job).collect();
            if !jobs.is_empty() {
                // The card's decoders do not wait for the stream by themselves.
                stream.synchronise()?;
                // The library allocates and loads kernels whenever it likes.
                let _pass = gate::pass();
                gpu.memory.make_headroom()?;
                let decoder = match decoder {
                    Some(decoder) => decoder,
                    None => decoder.insert(self.new_decoder()?),
                };
                // SAFETY: the layout gives each file room for its planes.
                unsafe { decoder.decode(&jobs, batch.shape[1], stream)? };
            }
            let operands = ImageOperands {
                output: output + round.start * count(&batch.shape[1..]) * size_of::<f32>(),
                items: uploaded + round.start * ITEM_BYTES,
                means: uploaded + layout.means,
                scales: uploaded + layout.scales,
            };
            let launch = kernels::write_images(batch, round.len(), operands);
            let grid = Grid { blocks: launch.grid, threads: BLOCK as u32, ..Grid::ONE_THREAD };
            // SAFETY: the launch packed these parameters, and the batch's check keeps the kernel within the upload.
            unsafe { stream.launch(gpu.function(&launch)?, grid, &mut launch.params.resolve(|_| 0))? };
        }
        Ok(())
    }
}

// SAFETY: the kernel writes the batch's values, and the stream is awaited whatever happens.
unsafe impl ImageWriter for Images {
    fn check_decoder(&self) -> Result<()> {
        libraries::nvjpeg().map(drop)
    }

    unsafe fn write(&self, batch: &Batch<'_>, to: BufferHandle) -> Result<()> {
        let (context, layout) = (self.gpu.context, Layout::of(batch));
        context.bind()?;
        let uploaded = Allocation::new(&self.gpu.memory, layout.bytes)?;
        let decoded = Allocation::new(&self.gpu.memory, layout.decoded_bytes)?;
        let idle = self.idle.lock().pop();
        let mut workspace = match idle {
            Some(workspace) => workspace,
            // A pass would otherwise hold up the batch that comes after it.
            None => Workspace {
                decoder: None,
                staging: None,
                stream: Stream::high_priority(context)?,
                fence: Event::new(context)?,
            },
        };
        // SAFETY: by the caller, and the stream is awaited next.
        let enqueued =
            unsafe { self.enqueue(&mut workspace, batch, &layout, [to.raw(), uploaded.address, decoded.address]) };
        // A decoder that has failed is not trusted again.
        workspace.stream.synchronise().and(enqueued)?;
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push(workspace);
        }
        Ok(())
    }
}
