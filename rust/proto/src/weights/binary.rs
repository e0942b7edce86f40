//! Takes layer names and blobs from a binary `NetParameter` and skips all else unread: forks reuse its field numbers.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use super::{StoredBlob, StoredLayer, quantized};
use crate::limits::{Budget, MAX_AXES, MAX_BINARY_BYTES};
use crate::wire::{Reader, Value, half};
use crate::{Error, Result, encoding, headroom};

/// The field numbers of a layer's name and blobs, in one version of the schema.
#[derive(Clone, Copy, PartialEq)]
struct Numbers {
    name: u32,
    blobs: u32,
}

const CURRENT: Numbers = Numbers { name: 1, blobs: 7 };
const V1: Numbers = Numbers { name: 4, blobs: 6 };
const V0: Numbers = Numbers { name: 1, blobs: 50 };

pub fn layers(bytes: &[u8]) -> Result<Vec<StoredLayer>> {
    // A first pass refuses a truncated or overlong file before anything is copied.
    let mut budget = Budget::default();
    let mut records = Vec::new();
    let mut reader = Reader(bytes);
    while let Some(field) = reader.field()? {
        match field {
            (100, Value::Bytes(record)) => records.push((record, CURRENT)),
            (2, Value::Bytes(record)) => records.push((record, V1)),
            _ => continue,
        }
        budget.add_layer()?;
        headroom::try_reserve(&mut records, 1)?;
    }
    if records.is_empty() {
        return Err(Error::Format("it holds no layers".into()));
    }
    headroom::check(2 * records.len() * size_of::<StoredLayer>(), 1)?;
    records.into_iter().map(|(record, numbers)| layer(record, numbers, &mut budget)).collect()
}

/// [`layers`] for an ordinary file, of which only one layer's bytes are in memory at a time.
/// `None` if anything is unusual or wrong, which takes the whole file to judge.
pub fn stream_layers(path: &Path) -> Option<Vec<StoredLayer>> {
    let size = path.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() <= MAX_BINARY_BYTES)?.len();
    let mut file = BufReader::new(File::open(path).ok()?);
    let (mut budget, mut layers, mut record) = (Budget::default(), Vec::new(), Vec::new());
    while !file.fill_buf().ok()?.is_empty() {
        // Every field that is expected has a length. Those without numbers are a net's name, inputs and state.
        let key = stream_varint(&mut file).filter(|key| key & 7 == 2)?;
        let numbers = match key >> 3 {
            100 => Some(CURRENT),
            2 => Some(V1),
            1 | 3 | 6 | 8 => None,
            _ => return None,
        };
        let length = stream_varint(&mut file).filter(|&length| length <= size)?;
        record.clear();
        if record.capacity() < length as usize {
            drop(record);
            record = headroom::try_with_capacity(length as usize).ok()?;
        }
        (&mut file).take(length).read_to_end(&mut record).ok().filter(|&read| read as u64 == length)?;
        if let Some(numbers) = numbers {
            budget.add_layer().ok()?;
            headroom::try_reserve(&mut layers, 1).ok()?;
            layers.push(layer(&record, numbers, &mut budget).ok()?);
        }
    }
    (!layers.is_empty()).then_some(layers)
}

fn stream_varint(file: &mut impl BufRead) -> Option<u64> {
    let mut bytes = [0; 10];
    let is_last = |byte: &mut u8| file.read_exact(std::slice::from_mut(byte)).map(|()| *byte < 0x80).ok();
    bytes.iter_mut().map(is_last).find(|&is_last| is_last != Some(false))??;
    Reader(&bytes).varint().ok()
}

fn layer(bytes: &[u8], numbers: Numbers, budget: &mut Budget) -> Result<StoredLayer> {
    let (mut name, mut records, mut int8) = (&[][..], Vec::new(), None);
    let mut reader = Reader(bytes);
    while let Some(field) = reader.field()? {
        match field {
            (1, Value::Bytes(nested)) if numbers == V1 => return layer(nested, V0, budget),
            (number, Value::Bytes(text)) if number == numbers.name => name = text,
            (number, Value::Bytes(record)) if number == numbers.blobs => {
                budget.add_entries(1)?;
                headroom::try_reserve(&mut records, 1)?;
                records.push(record);
            }
            (quantized::FIELD, Value::Bytes(record)) => int8 = Some(record),
            _ => {}
        }
    }
    let _room = headroom::claim(4 * name.len() + 4 * records.len() * size_of::<StoredBlob>(), 2 + records.len())?;
    let name = encoding::string(name);
    let mut input = None;
    let blobs = records.into_iter().enumerate().map(|(index, record)| {
        let decoded = match int8.filter(|_| index == 0) {
            Some(int8) => shape_of(record).and_then(|shape| quantized::decode(int8, shape)).map(|(blob, of_input)| {
                input = Some(of_input);
                blob
            }),
            None => blob(record),
        };
        decoded
            .map(Some)
            .map_err(|error| error.restate(|cause| Error::Format(format!("blob {index} of layer \"{name}\": {cause}"))))
    });
    Ok(StoredLayer { blobs: blobs.collect::<Result<_>>()?, name, input })
}

