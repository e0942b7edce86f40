//! What a GPU does with a batch of images, as plain loops. The CPU's decoder stands in for the GPU's.

use ferrocaffe_data::image::{ColorMode, Image};
use ferrocaffe_engine::Result;
use ferrocaffe_engine::images::{Batch, Item, Source};

/// The values of the batch.
pub(crate) fn values(batch: &Batch<'_>) -> Result<Vec<f32>> {
    let [items, channels, height, width] = batch.shape;
    let mut values = Vec::new();
    for &Item { source, crop } in batch.items {
        let byte: Box<dyn Fn(usize, usize, usize) -> u8> = match source {
            Source::Planes { bytes, size } => {
                Box::new(move |channel, row, column| bytes[(channel * size[0] + row) * size[1] + column])
            }
            Source::Jpeg(jpeg) => {
                // Files that are left to a device need no turning, or must not get any.
                let stored = Image::decode(&jpeg.bytes, ColorMode::Native, "a file")?;
                let image = match stored.shape()[0] == channels {
                    true => stored,
                    false => Image::decode(&jpeg.bytes, ColorMode::color_if(channels == 3), "a file")?,
                };
                Box::new(move |channel, row, column| {
                    let (rows, columns) = (jpeg.taps[0][row], jpeg.taps[1][column]);
                    let term = |row: u32, side: usize| {
                        let pixel = row as usize * jpeg.size[1] + columns.positions[side] as usize;
                        u32::from(image.pixels()[pixel * channels + channel]) * u32::from(columns.weights[side])
                    };
                    let share = |side: usize| {
                        let sum = term(rows.positions[side], 0) + term(rows.positions[side], 1);
                        (u32::from(rows.weights[side]) * (sum >> 4)) >> 16
                    };
                    ((share(0) + share(1) + 2) >> 2) as u8
                })
            }
        };
        for index in 0..channels * height * width {
            let (channel, row, place) = (index / width / height, index / width % height, index % width);
            let column = if crop.mirror { width - 1 - place } else { place };
            let in_mean = [channel, crop.top + row, crop.left + column];
            let mean = batch.means[in_mean.iter().zip(batch.mean_strides).map(|(at, step)| at * step).sum::<usize>()];
            let plane = if batch.reverses_channels { channels - 1 - channel } else { channel };
            values.push((f32::from(byte(plane, row, column)) - mean) * batch.scales[channel]);
        }
    }
    values.resize(items * channels * height * width, 0.0);
    Ok(values)
}
