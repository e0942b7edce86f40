//! Weights files with int8 layers. `docs/formats.md` has the format.

use std::hash::{Hash, Hasher};

use prost::Message;

use super::StoredBlob;
use crate::schema::LayerParameter;
use crate::wire::{Reader, Value};
use crate::{Error, Result, headroom, limits};

/// The field of a layer that holds a [`Record`]. No fork uses its number.
pub(super) const FIELD: u32 = 7_310_100;
const VERSION: u32 = 1;

/// The numbers that the codes 0 to 255 stand for: `(code - zero_point) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Quantization {
    scale: f32,
    zero_point: u8,
}

impl Quantization {
    /// `None` unless the scale is positive, and far enough from f32's limits for its reciprocal and its multiples.
    pub fn new(scale: f32, zero_point: u8) -> Option<Self> {
        (1e-30..=1e30).contains(&scale).then_some(Self { scale, zero_point })
    }

    /// The finest that covers this range, and has a code for zero.
    pub fn covering(least: f32, most: f32) -> Self {
        let (least, most) = (least.min(0.0), most.max(0.0));
        let scale = if least < most { (most / 255.0 - least / 255.0).clamp(1e-30, 1e30) } else { 1.0 };
        Self { scale, zero_point: (-least / scale).round() as u8 }
    }

    pub fn scale(self) -> f32 {
        self.scale
    }

    pub fn zero_point(self) -> u8 {
        self.zero_point
    }

    /// The nearest code. NaN gives 0.
    pub fn quantize(self, value: f32) -> u8 {
        (value * self.scale.recip() + f32::from(self.zero_point)).round_ties_even() as u8
    }

    pub fn dequantize(self, code: u8) -> f32 {
        (f32::from(code) - f32::from(self.zero_point)) * self.scale
    }
}

impl PartialEq for Quantization {
    fn eq(&self, other: &Self) -> bool {
        (self.scale.to_bits(), self.zero_point) == (other.scale.to_bits(), other.zero_point)
    }
}

impl Eq for Quantization {}

impl Hash for Quantization {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.scale.to_bits(), self.zero_point).hash(state);
    }
}

/// How one output channel's weights become codes from -127 to 127.
#[derive(Clone, Copy, Debug)]
pub struct WeightScale {
    /// What a code of 1 stands for.
    pub scale: f32,
    pub inverse: f32,
}

impl WeightScale {
    /// For weights whose greatest magnitude is this. Weights that were rounded so get the same codes again, even after
    /// a factor such as BatchNorm's was folded into them.
    pub fn of(greatest: f32) -> Self {
        if greatest < 1e-30 {
            Self { scale: 1.0, inverse: 0.0 }
        } else {
            Self { scale: greatest / 127.0, inverse: 127.0 / greatest }
        }
    }

    pub fn quantize(self, weight: f32) -> i8 {
        (weight * self.inverse).round_ties_even() as i8
    }
}

/// Weights as codes, with a scale for each position along one axis.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedWeights {
    pub axis: usize,
    pub scales: Vec<f32>,
    /// Each is an `i8`.
    pub codes: Vec<u8>,
}

impl QuantizedWeights {
    /// The shape must have the axis.
    pub fn new(shape: &[usize], weights: &[f32], axis: usize) -> Result<Self> {
        let runs = || weights.chunks(shape[axis + 1..].iter().product::<usize>().max(1)).zip((0..shape[axis]).cycle());
        let mut greatest = vec![0.0_f32; shape[axis]];
        for (run, channel) in runs() {
            greatest[channel] = run.iter().fold(greatest[channel], |most, weight| most.max(weight.abs()));
        }
        let scales: Vec<WeightScale> = greatest.into_iter().map(WeightScale::of).collect();
        let mut codes = headroom::try_with_capacity(weights.len())?;
        for (run, channel) in runs() {
            codes.extend(run.iter().map(|&weight| scales[channel].quantize(weight).cast_unsigned()));
        }
        Ok(Self { axis, scales: scales.iter().map(|scale| scale.scale).collect(), codes })
    }

