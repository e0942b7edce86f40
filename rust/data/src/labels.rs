//! The names of a model's classes.

use ferrocaffe_proto::encoding;
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::text::lexer::{self, Lexer, Token, TokenKind};

use crate::{Error, Result};

/// The greatest class number in a label map. The list of names is as long.
const MAX_CLASS: usize = 1 << 20;

/// What is wrong, and in which line.
struct Fault {
    line: usize,
    cause: String,
}

/// The names by class number, from a file with one on each line or from SSD's label map. A class without a name has
/// the empty one. `source` names the file in errors.
pub fn parse(file: &[u8], source: &str) -> Result<Vec<String>> {
    let text = encoding::decode_list(file, source, "the names of classes")?;
    let is_map = LabelMap::new(&text).starts_item();
    let most = if is_map { text.len() / 8 } else { encoding::lines(&text).count() };
    let _room = headroom::claim(text.len() + 4 * most * size_of::<String>(), most)?;
    let names = if is_map { LabelMap::new(&text).names() } else { one_a_line(&text) };
    let names = names.map_err(|Fault { line, cause }| Error::format(format_args!("{source}:{line}"), cause))?;
    if names.is_empty() { Err(Error::format(source, "it names no class")) } else { Ok(names) }
}

fn one_a_line(text: &[u8]) -> Result<Vec<String>, Fault> {
    let name = |(line, bytes)| Ok(label(bytes).map_err(|cause| Fault { line, cause })?.trim().to_owned());
    let mut names: Vec<String> = (1..).zip(encoding::lines(text)).map(name).collect::<Result<_, _>>()?;
    // A blank line within the file is a class too, or the names after it would shift.
    while names.pop_if(|name| name.is_empty()).is_some() {}
    Ok(names)
}

fn label(bytes: &[u8]) -> Result<&str, String> {
    encoding::valid(bytes).map_err(|cause| format!("the label \"{}\" {cause}", excerpt(bytes)))
}

fn excerpt(bytes: &[u8]) -> String {
    encoding::string(bytes[..bytes.len().min(200)].trim_ascii())
}

/// Entries of the form `item { name: "n" label: 1 display_name: "name" }`, in protobuf's text format.
struct LabelMap<'a> {
    lexer: Lexer<'a>,
    token: Token<'a>,
}

impl<'a> LabelMap<'a> {
    fn new(text: &'a [u8]) -> Self {
        let mut lexer = Lexer::new(text);
        LabelMap { token: lexer.next_token(), lexer }
    }

    /// Returns the current token, and moves to the next that is no separator.
    fn advance(&mut self) -> Token<'a> {
        let current = std::mem::replace(&mut self.token, self.lexer.next_token());
        while matches!(self.token.kind, TokenKind::Symbol(b':' | b',' | b';')) {
            self.token = self.lexer.next_token();
        }
        current
    }

    fn starts_item(&mut self) -> bool {
        self.advance().text == b"item" && self.advance().text == b"{"
    }

    fn fault(&self, token: Token, cause: String) -> Fault {
        Fault { line: self.lexer.line_of(token.offset), cause }
    }

    fn expected(&self, wanted: &str, found: Token) -> Fault {
        self.fault(found, format!("expected {wanted}, found \"{}\"", excerpt(found.text)))
    }

    fn names(mut self) -> Result<Vec<String>, Fault> {
        let mut names = Vec::new();
        while self.token.kind != TokenKind::End {
            let item = self.token;
            if !self.starts_item() {
                return Err(self.expected("an item", item));
            }
            let fields = self.fields(item)?;
            let field = |name: &str| fields.iter().find(|(key, _)| *key == name.as_bytes()).map(|&(_, value)| value);
            let label =
                field("label").or(field("id")).ok_or_else(|| self.fault(item, "an item has no label".into()))?;
            let class = self.text(label)?.parse().ok().filter(|&class: &usize| class <= MAX_CLASS);
            let class = class.ok_or_else(|| self.expected(&format!("a label from 0 to {MAX_CLASS}"), label))?;
            names.resize(names.len().max(class + 1), String::new());
            names[class] = field("display_name").or(field("name")).map_or(Ok(String::new()), |name| self.text(name))?;
        }
        Ok(names)
    }

    /// The names and values up to the brace that closes `item`.
    fn fields(&mut self, item: Token) -> Result<Vec<(&'a [u8], Token<'a>)>, Fault> {
        let mut fields = Vec::new();
        loop {
            let key = self.advance();
            match key.kind {
                TokenKind::Symbol(b'}') => return Ok(fields),
                TokenKind::End => return Err(self.fault(item, "an item is not closed".into())),
                TokenKind::Identifier => {}
                _ => return Err(self.expected("a field of an item", key)),
            }
            let value = self.advance();
            if !matches!(value.kind, TokenKind::String | TokenKind::Number | TokenKind::Identifier) {
                return Err(self.expected("a number from 0 up, or a name in straight quotes", value));
            }
            fields.push((key.text, value));
        }
    }

    fn text(&self, value: Token) -> Result<String, Fault> {
        let mut bytes = Vec::new();
        match value.kind {
            TokenKind::String => lexer::unescape(value, &mut bytes)
                .map_err(|_| self.fault(value, "a backslash starts an invalid escape".into()))?,
            _ => bytes.extend(value.text),
        }
        label(&bytes).map(str::to_owned).map_err(|cause| self.fault(value, cause))
    }
}
