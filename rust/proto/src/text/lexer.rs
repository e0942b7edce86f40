//! Splits text into protobuf's tokens. Works on bytes, so comments may be in any encoding.

#[derive(Clone, Copy, PartialEq)]
pub enum TokenKind {
    Identifier,
    Number,
    /// With its quotes.
    String,
    /// A string that the line's end cuts short.
    OpenString,
    /// Any other single byte.
    Symbol(u8),
    End,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub kind: TokenKind,
    pub text: &'a [u8],
    pub offset: usize,
}

pub struct Lexer<'a> {
    text: &'a [u8],
    offset: usize,
    line_end: u8,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        // To protobuf a CR in a comment is a byte like any other. Without any LF, that would hide all later layers.
        Lexer { text, offset: 0, line_end: if text.contains(&b'\n') { b'\n' } else { b'\r' } }
    }

    /// A lexer of the same text that goes on from `offset`.
    pub fn at(&self, offset: usize) -> Self {
        Lexer { offset, ..*self }
    }

    /// The byte that ends lines, and so comments.
    pub fn line_end(&self) -> u8 {
        self.line_end
    }

    /// The number of the line in which `offset` lies.
    pub fn line_of(&self, offset: usize) -> usize {
        1 + self.text[..offset].iter().filter(|&&byte| byte == self.line_end).count()
    }

    pub fn next_token(&mut self) -> Token<'a> {
        self.skip_blanks_and_comments();
        let offset = self.offset;
        let kind = match self.text[offset..] {
            [] => TokenKind::End,
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => self.number(),
            [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => {
                self.skip_while(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
                TokenKind::Identifier
            }
            [quote @ (b'"' | b'\''), ..] => self.string(quote),
            [symbol, ..] => {
                self.offset += 1;
                TokenKind::Symbol(symbol)
            }
        };
        Token { kind, text: &self.text[offset..self.offset], offset }
    }

    fn skip_while(&mut self, accept: impl Fn(u8) -> bool) {
        self.offset += self.text[self.offset..].iter().take_while(|&&byte| accept(byte)).count();
    }

    fn skip_blanks_and_comments(&mut self) {
        loop {
            self.skip_while(|byte| byte.is_ascii_whitespace() || byte == 0x0b);
            if self.text.get(self.offset) != Some(&b'#') {
                return;
            }
            let line_end = self.line_end;
            self.skip_while(|byte| byte != line_end);
        }
    }

    /// Takes everything that could belong to a number; the parser judges it by the field's type.
    fn number(&mut self) -> TokenKind {
        loop {
            self.skip_while(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_'));
            match self.text[self.offset - 1..] {
                [b'e' | b'E', b'+' | b'-', ..] => self.offset += 1,
                _ => return TokenKind::Number,
            }
        }
    }

    fn string(&mut self, quote: u8) -> TokenKind {
        self.offset += 1;
        loop {
            match self.text[self.offset..] {
                [] | [b'\n', ..] => return TokenKind::OpenString,
                [b'\\', escaped, ..] if escaped != b'\n' => self.offset += 2,
                [byte, ..] => {
                    self.offset += 1;
                    if byte == quote {
                        return TokenKind::String;
                    }
                }
            }
        }
    }
}

/// Appends the bytes that a string token stands for. The error is the offset of a bad escape.
pub fn unescape(token: Token, out: &mut Vec<u8>) -> Result<(), usize> {
    let mut rest = &token.text[1..token.text.len() - 1];
    while let Some(plain) = rest.iter().position(|&byte| byte == b'\\') {
        out.extend_from_slice(&rest[..plain]);
        let offset = token.offset + token.text.len() - 1 - rest.len() + plain;
        rest = &rest[plain + 1..];
        escape(&mut rest, out).ok_or(offset)?;
    }
    out.extend_from_slice(rest);
    Ok(())
}

/// Decodes the escape whose backslash came just before `rest`.
fn escape(rest: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    if let [b'0'..=b'7', ..] = rest {
        out.push(digits(rest, 8, 1, 3)? as u8);
        return Some(());
    }
    let letter = *rest.split_off_first()?;
    match letter {
        b'x' | b'X' => out.push(digits(rest, 16, 1, 2)? as u8),
        b'u' | b'U' => {
            let length = if letter == b'u' { 4 } else { 8 };
            let mut code = digits(rest, 16, length, length)?;
            if (0xd800..0xdc00).contains(&code) {
                *rest = rest.strip_prefix(b"\\u")?;
                let low = digits(rest, 16, 4, 4).filter(|low| (0xdc00..0xe000).contains(low))?;
                code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
            }
            out.extend_from_slice(char::from_u32(code)?.encode_utf8(&mut [0; 4]).as_bytes());
        }
        _ => {
            let index = b"abfnrtv\\?'\"".iter().position(|&known| known == letter)?;
            out.push(b"\x07\x08\x0c\n\r\t\x0b\\?'\""[index]);
        }
    }
    Some(())
}

fn digits(rest: &mut &[u8], radix: u32, least: usize, most: usize) -> Option<u32> {
    let values = rest.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
    let (count, value) = values.fold((0, 0), |(count, value), digit| (count + 1, value * radix + digit));
    *rest = &rest[count..];
    (count >= least).then_some(value)
}
