//! Protobuf's text format (prototxt), for every message of the schema.
//!
//! The parser is our own, a translation from text to wire bytes that the schema's tables drive. `prost-reflect` takes
//! only UTF-8, accepts unknown enum numbers and missing required fields, and gives its errors neither a line nor a
//! layer; mending all that from outside would need a second parser.

mod diagnostic;
pub mod lexer;
mod parser;
mod printer;

use std::sync::OnceLock;

use crate::descriptor::MessageType;
use crate::limits::{Budget, MAX_TEXT_BYTES};
use crate::schema::{LayerParameter, NetParameter};
use crate::{Error, Result, SchemaMessage, binary, encoding, headroom};

pub use diagnostic::intended;
pub use printer::general as with_significant_digits;

/// Says why a layer's type cannot be built, if it cannot.
pub type TypeCheck = fn(&LayerParameter) -> Option<String>;

static TYPE_CHECK: OnceLock<TypeCheck> = OnceLock::new();

/// Lets the error about a fork's field list the layers of unknown types, which are its real cause.
pub fn set_type_check(check: TypeCheck) {
    TYPE_CHECK.get_or_init(|| check);
}

/// Parses a message, without upgrading it. `source` names the text in errors, which read `source:line:column: ...`.
pub fn parse<M: SchemaMessage>(bytes: &[u8], source: &str) -> Result<M> {
    binary::decode(&to_binary(M::NAME, bytes, source)?, source)
}

/// Parses a net whose data layers are to be replaced. They may have the settings of any fork, which are left out.
pub(crate) fn parse_with_any_sources(bytes: &[u8], source: &str) -> Result<NetParameter> {
    binary::decode(&translate("NetParameter", bytes, source, true)?, source)
}

/// Prints a message in the layout of protobuf's `DebugString`.
pub fn print<M: SchemaMessage>(message: &M) -> String {
    let message_type = MessageType::named(M::NAME).expect("the message is one of the schema's");
    printer::print(message_type, &message.encode_to_vec()).expect("prost's encoding is well formed")
}

/// Translates the text of the message called `message_name` (such as `NetParameter`) to its wire format.
pub fn to_binary(message_name: &str, text: &[u8], source: &str) -> Result<Vec<u8>> {
    translate(message_name, text, source, false)
}

fn translate(message_name: &str, text: &[u8], source: &str, forgives_sources: bool) -> Result<Vec<u8>> {
    let message = MessageType::named(message_name)?;
    if text.len() as u64 > MAX_TEXT_BYTES {
        let cause = format!("{} bytes is beyond the limit of {MAX_TEXT_BYTES} bytes", text.len());
        return Err(Error::format(source, cause));
    }
    let text = encoding::decode(text, source)?;
    // A message is copied into the one around it, in vectors that grow by doubling. In a list, `0,` can be 10 bytes.
    let listed = text.iter().filter(|&&byte| byte == b',').count();
    let _room = headroom::claim(4 * (text.len() + 8 * listed), 16)?;
    parser::parse(message, &text, forgives_sources).map_err(|fault| diagnostic::report(&text, source, message, fault))
}

/// Prints the wire format of the message called `message_name`.
pub fn from_binary(message_name: &str, wire: &[u8]) -> Result<String> {
    let message = MessageType::named(message_name)?;
    // A float of 4 bytes takes a line of up to 32, in a string that grows by doubling.
    let _room = headroom::claim(16 * wire.len(), 16)?;
    binary::check(message, wire, &mut Budget::default())
        .and_then(|()| printer::print(message, wire))
        .map_err(|cause| Error::format(message_name, cause))
}
