use ferrocaffe_data::{Result, labels};

use crate::support::{assert_error, fuzz};

fn parse(file: impl AsRef<[u8]>) -> Result<Vec<String>> {
    labels::parse(file.as_ref(), "names.txt")
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn marks_and_line_ends_do_not_change_the_labels() {
    for end in ["\n", "\r\n", "\r"] {
        let list = ["café", "", "猫", "", ""].join(end);
        let map = ["# pets", "item { label: 0 name: 'café' }", "# more", "item { label: 2 name: '猫' }"].join(end);
        for text in [list, map] {
            let marked = format!("\u{feff}{text}");
            for file in [text.into_bytes(), utf16(&marked), marked.into_bytes()] {
                assert_eq!(parse(file).unwrap(), ["café", "", "猫"]);
            }
        }
    }
    assert_eq!(parse("a\rb\nc\r\nd").unwrap(), ["a", "b", "c", "d"]);
}

#[test]
fn a_label_map_has_protobufs_comments_and_escapes() {
    let map = b"# caf\xe9\nitem: { id: 1, display_name: \"\\347\\214\\253 \\\"x\\\"\" } # \xff";
    assert_eq!(parse(map).unwrap(), ["", "猫 \"x\""]);
    assert_error(parse("item { label: 0 } item { name: 'x' }"), &["names.txt: item 2 has no label"]);
    assert_error(parse("item { label: 2000000 }"), &["names.txt: item 1", "2000000"]);
    fuzz(map, 2000, |bytes| parse(bytes).is_ok());
}

#[test]
fn a_label_that_is_not_valid_text_is_an_error() {
    assert_error(parse(b"tea\r\n\r\ncaf\xe9\r\n"), &["names.txt:3: ", "\"caf\\351\"", "not valid UTF-8", "0xE9"]);
    assert_error(parse(b"item {\n label: 0\n name: 'caf\xe9' }"), &["names.txt:3:8: ", "not valid UTF-8"]);
    assert_error(parse(b"item {\n label: 0 name: 'caf\\351' }"), &["names.txt:2:17: ", "not valid UTF-8"]);
    assert_error(parse(utf16("tea\ncafé\n")), &["names.txt", "UTF-16 without a byte-order mark"]);
    let half_a_pair = [utf16("\u{feff}tea\n"), vec![0x3d, 0xd8], utf16("\n")].concat();
    assert_error(parse(half_a_pair), &["names.txt:2: ", "not valid UTF-16LE"]);
}
