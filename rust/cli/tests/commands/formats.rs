//! Files as people really save them, files of other kinds, and what is on disk after a run has ended in any way.

use std::fs;
#[cfg(unix)]
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use ferrocaffe_proto::hdf5;
use ferrocaffe_tests::environment;

use crate::project::Program::{Ours, RealCaffe};
use crate::project::{Log, Project, Running, finish, our_binary};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_soft_link_gives_caffes_values,
    all_fork_layers_are_listed_despite_their_fields,
    onnx_and_safetensors_files_are_named,
    labels_that_are_not_text_are_refused,
    #[cfg(unix)]
    hdf5_output_is_whole_after_any_signal,
    #[cfg(unix)]
    a_failed_hdf5_output_fails_the_command,
    #[cfg(unix)]
    the_next_run_removes_a_killed_runs_draft,
    #[cfg(unix)]
    new_files_follow_the_umask,
];

pub const TESTS_WITH_CAFFE: Tests = tests![names_that_are_not_utf8_match_caffes, h5py_agrees_on_large_groups_and_rows];

/// Weights that name a layer and hold nothing.
const NO_WEIGHTS: &[u8] = b"\xa2\x06\x03\x0a\x01x";

fn with_report(name: &str) -> Project {
    let project = Project::new();
    for entry in fs::read_dir(environment::data().join("reports").join(name)).unwrap().map(Result::unwrap) {
        project.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
    }
    project
}

/// Our command, after a shell has run `set_up`.
fn in_shell(project: &Project, set_up: &str, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{set_up}; exec \"$0\" {line}")]).arg(our_binary()).current_dir(project.path(""));
    command.env("GLOG_logtostderr", "1");
    command
}

fn a_soft_link_gives_caffes_values() {
    let project = with_report("hdf5-soft-link");
    let log = project.succeed("test -model net.prototxt -weights none.caffemodel -iterations 1");
    let expected = String::from_utf8(project.read("expected.txt")).unwrap();
    let expected: Vec<f32> = expected.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert_eq!(log.numbers("Batch 0, data = "), expected);
}

fn all_fork_layers_are_listed_despite_their_fields() {
    let project = with_report("fork-layers-not-listed");
    let refusal = |name: &str| finish(project.command(Ours, &format!("summary -model {name}")), 1);
    let log = refusal("net.prototxt");
    log.assert_names(&["'a' has the unknown type 'ROIAlign'", "'b' has the unknown type 'Region'"]);
    assert!(!log.0.contains("did you mean"), "{}", log.0);

    let known = "layer { name: 'c' type: 'Convolution' convolution_param { hole: 2 } }\n";
    let unknown = "layer { odd_param < a: [1, -2] b { c: 'x' 'y' } >; d: -1, pooling_param { pool: DEF } type: 'SELU' }
                   layer { name: 'p' type: 'Python' python_param { module: 'm' layer: 'L' } }
                   layer { name: 'r' type: 'Rleu' }";
    project.write("mixed", format!("{known}{unknown}"));
    let facts = ["mixed:1:", "no field \"hole\"", "type 'SELU';", "module 'm'", "'Rleu' (did you mean 'ReLU'?)"];
    refusal("mixed").assert_names(&facts);

    project.write("old", "layers { type: SPATIAL spatial_param { } name: 'a' } layers { name: 'b' type: UNPOOLING }");
    refusal("old").assert_names(&["'a' has the unknown type 'SPATIAL'", "'b' has the unknown type 'UNPOOLING'"]);
    project.write("misspelt", "layer { name: 'a' tpye: 'ReLU' }");
    refusal("misspelt").assert_names(&["did you mean \"type\""]);
}

