//! The JSON that `classify` and `detect` print. The names of the fields are a stable interface.

use std::io::{self, Write};

use ferrocaffe::vision::Classification;
use ferrocaffe_engine::{Result, error};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::Formatter;

/// The fields that every result starts with.
#[derive(Serialize)]
pub struct Class<'a> {
    index: i32,
    label: &'a str,
    score: f32,
}

impl<'a> From<&'a Classification> for Class<'a> {
    fn from(class: &'a Classification) -> Self {
        Self { index: class.index, label: &class.label, score: class.score }
    }
}

#[derive(Serialize)]
pub struct Failure {
    pub image: String,
    pub error: String,
}

/// An image's entry, with each result on a line of its own.
pub fn to_string(entry: &impl Serialize) -> Result<String> {
    let mut text = Vec::new();
    let written = entry.serialize(&mut Serializer::with_formatter(&mut text, Layout));
    written.map_err(|cause| error!(Internal, "cannot write JSON: {cause}"))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

struct Layout;

impl Formatter for Layout {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        write!(writer, "{}\n    ", if first { "" } else { "," })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }

    /// Without an exponent, and without the ".0" of a whole number.
    fn write_f32<W: ?Sized + Write>(&mut self, writer: &mut W, value: f32) -> io::Result<()> {
        write!(writer, "{value}")
    }
}