    fn dequantize(&self, shape: &[usize]) -> Result<Vec<f32>> {
        let (count, codes, scales) = (limits::element_count(shape)?, self.codes.len(), self.scales.len());
        if count != codes {
            return Err(format!("the shape {shape:?} needs {count} values, but it has {codes} int8 weights").into());
        }
        if shape.get(self.axis) != Some(&scales) || !self.scales.iter().all(|scale| scale.is_finite()) {
            return Err(
                format!("its {scales} scales are not finite numbers for axis {} of {shape:?}", self.axis).into()
            );
        }
        let inner = shape[self.axis + 1..].iter().fold(1, |inner: usize, &size| inner.saturating_mul(size));
        let mut weights = headroom::try_with_capacity(count)?;
        for (run, scale) in self.codes.chunks(inner.max(1)).zip(self.scales.iter().cycle()) {
            weights.extend(run.iter().map(|code| f32::from(code.cast_signed()) * scale));
        }
        Ok(weights)
    }
}

#[derive(Clone, PartialEq, Message)]
struct Record {
    #[prost(uint32, tag = "1")]
    version: u32,
    #[prost(float, tag = "2")]
    input_scale: f32,
    #[prost(uint32, tag = "3")]
    input_zero_point: u32,
    #[prost(uint32, tag = "4")]
    axis: u32,
    #[prost(float, repeated, tag = "5")]
    scales: Vec<f32>,
    #[prost(bytes = "vec", tag = "6")]
    codes: Vec<u8>,
}

/// A layer's first blob, of which only the shape is stored as usual, and how its input is to be quantised.
pub(super) fn decode(bytes: &[u8], shape: Vec<usize>) -> Result<(StoredBlob, Quantization)> {
    // A later version may give the other fields other types.
    let (mut reader, mut version) = (Reader(bytes), 0);
    while let Some(field) = reader.field()? {
        if let (1, Value::Varint(stated)) = field {
            version = stated;
        }
    }
    if version != u64::from(VERSION) {
        return Err(
            format!("its int8 format has version {version}, but this Ferrocaffe reads version {VERSION}").into()
        );
    }
    let _room = headroom::claim(2 * bytes.len(), 4)?;
    let Record { input_scale, input_zero_point, axis, scales, codes, .. } =
        Record::decode(bytes).map_err(|cause| Error::Format(cause.to_string()))?;
    let input = u8::try_from(input_zero_point).ok().and_then(|zero_point| Quantization::new(input_scale, zero_point));
    let input =
        input.ok_or(format!("its input cannot have the scale {input_scale} and the zero point {input_zero_point}"))?;
    let data = QuantizedWeights { axis: axis as usize, scales, codes }.dequantize(&shape)?;
    Ok((StoredBlob { shape, data, ..StoredBlob::default() }, input))
}

/// Appends a layer to a binary `NetParameter`. With `int8`, its first blob is stored as those codes.
pub fn append_layer(
    file: &mut Vec<u8>,
    mut layer: LayerParameter,
    int8: Option<(Quantization, QuantizedWeights)>,
) -> Result<()> {
    const LAYER: u32 = 100;
    let mut extension = Vec::new();
    if let (Some((input, QuantizedWeights { axis, scales, codes })), Some(first)) = (int8, layer.blobs.first_mut()) {
        first.data = Vec::new();
        let (input_scale, input_zero_point) = (input.scale, input.zero_point.into());
        let record = Record { version: VERSION, input_scale, input_zero_point, axis: axis as u32, scales, codes };
        append_field(&mut extension, FIELD, &crate::encode(&record)?)?;
    }
    let mut bytes = crate::encode(&layer)?;
    headroom::try_reserve(&mut bytes, extension.len())?;
    bytes.extend(extension);
    append_field(file, LAYER, &bytes)
}

fn append_field(message: &mut Vec<u8>, number: u32, bytes: &[u8]) -> Result<()> {
    const KEY_AND_LENGTH: usize = 16;
    headroom::try_reserve(message, KEY_AND_LENGTH + bytes.len())?;
    Value::Bytes(bytes).write(number, message);
    Ok(())
}
