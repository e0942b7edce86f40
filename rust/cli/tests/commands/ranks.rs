//! `train` with several solvers. GPUs that do not exist, and the fallback, put them all on the CPU.

use crate::fixtures::NET;
use crate::project::{Log, Program, Project, assert_close, finish};
use crate::{Tests, tests};

pub const TESTS: Tests =
    tests![solvers_share_out_a_database, solvers_share_out_a_list, all_ranks_resume, one_failure_stops_all_ranks];
pub const GPU_TESTS: Tests = tests![two_solvers_share_a_gpu];

#[track_caller]
fn train(project: &Project, net: &str, flags: &str, status: i32) -> Log {
    project.write("net.prototxt", net);
    let mut command = project.command(Program::Ours, &format!("train -solver solver.prototxt {flags}"));
    command.env("FERROCAFFE_CPU_FALLBACK", "1").env("FERROCAFFE_PRECISION", "fp32");
    finish(command, status)
}

/// The net reads batches of ten.
#[track_caller]
fn assert_halves_equal_the_whole(project: &Project, net: &str, gpus: &str) {
    project.write_solver("max_iter: 12 test_iter: 2 test_interval: 6");
    let tests = train(project, net, "", 0).numbers("Test net output #0: accuracy =");
    let whole = project.weights("run_iter_12.caffemodel");
    let log = train(project, &net.replace("batch_size: 10", "batch_size: 5"), &format!("-gpu {gpus}"), 0);
    assert_eq!(log.numbers("Test net output #0: accuracy =").len(), tests.len(), "only the first solver tests");
    assert_close(&project.weights("run_iter_12.caffemodel"), &whole, 1e-4);
}

fn solvers_share_out_a_database() {
    assert_halves_equal_the_whole(&Project::with_net(Program::Ours), NET, "98,99");
}

fn two_solvers_share_a_gpu() {
    assert_halves_equal_the_whole(&Project::with_net(Program::Ours), NET, "0,0");
}

/// Seven images, and a net that reads them.
fn with_list() -> (Project, String) {
    let (project, names) = (Project::new(), (1..=7).map(|length| "x".repeat(length) + ".png"));
    names.clone().for_each(|name| project.write_image(&name, [3, 8, 8]));
    project.write("list", names.enumerate().map(|(label, name)| format!("{name} {label}\n")).collect::<String>());
    let listed = "image_data_param { source: 'list'";
    (project, NET.replace("'Data'", "'ImageData'").replace("data_param { source: 'digits' backend: LMDB", listed))
}

fn solvers_share_out_a_list() {
    let (project, net) = with_list();
    assert_halves_equal_the_whole(&project, &net, "98,99");
}

fn all_ranks_resume() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 20 snapshot: 10");
    train(&project, NET, "-gpu 98,99", 0);
    let straight = project.weights("run_iter_20.caffemodel");
    std::fs::remove_file(project.path("run_iter_20.caffemodel")).unwrap();
    train(&project, NET, "-gpu 98,99 -snapshot run_iter_10.solverstate", 0);
    assert_eq!(project.weights("run_iter_20.caffemodel"), straight);
}

fn one_failure_stops_all_ranks() {
    let (project, net) = with_list();
    project.write_solver("max_iter: 1000000");
    // Only the second solver ever reads this line.
    project.write("list", "x.png 0\nxx.png 1\nx.png 2\nlost.png 3\n");
    train(&project, &net, "-gpu 98,99", 1).assert_names(&["solver 1", "lost.png"]);
}
