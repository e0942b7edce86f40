//! Names come from other people's files. These keep them text, on a terminal and in HTML, SVG and JSON.

/// What all pages look like.
pub const STYLE: &str = include_str!("page.css");

/// Spells out what a terminal would obey, what would reorder a line, and what XML forbids.
pub fn printable(name: &str) -> String {
    let mut text = String::with_capacity(name.len());
    for character in name.chars() {
        let is_hidden =
            matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
        if character.is_control() || is_hidden { text.extend(character.escape_default()) } else { text.push(character) }
    }
    text
}

/// For the content of an element, or a quoted attribute.
pub fn escaped(name: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.into_iter().fold(printable(name), |text, (character, entity)| text.replace(character, entity))
}

/// JSON that cannot end the element that holds it.
pub fn embedded(json: &serde_json::Value) -> String {
    json.to_string().replace('<', "\\u003c")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        assert_eq!(escaped("<a b='1'>&lt;\"\u{1b}[0m\né"), "&lt;a b=&#39;1&#39;&gt;&amp;lt;&quot;\\u{1b}[0m\\né");
        assert_eq!(embedded(&"</script><!--".into()), r#""\u003c/script>\u003c!--""#);
    }
}
