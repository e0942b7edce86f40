use std::fs;

use ferrocaffe_proto::schema::*;
use ferrocaffe_proto::{Result, decode, encoding, files, limits, text};
use prost::Message;

use crate::shortest_time;
use crate::support::{Dice, assert_error, assert_refused, corpus, fuzz, sample};

fn net(text: impl AsRef<[u8]>) -> Result<NetParameter> {
    text::parse(text.as_ref(), "net")
}

fn input(name: &str) -> Result<NetParameter> {
    files::read_text(&sample(&format!("inputs/{name}.prototxt")))
}

#[test]
fn encodings_and_line_ends_do_not_change_the_net() {
    let clean = input("clean").unwrap();
    assert_eq!(input("bom").unwrap(), clean);
    assert_eq!(input("crlf_tabs_legacy_comments").unwrap(), clean);
    let text = text::print(&clean);
    for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16 = |text: String| text.encode_utf16().flat_map(bytes_of).collect::<Vec<u8>>();
        let marked = utf16(format!("\u{feff}{text}"));
        assert_eq!(net(&marked).unwrap(), clean);
        assert_error(net(&marked[..marked.len() - 1]), &[&format!("net:{}: ", text.lines().count()), "valid UTF-16"]);
        for start in ["", "# note\r\n", "\n"] {
            assert_error(net(utf16(format!("{start}{text}"))), &["UTF-16 without a byte-order mark"]);
        }
    }
    assert_eq!(net(text.replace('\n', " # note\r")).unwrap(), clean);
    assert_error(net("name: 'a'\r\roops: 1"), &["net:3:1: "]);
    let comment = (0..=255).filter(|&byte| byte != b'\n').collect::<Vec<u8>>();
    assert_eq!(net([b"#", &comment[..], b"\n", text.as_bytes()].concat()).unwrap(), clean);
}

#[test]
fn strings_keep_their_bytes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for seed in 0..100 {
        let mut dice = Dice(seed);
        let bytes = dice.bytes(seed as usize % 9);
        let escapes: String = bytes.iter().map(|byte| format!("\\{byte:03o}")).collect();
        let parsed = net(format!("name: '{escapes}'")).unwrap();
        let wire = [&[0x0a, bytes.len() as u8], &bytes[..]].concat();
        assert_eq!(encoding::bytes(parsed.name()), bytes);
        assert_eq!(decode::<NetParameter>(&wire, "net").unwrap(), parsed);
        assert_eq!(text::print(&parsed), text::from_binary("NetParameter", &wire).unwrap());
        files::write_binary(&parsed, file.path()).unwrap();
        assert_eq!(fs::read(&file).unwrap(), wire);
    }
    let raw = net(b"name: 'caf\xe9'").unwrap();
    assert_eq!(text::print(&raw), "name: \"caf\\351\"\n");
    assert_ne!(raw, net("name: 'café'").unwrap());
    assert_error(files::read_bytes(raw.name().as_ref()), &["caf\\351", "not valid UTF-8"]);
    assert_error(files::check_writable(raw.name().as_ref()), &["caf\\351", "not valid UTF-8"]);
}

