use ferrocaffe_proto::schema::{NetParameter, SolverParameter};
use ferrocaffe_proto::{Result, files, text, upgrade};

use crate::support::{assert_error, corpus};

fn parsed(text: &str) -> NetParameter {
    text::parse(text.as_bytes(), "net").unwrap()
}

fn upgraded(text: &str) -> Result<NetParameter> {
    let mut net = parsed(text);
    assert!(upgrade::net(&mut net).inspect_err(|_| assert_eq!(net, parsed(text)))?);
    assert!(!upgrade::net(&mut net)?, "the second upgrade changed something");
    Ok(net)
}

#[test]
fn upgrades_equal_those_of_caffes_tools() {
    for case in ["v0_net", "v1_net", "v1_shared_params"].map(corpus) {
        let expected: NetParameter = files::read_text(&case.join("upgraded.prototxt")).unwrap();
        assert_eq!(text::print(&files::read_net(&case.join("net.prototxt")).unwrap()), text::print(&expected));
        let mut weights: NetParameter = files::read_binary(&case.join("weights.caffemodel")).unwrap();
        assert!(upgrade::net(&mut weights).unwrap());
        assert_eq!(weights, files::read_binary(&case.join("upgraded.caffemodel")).unwrap());
    }
    let case = corpus("solver_type_enum_adam");
    let mut solver: SolverParameter = files::read_text(&case.join("solver.prototxt")).unwrap();
    assert!(upgrade::solver(&mut solver).unwrap());
    assert_eq!(solver, files::read_text(&case.join("upgraded_solver.prototxt")).unwrap());
    assert!(!upgrade::solver(&mut solver).unwrap());
}

#[test]
fn old_forms_become_todays() {
    for (old, new) in [
        (
            "layers { type: DATA data_param { source: 's' scale: 2 mirror: true crop_size: 3 mean_file: 'm' } }",
            "layer { type: 'Data' data_param { source: 's' }
                     transform_param { scale: 2 mirror: true crop_size: 3 mean_file: 'm' } }",
        ),
        (
            "layers { layer { type: 'images' source: 's' batchsize: 2 shuffle_images: true new_height: 4 scale: 2 } }",
            "layer { type: 'ImageData' image_data_param { source: 's' batch_size: 2 shuffle: true new_height: 4 }
                     transform_param { scale: 2 } }",
        ),
        (
            "input: ['a', 'b'] input_dim: [1, 2, 3, 4, 5, 6, 7, 8] layer { name: 'x' }",
            "layer { name: 'input' type: 'Input' top: ['a', 'b']
                     input_param { shape { dim: [1, 2, 3, 4] } shape { dim: [5, 6, 7, 8] } } } layer { name: 'x' }",
        ),
        ("input: 'a'", ""),
        (
            "input: ['a', 'b'] layer { top: 'b' } layer { bottom: ['a', 'b'] }",
            "layer { name: 'input' type: 'Input' top: 'a' input_param {} }
             layer { top: 'b' } layer { bottom: ['a', 'b'] }",
        ),
        ("input: 'a' layer { bottom: 'a' blobs {} }", "layer { bottom: 'a' blobs {} }"),
        (
            "layer { type: 'BatchNorm' param { name: 'm' } param { lr_mult: 1 } param {} }",
            "layer { type: 'BatchNorm' param { name: 'm' lr_mult: 0 decay_mult: 0 }
                     param { lr_mult: 0 decay_mult: 0 } param { lr_mult: 0 decay_mult: 0 } }",
        ),
    ] {
        assert_eq!(upgraded(old).unwrap(), parsed(new), "{old}");
    }
}

#[test]
fn what_cannot_be_upgraded_is_named_and_left_alone() {
    assert_error(upgraded("layer { name: 'new' } layers { name: 'old' }"), &["`layer`", "`layers`", "new", "old"]);
    assert_error(upgraded("input: 'a' input_dim: [1, 2, 3] layers {}"), &["four", "3"]);
    assert_error(upgraded("input: ['a', 'b'] input_shape { dim: 1 }"), &["input_shape", "\"b\""]);
    assert_error(upgraded("layers { layer { name: 'x' type: 'odd' } }"), &["\"x\"", "\"odd\""]);
    let padding = "layers { bottom: 'a' top: 'b' layer { type: 'padding' pad: 1 } }";
    assert_error(
        upgraded(&format!("{padding} layers {{ bottom: 'b' layer {{ name: 'r' type: 'relu' }} }}")),
        &["\"r\""],
    );
    let mut solver = text::parse(b"type: 'SGD' solver_type: ADAM", "solver").unwrap();
    assert_error(upgrade::solver(&mut solver), &["`type`", "`solver_type`"]);
}
