use std::fs;
use std::path::Path;

use ferrocaffe_data::{Result, lists};

use crate::support::{assert_error, fuzz, sample};

fn image_list(content: &[u8]) -> Result<Vec<(String, i32)>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    let images = lists::read_image_list(file.path())?;
    Ok(images.into_iter().map(|image| (image.name.to_string_lossy().into_owned(), image.label)).collect())
}

#[test]
fn image_lists_are_read_as_intended() {
    let expected = [("a 1.png".to_owned(), 2), ("b.png".to_owned(), -1)];
    for content in [
        &b"a 1.png 2\nb.png -1"[..],
        b"\xef\xbb\xbfa 1.png\t2\r\n\r\n  b.png   -1 \r\n\n",
        b"a 1.png 2.0\rb.png -1\r",
        b"a 1.png 2\rb.png -1\n",
        &"\u{feff}a 1.png 2\r\nb.png -1".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    ] {
        assert_eq!(image_list(content).unwrap(), expected);
    }
    assert_eq!(image_list(b"a b.png\nc.png").unwrap(), [("a b.png".to_owned(), 0), ("c.png".to_owned(), 0)]);
}

#[test]
fn faults_in_lists_are_named() {
    assert_error(image_list(b"a.png 1\n\nb.png cat"), &[":3: ", "integer label", "b.png cat"]);
    assert_error(image_list(b"a.png 1\nb.png 0.5"), &[":2: "]);
    assert_error(image_list(b"a.png 1\r\n\rb.png cat\n"), &[":3: "]);
    assert_error(image_list(b"a\0 \x001\0"), &["UTF-16 without a byte-order mark"]);
    assert_error(image_list(b" \n"), &["empty"]);
    assert_error(lists::read_image_list(Path::new("absent.txt")), &["absent.txt"]);
    assert_error(lists::read_file_list(&sample("conformance/formats/hdf5data_plain/part0.h5")), &["binary"]);
}

#[test]
fn a_root_folder_may_lack_its_slash_or_start_a_name() {
    let (images, expected) = (sample("inputs/images"), sample("inputs/images/a.png"));
    for (root, name) in [("/", "a.png"), ("", "a.png"), ("", "/a.png"), ("/a", ".png")] {
        assert_eq!(lists::locate(&format!("{}{root}", images.display()), Path::new(name)), expected);
    }
}

#[test]
fn mutated_lists_are_refused_or_read() {
    let list = fs::read(sample("inputs/list_spaces_crlf_blank.txt")).unwrap();
    fuzz(&list, 500, |bytes| image_list(bytes).is_ok());
}
