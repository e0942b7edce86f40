//! Full paths as this system spells them, with spaces and other scripts.

use std::path::MAIN_SEPARATOR_STR;

use crate::project::{Log, Program, Project, assert_close, finish};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    every_kind_of_file_is_written_and_read_again,
    #[cfg(windows)]
    wildcards_are_expanded,
];

const FOLDER: &str = "Мои данные 猫 🐈";

/// Each `@NAME` in the line is the full path of that file in the folder.
#[track_caller]
fn succeed(project: &Project, line: &str) -> Log {
    let mut command = project.command(Program::Ours, "");
    command.args(line.split(' ').map(|word| word.strip_prefix('@').map_or(word.into(), |name| full(project, name))));
    finish(command, 0)
}

fn full(project: &Project, name: &str) -> String {
    project.path(FOLDER).join(name.replace('/', MAIN_SEPARATOR_STR)).into_os_string().into_string().unwrap()
}

fn every_kind_of_file_is_written_and_read_again() {
    let project = Project::new();
    let write = |name: &str, text: String| project.write(&format!("{FOLDER}/{name}"), text);
    let quoted = |name: &str| format!("\"{}\"", full(&project, name).replace('\\', r"\\"));
    project.write_image(&format!("{FOLDER}/été/a b.png"), [3, 4, 4]);
    write("images.txt", format!("été{MAIN_SEPARATOR_STR}a b.png 1\r\n"));
    write("rows.txt", format!("{}\r\n", full(&project, "rows.h5")));
    succeed(&project, "convert_imageset -backend lmdb @ @images.txt @lmdb");
    succeed(&project, "convert_imageset -backend leveldb @ @images.txt @leveldb");

    let (root, list, rows) = (quoted(""), quoted("images.txt"), quoted("rows.h5"));
    let sources = [
        format!(
            "type: 'ImageData' image_data_param {{ root_folder: {root} source: {list} }} }}
             layer {{ type: 'HDF5Output' bottom: ['data', 'label'] hdf5_output_param {{ file_name: {rows} }}"
        ),
        format!("type: 'HDF5Data' hdf5_data_param {{ source: {} batch_size: 1 }}", quoted("rows.txt")),
        format!("type: 'Data' data_param {{ source: {} backend: LMDB batch_size: 1 }}", quoted("lmdb")),
        format!("type: 'Data' data_param {{ source: {} backend: LEVELDB batch_size: 1 }}", quoted("leveldb")),
    ];
    let mut losses = Vec::new();
    for (source, (format, ending)) in sources.iter().zip([("BINARYPROTO", ""), ("HDF5", ".h5")].iter().cycle()) {
        let layers =
            "layer { name: 'fc' type: 'InnerProduct' bottom: 'data' top: 'fc' inner_product_param { num_output: 2 } }
                      layer { type: 'SoftmaxWithLoss' bottom: ['fc', 'label'] top: 'loss' }";
        write("net", format!("layer {{ name: 'data' top: ['data', 'label'] {source} }} {layers}"));
        let fields = "base_lr: 1e-7 lr_policy: 'fixed' max_iter: 4 snapshot: 2 display: 1 solver_mode: CPU";
        let (net, prefix) = (quoted("net"), quoted("run"));
        write("solver", format!("net: {net} snapshot_prefix: {prefix} snapshot_format: {format} {fields}"));
        for flags in [String::new(), format!(" -snapshot @run_iter_2.solverstate{ending}")] {
            losses.extend(succeed(&project, &format!("train -solver @solver{flags}")).numbers("Iteration 4, loss ="));
        }
    }
    assert!(losses[0] < 0.69, "nothing was learnt");
    assert_close(&losses, &[losses[0]; 8], 1e-5);
}

#[cfg(windows)]
fn wildcards_are_expanded() {
    let project = Project::new();
    project.write(
        "the only net.prototxt",
        "layer { name: 'found' type: 'Input' top: 'x' input_param { shape { dim: 1 } } }",
    );
    project.succeed("summary -model *.prototxt").assert_names(&["found"]);
}