fn onnx_and_safetensors_files_are_named() {
    let project = Project::new();
    for name in ["clean.prototxt", "clean.caffemodel", "clean.safetensors"] {
        project.write(name, fs::read(environment::data().join("inputs").join(name)).unwrap());
    }
    project.succeed("export -model clean.prototxt -weights clean.caffemodel clean.onnx");
    project.write("cut.onnx", &project.read("clean.onnx")[..200]);
    project.write("solver", "net: 'clean.prototxt' lr_policy: 'fixed' solver_mode: CPU");
    for (file, kind) in
        [("clean.onnx", "ONNX model"), ("cut.onnx", "ONNX model"), ("clean.safetensors", "a safetensors")]
    {
        for line in [
            "summary -model {}",
            "test -model clean.prototxt -weights {}",
            "train -solver {}",
            "train -solver solver -snapshot {}",
            "upgrade_net_proto_binary {} upgraded",
        ] {
            project.fail(&line.replace("{}", file), &[file, kind]);
        }
    }
}

fn labels_that_are_not_text_are_refused() {
    let project = Project::new();
    project.write_image("a.png", [3, 4, 4]);
    project.write("net", "input: 'x' input_dim: [1, 3, 1, 1] layer { type: 'Softmax' bottom: 'x' top: 'prob' }");
    project.write("none", NO_WEIGHTS);
    project.write("names.txt", b"tea\ncaf\xe9\nmilk\n");
    project.fail("classify -model net -weights none -labels names.txt a.png", &["names.txt:2: ", "not valid UTF-8"]);
}

/// A net that writes 10 rows of 1,000 values in each pass, and its solver.
fn with_output(solver: &str) -> Project {
    let project = Project::new();
    project.write(
        "net",
        "layer { type: 'DummyData' top: ['x', 'y']
                 dummy_data_param { shape { dim: [10, 1000] } shape { dim: 10 } data_filler { value: 7 } } }
         layer { name: 'save' type: 'HDF5Output' bottom: ['x', 'y'] hdf5_output_param { file_name: 'out.h5' } }
         layer { name: 'fc' type: 'InnerProduct' bottom: 'x' top: 'fc' inner_product_param { num_output: 1 } }
         layer { type: 'EuclideanLoss' bottom: ['fc', 'y'] top: 'loss' }",
    );
    project.write("solver", format!("net: 'net' lr_policy: 'fixed' display: 1 solver_mode: CPU {solver}"));
    project
}

fn passes_in_output(project: &Project) -> usize {
    let root = hdf5::Reader::open(&project.path("out.h5")).unwrap().root();
    let [data, label] = ["data", "label"].map(|name| root.required_dataset(name).unwrap().read().unwrap());
    assert!(data.len() == 1000 * label.len() && label.len() % 10 == 0);
    assert!(data.iter().chain(&label).all(|&value| value == 7.0));
    label.len() / 10
}

#[cfg(unix)]
fn hdf5_output_is_whole_after_any_signal() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGKILL] {
        let project = with_output("max_iter: 5000");
        let mut training = Running::start(project.command(Ours, "train -solver solver"));
        training.wait_for("Iteration 60, lr");
        training.signal(signal);
        if signal == libc::SIGINT {
            training.finish();
        } else {
            drop(training);
        }
        assert!(passes_in_output(&project) > 60);
    }
}

#[cfg(unix)]
fn a_failed_hdf5_output_fails_the_command() {
    let project = with_output("max_iter: 1");
    project.succeed("train -solver solver");
    let weights = "solver_iter_1.caffemodel";
    project.write("solver", "net: 'net' lr_policy: 'fixed' max_iter: 40 solver_mode: CPU");
    for line in [
        format!("test -model net -weights {weights} -iterations 40"),
        format!("extract_features {weights} net fc features 40 leveldb"),
        "train -solver solver".into(),
        "time -model net -iterations 40".into(),
    ] {
        // Blocks of 512 bytes: 35 passes fit.
        finish(in_shell(&project, "trap '' XFSZ; ulimit -f 2800", &line), 1).assert_names(&["out.h5", "too large"]);
        assert_eq!(passes_in_output(&project), 35, "{line}");
    }
}

