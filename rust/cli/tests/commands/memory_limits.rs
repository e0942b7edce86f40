//! Under any limit on the address space, a command succeeds or says that memory ran out.

use std::os::unix::process::CommandExt;

use crate::project::{Program, Project, our_binary};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![commands_on_weights, commands_on_definitions, commands_on_images];

/// Gives the log of a command that fails. It may fail only for want of memory.
fn fits(project: &Project, line: &str, mebibytes: u64) -> Result<(), String> {
    let mut command = project.command(Program::Ours, line);
    command.env("CUDA_VISIBLE_DEVICES", "").env("FERROCAFFE_THREADS", "2");
    let limit = libc::rlimit { rlim_cur: mebibytes << 20, rlim_max: mebibytes << 20 };
    // SAFETY: `setrlimit` may be called between `fork` and `exec`.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_AS, &limit) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    let is_refused = output.status.code() == Some(1) && log.contains("out of host memory") && !log.contains("damaged");
    assert!(output.status.success() || is_refused, "{line}, within {mebibytes} MiB: {}\n{log}", output.status);
    if is_refused { Err(log) } else { Ok(()) }
}

/// Raises the limit from one that leaves little beside the program itself.
fn sweep(project: &Project, line: &str) {
    let program = std::fs::metadata(our_binary()).unwrap().len() >> 20;
    let mut spare = 12;
    assert!(fits(project, line, program + spare).is_err(), "{line} needs too little to test anything");
    while let Err(log) = fits(project, line, program + spare) {
        assert!(spare < 2000, "{line} never fits: {log}");
        spare += 4 + spare / 4;
    }
}

fn commands_on_weights() {
    let project = Project::new();
    project.write(
        "net.prototxt",
        "input: 'x' input_shape { dim: 1 dim: 2048 }
         layer { name: 'y' type: 'InnerProduct' bottom: 'x' top: 'y' loss_weight: 1
                 inner_product_param { num_output: 4096 weight_filler { value: 1 } } }",
    );
    project
        .write("solver.prototxt", "net: 'net.prototxt' base_lr: 0.1 lr_policy: 'fixed' max_iter: 1 solver_mode: CPU");
    for line in [
        "train -solver solver.prototxt",
        "test -model net.prototxt -weights solver_iter_1.caffemodel -iterations 1",
        "export -model net.prototxt -weights solver_iter_1.caffemodel net.onnx",
        "upgrade_net_proto_binary solver_iter_1.caffemodel upgraded.caffemodel",
    ] {
        sweep(&project, line);
    }
}

fn commands_on_definitions() {
    let project = Project::new();
    let layer =
        |index: usize| format!("layer {{ name: 'l{index}' type: 'TanH' bottom: 'x{index}' top: 'x{}' }}\n", index + 1);
    let layers: String = (0..3000).map(layer).collect();
    project.write("net.prototxt", format!("input: 'x0' input_shape {{ dim: 1 dim: 2 }}\n{layers}"));
    for line in [
        "summary -model net.prototxt",
        "draw -model net.prototxt net.svg",
        "export -model net.prototxt -free none net.onnx",
        "upgrade_net_proto_text net.prototxt upgraded.prototxt",
    ] {
        sweep(&project, line);
    }
}

fn commands_on_images() {
    let project = Project::new();
    project.write("large.ppm", [&b"P6 3000 2000 255\n"[..], &vec![7; 18_000_000]].concat());
    project.write("list.txt", "large.ppm 0\n");
    for backend in ["lmdb", "leveldb"] {
        sweep(&project, &format!("convert_imageset -backend {backend} ./ list.txt {backend}"));
        sweep(&project, &format!("compute_image_mean -backend {backend} {backend} mean.binaryproto"));
    }
}
