//! Says what a file really is, once reading it as something else has failed.

use crate::wire::{Reader, Value};
use crate::{Error, encoding};

pub const SOLVER_STATE: &str = "a solver state (.solverstate)";
pub const WEIGHTS: &str = "a weights file (.caffemodel)";
pub const BLOB: &str = "a single blob, such as a mean file (.binaryproto)";
pub const TEXT: &str = "a text file, such as a definition (.prototxt); are the arguments swapped?";
pub const ONNX: &str = "an ONNX model, which is not one of Caffe's formats";
const SAFETENSORS: &str = "a safetensors file, which is not one of Caffe's formats";

/// How much of a file's start [`identify`] needs.
pub const HEAD_BYTES: usize = 4096;

const SIGNATURES: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
    (b"PK\x03\x04", "a zip archive (or a PyTorch or NumPy file)"),
    (b"\x1f\x8b\x08", "a gzip archive; unpack it first"),
    (b"\xfd7zXZ", "an xz archive; unpack it first"),
    (b"\x89PNG", "a PNG image"),
    (b"\xff\xd8\xff", "a JPEG image"),
    (b"\x93NUMPY", "a NumPy array"),
];

/// The error for `bytes` that are not `wanted`: what they are instead where that can be told, else `cause`.
pub fn explain(bytes: &[u8], source: &str, wanted: &str, cause: String) -> Error {
    match identify(bytes) {
        Some(actual) => mistaken(source, wanted, actual),
        None => Error::format(source, format_args!("cannot be read as {wanted}: {cause}")),
    }
}

pub fn mistaken(source: &str, wanted: &str, actual: &str) -> Error {
    Error::format(source, format_args!("expected {wanted}, but this is {actual}"))
}

pub fn identify(bytes: &[u8]) -> Option<&'static str> {
    if bytes.is_empty() {
        return Some("an empty file (0 bytes)");
    }
    if let Some((_, kind)) = SIGNATURES.iter().find(|(signature, _)| bytes.starts_with(signature)) {
        return Some(kind);
    }
    if is_onnx(bytes) {
        return Some(ONNX);
    }
    // The length of a header in JSON, as 8 bytes, and that header.
    if let [_, _, _, _, 0, 0, 0, 0, b'{', b'"' | b'}' | b' ' | b'\n', ..] = bytes {
        return Some(SAFETENSORS);
    }
    let head = &encoding::decode(&bytes[..bytes.len().min(HEAD_BYTES)], "").ok()?[..];
    let start = head.trim_ascii_start().to_ascii_lowercase();
    if [&b"<!doctype"[..], b"<html", b"<head", b"<?xml"].iter().any(|tag| start.starts_with(tag)) {
        return Some("an HTML or XML page, probably from a failed download");
    }
    let is_text = head.iter().all(|&byte| byte >= b' ' || byte.is_ascii_whitespace());
    // The name with which a binary net starts is text too, so a few bytes prove nothing.
    (is_text && (!head.starts_with(b"\n") || head.len() > 128)).then_some(TEXT)
}

/// ONNX's `ModelProto` has its version, then texts such as its producer's name, and then its graph, as field 7.
pub fn is_onnx(bytes: &[u8]) -> bool {
    const GRAPH: u8 = 7 << 3 | 2;
    let mut reader = Reader(bytes);
    if !matches!(reader.field(), Ok(Some((1, Value::Varint(1..64))))) {
        return false;
    }
    while !reader.0.starts_with(&[GRAPH]) {
        if !matches!(reader.field(), Ok(Some((2..=4 | 6 | 8 | 14, Value::Bytes(_)) | (5, Value::Varint(_))))) {
            return false;
        }
    }
    true
}

/// Tells Caffe's binary files apart by the numbers and types of their outermost fields.
pub fn binary_kind(bytes: &[u8]) -> Option<&'static str> {
    let mut reader = Reader(bytes);
    let (mut has_iteration, mut has_layers, mut has_values) = (false, false, false);
    while let Some(field) = reader.field().ok()? {
        match field {
            (1, Value::Varint(_)) => has_iteration = true,
            (2 | 100, Value::Bytes(_)) => has_layers = true,
            (5, Value::Bytes(_) | Value::Fixed32(_)) | (7, Value::Bytes(_)) => has_values = true,
            _ => {}
        }
    }
    [(has_values, BLOB), (has_iteration, SOLVER_STATE), (has_layers, WEIGHTS)]
        .into_iter()
        .find_map(|(found, kind)| found.then_some(kind))
}
