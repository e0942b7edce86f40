//! Expected values, and the measure by which they are compared.

use std::collections::BTreeMap;
use std::path::Path;

use ferrocaffe_engine::{Blob, Shape};
use serde_json::{Map, Value};

use crate::{Outcome, environment};

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub shape: Shape,
    pub values: Vec<f32>,
}

/// `norm(actual - expected) / max(norm(expected), floor)`, which is not finite if any value is not.
pub fn relative_error(actual: &[f32], expected: &[f32], floor: f64) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let squared_errors = actual.iter().zip(expected).map(|(&a, &e)| (f64::from(a) - f64::from(e)).powi(2));
    let norm = expected.iter().map(|&e| f64::from(e).powi(2)).sum::<f64>().sqrt();
    squared_errors.sum::<f64>().sqrt() / norm.max(floor)
}

/// The numbers that follow a name on its line, in a file of the test data.
pub fn values_named(file: &str, name: &str) -> Outcome<Vec<f32>> {
    let text = std::fs::read_to_string(environment::data().join(file))?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    Ok(line.ok_or_else(|| format!("{file} has no {name}"))?.split(' ').map(str::parse).collect::<Result<_, _>>()?)
}

impl Tensor {
    pub fn scalar(value: f32) -> Self {
        Self { shape: Shape::new(), values: vec![value] }
    }

    pub fn data_of(blob: &Blob) -> Outcome<Self> {
        Ok(Self { shape: blob.shape(), values: blob.data().to_vec()? })
    }

    pub fn diff_of(blob: &Blob) -> Outcome<Self> {
        Ok(Self { shape: blob.shape(), values: blob.diff().to_vec()? })
    }

    /// Gives a blob this shape and these data.
    pub fn write_to(&self, blob: &Blob) -> Outcome {
        blob.reshape(&self.shape)?;
        Ok(blob.data().set(&self.values)?)
    }

    /// Fails unless the shapes are equal and the relative error is within the tolerance.
    pub fn check_against(&self, expected: &Self, tolerance: f64, what: &str) -> Outcome {
        if self.shape != expected.shape {
            return Err(format!("{what}: shape {:?}, but expected {:?}", self.shape, expected.shape).into());
        }
        let error = relative_error(&self.values, &expected.values, 1e-6);
        if error <= tolerance {
            return Ok(());
        }
        let [got, wanted] = [self, expected].map(|tensor| &tensor.values[..tensor.values.len().min(8)]);
        Err(format!("{what}: error {error:.2e} exceeds {tolerance:e}; it starts {got:?}, expected {wanted:?}").into())
    }
}

/// A `.safetensors` file of f32 tensors.
#[derive(Clone, Debug, Default)]
pub struct TensorFile {
    pub metadata: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, Tensor>,
}

impl TensorFile {
    pub fn read(path: &Path) -> Outcome<Self> {
        let bytes = std::fs::read(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
        let (length, rest) = bytes.split_first_chunk().ok_or("the header is missing")?;
        let (header, body) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let mut file = Self::default();
        for (key, mut entry) in serde_json::from_slice::<Map<String, Value>>(header)? {
            if key == "__metadata__" {
                file.metadata = serde_json::from_value(entry)?;
                continue;
            }
            let [start, end]: [usize; 2] = serde_json::from_value(entry["data_offsets"].take())?;
            let values = body[start..end].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
            file.tensors.insert(key, Tensor { shape: serde_json::from_value(entry["shape"].take())?, values });
        }
        Ok(file)
    }

    pub fn setting(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// The tensors whose keys start with `role/`, each with the rest of its key.
    pub fn with_role<'a>(&'a self, role: &'a str) -> impl Iterator<Item = (&'a str, &'a Tensor)> {
        self.tensors.iter().filter_map(move |(key, tensor)| Some((key.strip_prefix(role)?.strip_prefix('/')?, tensor)))
    }
}
