//! The one place where bytes become text. Text is UTF-8, or what its byte-order mark says; nothing is guessed.

use std::borrow::Cow;
use std::path::PathBuf;

use encoding_rs::{DecoderResult, Encoding, UTF_8};

use crate::{Error, Result, headroom, platform};

/// Byte `b`, where it is no part of valid UTF-8, is the private-use character `RAW_BYTES + b` in a [`string`].
const RAW_BYTES: u32 = 0x10_fe00;

/// What a file is that has NUL bytes where text was expected.
pub const NOT_TEXT: &str = "a binary file, or UTF-16 without a byte-order mark; save text as UTF-8";

/// A file's text in UTF-8, without its byte-order mark. Only UTF-16 is converted, and so checked: comments and file
/// names may hold any bytes. `source` names the file in errors.
pub fn decode<'a>(file: &'a [u8], source: &str) -> Result<Cow<'a, [u8]>> {
    let (encoding, mark) = Encoding::for_bom(file).unwrap_or((UTF_8, 0));
    let content = &file[mark..];
    if encoding == UTF_8 {
        return Ok(Cow::Borrowed(content));
    }
    let (mut decoder, mut text) = (encoding.new_decoder_without_bom_handling(), String::new());
    let room = decoder.max_utf8_buffer_length_without_replacement(content.len()).unwrap_or(usize::MAX);
    headroom::check(room, 1)?;
    text.try_reserve_exact(room).map_err(|_| headroom::shortage(room))?;
    match decoder.decode_to_string_without_replacement(content, &mut text, true).0 {
        DecoderResult::InputEmpty => Ok(Cow::Owned(text.into_bytes())),
        _ => Err(Error::format(
            format_args!("{source}:{}", lines(text.as_bytes()).count()),
            format_args!("this is not valid {}, which the file's byte-order mark announces", encoding.name()),
        )),
    }
}

/// [`decode`] for a list or for labels, in which a NUL byte has no place. `wanted` says what the file should be.
pub fn decode_list<'a>(file: &'a [u8], source: &str, wanted: &str) -> Result<Cow<'a, [u8]>> {
    let text = decode(file, source)?;
    if text.contains(&0) { Err(crate::sniff::mistaken(source, wanted, NOT_TEXT)) } else { Ok(text) }
}

/// The lines, each of which LF, CRLF or CR ends. What follows the last end is a line too, even if it is empty.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
        .flat_map(|run| run.strip_suffix(b"\r").unwrap_or(run).split(|&byte| byte == b'\r'))
}

/// Text that people will read, or why `bytes` are none.
pub fn valid(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|error| {
        format!("is not valid UTF-8 (it has the byte 0x{:02X}); save the file as UTF-8", bytes[error.valid_up_to()])
    })
}

/// The name of a class, which must be [`valid`].
pub fn label(bytes: &[u8]) -> Result<&str, String> {
    valid(bytes)
        .map_err(|cause| format!("the label \"{}\" {cause}", string(bytes[..bytes.len().min(200)].trim_ascii())))
}

/// A name from a definition or from weights, which Caffe compares byte by byte. Bytes that are not UTF-8 get no
/// meaning, but stay distinct, and [`bytes`] gives them back.
pub fn string(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for run in bytes.utf8_chunks() {
        text.push_str(run.valid());
        text.extend(run.invalid().iter().filter_map(|&byte| char::from_u32(RAW_BYTES + u32::from(byte))));
    }
    text
}

/// The bytes from which [`string`] made `text`.
pub fn bytes(text: &str) -> Cow<'_, [u8]> {
    if !has_raw_bytes(text) {
        return Cow::Borrowed(text.as_bytes());
    }
    let mut bytes = Vec::with_capacity(text.len());
    for letter in text.chars() {
        match raw_byte(letter) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    Cow::Owned(bytes)
}

/// The file that `bytes` name, in a list or in a link.
pub fn path(bytes: &[u8]) -> PathBuf {
    platform::path_from(bytes)
}

/// Whether [`string`] made `text` from bytes that are not UTF-8.
pub fn has_raw_bytes(text: &str) -> bool {
    text.chars().any(|letter| raw_byte(letter).is_some())
}

fn raw_byte(letter: char) -> Option<u8> {
    u8::try_from(u32::from(letter).checked_sub(RAW_BYTES)?).ok().filter(|byte| !byte.is_ascii())
}

/// `message` with the raw bytes of the names in it spelt as in a prototxt: `caf\351`.
pub fn readable(message: &str) -> String {
    let spelt = |letter: char| raw_byte(letter).map_or_else(|| letter.to_string(), |byte| format!("\\{byte:o}"));
    message.chars().map(spelt).collect()
}
