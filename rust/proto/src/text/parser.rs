//! Translates tokens to wire bytes. It recurses only into fields of the schema, which nests six deep at most.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use prost::Message;

use super::TypeCheck;
use super::diagnostic::{self, Fault};
use super::lexer::{self, Lexer, Token, TokenKind};
use crate::descriptor::{Field, Kind, Label, MessageType};
use crate::encoding;
use crate::limits::Budget;
use crate::schema::LayerParameter;
use crate::wire::Value;

type Parsed<T> = Result<T, Fault>;

/// If `forgives_sources`, names that the schema lacks are passed over in layers without bottoms.
pub fn parse(message: &MessageType, text: &[u8], forgives_sources: bool) -> Parsed<Vec<u8>> {
    Parser { forgives_sources, ..Parser::new(message, text) }.fields(message, None)
}

pub struct UnknownLayer {
    /// Where its fields begin.
    pub start: usize,
    pub complaint: String,
}

/// The layers that `check` refuses, in a text that does not parse because of names that the schema lacks.
pub fn unknown_layers(message: &MessageType, text: &[u8], check: TypeCheck) -> Vec<UnknownLayer> {
    let mut parser = Parser { survey: Some(Survey { check, unknown: Vec::new() }), ..Parser::new(message, text) };
    // Another fault only ends the list early.
    let _ = parser.fields(message, None);
    parser.survey.map(|survey| survey.unknown).unwrap_or_default()
}

struct Survey {
    check: TypeCheck,
    unknown: Vec<UnknownLayer>,
}

struct Parser<'a> {
    text: &'a [u8],
    lexer: Lexer<'a>,
    token: Token<'a>,
    /// Where the fields of the layer being read begin.
    layer_start: Option<usize>,
    budget: Budget,
    /// Whether strings are the names of classes, which people read. Others may hold any bytes.
    holds_labels: bool,
    /// If present, unknown names are passed over.
    survey: Option<Survey>,
    forgives_sources: bool,
}

impl<'a> Parser<'a> {
    fn new(message: &MessageType, text: &'a [u8]) -> Self {
        let mut lexer = Lexer::new(text);
        let (token, layer_start) = (lexer.next_token(), message.is_layer().then_some(0));
        let holds_labels = message.name == "LabelMap";
        Parser {
            text,
            lexer,
            token,
            layer_start,
            budget: Budget::default(),
            holds_labels,
            survey: None,
            forgives_sources: false,
        }
    }

