//! `train`, `test`, `time` and `device_query`.

use crate::fixtures::NET;
use crate::project::{Program, Project, assert_close, finish};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_net_trains_and_tests_with_caffes_log_lines,
    resuming_equals_not_stopping,
    fine_tuning_takes_weights_by_name,
    stages_and_levels_choose_layers,
    faults_are_reported_before_training,
    a_missing_card_is_an_error_unless_falling_back_is_allowed,
    time_reports_layers_and_whole_passes,
];

pub const GPU_TESTS: Tests = tests![the_commands_run_on_a_gpu];

fn a_net_trains_and_tests_with_caffes_log_lines() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 50 test_iter: 10 test_interval: 50");
    let log = project.succeed("train --solver=solver.prototxt");
    log.assert_names(&["] Solving Stripes", "] Iteration 10, lr = 0.02\n", "] Iteration 50, Testing net (#0)"]);
    log.assert_names(&["]     Train net output #0: loss = ", "] Optimization Done."]);
    for line in log.0.lines() {
        let shape: String = line.chars().take(22).map(|sign| if sign.is_ascii_digit() { '0' } else { sign }).collect();
        assert!(shape == "I0000 00:00:00.000000 " && line.contains(".rs:"), "{line}");
    }
    let accuracies = log.numbers("Test net output #0: accuracy =");
    assert!(accuracies[0] < 0.5 && accuracies[1] > 0.95, "{accuracies:?}");

    let scores = project.succeed("test -model net.prototxt -weights run_iter_50.caffemodel -iterations 10");
    assert_eq!(scores.numbers(", accuracy =").len(), 10);
    assert_eq!(scores.numbers("] accuracy ="), accuracies[1..]);
    assert_close(&scores.numbers("] Loss:"), &log.numbers("Test net output #1: loss =")[1..], 1e-4);
}

fn resuming_equals_not_stopping() {
    for (format, suffix) in [("BINARYPROTO", ""), ("HDF5", ".h5")] {
        let project = Project::with_net(Program::Ours);
        project.write_solver(&format!("max_iter: 40 snapshot: 20 snapshot_format: {format}"));
        project.succeed("train -solver solver.prototxt");
        let last = format!("run_iter_40.caffemodel{suffix}");
        let unbroken = project.weights(&last);
        std::fs::remove_file(project.path(&last)).unwrap();
        let log = project.succeed(&format!("train -solver solver.prototxt -snapshot run_iter_20.solverstate{suffix}"));
        assert!(!log.0.contains("Iteration 10"));
        assert_close(&project.weights(&last), &unbroken, 1e-6);
        project.fail(&format!("train -solver solver.prototxt -snapshot {last}"), &[&last, ".solverstate is needed"]);
    }
}

fn fine_tuning_takes_weights_by_name() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 10");
    project.succeed("train -solver solver.prototxt");
    project.write("net.prototxt", NET.replace("name: 'fc'", "name: 'fresh'"));
    project.write_solver("max_iter: 0 weights: 'overridden.caffemodel'");
    project.succeed("train -solver solver.prototxt -weights run_iter_10.caffemodel").assert_names(&["fresh"]);
    let (tuned, trained) = (project.weights("run_iter_0.caffemodel"), project.weights("run_iter_10.caffemodel"));
    let convolution = 4 * 16 + 4;
    assert_eq!(tuned[..convolution], trained[..convolution]);
    assert_ne!(tuned[convolution..], trained[convolution..]);
}

fn stages_and_levels_choose_layers() {
    let project = Project::with_net(Program::Ours);
    let rule = "include { stage: ['a', 'b'] min_level: 2 }";
    project.write("net.prototxt", NET.replace("include { phase: TEST }", rule));
    project.write_solver("max_iter: 1");
    for command in ["train -solver solver.prototxt", "test -weights run_iter_1.caffemodel", "time"] {
        for (flags, is_included) in [("-stage a,b -level 2", true), ("-stage a -level 2", false), ("-stage a,b", false)]
        {
            let log = project.succeed(&format!("{command} -model net.prototxt -iterations 1 {flags}")).0;
            assert_eq!(log.contains("accuracy = ") || log.contains("accuracy\t"), is_included, "{log}");
        }
    }
}

fn faults_are_reported_before_training() {
    let project = Project::with_net(Program::Ours);
    project.write(
        "solver.prototxt",
        "net: 'net.prototxt' lr_policy: 'fixed' max_iter: 2000000000 snapshot_prefix: 'absent/run'",
    );
    project.fail("train -solver solver.prototxt", &["absent/run", "(os error "]);
    project.fail("train -solver net.prototxt", &["net.prototxt:2:1", "a net's definition"]);
    project.fail("test -model net.prototxt -weights net.prototxt", &["swapped"]);
    project.write("empty.prototxt", "");
    project.fail("time -model empty.prototxt", &["empty.prototxt", "no layers"]);
    project.write("digits/data.mdb", &project.read("digits/data.mdb")[..20_000]);
    project.fail("time -model net.prototxt", &["'data'", "data.mdb", "truncated"]);
}

fn a_missing_card_is_an_error_unless_falling_back_is_allowed() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 1 solver_mode: GPU device_id: 99");
    project.fail("train -solver solver.prototxt", &["solver_mode: GPU", "FERROCAFFE_CPU_FALLBACK"]);
    project.fail("time -model net.prototxt -gpu 99", &["GPU"]);
    project.fail("device_query -gpu 99", &["GPU"]);
    assert_eq!(project.names_with("run_iter"), [""; 0]);
    let mut command = project.command(Program::Ours, "train -solver solver.prototxt");
    command.env("FERROCAFFE_CPU_FALLBACK", "1");
    finish(command, 0).assert_names(&["Running on the CPU", "Optimization Done."]);
    project.succeed("device_query").assert_names(&["CPU"]);
}

fn time_reports_layers_and_whole_passes() {
    let log = Project::with_net(Program::Ours).succeed("time -model net.prototxt -iterations 3");
    assert_eq!(log.numbers("forward-backward time:").len(), 3);
    assert_eq!((log.numbers("\tforward:").len(), log.numbers("\tbackward:").len()), (5, 5));
    for label in
        ["]       conv\tforward:", "]       conv\tbackward:", "Average Forward pass:", "Average Forward-Backward:"]
    {
        assert!(log.numbers(label)[0] > 0.0, "{label}");
    }
    assert_close(&log.numbers("Total Time:"), &[log.numbers("forward-backward time:").iter().sum()], 1e-3);
}

fn the_commands_run_on_a_gpu() {
    let project = Project::with_net(Program::Ours);
    assert_eq!(project.succeed("device_query -gpu 0").numbers("Warp size:"), [32.0]);
    project.write_solver("max_iter: 50 solver_mode: GPU");
    project.succeed("train -solver solver.prototxt").assert_names(&["GPU 0: "]);
    for flags in ["", "-gpu 0"] {
        let scores = project.succeed(&format!("test -model net.prototxt -weights run_iter_50.caffemodel {flags}"));
        assert!(scores.numbers("] accuracy =")[0] > 0.95);
    }
    assert!(project.succeed("time -model net.prototxt -gpu 0").numbers("Average Forward-Backward:")[0] > 0.0);
}
