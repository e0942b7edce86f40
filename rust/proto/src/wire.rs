//! Walks protobuf's wire format without a schema, borrowing from the input.

use prost::encoding::{WireType, encode_key, encode_varint};

use crate::descriptor::Kind;

pub const TRUNCATED: &str = "the data ends in the middle of a record: it is truncated or damaged";

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Varint(u64),
    Fixed32([u8; 4]),
    Fixed64([u8; 8]),
    Bytes(&'a [u8]),
}

impl Value<'_> {
    pub fn wire_type(self) -> WireType {
        match self {
            Value::Varint(_) => WireType::Varint,
            Value::Fixed32(_) => WireType::ThirtyTwoBit,
            Value::Fixed64(_) => WireType::SixtyFourBit,
            Value::Bytes(_) => WireType::LengthDelimited,
        }
    }

    pub fn write_untagged(self, out: &mut Vec<u8>) {
        match self {
            Value::Varint(value) => encode_varint(value, out),
            Value::Fixed32(bytes) => out.extend_from_slice(&bytes),
            Value::Fixed64(bytes) => out.extend_from_slice(&bytes),
            Value::Bytes(bytes) => {
                encode_varint(bytes.len() as u64, out);
                out.extend_from_slice(bytes);
            }
        }
    }

    pub fn write(self, number: u32, out: &mut Vec<u8>) {
        encode_key(number, self.wire_type(), out);
        self.write_untagged(out);
    }
}

/// How one unpacked value of `kind` is stored.
pub fn wire_type(kind: Kind) -> WireType {
    match kind {
        Kind::Double => WireType::SixtyFourBit,
        Kind::Float => WireType::ThirtyTwoBit,
        Kind::Int32 | Kind::Int64 | Kind::Uint32 | Kind::Bool | Kind::Enum(_) => WireType::Varint,
        Kind::String | Kind::Bytes | Kind::Message(_) => WireType::LengthDelimited,
    }
}

/// The unread rest of a message.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// The next field's number and value, or `None` at the end.
    pub fn field(&mut self) -> Result<Option<(u32, Value<'a>)>, String> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let key = self.varint()?;
        let wire_type = WireType::try_from(key & 7).ok();
        let number = u32::try_from(key).ok().map(|key| key >> 3).filter(|&number| number > 0);
        match (number, wire_type) {
            (Some(number), Some(wire_type)) => Ok(Some((number, self.value(wire_type)?))),
            _ => Err(not_protobuf()),
        }
    }

    pub fn value(&mut self, wire_type: WireType) -> Result<Value<'a>, String> {
        Ok(match wire_type {
            WireType::Varint => Value::Varint(self.varint()?),
            WireType::ThirtyTwoBit => Value::Fixed32(self.array()?),
            WireType::SixtyFourBit => Value::Fixed64(self.array()?),
            WireType::LengthDelimited => {
                let length = usize::try_from(self.varint()?).unwrap_or(usize::MAX);
                let (bytes, rest) = self.0.split_at_checked(length).ok_or(TRUNCATED)?;
                self.0 = rest;
                Value::Bytes(bytes)
            }
            // Neither Caffe nor its forks use groups.
            WireType::StartGroup | WireType::EndGroup => return Err(not_protobuf()),
        })
    }

    pub fn varint(&mut self) -> Result<u64, String> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(not_protobuf())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*bytes)
    }
}

fn not_protobuf() -> String {
    "the data is damaged, or is not binary protobuf".into()
}

/// Widens a little-endian IEEE half-precision number.
pub fn half(bytes: [u8; 2]) -> f32 {
    half::f16::from_le_bytes(bytes).to_f32()
}
