//! Turns a parser's fault into a message with position, layer, the offending line and a hint.

use super::lexer::{self, Lexer, Token, TokenKind};
use super::{TYPE_CHECK, parser};
use crate::descriptor::MessageType;
use crate::{Error, encoding, sniff};

/// The most bytes of input that a message repeats in one place.
const EXCERPT: usize = 60;

pub struct Fault {
    pub offset: usize,
    pub message: String,
    /// Where the fields of the enclosing layer begin.
    pub layer_start: Option<usize>,
    /// The syntax is right, but the schema lacks this field or enumerator, as it lacks those of forks.
    pub is_unknown_name: bool,
}

pub fn report(text: &[u8], source: &str, message: &MessageType, fault: Fault) -> Error {
    let actual = match sniff::identify(text) {
        Some(sniff::TEXT) => None,
        Some(other) => Some(other),
        None => {
            let is_at_nul = text[fault.offset..].iter().take(2).any(|&byte| byte == 0);
            sniff::binary_kind(text).or(is_at_nul.then_some(encoding::NOT_TEXT))
        }
    };
    let (before, after) = text.split_at(fault.offset);
    let lexer = Lexer::new(text);
    let line = lexer.line_of(fault.offset);
    let line_head = before.rsplit(|&byte| byte == lexer.line_end()).next().unwrap_or_default();
    let column =
        1 + line_head.utf8_chunks().map(|run| run.valid().chars().count() + run.invalid().len()).sum::<usize>();
    let position = format!("{source}:{line}:{column}");
    if let Some(actual) = actual {
        return sniff::mistaken(&position, &format!("a {} in text format (.prototxt)", message.name), actual);
    }
    let check = TYPE_CHECK.get().filter(|_| fault.is_unknown_name);
    let unknown = check.map(|&check| parser::unknown_layers(message, text, check)).unwrap_or_default();
    let mut complaints = unknown.iter().map(|layer| layer.complaint.as_str()).collect::<Vec<_>>().join("; ");
    if unknown.iter().any(|layer| Some(layer.start) == fault.layer_start) {
        return Error::format(position, complaints);
    } else if !complaints.is_empty() {
        complaints.insert_str(0, "\nBesides, ");
    }
    let layer = fault.layer_start.and_then(|start| layer_name(lexer.at(start)));
    let layer = layer.map(|name| format!("in layer \"{name}\": ")).unwrap_or_default();
    let line_tail = after.split(|&byte| byte == lexer.line_end()).next().unwrap_or_default();
    let head = printable(&line_head[line_head.len().saturating_sub(EXCERPT)..]);
    let head = head.trim_start();
    let indent = " ".repeat(head.chars().count());
    let excerpt = format!("    {head}{}\n    {indent}^", printable(line_tail).trim_end());
    Error::format(position, format_args!("{layer}{}\n{excerpt}{complaints}", fault.message))
}

fn printable(bytes: &[u8]) -> String {
    encoding::readable(&encoding::string(&bytes[..bytes.len().min(EXCERPT)])).replace(char::is_control, " ")
}

/// Looks for the layer's name, which may come after the fault.
pub fn layer_name(mut lexer: Lexer) -> Option<String> {
    let mut depth = 0usize;
    // A V0 layer keeps its name one level down, inside `layer`.
    let mut name_depth = 0;
    loop {
        let token = lexer.next_token();
        match token.kind {
            TokenKind::End => return None,
            TokenKind::Symbol(b'{' | b'<') => depth += 1,
            TokenKind::Symbol(b'}' | b'>') => depth = depth.checked_sub(1)?,
            TokenKind::Identifier if depth == name_depth && token.text == b"name" => break,
            TokenKind::Identifier if depth == 0 => name_depth = usize::from(token.text == b"layer"),
            _ => {}
        }
    }
    lexer.next_token();
    let mut name = Vec::new();
    for token in std::iter::repeat_with(|| lexer.next_token()).take_while(|token| token.kind == TokenKind::String) {
        lexer::unescape(token, &mut name).ok()?;
    }
    (!name.is_empty()).then(|| encoding::string(&name[..name.len().min(4 * EXCERPT)]))
}

/// Names a token that the parser did not expect.
pub fn describe(text: &[u8], token: Token) -> String {
    match token.kind {
        TokenKind::End => "the end of the text".into(),
        TokenKind::String => format!("the string {}", printable(token.text)),
        TokenKind::OpenString if token.text.trim_ascii_end().ends_with(b"\\\"") => {
            "a string whose closing quote a backslash escapes; write paths with / or with \\\\".into()
        }
        TokenKind::OpenString => "a string without its closing quote".into(),
        TokenKind::Symbol(b'/') => "\"/\" (comments start with #)".into(),
        TokenKind::Symbol(byte) if !byte.is_ascii_graphic() => {
            let bytes = &text[token.offset..text.len().min(token.offset + 4)];
            match bytes.utf8_chunks().next().and_then(|run| run.valid().chars().next()) {
                Some(quote @ ('\u{2018}'..='\u{201f}' | '«' | '»' | '＂')) => {
                    format!("the curly quote {quote}; use straight quotes (\")")
                }
                Some(other) => format!("the character {other:?} (U+{:04X})", u32::from(other)),
                None if (0x91..=0x94).contains(&byte) => "a curly quote; use straight quotes (\")".into(),
                None => format!("the byte 0x{byte:02X}"),
            }
        }
        _ => format!("\"{}\"", printable(token.text)),
    }
}

pub fn unknown_field(message: &MessageType, name: &[u8]) -> String {
    let has_field = |other: &str| MessageType::named(other).is_ok_and(|other| other.field_named(name).is_some());
    let hint = match message.name {
        "NetParameter" if has_field("SolverParameter") => "it belongs to a solver; is this a solver's file?".into(),
        "SolverParameter" if has_field("NetParameter") => "it belongs to a net; is this a net's definition?".into(),
        "LayerParameter" if name == b"layer" => "is a \"}\" missing before it?".into(),
        "LayerParameter" if has_field("V1LayerParameter") => "it belongs to the old `layers` form".into(),
        "V1LayerParameter" if has_field("LayerParameter") => "it needs `layer`, not the old `layers`".into(),
        _ => match intended(&printable(name), message.fields.iter().map(|field| field.name)) {
            Some(intended) => format!("did you mean \"{intended}\"?"),
            None => "it may come from a fork of Caffe".into(),
        },
    };
    format!("{} has no field \"{}\" ({hint})", message.name, printable(name))
}

/// The known name of which `name` is a misspelling: it differs in case, in underscores, or by one slip after the first
/// letter. Anything looser would offer ReLU for SELU.
pub fn intended<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |name: &str| name.chars().take(EXCERPT).collect::<String>().replace('_', "").to_lowercase();
    let name = plain(name);
    let most_slips = usize::from(name.len() > 3);
    let slips = |known: &'a str| {
        let other = Some(plain(known)).filter(|other| other.chars().next() == name.chars().next())?;
        Some((strsim::osa_distance(&name, &other), known)).filter(|&(slips, _)| slips <= most_slips)
    };
    known.filter_map(slips).min().map(|(_, known)| known)
}