#[cfg(unix)]
fn the_next_run_removes_a_killed_runs_draft() {
    let project = with_output("max_iter: 1");
    // Passing the limit kills the process in the middle of its first write.
    assert_eq!(
        in_shell(&project, "ulimit -c 0; ulimit -f 8", "train -solver solver").output().unwrap().status.code(),
        None
    );
    assert_eq!(project.names_with(".tmp").len(), 1);
    project.succeed("train -solver solver");
    assert_eq!(project.names_with(".tmp"), [""; 0]);
}

#[cfg(unix)]
fn new_files_follow_the_umask() {
    for (umask, mode) in [("002", 0o664), ("077", 0o600)] {
        let project = with_output("max_iter: 3 snapshot_format: HDF5");
        for line in ["train -solver solver", "upgrade_net_proto_text net upgraded", "draw -model net net.svg"] {
            finish(in_shell(&project, &format!("umask {umask}"), line), 0);
        }
        for name in ["out.h5", "solver_iter_3.caffemodel.h5", "solver_iter_3.solverstate.h5", "upgraded", "net.svg"] {
            assert_eq!(fs::metadata(project.path(name)).unwrap().permissions().mode() & 0o777, mode, "{name}");
        }
    }
}

fn names_that_are_not_utf8_match_caffes() {
    let net = |first: u32, second: u32| {
        let layer = |name: &str, top: &str, value: u32| {
            format!(
                "layer {{ name: '{name}' type: 'InnerProduct' bottom: 'x' top: '{top}'
                          inner_product_param {{ num_output: 1 bias_filler {{ value: {value} }} }} }}"
            )
        };
        let input = "layer { name: 'x' type: 'DummyData' top: 'x' dummy_data_param { shape { dim: 1 dim: 1 } } }";
        format!("{input} {} {}", layer("caf\\350", "grave", first), layer("caf\\351", "acute", second))
    };
    for (writer, reader) in [(Ours, RealCaffe), (RealCaffe, Ours), (Ours, Ours)] {
        for (format, ending) in [("BINARYPROTO", ""), ("HDF5", ".h5")] {
            let project = Project::new();
            project.write("trained", net(3, 4));
            project.write("blank", net(0, 0));
            let solver = "net: 'trained' lr_policy: 'fixed' max_iter: 1 solver_mode: CPU snapshot_prefix: 'w'";
            project.write("solver", format!("{solver} snapshot_format: {format}"));
            project.run(writer, "train -solver solver");
            let log =
                project.run(reader, &format!("test -model blank -weights w_iter_1.caffemodel{ending} -iterations 1"));
            let outputs = ["Batch 0, grave = ", "Batch 0, acute = "].map(|label| log.numbers(label));
            assert_eq!(outputs, [[3.0], [4.0]], "{format} from {writer:?} to {reader:?}");
        }
    }
}

fn python(project: &Project, program: &str) -> Log {
    let mut command = Command::new(environment::real_caffe().unwrap().join("bin/python"));
    command.args(["-c", program]).current_dir(project.path(""));
    finish(command, 0)
}

fn h5py_agrees_on_large_groups_and_rows() {
    // One more pass gives the final loss.
    let project = with_output("max_iter: 69");
    project.succeed("train -solver solver");
    // So many long names make the trees three levels deep, and nest the heap's tables.
    let program = "import h5py
with h5py.File('out.h5', 'r') as file:
    print('rows', len(file['data']), 'sum', file['data'][:].sum() + file['label'][:].sum())
for format in ['earliest', 'latest']:
    with h5py.File(format, 'w', libver=format) as file:
        file['store/0'] = [5.0]
        for index in range(3000):
            file['data/%0300d' % index] = h5py.SoftLink('/store')";
    let log = python(&project, program);
    assert_eq!([log.numbers("rows "), log.numbers("sum ")], [[700.0], [7.0 * 700.0 * 1001.0]]);
    for format in ["earliest", "latest"] {
        assert_eq!(project.weights(format), [5.0; 3000], "{format}");
    }
}
