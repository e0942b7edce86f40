//! The names of a model's classes.

use ferrocaffe_proto::text;

use crate::{Error, Result};

/// The greatest class number in a label map. The list of names is as long.
const MAX_CLASS: usize = 1 << 20;

/// The names by class number, from a file with one on each line or from SSD's label map. A class without a name has
/// the empty one. `source` names the file in errors.
pub fn parse(file: &[u8], source: &str) -> Result<Vec<String>> {
    let content = text::without_byte_order_mark(file);
    if content.contains(&0) {
        return Err(Error::format(source, "expected the names of classes in text, but this is a binary file"));
    }
    let content = String::from_utf8_lossy(&content);
    let words = words(&content);
    let names = match words[..] {
        ["item", "{", ..] => label_map(&words).map_err(|cause| Error::format(source, cause))?,
        // A blank line within the file is a class too, or the names after it would shift.
        _ => content.trim_end().lines().map(|line| line.trim().to_owned()).collect(),
    };
    if names.is_empty() { Err(Error::format(source, "it names no class")) } else { Ok(names) }
}

/// The braces, the contents of quotes and the other words of a label map, without its comments.
fn words(mut text: &str) -> Vec<&str> {
    let is_gap = |letter: char| letter.is_whitespace() || ":,;".contains(letter);
    let mut words = Vec::new();
    loop {
        text = text.trim_start_matches(is_gap);
        let Some(first) = text.chars().next() else { return words };
        let (word, rest) = match first {
            '#' => text.split_once('\n').unwrap_or((text, "")),
            '"' | '\'' => text[1..].split_once(first).unwrap_or((&text[1..], "")),
            '{' | '}' => text.split_at(1),
            _ => text.split_at(text.find(|letter| is_gap(letter) || "{}#".contains(letter)).unwrap_or(text.len())),
        };
        words.extend((first != '#').then_some(word));
        text = rest;
    }
}

/// Entries of the form `item { name: "n" label: 1 display_name: "name" }`.
fn label_map(mut words: &[&str]) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    while let ["item", "{", rest @ ..] = words {
        let pairs = rest.chunks(2).position(|pair| pair[0] == "}").ok_or("an item is not closed")?;
        let field = |name: &str| rest.chunks(2).take(pairs).find(|pair| pair[0] == name).map(|pair| pair[1]);
        let label = field("label").or(field("id")).ok_or("an item has no label")?;
        let class = label.parse().ok().filter(|&class: &usize| class <= MAX_CLASS);
        let class = class.ok_or_else(|| format!("the label \"{label}\" is not a number from 0 to {MAX_CLASS}"))?;
        names.resize(names.len().max(class + 1), String::new());
        names[class] = field("display_name").or(field("name")).unwrap_or_default().to_owned();
        words = &rest[2 * pairs + 1..];
    }
    words.first().map_or(Ok(names), |word| Err(format!("expected an item, found \"{word}\"")))
}
