//! Decodes binary messages within the limits, and as leniently as protobuf's C++ parser does.

use prost::encoding::WireType;

use crate::descriptor::{Field, Kind, MessageType};
use crate::limits::{Budget, MAX_BINARY_BYTES};
use crate::wire::{self, Reader, Value};
use crate::{Error, Result, SchemaMessage, encoding, headroom, sniff};

/// What [`rewrite`] holds at a time: a message within those that enclose it, in vectors that grow by doubling.
const REWRITE_COPIES: usize = 4;

/// Decodes a binary message. `source` names it in errors.
///
/// Fields that the schema lacks are skipped, and so are those that hold another type than the schema says:
/// Caffe's forks reuse field numbers.
pub fn decode<M: SchemaMessage>(bytes: &[u8], source: &str) -> Result<M> {
    let message = MessageType::named(M::NAME)?;
    let fail = |cause: String| sniff::explain(bytes, source, &format!("a binary {}", M::NAME), cause);
    let budget = measure(M::NAME, bytes, source)?;
    let _room = budget.claim(bytes.len())?;
    M::decode(bytes).or_else(|_| {
        let _room = headroom::claim(REWRITE_COPIES * bytes.len(), 8)?;
        let repaired = rewrite(message, bytes, |text| encoding::string(text).into_bytes()).map_err(fail)?;
        M::decode(repaired.as_slice()).map_err(|cause| Error::format(source, cause))
    })
}

/// [`prost::Message::encode_to_vec`], or an error in place of the allocator's abort.
pub fn encode(message: &impl prost::Message) -> Result<Vec<u8>> {
    let mut bytes = headroom::try_with_capacity(message.encoded_len())?;
    message.encode(&mut bytes).map_err(|cause| Error::Format(cause.to_string()))?;
    Ok(bytes)
}

/// Checks that `bytes` can be the message called `message_name`, for a caller that decodes them itself.
pub fn validate(message_name: &str, bytes: &[u8], source: &str) -> Result<()> {
    measure(message_name, bytes, source).map(drop)
}

fn measure(message_name: &str, bytes: &[u8], source: &str) -> Result<Budget> {
    let message = MessageType::named(message_name)?;
    // Its fields could pass for a fork's, and leave a net without layers.
    if message.name == "NetParameter" && sniff::is_onnx(bytes) {
        return Err(sniff::mistaken(source, "a binary NetParameter", sniff::ONNX));
    }
    let mut budget = Budget::default();
    check_size(bytes)
        .and_then(|()| check(message, bytes, &mut budget).map(|()| budget))
        .map_err(|cause| sniff::explain(bytes, source, &format!("a binary {message_name}"), cause))
}

pub(crate) fn check_size(bytes: &[u8]) -> Result<(), String> {
    if bytes.len() as u64 > MAX_BINARY_BYTES {
        return Err(format!("{} bytes is beyond the limit of {MAX_BINARY_BYTES} bytes", bytes.len()));
    }
    Ok(())
}

/// Checks the framing and counts what decoding would allocate.
pub(crate) fn check(message: &MessageType, bytes: &[u8], budget: &mut Budget) -> Result<(), String> {
    let mut reader = Reader(bytes);
    while let Some((number, value)) = reader.field()? {
        let Some(field) = message.field_numbered(number).filter(|field| field.counts_as_entry()) else { continue };
        budget.add_entries(match (value, wire::wire_type(field.kind)) {
            (Value::Bytes(packed), WireType::Varint) => packed.iter().filter(|&&byte| byte < 0x80).count(),
            _ => 1,
        })?;
        let (Some(nested), Value::Bytes(content)) = (field.message_type(), value) else { continue };
        if nested.is_layer() {
            budget.add_layer()?;
        }
        if !is_foreign(message, field, value) {
            check(nested, content, budget)?;
        }
    }
    Ok(())
}

/// Whether `value` cannot be a value of `field`.
pub(crate) fn is_foreign(parent: &MessageType, field: &Field, value: Value) -> bool {
    let expected = wire::wire_type(field.kind);
    match value {
        // A fork may keep a string under the number of one of Caffe's `*_param` messages.
        Value::Bytes(content) if parent.is_layer() && !field.is_repeated() && field.message_type().is_some() => {
            let mut reader = Reader(content);
            std::iter::from_fn(|| reader.field().transpose()).any(|field| field.is_err())
        }
        Value::Bytes(_) if field.is_repeated() => false,
        Value::Bytes(_) => expected != WireType::LengthDelimited,
        _ => expected != value.wire_type(),
    }
}

/// As [`encode`], but its strings have the bytes that they were read from, so that Caffe knows the names.
pub fn serialize<M: SchemaMessage>(message: &M) -> Result<Vec<u8>> {
    let bytes = encode(message)?;
    let message = MessageType::named(M::NAME)?;
    if !has_raw_bytes(message, &bytes) {
        return Ok(bytes);
    }
    let _room = headroom::claim(REWRITE_COPIES * bytes.len(), 8)?;
    rewrite(message, &bytes, |text| encoding::bytes(&encoding::string(text)).into_owned()).map_err(Error::Format)
}

fn has_raw_bytes(message: &MessageType, bytes: &[u8]) -> bool {
    let mut reader = Reader(bytes);
    std::iter::from_fn(|| reader.field().ok()?).any(|(number, value)| match (message.field_numbered(number), value) {
        (Some(field), Value::Bytes(content)) => match field.message_type() {
            Some(nested) => has_raw_bytes(nested, content),
            None => field.kind == Kind::String && str::from_utf8(content).is_ok_and(encoding::has_raw_bytes),
        },
        _ => false,
    })
}

/// Copies a message without its foreign fields, and converts its strings: prost gives up on those that are not UTF-8.
fn rewrite(message: &MessageType, bytes: &[u8], convert: fn(&[u8]) -> Vec<u8>) -> Result<Vec<u8>, String> {
    let mut rewritten = Vec::new();
    let mut reader = Reader(bytes);
    while let Some((number, value)) = reader.field()? {
        let Some(field) = message.field_numbered(number) else { continue };
        if is_foreign(message, field, value) {
            continue;
        }
        match (field.message_type(), value) {
            (Some(nested), Value::Bytes(content)) => {
                Value::Bytes(&rewrite(nested, content, convert)?).write(number, &mut rewritten);
            }
            (None, Value::Bytes(content)) if field.kind == Kind::String => {
                Value::Bytes(&convert(content)).write(number, &mut rewritten);
            }
            _ => value.write(number, &mut rewritten),
        }
    }
    Ok(rewritten)
}
