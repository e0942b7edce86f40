//! Compares a GPU's JPEG decoder with the CPU's.

use ferrocaffe_data::image::{Encoding, Image};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Backend, Blob, Result, ensure};

use crate::vision::{Photo, Preprocessor};

const SHAPE: [usize; 3] = [3, 80, 100];
/// Decoders round the inverse DCT and the colours in different ways.
const MOST_LEVELS: f32 = 6.0;

/// The greatest difference in a photo of noise, in levels of 255, unless it is too great.
pub(super) fn difference(backend: &dyn Backend, seed: u64) -> Result<f32> {
    let (mut rng, [channels, height, width]) = (Rng::new(seed), SHAPE);
    let noise = Vec::from_iter((0..channels * height * width).map(|_| rng.below(256) as u8));
    let bytes = Image::new(channels, height, width, noise)?.encode(Encoding::named("jpg")?)?;
    let (photo, steps) = (Photo::Encoded { bytes, name: "the test's photo".into() }, Preprocessor::new(SHAPE)?);
    let (decoded, expected) = (Blob::default(), steps.apply(&photo)?);
    steps.write_batch(&decoded, &[&steps.prepare_for_device(&photo)?], 1, backend, 1)?;
    let differences = decoded.data().to_vec()?.into_iter().zip(expected).map(|(own, host)| (own - host).abs());
    let levels = differences.max_by(f32::total_cmp).unwrap_or(0.0);
    ensure!(levels <= MOST_LEVELS, Device, "its pixels differ from the CPU's by up to {levels} of 255");
    Ok(levels)
}
