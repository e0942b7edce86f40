//! Protobuf's text format (prototxt), for every message of the schema.
//!
//! The parser is our own, a translation from text to wire bytes that the schema's tables drive. `prost-reflect` takes
//! only UTF-8, accepts unknown enum numbers and missing required fields, and gives its errors neither a line nor a
//! layer; mending all that from outside would need a second parser.

mod diagnostic;
mod lexer;
mod parser;
mod printer;

use std::borrow::Cow;

use crate::descriptor::MessageType;
use crate::limits::{Budget, MAX_TEXT_BYTES};
use crate::{Error, Result, SchemaMessage, binary};

pub use diagnostic::edit_distance;
pub use printer::general as with_significant_digits;

/// Parses a message, without upgrading it. `source` names the text in errors, which read `source:line:column: ...`.
pub fn parse<M: SchemaMessage>(bytes: &[u8], source: &str) -> Result<M> {
    M::decode(to_binary(M::NAME, bytes, source)?.as_slice()).map_err(|cause| Error::format(source, cause))
}

/// Prints a message in the layout of protobuf's `DebugString`.
pub fn print<M: SchemaMessage>(message: &M) -> String {
    let message_type = MessageType::named(M::NAME).expect("the message is one of the schema's");
    printer::print(message_type, &message.encode_to_vec()).expect("prost's encoding is well formed")
}

/// Translates the text of the message called `message_name` (such as `NetParameter`) to its wire format.
pub fn to_binary(message_name: &str, text: &[u8], source: &str) -> Result<Vec<u8>> {
    let message = MessageType::named(message_name)?;
    if text.len() as u64 > MAX_TEXT_BYTES {
        let cause = format!("{} bytes is beyond the limit of {MAX_TEXT_BYTES} bytes", text.len());
        return Err(Error::format(source, cause));
    }
    let text = without_byte_order_mark(text);
    parser::parse(message, &text).map_err(|fault| diagnostic::report(&text, source, message, fault))
}

/// Prints the wire format of the message called `message_name`.
pub fn from_binary(message_name: &str, wire: &[u8]) -> Result<String> {
    let message = MessageType::named(message_name)?;
    binary::check(message, wire, &mut Budget::default())
        .and_then(|()| printer::print(message, wire))
        .map_err(|cause| Error::format(message_name, cause))
}

/// Text as an editor saved it, in an encoding that extends ASCII: drops a byte-order mark and converts UTF-16.
pub fn without_byte_order_mark(text: &[u8]) -> Cow<'_, [u8]> {
    let (units, unit): (_, fn([u8; 2]) -> u16) = match text {
        [0xef, 0xbb, 0xbf, rest @ ..] => return Cow::Borrowed(rest),
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        [1..=0x7f, 0, 1..=0x7f, 0, ..] => (text, u16::from_le_bytes),
        [0, 1..=0x7f, 0, 1..=0x7f, ..] => (text, u16::from_be_bytes),
        _ => return Cow::Borrowed(text),
    };
    let characters = char::decode_utf16(units.as_chunks().0.iter().map(|&pair| unit(pair)));
    Cow::Owned(characters.map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER)).collect::<String>().into())
}
