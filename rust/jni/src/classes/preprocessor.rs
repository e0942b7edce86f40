//! `NativePreprocessor`.

use std::sync::Arc;

use ferrocaffe::vision::{Crop, Decoder, Mean, Photo, Preprocessor};
use ferrocaffe_data::image::Image;
use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Result, error};
use jni::EnvUnowned;
use jni::objects::{JByteArray, JFloatArray, JObject};

use crate::boundary;
use crate::convert::{FromJava, Stateless, require};

fn sizes<const N: usize>(given: Vec<usize>) -> Result<[usize; N]> {
    given.try_into().map_err(|given: Vec<_>| error!(Shape, "expected {N} sizes, not {}", describe(&given)))
}

natives! {
    "PhotoOps":

    fn newPreprocessor(_this: Stateless, shape: Vec<usize>) -> Arc<Preprocessor> {
        Preprocessor::new(sizes(shape)?).map(Arc::new)
    }
}

natives! {
    "NativePreprocessor":

    fn copyWithResize(steps: Arc<Preprocessor>, size: Vec<usize>) -> Arc<Preprocessor> {
        let [height, width] = sizes(size)?;
        Arc::unwrap_or_clone(steps).with_resize(height, width).map(Arc::new)
    }

    fn copyWithKeptProportions(steps: Arc<Preprocessor>) -> Arc<Preprocessor> {
        Ok(Arc::new(Arc::unwrap_or_clone(steps).with_kept_proportions()))
    }

    fn copyWithMean(steps: Arc<Preprocessor>, values: Vec<f32>) -> Arc<Preprocessor> {
        Arc::unwrap_or_clone(steps).with_mean(Mean::Values(values)).map(Arc::new)
    }

    fn copyWithMeanImage(steps: Arc<Preprocessor>, values: Vec<f32>, shape: Vec<usize>, source: String)
        -> Arc<Preprocessor>
    {
        let mean = Mean::from_array(&shape, values, steps.shape()[0], &source)?;
        Arc::unwrap_or_clone(steps).with_mean(mean).map(Arc::new)
    }

    fn copyWithScale(steps: Arc<Preprocessor>, factors: Vec<f32>) -> Arc<Preprocessor> {
        Arc::unwrap_or_clone(steps).with_scale(factors).map(Arc::new)
    }

    fn copyWithRgbOrder(steps: Arc<Preprocessor>) -> Arc<Preprocessor> {
        Ok(Arc::new(Arc::unwrap_or_clone(steps).with_rgb_order()))
    }

    fn copyWithMaxPixels(steps: Arc<Preprocessor>, pixels: usize) -> Arc<Preprocessor> {
        Arc::unwrap_or_clone(steps).with_max_pixels(pixels).map(Arc::new)
    }

    fn copyWithGpuDecoder(steps: Arc<Preprocessor>, is_on_gpu: bool) -> Arc<Preprocessor> {
        Ok(Arc::new(Arc::unwrap_or_clone(steps).with_decoder(if is_on_gpu { Decoder::Gpu } else { Decoder::Cpu })))
    }

    fn decodePhoto(steps: Arc<Preprocessor>, file: Vec<u8>, source: String, trains: bool) -> Arc<Image> {
        let decode = if trains { Image::decode_for_training } else { Image::decode };
        Ok(Arc::new(decode(&file, steps.color_mode(), &source)?))
    }

    fn apply(steps: Arc<Preprocessor>, photo: Photo) -> Vec<f32> {
        steps.apply(&photo)
    }

    fn resize(steps: Arc<Preprocessor>, photo: Arc<Image>) -> Vec<u8> {
        steps.resize(&photo)
    }
}

/// It reads and writes parts of the caller's arrays, which the body of one of `natives!` cannot. It needs little stack.
#[unsafe(export_name = "Java_org_ferrocaffe_internal_NativePreprocessor_normalize")]
extern "system" fn normalize<'local>(
    env: EnvUnowned<'local>,
    this: JObject<'local>,
    planes: JByteArray<'local>,
    planes_start: i32,
    top: i32,
    left: i32,
    mirror: bool,
    out: JFloatArray<'local>,
    out_start: i32,
) {
    boundary::enter(env, |env| {
        let steps = Arc::<Preprocessor>::from_java(env, this)?;
        require(&planes, "an array of bytes")?;
        require(&out, "an array of floats")?;
        let crop = match (top.try_into(), left.try_into()) {
            (Ok(top), Ok(left)) => Crop { top, left, mirror },
            _ => Crop { mirror, ..steps.centre_crop() },
        };
        let mut signed = try_zeros::<i8>(count(&steps.resized_shape()))?;
        planes.get_region(env, planes_start, &mut signed)?;
        let bytes: Vec<u8> = signed.into_iter().map(i8::cast_unsigned).collect();
        let mut values = try_zeros(count(&steps.shape()))?;
        steps.normalize(&bytes, crop, &mut values)?;
        Ok(out.set_region(env, out_start, &values)?)
    });
}
