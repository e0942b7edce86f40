//! The schema as static tables, for the code that works on any message.

use crate::{Error, Result};

pub struct MessageType {
    pub name: &'static str,
    /// Sorted by number.
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub number: u32,
    pub label: Label,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Label {
    Optional,
    Required,
    Repeated,
    Packed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Double,
    Float,
    Int32,
    Int64,
    Uint32,
    Bool,
    String,
    Bytes,
    Enum(&'static [(&'static str, i32)]),
    /// An index into [`MESSAGES`].
    Message(usize),
}

pub static MESSAGES: &[MessageType] = include!(concat!(env!("OUT_DIR"), "/descriptors.rs"));

impl MessageType {
    /// Finds `NetParameter` or `caffe.NetParameter`.
    pub fn named(name: &str) -> Result<&'static MessageType> {
        let short = name.strip_prefix("caffe.").unwrap_or(name);
        let found = MESSAGES.iter().find(|message| message.name == short);
        found.ok_or_else(|| Error::Format(format!("Caffe's schema has no message named \"{name}\"")))
    }

    pub fn field_named(&self, name: &[u8]) -> Option<&'static Field> {
        self.fields.iter().find(|field| field.name.as_bytes() == name)
    }

    pub fn field_numbered(&self, number: u32) -> Option<&'static Field> {
        self.fields.binary_search_by_key(&number, |field| field.number).ok().map(|index| &self.fields[index])
    }

    pub fn is_layer(&self) -> bool {
        matches!(self.name, "LayerParameter" | "V1LayerParameter")
    }
}

impl Field {
    pub fn is_repeated(&self) -> bool {
        matches!(self.label, Label::Repeated | Label::Packed)
    }

    /// Whether each value counts against the limit on entries.
    pub fn counts_as_entry(&self) -> bool {
        match self.kind {
            Kind::String | Kind::Bytes | Kind::Message(_) => true,
            Kind::Float | Kind::Double => false,
            _ => self.is_repeated(),
        }
    }

    pub fn message_type(&self) -> Option<&'static MessageType> {
        if let Kind::Message(index) = self.kind { Some(&MESSAGES[index]) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn depth(message: &MessageType) -> usize {
        1 + message.fields.iter().filter_map(Field::message_type).map(depth).max().unwrap_or(0)
    }

    /// Parsers recurse along the schema only, so this is the nesting limit that keeps them within any stack.
    #[test]
    fn the_schema_nests_six_deep_without_cycles() {
        assert_eq!(MESSAGES.iter().map(depth).max(), Some(6));
    }
}
