//! Signals during training.

use std::time::{Duration, Instant};

use ferrocaffe_proto::snapshot;

use crate::fixtures::NET;
use crate::project::{PATIENCE, Program, Project, Running};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    #[cfg(unix)]
    sighup_snapshots_and_sigint_stops,
    #[cfg(unix)]
    the_effects_of_signals_can_be_chosen,
    #[cfg(unix)]
    the_library_installs_no_handler,
    a_kill_during_a_snapshot_leaves_the_previous_one_whole,
];

fn train_without_end(project: &Project, fields: &str, flags: &str) -> Running {
    project.write_solver(&format!("max_iter: 2000000000 {fields}"));
    let mut training =
        Running::start(project.command(Program::Ours, &format!("train -solver solver.prototxt {flags}")));
    training.wait_for("lr = ");
    training
}

#[cfg(unix)]
fn sighup_snapshots_and_sigint_stops() {
    let project = Project::with_net(Program::Ours);
    let mut training = train_without_end(&project, "", "");
    training.signal(libc::SIGHUP);
    training.wait_for("Snapshotting solver state");
    training.wait_for("lr = ");
    assert_eq!(project.names_with(".solverstate").len(), 1);
    training.signal(libc::SIGINT);
    training.finish().assert_names(&["Optimization stopped early."]);
    assert_eq!(project.names_with(".solverstate").len(), 2);
}

#[cfg(unix)]
fn the_effects_of_signals_can_be_chosen() {
    let project = Project::with_net(Program::Ours);
    let mut training = train_without_end(&project, "", "-sigint_effect snapshot -sighup_effect stop");
    training.signal(libc::SIGINT);
    training.wait_for("Snapshotting solver state");
    training.wait_for("lr = ");
    training.signal(libc::SIGHUP);
    training.finish();

    project.write_solver("max_iter: 500");
    let mut training =
        Running::start(project.command(Program::Ours, "train -solver solver.prototxt -sigint_effect none"));
    training.wait_for("lr = ");
    training.signal(libc::SIGINT);
    let log = training.finish();
    log.assert_names(&["run_iter_500.solverstate"]);
    assert_eq!(log.0.matches("Snapshotting solver state").count(), 1);
}

#[cfg(unix)]
fn the_library_installs_no_handler() {
    let handler = |signal| {
        // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads the present one.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    let project = Project::with_net(Program::Ours);
    let net = NET.replace("'digits'", &format!("{:?}", project.path("digits")));
    project.write("solver.prototxt", format!("net_param {{ {net} }} lr_policy: 'fixed' max_iter: 1"));
    let before = [libc::SIGINT, libc::SIGHUP].map(handler);
    let solver = format!("-solver={}", project.path("solver.prototxt").display());
    assert_eq!(ferrocaffe_cli::run(&["train".into(), solver, "-minloglevel=2".into()], None), 0);
    assert_eq!(project.names_with("_iter_"), ["solver_iter_1.caffemodel", "solver_iter_1.solverstate"]);
    assert_eq!([libc::SIGINT, libc::SIGHUP].map(handler), before);
}

fn a_kill_during_a_snapshot_leaves_the_previous_one_whole() {
    for format in ["BINARYPROTO", "HDF5"] {
        // The kill may come just after a file is complete, which proves nothing.
        let project =
            (0..20).map(|_| kill_while_writing(format)).find(|project| !project.names_with(".tmp").is_empty());
        let project = project.expect("no kill hit the middle of a snapshot");
        let states = project.names_with(".solverstate");
        let iterations = states.iter().map(|name| (snapshot::read_state(&project.path(name)).unwrap().iter(), name));
        let (iteration, latest) = iterations.max().unwrap();
        assert!(project.names_with(".caffemodel").iter().all(|name| project.weights(name).len() > 900_000));
        project.write_solver(&format!("max_iter: {} snapshot_format: {format}", iteration + 1));
        let log = project.succeed(&format!("train -solver solver.prototxt -snapshot {latest}"));
        log.assert_names(&[&format!("run_iter_{}.solverstate", iteration + 1)]);
    }
}

fn kill_while_writing(format: &str) -> Project {
    let project = Project::with_net(Program::Ours);
    project.write("net.prototxt", NET.replace("num_output: 10", "num_output: 5000"));
    let training = train_without_end(&project, &format!("snapshot: 1 snapshot_format: {format}"), "");
    let deadline = Instant::now() + PATIENCE;
    while project.names_with(".solverstate").is_empty() || project.names_with(".tmp").is_empty() {
        assert!(Instant::now() < deadline, "no snapshot was written");
        std::thread::sleep(Duration::from_micros(200));
    }
    // That kills it.
    drop(training);
    project
}
