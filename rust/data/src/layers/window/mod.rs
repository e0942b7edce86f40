//! The WindowData layer: windows of images, warped to one size and drawn at random, background before foreground.

mod file;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Backend, Blob, Result, Shape, context, ensure, error};
use ferrocaffe_proto::files;
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{LayerParameter, WindowDataParameter};

use super::prefetch::Source;
use super::samples::{checked_batch_size, decoding_threads, set_labels};
use crate::image::{self, ColorMode, Image};
use crate::lists;
use crate::pipeline::{Gate, Pipeline, Weight, write_batch};
use crate::preprocess::Mean;
use crate::transformer::{check_mean_values, read_mean};
use file::{Window, WindowFile};

/// Every image is read in colour.
const CHANNELS: usize = 3;

pub struct Windows {
    /// Background and foreground, each with the number to draw for a batch.
    pools: [(Vec<Window>, usize); 2],
    batch_size: usize,
    /// The place in its batch of the next window to draw.
    next: usize,
    warp: Arc<Warp>,
    mirror: bool,
    rng: Rng,
    pipeline: Pipeline<Drawn, Warped>,
}

struct Drawn {
    window: Window,
    mirror: bool,
}

impl Weight for Drawn {}

/// What a window shows of its image, and the rows and columns of the sample that it goes to.
struct Warped {
    image: Image,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Weight for Warped {
    fn bytes(&self) -> usize {
        self.image.pixels().len()
    }
}

struct Warp {
    size: usize,
    context_pad: usize,
    square: bool,
    mean: Mean,
    /// Where a window starts in the mean image.
    mean_offset: usize,
    scale: f32,
}

/// Along one axis, the part of the image that a window shows and where it goes.
struct Span {
    source: Range<usize>,
    target: Range<usize>,
}

impl Windows {
    pub fn open(layer: &LayerParameter) -> Result<Windows> {
        let parameter: WindowDataParameter = layer.window_data_param.clone().unwrap_or_default();
        let (source, fraction) = (parameter.source(), parameter.fg_fraction());
        ensure!(!source.is_empty(), Definition, "window_data_param has no source");
        ensure!((0.0..=1.0).contains(&fraction), Definition, "fg_fraction is {fraction}, not between 0 and 1");
        let (warp, batch_size) = (Warp::new(layer, &parameter)?, checked_batch_size(parameter.batch_size())?);
        let file = WindowFile::read(Path::new(source))?;
        let names = file.images.iter().map(|name| name.as_os_str().len() + parameter.root_folder().len() + 64);
        let _room = headroom::claim(2 * (names.sum::<usize>() + size_of_val(&file.windows[..])), file.images.len())?;
        let images: Vec<_> = file.images.iter().map(|name| lists::locate(parameter.root_folder(), name)).collect();
        let (mut background, mut foreground) = (Vec::new(), Vec::new());
        for window in file.windows {
            let (label, image) = (window.label, images[window.image].display());
            if window.overlap >= parameter.fg_threshold() {
                ensure!(label > 0, File, "{source}: a foreground window of {image} has label {label}, not 1 or more");
                foreground.push(window);
            } else if window.overlap < parameter.bg_threshold() {
                background.push(Window { label: 0, ..window });
            }
        }
        log::info!("Number of images: {}", images.len());
        let foreground_count = ((batch_size as f32 * fraction) as usize).min(batch_size);
        let pools = [(background, batch_size - foreground_count), (foreground, foreground_count)];
        for ((windows, drawn), kind) in pools.iter().zip(["below bg_threshold", "of at least fg_threshold"]) {
            ensure!(*drawn == 0 || !windows.is_empty(), File, "{source}: no window has an overlap {kind}");
        }
        let cached = images.iter().filter(|_| parameter.cache_images());
        let cache = cached.map(|path| files::read_bytes(path)).collect::<Result<Vec<_>, _>>()?;
        let warp = Arc::new(warp);
        let shared = warp.clone();
        let cut = move |&Drawn { window, mirror }: &Drawn| {
            let path = &images[window.image];
            let decode = |bytes: &[u8]| Image::decode_for_training(bytes, ColorMode::Color, &path.to_string_lossy());
            let image = match cache.get(window.image) {
                Some(bytes) => decode(bytes)?,
                None => decode(&image::read_file(path)?)?,
            };
            shared.cut(&image, window, mirror).map_err(|error| error.within(path.display()))
        };
        Ok(Windows {
            pools,
            batch_size,
            next: 0,
            warp,
            mirror: layer.transform_param.as_ref().is_some_and(|transform| transform.mirror()),
            rng: context::fork_rng(),
            pipeline: Pipeline::new(decoding_threads()?, batch_size, cut),
        })
    }
}

impl Source for Windows {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        Ok(vec![vec![self.batch_size, CHANNELS, self.warp.size, self.warp.size], vec![self.batch_size]])
    }