    fn advance(&mut self) -> Token<'a> {
        std::mem::replace(&mut self.token, self.lexer.next_token())
    }

    fn accept(&mut self, symbol: u8) -> bool {
        let found = self.token.kind == TokenKind::Symbol(symbol);
        if found {
            self.advance();
        }
        found
    }

    fn fault(&self, offset: usize, message: String) -> Fault {
        Fault { offset, message, layer_start: self.layer_start, is_unknown_name: false }
    }

    fn expected(&self, wanted: &str) -> Fault {
        let found = diagnostic::describe(self.text, self.token);
        self.fault(self.token.offset, format!("expected {wanted}, found {found}"))
    }

    /// Reads fields up to the bracket that closes `opener`, or to the end of the text.
    fn fields(&mut self, message: &MessageType, opener: Option<Token>) -> Parsed<Vec<u8>> {
        let closer = match opener.map(|token| token.kind) {
            None => TokenKind::End,
            Some(TokenKind::Symbol(b'<')) => TokenKind::Symbol(b'>'),
            Some(_) => TokenKind::Symbol(b'}'),
        };
        let mut encoded = BTreeMap::new();
        while self.token.kind != closer {
            match (self.token.kind, opener) {
                (TokenKind::Identifier, _) => self.field(message, &mut encoded)?,
                (TokenKind::End, Some(opener)) => {
                    let bracket = char::from(opener.text[0]);
                    let cause = format!("the text ends before this \"{bracket}\" is closed");
                    return Err(self.fault(opener.offset, cause));
                }
                _ => return Err(self.expected(&format!("a field of {}", message.name))),
            }
        }
        let mut bytes = Vec::new();
        for field in message.fields {
            match (encoded.remove(&field.number), field.label) {
                (Some(values), Label::Packed) if !values.is_empty() => {
                    Value::Bytes(&values).write(field.number, &mut bytes);
                }
                (Some(records), _) => bytes.extend(records),
                (None, Label::Required) => {
                    let cause = format!("{} lacks its required field \"{}\"", message.name, field.name);
                    return Err(self.fault(opener.map_or(0, |token| token.offset), cause));
                }
                (None, _) => {}
            }
        }
        Ok(bytes)
    }

    fn field(&mut self, message: &MessageType, encoded: &mut BTreeMap<u32, Vec<u8>>) -> Parsed<()> {
        let name = self.advance();
        let Some(field) = message.field_named(name.text) else {
            if self.survey.is_some() {
                return self.skip_value();
            }
            let fault = self.fault(name.offset, diagnostic::unknown_field(message, name.text));
            return Err(Fault { is_unknown_name: true, ..fault });
        };
        if !field.is_repeated() && encoded.contains_key(&field.number) {
            let cause = format!("the field \"{}\" of {} is given more than once", field.name, message.name);
            return Err(self.fault(name.offset, cause));
        }
        if !self.accept(b':') && field.message_type().is_none() {
            return Err(self.expected(&format!("\":\" after \"{}\"", field.name)));
        }
        let out = encoded.entry(field.number).or_default();
        if !(field.is_repeated() && self.accept(b'[')) {
            self.value(field, out)?;
        } else if !self.accept(b']') {
            self.value(field, out)?;
            while !self.accept(b']') {
                if !self.accept(b',') {
                    return Err(self.expected(&format!("\",\" or \"]\" in the list of \"{}\"", field.name)));
                }
                self.value(field, out)?;
            }
        }
        if !self.accept(b';') {
            self.accept(b',');
        }
        Ok(())
    }

    /// Passes over what follows the name of an unknown field.
    fn skip_value(&mut self) -> Parsed<()> {
        self.accept(b':');
        self.accept(b'-');
        let mut depth = 0usize;
        loop {
            match self.advance().kind {
                TokenKind::End => return Err(self.expected("a value")),
                TokenKind::Symbol(b'{' | b'<' | b'[') => depth += 1,
                TokenKind::Symbol(b'}' | b'>' | b']') => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth == 0 && !matches!(self.token.kind, TokenKind::String | TokenKind::Symbol(b';' | b',')) {
                return Ok(());
            }
        }
    }

    /// Shows the current layer to the survey, if there is one.
    fn check_type(&mut self, layer: impl FnOnce() -> Option<LayerParameter>) {
        if let (Some(survey), Some(start)) = (&mut self.survey, self.layer_start) {
            let complaint = layer().as_ref().and_then(survey.check);
            survey.unknown.extend(complaint.map(|complaint| UnknownLayer { start, complaint }));
        }
    }

    fn value(&mut self, field: &Field, out: &mut Vec<u8>) -> Parsed<()> {
        self.budget
            .add_entries(field.counts_as_entry().into())
            .map_err(|cause| self.fault(self.token.offset, cause))?;
        let content;
        let value = match field.kind {
            Kind::Double => Value::Fixed64(self.real(field)?.to_le_bytes()),
            // Rounding twice, through a double, is what protobuf does.
            Kind::Float => Value::Fixed32((self.real(field)? as f32).to_le_bytes()),
            Kind::Int32 => self.integer(field, i32::MIN.into()..=i32::MAX.into())?,
            Kind::Int64 => self.integer(field, i64::MIN..=i64::MAX)?,
            Kind::Uint32 => self.integer(field, 0..=u32::MAX.into())?,
            Kind::Bool => self.boolean(field)?,
            Kind::Enum(values) => self.enumerator(field, values)?,
            Kind::String | Kind::Bytes | Kind::Message(_) => {
                content = match field.message_type() {
                    Some(message) => self.message(field, message)?,
                    None => self.string(field)?,
                };
                Value::Bytes(&content)
            }
        };
        match field.label {
            Label::Packed => value.write_untagged(out),
            _ => value.write(field.number, out),
        }
        Ok(())
    }

    fn message(&mut self, field: &Field, message: &MessageType) -> Parsed<Vec<u8>> {
        if !matches!(self.token.kind, TokenKind::Symbol(b'{' | b'<')) {
            return Err(self.expected(&format!("\"{{\" after \"{}\"", field.name)));
        }
        let opener = self.advance();
        let outer_layer = self.layer_start;
        if message.is_layer() {
            self.budget.add_layer().map_err(|cause| self.fault(opener.offset, cause))?;
            self.layer_start = Some(self.token.offset);
        }
        let start = self.token.offset;
        let bytes = match self.fields(message, Some(opener)) {
            Err(fault) if self.forgives_sources && fault.is_unknown_name && message.name == "LayerParameter" => {
                self.as_source(message, opener, start).ok_or(fault)?
            }
            other => other?,
        };
        if message.name == "LayerParameter" {
            self.check_type(|| LayerParameter::decode(&bytes[..]).ok().filter(|layer| layer.r#type.is_some()));
        }
        self.layer_start = outer_layer;
        self.advance();
        Ok(bytes)
    }

    /// Reads a layer again from `start`, passing over unknown names. `None` if it has bottoms.
    fn as_source(&mut self, message: &MessageType, opener: Token, start: usize) -> Option<Vec<u8>> {
        self.lexer = self.lexer.at(start);
        self.token = self.lexer.next_token();
        self.survey = Some(Survey { check: |_| None, unknown: Vec::new() });
        let bytes = self.fields(message, Some(opener));
        self.survey = None;
        bytes.ok().filter(|bytes| LayerParameter::decode(&bytes[..]).is_ok_and(|layer| layer.bottom.is_empty()))
    }

    fn string(&mut self, field: &Field) -> Parsed<Vec<u8>> {
        if self.token.kind != TokenKind::String {
            let hint = if field.name == "type" && self.token.kind == TokenKind::Identifier {
                " (unquoted types belong to the old `layers` form; `layer` takes type: \"ReLU\")"
            } else {
                ""
            };
            let mut fault = self.expected(&format!("a quoted string for \"{}\"", field.name));
            fault.message.push_str(hint);
            return Err(fault);
        }
        let start = self.token.offset;
        let mut bytes = Vec::new();
        while self.token.kind == TokenKind::String {
            lexer::unescape(self.advance(), &mut bytes).map_err(|offset| {
                let cause = "a backslash here starts an invalid escape; write paths with / or with \\\\";
                self.fault(offset, cause.into())
            })?;
        }
        if self.holds_labels {
            encoding::label(&bytes).map_err(|cause| self.fault(start, cause))?;
        }
        Ok(bytes)
    }

    fn real(&mut self, field: &Field) -> Parsed<f64> {
        let sign = if self.accept(b'-') { -1.0 } else { 1.0 };
        let text = std::str::from_utf8(self.token.text).unwrap_or_default();
        let magnitude: Option<f64> = match (self.token.kind, self.token.text) {
            // Protobuf reads this as octal, which it refuses in a float.
            (TokenKind::Number, [b'0', b'0'..=b'9', ..]) => None,
            (TokenKind::Number, _) => text.strip_suffix(['f', 'F']).unwrap_or(text).parse().ok(),
            // Rust and protobuf know the same words: inf, infinity and nan, in any case.
            (TokenKind::Identifier, _) => text.parse().ok(),
            _ => None,
        };
        let magnitude = magnitude.ok_or_else(|| self.expected(&format!("a number for \"{}\"", field.name)))?;
        self.advance();
        Ok(magnitude.copysign(sign))
    }

    /// Reads an optional minus sign, and returns the integer that the current token then makes.
    fn signed(&mut self) -> Option<i128> {
        let sign = if self.accept(b'-') { -1 } else { 1 };
        let (digits, radix) = match (self.token.kind, self.token.text) {
            (TokenKind::Number, [b'0', b'x' | b'X', digits @ ..]) => (digits, 16),
            (TokenKind::Number, digits @ [b'0', ..]) => (digits, 8),
            (TokenKind::Number, digits) => (digits, 10),
            _ => return None,
        };
        Some(sign * i128::from_str_radix(std::str::from_utf8(digits).ok()?, radix).ok()?)
    }

    fn integer(&mut self, field: &Field, range: RangeInclusive<i64>) -> Parsed<Value<'a>> {
        let offset = self.token.offset;
        let value = self.signed().ok_or_else(|| self.expected(&format!("an integer for \"{}\"", field.name)))?;
        let Some(value) = i64::try_from(value).ok().filter(|value| range.contains(value)) else {
            let (least, most) = range.into_inner();
            return Err(self.fault(offset, format!("\"{}\" takes {least} to {most}, not {value}", field.name)));
        };
        self.advance();
        Ok(Value::Varint(value as u64))
    }

    fn boolean(&mut self, field: &Field) -> Parsed<Value<'a>> {
        let value = match self.token.text {
            b"true" | b"True" | b"t" => 1,
            b"false" | b"False" | b"f" => 0,
            _ if self.token.kind == TokenKind::Number => return self.integer(field, 0..=1),
            _ => return Err(self.expected(&format!("true or false for \"{}\"", field.name))),
        };
        self.advance();
        Ok(Value::Varint(value))
    }

    fn enumerator(&mut self, field: &Field, values: &[(&str, i32)]) -> Parsed<Value<'a>> {
        let found = if self.token.kind == TokenKind::Identifier {
            values.iter().find(|(name, _)| name.as_bytes() == self.token.text)
        } else {
            let given = self.signed();
            values.iter().find(|&&(_, number)| Some(number.into()) == given)
        };
        let Some(&(_, number)) = found else {
            if field.name == "type" && self.token.kind == TokenKind::String {
                return Err(self.expected("an unquoted type (quoted types need `layer`, not the old `layers`)"));
            }
            let is_unknown_name = self.token.kind == TokenKind::Identifier;
            if is_unknown_name && self.survey.is_some() {
                self.skip_enumerator(field);
                return Ok(Value::Varint(0));
            }
            let names: Vec<&str> = values.iter().map(|&(name, _)| name).collect();
            let fault = self.expected(&format!("one of {} for \"{}\"", names.join(", "), field.name));
            return Err(Fault { is_unknown_name, ..fault });
        };
        self.advance();
        Ok(Value::Varint(number as u64))
    }

    /// In the old `layers` form, a fork's layer type is an enumerator.
    fn skip_enumerator(&mut self, field: &Field) {
        let kind = encoding::string(self.advance().text);
        if let ("type", Some(start)) = (field.name, self.layer_start) {
            let name = diagnostic::layer_name(self.lexer.at(start));
            self.check_type(|| Some(LayerParameter { name, r#type: Some(kind), ..Default::default() }));
        }
    }
}