#[test]
fn every_spelling_gives_the_same_message() {
    for (spelling, plain) in [
        (r#"name: 'a' "b" '\x63\144\u0065\U00000066';"#, r#"name: "abcdef""#),
        (r#"name: "\ud83d\ude00\?""#, "name: \"😀?\""),
        (r#"name: "\303\251""#, "name: \"é\""),
        ("input_dim: [0x10, 010, - 1] input_dim: []", "input_dim: 16 input_dim: 8 input_dim: -1"),
        (
            "state: < phase: 0 >, force_backward: t debug_info: 0",
            "state { phase: TRAIN } force_backward: true debug_info: false",
        ),
        ("input_shape [{dim: 1 dim: [2]}, <>]", "input_shape { dim: 1 dim: 2 } input_shape {}"),
        ("layer { loss_weight: [1., .5, 1e-1f, 2F, -Infinity] }", "layer { loss_weight: [1, 0.5, 0.1, 2, -inf] }"),
    ] {
        assert_eq!(net(spelling).unwrap(), net(plain).unwrap(), "{spelling}");
    }
    assert_eq!(input("syntax_variants").unwrap().layer[1].convolution_param.as_ref().unwrap().kernel_size, [3, 3]);
}

#[test]
fn errors_name_position_layer_and_cause() {
    assert_error(input("smart_quotes"), &["smart_quotes.prototxt:22:9: ", "curly quote"]);
    assert_error(input("unknown_fork_field"), &["unknown_fork_field.prototxt:18:", "\"hole\"", "\"conv1\""]);
    let cases: &[(&[u8], &[&str])] = &[
        (b"layer { buttom: 'x' name: 'late' }", &["net:1:9: ", "\"late\"", "\"buttom\"", "did you mean \"bottom\""]),
        (b"layers { top: 1 layer { name: 'v0' } }", &["\"v0\"", "quoted string"]),
        (b"layer { param { name: 'w' } oops: 1 name: 'outer' }", &["\"outer\""]),
        (b"layer { data_param { source: 'C:\\data' } }", &["net:1:33: ", "backslash"]),
        (b"name: \"C:\\\"\n", &["backslash"]),
        (b"name: \x93a\x94", &["curly quote"]),
        (b"name:\xc2\xa0'a'", &["U+00A0"]),
        (b"name: 'a\n'", &["closing quote"]),
        (b"// note", &["comments start with #"]),
        (b"\nlayer { name: 'a'", &["net:2:7: ", "\"a\"", "ends before"]),
        (b"layer { name: 'a' layer { }", &["\"}\" missing"]),
        (b"layer { name: 'a' >", &["found \">\""]),
        (b"state { phase: 7 }", &["TRAIN, TEST", "\"7\""]),
        (b"layer { clip_param { min: 0 } }", &["required", "\"max\""]),
        (b"name: 'a' name: 'b'", &["net:1:11: ", "more than once"]),
        (b"name 'a'", &["\":\""]),
        (b"input_dim: 2147483648", &["2147483647", "2147483648"]),
        (b"input_dim: 1.5", &["integer", "1.5"]),
        (b"input_dim: [1 2]", &["\",\" or \"]\""]),
        (b"layer { pooling_param { stride: -1 } }", &["stride", "-1"]),
        (b"layer { loss_weight: 0x1 }", &["number"]),
        (b"force_backward: yes", &["true or false"]),
        (b"layer { type: RELU }", &["old `layers`"]),
        (b"layers { type: 'ReLU' }", &["need `layer`"]),
        (b"layer { blobs_lr: 1 }", &["old `layers`"]),
        (b"base_lr: 0.1", &["solver"]),
        (b"<!DOCTYPE html><html>", &["HTML"]),
    ];
    for (text, facts) in cases {
        assert_error(net(text), facts);
    }
    assert_error(files::read_net(&sample("inputs/clean.caffemodel")), &["clean.caffemodel", "a weights file"]);
    assert_error(text::to_binary("Nothing", b"", "net"), &["\"Nothing\""]);
}

#[test]
fn printing_equals_protobufs_own() {
    for case in ["v0_net", "v1_net", "v1_shared_params"] {
        let printed = fs::read_to_string(corpus(case).join("upgraded.prototxt")).unwrap();
        assert_eq!(text::print(&net(&printed).unwrap()), printed);
    }
    let values = ["0.0001", "1e-05", "123456", "1e+06", "1234567", "0.333333343", "-0", "inf", "-inf", "nan"];
    let printed: String = values.map(|value| format!("loss_weight: {value}\n")).concat();
    let printed = format!("name: \"\\303\\251\\n\\\"\\'\\\\\"\n{printed}");
    assert_eq!(text::print(&text::parse::<LayerParameter>(printed.as_bytes(), "layer").unwrap()), printed);
}

fn random_layer(dice: &mut Dice) -> LayerParameter {
    let float = |dice: &mut Dice| Some(f32::from_bits(dice.bits() as u32)).filter(|value| !value.is_nan());
    let double = |dice: &mut Dice| Some(f64::from_bits(dice.bits())).filter(|value| !value.is_nan());
    let blob = BlobProto {
        num: Some(dice.bits() as i32),
        shape: Some(BlobShape { dim: (0..dice.below(4)).map(|_| dice.bits() as i64).collect() }),
        data: (0..dice.below(9)).filter_map(|_| float(dice)).collect(),
        double_data: (0..dice.below(9)).filter_map(|_| double(dice)).collect(),
        ..Default::default()
    };
    LayerParameter {
        name: Some((0..dice.below(6)).filter_map(|_| char::from_u32(dice.below(0x200) as u32)).collect()),
        phase: Some(dice.below(2) as i32),
        propagate_down: (0..dice.below(3)).map(|_| dice.below(2) == 0).collect(),
        blobs: vec![blob],
        convolution_param: Some(ConvolutionParameter { pad: vec![dice.bits() as u32], ..Default::default() }),
        clip_param: float(dice).map(|min| ClipParameter { min, max: 0.0 }),
        ..Default::default()
    }
}

#[test]
fn random_messages_survive_text_and_wire() {
    for seed in 0..500 {
        let mut dice = Dice(seed);
        let message = NetParameter { layer: (0..3).map(|_| random_layer(&mut dice)).collect(), ..Default::default() };
        let (printed, wire) = (text::print(&message), message.encode_to_vec());
        assert_eq!(net(&printed).unwrap(), message);
        assert_eq!(text::to_binary("caffe.NetParameter", printed.as_bytes(), "net").unwrap(), wire);
        assert_eq!(text::from_binary("NetParameter", &wire).unwrap(), printed);
        let datum = Datum { data: Some(dice.bytes(20)), ..Default::default() };
        assert_eq!(text::parse::<Datum>(text::print(&datum).as_bytes(), "datum").unwrap(), datum);
    }
}

#[test]
fn a_forks_fields_are_skipped_in_binary_messages() {
    // A name that is not UTF-8, then a number and a string under the numbers of `swish_param` and `clip_param`.
    let wire = b"\x0a\x01\xe9\x98\x09\x07\xa2\x09\x03abc";
    let layer: LayerParameter = decode(wire, "layer").unwrap();
    assert_eq!(layer, LayerParameter { name: Some(encoding::string(b"\xe9")), ..Default::default() });
    let clash: NetParameter = files::read_binary(&sample("inputs/fork_field_clash.caffemodel")).unwrap();
    assert!(clash.layer.iter().any(|layer| !layer.blobs.is_empty()));
}

#[test]
fn deep_nesting_is_an_error_on_a_small_stack() {
    let work = || {
        assert_refused(|| net("layer {".repeat(1_000_000)), &["net:1:8: "]);
        assert_refused(|| net(format!("input_dim: {}", "[".repeat(1_000_000))), &["integer"]);
        assert_refused(|| decode::<NetParameter>(&[0x4b; 1_000_000], "net"), &["net"]);
        let deepest = b"net_param { layers { layer { blobs { shape { dim: 1 } } } } }";
        let solver: SolverParameter = text::parse(deepest, "solver").unwrap();
        assert_eq!(text::print(&solver).lines().count(), 11);
        assert_eq!(decode::<SolverParameter>(&solver.encode_to_vec(), "solver").unwrap(), solver);
        assert_eq!(files::read_net(&corpus("v0_net/net.prototxt")).unwrap().layer[0].name(), "input");
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn too_many_layers_or_entries_are_refused() {
    let (layers, entries) = (limits::MAX_LAYERS + 1, limits::MAX_ENTRIES + 1);
    let (text, wire) = ("layer{}".repeat(layers), b"\xa2\x06\x00".repeat(layers));
    assert_refused(|| net(&text), &["limit of 100000 layers"]);
    assert_refused(|| decode::<NetParameter>(&wire, "net"), &["limit of 100000 layers"]);
    let (text, wire) = (format!("input_shape:[{}{{}}]", "{},".repeat(entries)), b"\x42\x00".repeat(entries));
    assert_refused(|| net(&text), &["limit of 2000000"]);
    assert_refused(|| decode::<NetParameter>(&wire, "net"), &["limit of 2000000"]);
    let wire = BlobShape { dim: vec![1; entries] }.encode_to_vec();
    assert_refused(|| decode::<BlobShape>(&wire, "shape"), &["limit of 2000000"]);
    let old_layer = V1LayerParameter { blobs_lr: vec![1.0; entries], ..Default::default() };
    let old = NetParameter { layers: vec![old_layer], ..Default::default() };
    assert_refused(|| ferrocaffe_proto::upgrade::net(&mut old.clone()), &["limit of 2000000"]);
}

#[test]
fn parsing_takes_linear_time() {
    let seconds = |layers: usize| {
        let text =
            "layer { name: 'a' type: 'ReLU' bottom: 'x' top: 'x' relu_param { negative_slope: 1 } }".repeat(layers);
        shortest_time(|| assert_eq!(net(&text).unwrap().layer.len(), layers))
    };
    let ratio = seconds(5000) / seconds(500);
    assert!(ratio < 50.0, "ten times the layers took {ratio} times as long");
}

#[test]
fn mutated_text_is_refused_or_survives_printing() {
    for path in [
        sample("inputs/syntax_variants.prototxt"),
        corpus("prototxt_syntax/net.prototxt"),
        corpus("v0_net/net.prototxt"),
    ] {
        fuzz(&fs::read(path).unwrap(), 4000, |bytes| {
            let Ok(mut parsed) = net(bytes) else { return false };
            assert_eq!(net(text::print(&parsed)).unwrap().encode_to_vec(), parsed.encode_to_vec());
            ferrocaffe_proto::upgrade::net(&mut parsed).is_ok()
        });
    }
}

#[test]
fn mutated_binary_messages_are_refused_or_printed() {
    let wire = files::read_text::<NetParameter>(&corpus("v1_net/net.prototxt")).unwrap().encode_to_vec();
    fuzz(&wire, 5000, |bytes| {
        let printed = text::from_binary("NetParameter", bytes).is_ok();
        decode::<NetParameter>(bytes, "net").is_ok_and(|net| text::print(&net).is_ascii()) && printed
    });
}