    fn load(&mut self, batch: &[Blob], _: &dyn Backend) -> Result<()> {
        let mut draw = || {
            let [(background, background_count), (foreground, _)] = &self.pools;
            let windows = if self.next < *background_count { background } else { foreground };
            self.next = (self.next + 1) % self.batch_size;
            let window = windows[self.rng.below(windows.len())];
            Ok(Some(Drawn { window, mirror: self.mirror && self.rng.below(2) == 1 }))
        };
        let samples = self.pipeline.take(self.batch_size, &mut draw, |drawn, warped| Ok((drawn, warped?)))?;
        let (warp, writers) = (&self.warp, self.pipeline.free_threads());
        write_batch(
            &batch[0],
            [self.batch_size, CHANNELS, warp.size, warp.size],
            &samples,
            writers,
            |(drawn, warped), out| {
                warp.write(warped, drawn.mirror, out);
                Ok(())
            },
        )?;
        set_labels(&batch[1], samples.iter().map(|(drawn, _)| drawn.window.label as f32))
    }

    fn gate(&self) -> Gate {
        self.pipeline.gate()
    }
}

impl Warp {
    fn new(layer: &LayerParameter, parameter: &WindowDataParameter) -> Result<Warp> {
        let transform = layer.transform_param.clone().unwrap_or_default();
        let (size, context_pad, mode) =
            (transform.crop_size() as usize, parameter.context_pad() as usize, parameter.crop_mode());
        ensure!(size > 0, Definition, "WindowData needs a crop_size in transform_param");
        ensure!(size > 2 * context_pad, Definition, "context_pad {context_pad} leaves nothing of crop_size {size}");
        ensure!(matches!(mode, "warp" | "square"), Definition, "crop_mode is \"{mode}\", not \"warp\" or \"square\"");
        super::warn_of_ignored(layer, "transform_param", [("scale", transform.scale.is_some())]);
        let mean = read_mean(&transform)?;
        let mean_offset = match &mean {
            Mean::Values(values) => check_mean_values(values, CHANNELS).map(|()| 0)?,
            Mean::Image { shape: shape @ [channels, height, width], .. } => {
                // As in Caffe, the width decides the offset along both axes.
                let offset = width.saturating_sub(size) / 2;
                let covers = *channels == CHANNELS && offset + size <= *height.min(width);
                let path = transform.mean_file();
                ensure!(covers, Shape, "the mean file {path} is {}, too small for crop_size {size}", describe(shape));
                offset
            }
        };
        Ok(Warp { size, context_pad, square: mode == "square", mean, mean_offset, scale: parameter.scale() })
    }

    fn cut(&self, image: &Image, window: Window, mirror: bool) -> Result<Warped> {
        let ([_, height, width], Window { rows: [y1, y2], columns: [x1, x2], .. }) = (image.shape(), window);
        let side = |[first, last]: [i32; 2]| (i64::from(last) - i64::from(first) + 1) as f32;
        let shown = |own: [i32; 2]| if self.square { side(window.rows).max(side(window.columns)) } else { side(own) };
        let span = |ends: [i32; 2], extent, mirror| self.span(ends, [side(ends), shown(ends)], extent, mirror);
        let (rows, columns) =
            span(window.rows, height, false).zip(span(window.columns, width, mirror)).ok_or_else(|| {
                error!(File, "the window {x1} {y1} {x2} {y2} does not lie in the image, {width} wide and {height} high")
            })?;
        let image = image.crop(rows.source, columns.source)?.resize(rows.target.len(), columns.target.len())?;
        Ok(Warped { image, rows: rows.target, columns: columns.target })
    }

    /// What lies outside the image is 0 in `out`, which stands for the mean.
    fn write(&self, Warped { image, rows, columns }: &Warped, mirror: bool, out: &mut [f32]) {
        out.fill(0.0);
        for (row, pixels) in rows.clone().zip(image.pixels().chunks_exact(columns.len() * CHANNELS)) {
            for channel in 0..CHANNELS {
                let target = &mut out[(channel * self.size + row) * self.size..][columns.clone()];
                let values = pixels[channel..].iter().step_by(CHANNELS);
                target.iter_mut().zip(values).for_each(|(target, &value)| *target = value.into());
                if mirror {
                    target.reverse();
                }
                let position = [channel, self.mean_offset + row, self.mean_offset + columns.start];
                self.mean.normalize(target, position, self.scale);
            }
        }
    }

    /// Widens the window from its `own` side to the `shown` one and by the context, and clips it to the image.
    fn span(&self, [first, last]: [i32; 2], [own, shown]: [f32; 2], extent: usize, mirror: bool) -> Option<Span> {
        let size = self.size as f32;
        if self.context_pad == 0 && !self.square {
            let source = usize::try_from(first).ok()?..usize::try_from(last).ok()? + 1;
            return (!source.is_empty() && source.end <= extent).then_some(Span { source, target: 0..self.size });
        }
        let (centre, reach) =
            (first as f32 + own / 2.0, shown / 2.0 * (size / (self.size - 2 * self.context_pad) as f32));
        let [start, end] = [(centre - reach).round(), (centre + reach).round() + 1.0];
        let source = start.max(0.0) as usize..(end as usize).min(extent);
        let scaled = |length: f32| (length * (size / (end - start))).round() as usize;
        let margin = scaled(if mirror { end - source.end as f32 } else { source.start as f32 - start });
        let target = margin..margin.saturating_add(scaled(source.len() as f32)).min(self.size);
        (!source.is_empty() && !target.is_empty()).then_some(Span { source, target })
    }
}