/// The shape of a blob whose values are elsewhere.
fn shape_of(bytes: &[u8]) -> Result<Vec<usize>> {
    let (mut reader, mut dims) = (Reader(bytes), Vec::new());
    while let Some(field) = reader.field()? {
        if let (7, Value::Bytes(shape)) = field {
            append_dims(shape, &mut dims)?;
        }
    }
    let size = |size: i64| usize::try_from(size).map_err(|_| format!("the shape has an axis of size {size}").into());
    dims.into_iter().map(size).collect()
}

pub fn blob(bytes: &[u8]) -> Result<StoredBlob> {
    let (mut legacy, mut dims) = ([None; 4], Vec::new());
    let (mut data, mut diff) = (Values::default(), Values::default());
    let mut reader = Reader(bytes);
    while let Some((number, value)) = reader.field()? {
        match (number, value) {
            (1..=4, Value::Varint(size)) => legacy[number as usize - 1] = Some(size as i32),
            (5, Value::Varint(width)) => return volume(legacy, width as i32, reader),
            (5, _) => append_singles(value, &mut data.singles)?,
            (6, _) => append_singles(value, &mut diff.singles)?,
            (7, Value::Bytes(shape)) => append_dims(shape, &mut dims)?,
            (8, _) => append_doubles(value, &mut data.doubles)?,
            (9, _) => append_doubles(value, &mut diff.doubles)?,
            (10, Value::Varint(raw_type)) => data.raw_type = raw_type,
            (11, Value::Varint(raw_type)) => diff.raw_type = raw_type,
            (12, Value::Bytes(raw)) => data.raw = raw,
            (13, Value::Bytes(raw)) => diff.raw = raw,
            _ => {}
        }
    }
    Ok(StoredBlob::checked(legacy, &dims, data.finish()?, diff.finish()?)?)
}

/// The rest of a blob of C3D 1.0, which has five sizes, and so its data and diff one field later.
fn volume(outer: [Option<i32>; 4], width: i32, mut reader: Reader) -> Result<StoredBlob> {
    let (mut data, mut diff) = (Vec::new(), Vec::new());
    while let Some((number, value)) = reader.field()? {
        match number {
            6 => append_singles(value, &mut data)?,
            7 => append_singles(value, &mut diff)?,
            _ => {}
        }
    }
    // A matrix or a bias is padded with leading ones, as in the old shapes of four axes.
    if let [Some(1), one @ Some(1), Some(1), height] = outer {
        return Ok(StoredBlob::checked([one, one, height, Some(width)], &[], data, diff)?);
    }
    let dims: Vec<i64> = outer.iter().map(|size| size.unwrap_or(0)).chain([width]).map(i64::from).collect();
    Ok(StoredBlob::checked([None; 4], &dims, data, diff)?)
}

/// The three ways to store a blob's data or diff. The raw one is from NVIDIA's fork, and OpenCV writes it too.
#[derive(Default)]
struct Values<'a> {
    singles: Vec<f32>,
    doubles: Vec<f32>,
    raw: &'a [u8],
    raw_type: u64,
}

impl Values<'_> {
    fn finish(mut self) -> Result<Vec<f32>> {
        if !self.doubles.is_empty() {
            return Ok(self.doubles);
        }
        if self.singles.is_empty() && !self.raw.is_empty() {
            match self.raw_type {
                0 => append(self.raw, double, &mut self.singles)?,
                1 => append(self.raw, f32::from_le_bytes, &mut self.singles)?,
                2 => append(self.raw, half, &mut self.singles)?,
                other => {
                    return Err(format!("its raw data has type {other}, not double (0), float (1) or half (2)").into());
                }
            }
        }
        Ok(self.singles)
    }
}

fn append_singles(value: Value, out: &mut Vec<f32>) -> Result<()> {
    match value {
        Value::Bytes(packed) => append(packed, f32::from_le_bytes, out),
        Value::Fixed32(bytes) => append(&bytes, f32::from_le_bytes, out),
        _ => Ok(()),
    }
}

fn append_doubles(value: Value, out: &mut Vec<f32>) -> Result<()> {
    match value {
        Value::Bytes(packed) => append(packed, double, out),
        Value::Fixed64(bytes) => append(&bytes, double, out),
        _ => Ok(()),
    }
}

fn append<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32, out: &mut Vec<f32>) -> Result<()> {
    let (values, []) = bytes.as_chunks::<N>() else {
        return Err(format!("{} bytes are not a whole number of {N}-byte values", bytes.len()).into());
    };
    headroom::try_reserve(out, values.len())?;
    out.extend(values.iter().map(|&value| convert(value)));
    Ok(())
}

fn append_dims(shape: &[u8], dims: &mut Vec<i64>) -> Result<(), String> {
    let mut push = |size: u64| {
        dims.push(size as i64);
        if dims.len() > MAX_AXES { Err(format!("the shape is beyond the limit of {MAX_AXES} axes")) } else { Ok(()) }
    };
    let mut reader = Reader(shape);
    while let Some(field) = reader.field()? {
        match field {
            (1, Value::Varint(size)) => push(size)?,
            (1, Value::Bytes(packed)) => {
                let mut sizes = Reader(packed);
                while !sizes.0.is_empty() {
                    push(sizes.varint()?)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn double(bytes: [u8; 8]) -> f32 {
    f64::from_le_bytes(bytes) as f32
}
