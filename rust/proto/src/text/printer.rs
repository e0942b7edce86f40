//! Prints wire bytes as protobuf's `DebugString` does: fields by number, one value a line, two spaces a level.

use std::collections::BTreeMap;

use crate::binary::is_foreign;
use crate::descriptor::{Field, Kind, MessageType};
use crate::encoding;
use crate::wire::{self, Reader, Value};
use prost::encoding::WireType;

pub fn print(message: &MessageType, bytes: &[u8]) -> Result<String, String> {
    let mut out = String::new();
    print_fields(message, bytes, 0, &mut out)?;
    Ok(out)
}

fn print_fields(message: &MessageType, bytes: &[u8], depth: usize, out: &mut String) -> Result<(), String> {
    let mut fields: BTreeMap<u32, (&Field, Vec<Value>)> = BTreeMap::new();
    let mut reader = Reader(bytes);
    while let Some((number, value)) = reader.field()? {
        if let Some(field) = message.field_numbered(number).filter(|field| !is_foreign(message, field, value)) {
            fields.entry(number).or_insert((field, Vec::new())).1.push(value);
        }
    }
    for (field, values) in fields.into_values() {
        if field.is_repeated() {
            values.into_iter().try_for_each(|value| print_value(field, value, depth, out))?;
        } else if field.message_type().is_some() && values.len() > 1 {
            // A single message that occurs several times is the merger of its parts.
            let parts =
                values.iter().filter_map(|value| if let Value::Bytes(part) = value { Some(*part) } else { None });
            print_value(field, Value::Bytes(&parts.collect::<Vec<_>>().concat()), depth, out)?;
        } else if let Some(&last) = values.last() {
            print_value(field, last, depth, out)?;
        }
    }
    Ok(())
}

fn print_value(field: &Field, value: Value, depth: usize, out: &mut String) -> Result<(), String> {
    let indent = |out: &mut String| out.extend(std::iter::repeat_n("  ", depth));
    let wire_type = wire::wire_type(field.kind);
    match (value, field.message_type()) {
        (Value::Bytes(content), Some(nested)) => {
            indent(out);
            out.extend([field.name, " {\n"]);
            print_fields(nested, content, depth + 1, out)?;
            indent(out);
            out.push_str("}\n");
        }
        (Value::Bytes(packed), None) if wire_type != WireType::LengthDelimited => {
            let mut reader = Reader(packed);
            while !reader.0.is_empty() {
                print_value(field, reader.value(wire_type)?, depth, out)?;
            }
        }
        _ => {
            indent(out);
            out.extend([field.name, ": ", &scalar(field.kind, value), "\n"]);
        }
    }
    Ok(())
}

fn scalar(kind: Kind, value: Value) -> String {
    match (value, kind) {
        (Value::Bytes(bytes), Kind::String) => quoted(&encoding::bytes(&encoding::string(bytes))),
        (Value::Bytes(bytes), _) => quoted(bytes),
        (Value::Fixed32(bytes), _) => {
            let value = f32::from_le_bytes(bytes);
            let short = general(value.into(), 6);
            let survives = short.parse::<f64>().is_ok_and(|parsed| parsed as f32 == value);
            if survives { short } else { general(value.into(), 9) }
        }
        (Value::Fixed64(bytes), _) => {
            let value = f64::from_le_bytes(bytes);
            let short = general(value, 15);
            if short.parse() == Ok(value) { short } else { general(value, 17) }
        }
        (Value::Varint(value), Kind::Bool) => (value != 0).to_string(),
        (Value::Varint(value), Kind::Uint32) => (value as u32).to_string(),
        (Value::Varint(value), Kind::Int64) => (value as i64).to_string(),
        (Value::Varint(value), Kind::Enum(values)) => match values.iter().find(|known| known.1 == value as i32) {
            Some(&(name, _)) => name.into(),
            None => (value as i32).to_string(),
        },
        (Value::Varint(value), _) => (value as i32).to_string(),
    }
}

fn quoted(bytes: &[u8]) -> String {
    let mut text = String::from('"');
    for &byte in bytes {
        match byte {
            b'\n' | b'\r' | b'\t' | b'"' | b'\'' | b'\\' | b' '..=b'~' => {
                text.extend(byte.escape_ascii().map(char::from));
            }
            _ => text.push_str(&format!("\\{byte:03o}")),
        }
    }
    text + "\""
}

/// C's `%g` with `digits` significant digits.
pub fn general(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.*e}", digits.saturating_sub(1));
    let parts = scientific.split_once('e').and_then(|(mantissa, exponent)| Some((mantissa, exponent.parse().ok()?)));
    let Some((mantissa, exponent)): Option<(&str, i32)> = parts else { return scientific.to_lowercase() };
    let trimmed = |number: &str| {
        if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number }.to_owned()
    };
    if (-4..digits as i32).contains(&exponent) {
        trimmed(&format!("{value:.*}", (digits as i32 - 1 - exponent) as usize))
    } else {
        format!("{}e{exponent:+03}", trimmed(mantissa))
    }
}
