//! The names of a model's classes.

use std::collections::HashMap;

use ferrocaffe_proto::schema::LabelMap;
use ferrocaffe_proto::text::lexer::Lexer;
use ferrocaffe_proto::{encoding, headroom, text};

use crate::{Error, Result};

/// The greatest class number in a label map. The list of names is as long.
const MAX_CLASS: usize = 1 << 20;

/// The names by class number, from a file with one on each line or from SSD's label map. A class without a name has
/// the empty one. `source` names the file in errors.
pub fn parse(file: &[u8], source: &str) -> Result<Vec<String>> {
    let text = encoding::decode_list(file, source, "the names of classes")?;
    let names = if starts_with_item(&text) { from_map(&text, source) } else { from_lines(&text, source) }?;
    if names.is_empty() { Err(Error::format(source, "it names no class")) } else { Ok(names) }
}

/// The class of each name in such a file. An item of a label map goes by its name and by its display name.
pub(crate) fn numbers(file: &[u8], source: &str) -> Result<HashMap<String, i32>> {
    let names = parse(file, source)?;
    let _room = headroom::claim(8 * (file.len() + names.len() * size_of::<String>()), 2)?;
    let mut numbers: HashMap<String, i32> = names.into_iter().zip(0..).filter(|(name, _)| !name.is_empty()).collect();
    let text = encoding::decode_list(file, source, "the names of classes")?;
    if starts_with_item(&text) {
        let items = text::parse::<LabelMap>(&text, source)?.item.into_iter();
        numbers.extend(items.filter_map(|item| Some((item.name?, item.label.or(item.id)? as i32))));
    }
    Ok(numbers)
}

fn starts_with_item(text: &[u8]) -> bool {
    let mut lexer = Lexer::new(text);
    matches!([(); 3].map(|()| lexer.next_token().text), [b"item", b"{", _] | [b"item", b":", b"{"])
}

fn from_lines(text: &[u8], source: &str) -> Result<Vec<String>> {
    let count = encoding::lines(text).count();
    let _room = headroom::claim(text.len() + 4 * count * size_of::<String>(), count)?;
    let name = |(line, bytes): (usize, &[u8])| match encoding::label(bytes) {
        Ok(name) => Ok(name.trim().to_owned()),
        Err(cause) => Err(Error::format(format_args!("{source}:{line}"), cause)),
    };
    let mut names: Vec<String> = (1..).zip(encoding::lines(text)).map(name).collect::<Result<_>>()?;
    // A blank line within the file is a class too, or the names after it would shift.
    while names.pop_if(|name| name.is_empty()).is_some() {}
    Ok(names)
}

fn from_map(text: &[u8], source: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (position, item) in (1..).zip(text::parse::<LabelMap>(text, source)?.item) {
        let refusal = |cause: &str| Error::format(source, format_args!("item {position} {cause}"));
        let class = item.label.or(item.id).ok_or_else(|| refusal("has no label"))? as usize;
        if class > MAX_CLASS {
            return Err(refusal(&format!("has the label {class}, not one from 0 to {MAX_CLASS}")));
        }
        let added = (class + 1).saturating_sub(names.len());
        headroom::try_reserve(&mut names, added)?;
        names.resize(names.len() + added, String::new());
        names[class] = item.display_name.or(item.name).unwrap_or_default();
    }
    Ok(names)
}
