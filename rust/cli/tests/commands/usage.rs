//! Help, mistakes in command lines, and where the log goes.

use std::fs::File;
use std::io::Read;
#[cfg(unix)]
use std::os::fd::FromRawFd;
use std::process::Command;
use std::ptr::null_mut;

use crate::project::{Program, Project, finish};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    every_command_has_help_whose_examples_are_valid,
    mistakes_are_named_with_the_usage,
    logging_flags_and_variables_apply,
    #[cfg(unix)]
    a_link_named_after_a_tool_is_that_tool,
    #[cfg(unix)]
    the_progress_bar_shows_only_on_a_terminal,
];

fn every_command_has_help_whose_examples_are_valid() {
    let project = Project::new();
    let overview = project.succeed("--help").0;
    assert_eq!(project.succeed("").0, overview);
    let listed = overview.lines().filter(|line| line.starts_with("  ") && line.ends_with('.'));
    let names: Vec<_> = listed.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.len() >= 12, "{names:?}");
    for name in names {
        let manual = project.succeed(&format!("{name} --help"));
        manual.assert_names(&[&format!("Usage: ferrocaffe {name} "), &format!("\n  ferrocaffe {name}")]);
        assert_eq!(project.succeed(&format!("help {name}")).0, manual.0);
        // The files that an example names are missing, but its command line must be right.
        for example in manual.0.lines().chain(overview.lines()).filter_map(|line| line.strip_prefix("  ferrocaffe ")) {
            if example.starts_with(name) && !["device_query", "doctor", "cache"].contains(&name) {
                let output = project.command(Program::Ours, example).output().unwrap();
                assert!(!String::from_utf8_lossy(&output.stderr).contains("Usage:"), "{example}");
            }
        }
    }
    project.succeed("-version").assert_names(&[env!("CARGO_PKG_VERSION")]);
}

fn mistakes_are_named_with_the_usage() {
    let project = Project::new();
    project.fail("trian", &["\"trian\"", "train, test"]);
    project.fail("-solver s", &["no command"]);
    project.fail("train", &["-solver FILE is needed", "Usage: ferrocaffe train"]);
    project.fail("train solver.prototxt", &["solver.prototxt", "-solver FILE"]);
    project.fail("train -solvr s", &["unknown flag -solvr"]);
    project.fail("train -solver s -snapshot a -weights b", &["not both"]);
    project.fail("train -solver s -sigint_effect halt", &["-sigint_effect", "halt"]);
    project.fail("train -solver s -gpu first", &["-gpu", "first"]);
    project.fail("test -model m", &["-weights"]);
    project.fail("time -model m -iterations 0", &["-iterations"]);
    project.fail("time -model m -phase train", &["TRAIN or TEST"]);
    project.fail("convert_imageset a b", &["3 arguments"]);
    project.fail("convert_imageset -backend sql a b c", &["\"sql\""]);
    project.fail("convert_imageset -resize_height 8 a b c", &["-resize_width"]);
    // As with gflags, flags may precede the command, and those of Caffe's other commands are accepted.
    project.fail("--solver=absent.prototxt -iterations 5 train", &["absent.prototxt", "os error 2"]);
}

fn logging_flags_and_variables_apply() {
    let project = Project::with_net(Program::Ours);
    let log = project.succeed("compute_image_mean digits -log_dir . -alsologtostderr");
    let file = if cfg!(unix) { "ferrocaffe.INFO".into() } else { project.names_with("log.INFO").remove(0) };
    assert!(!log.0.is_empty() && project.read(&file) == log.0.as_bytes());
    assert_eq!(project.succeed("compute_image_mean digits -minloglevel=1").0, "");
    let mut command = project.command(Program::Ours, "compute_image_mean digits");
    command.env("GLOG_minloglevel", "2");
    assert_eq!(finish(command, 0).0, "");
    project.fail("compute_image_mean absent -minloglevel 3", &["absent"]);
    project.fail("compute_image_mean digits -log_dir absent", &["absent"]);
}

#[cfg(unix)]
fn a_link_named_after_a_tool_is_that_tool() {
    let project = Project::new();
    for (link, usage) in [("convert_mnist_data.bin", "ferrocaffe convert_mnist_data"), ("caffe", "ferrocaffe COMMAND")]
    {
        std::os::unix::fs::symlink(crate::project::our_binary(), project.path(link)).unwrap();
        let mut command = Command::new(project.path(link));
        command.arg("--help");
        finish(command, 0).assert_names(&[&format!("Usage: {usage}")]);
    }
}

#[cfg(unix)]
fn the_progress_bar_shows_only_on_a_terminal() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 20");
    assert!(!project.succeed("train -solver solver.prototxt").0.contains(['\r', '\x1b']));

    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: `openpty` gives two new descriptors, which nothing else owns, and takes null for its other arguments.
    let (mut screen, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut terminal, null_mut(), null_mut(), null_mut()), 0);
        (File::from_raw_fd(screen), File::from_raw_fd(terminal))
    };
    let mut command = project.command(Program::Ours, "train -solver solver.prototxt");
    let mut child = command.env("TERM", "xterm").stderr(terminal).spawn().unwrap();
    drop(command);
    let mut shown = String::new();
    let mut byte = [0];
    // Other tests' children may inherit the terminal, so its end may never come: read up to the last line.
    while shown.matches("Optimization Done.").count() < 2 {
        screen.read_exact(&mut byte).unwrap();
        shown.push(byte[0].into());
    }
    assert!(child.wait().unwrap().success());
    assert!(shown.contains("5% 1/20, 0:") && shown.contains(" left\r   ") && shown.contains("   \rI"), "{shown:?}");
    assert!(!shown.rsplit("   \r").next().unwrap().contains('%'), "the bar was left on the screen");
}
