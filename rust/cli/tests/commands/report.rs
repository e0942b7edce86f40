//! `train -report`.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::fixtures::{AWKWARD_NAME, NET};
use crate::project::{Log, PATIENCE, Program, Project, Running, assert_close};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    the_curves_are_the_logs_and_continue_after_a_snapshot,
    #[cfg(unix)]
    the_page_follows_a_run_until_it_stops,
    faults_show_on_the_page,
    names_stay_text,
];

const TRAIN: &str = "train -solver solver.prototxt -report run.html";

fn page(project: &Project) -> Log {
    Log(String::from_utf8(project.read("run.html")).unwrap())
}

/// One column of a curve's points: 0 for the iterations, 2 for the values.
fn column(page: &Log, measure: &str, name: &str, index: usize) -> Vec<f32> {
    let json = page.0.split("id='history'>").nth(1).unwrap().split("</script>").next().unwrap();
    let history: Value = serde_json::from_str(json).unwrap();
    let curves = history["curves"].as_array().unwrap().iter();
    let points = curves.filter(|curve| curve["measure"] == measure && curve["name"] == name);
    points.flat_map(|curve| curve["points"].as_array().unwrap()).map(|at| at[index].as_f64().unwrap() as f32).collect()
}

fn the_curves_are_the_logs_and_continue_after_a_snapshot() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 40 snapshot: 20 test_iter: 10 test_interval: 10");
    let (log, whole) = (project.succeed(TRAIN), page(&project));
    whole.assert_names(&[">Finished<", "<h2>Loss", "<h2>Accuracy", "<h2>Learning rate", "<h2>Samples per second"]);
    assert!(["'refresh'", "src=", "href=", "NaN"].iter().all(|unwanted| !whole.0.contains(unwanted)));
    let logged = |measure| column(&whole, measure, "training", 2).into_iter().step_by(10).collect::<Vec<_>>();
    assert_close(&logged("loss"), &log.numbers("iters), loss = "), 1e-5);
    assert_close(&logged("learning_rate"), &log.numbers("lr = "), 1e-5);
    assert_close(&column(&whole, "accuracy", "test accuracy", 2), &log.numbers("accuracy = "), 1e-5);

    project.succeed(&format!("{TRAIN} -snapshot run_iter_20.solverstate"));
    for (name, index) in [("training", 0), ("training", 2), ("test", 0)] {
        assert_close(&column(&page(&project), "loss", name, index), &column(&whole, "loss", name, index), 1e-5);
    }
    project.write("run.html", "not a report");
    project.succeed(&format!("{TRAIN} -snapshot run_iter_20.solverstate"));
    assert_eq!(column(&page(&project), "loss", "test", 0), [20.0, 30.0, 40.0]);
}

#[cfg(unix)]
fn the_page_follows_a_run_until_it_stops() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 2000000000");
    let mut training = Running::start(project.command(Program::Ours, TRAIN));
    training.wait_for("lr = ");
    let deadline = Instant::now() + PATIENCE;
    while column(&page(&project), "loss", "training", 0).is_empty() {
        assert!(Instant::now() < deadline, "the page was never refreshed");
        std::thread::sleep(Duration::from_millis(50));
    }
    page(&project).assert_names(&[">Training<", "'refresh'", " left<"]);
    training.signal(libc::SIGINT);
    training.finish();
    page(&project).assert_names(&[">Stopped<"]);
}

fn faults_show_on_the_page() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 20 weight_decay: -1e30");
    project.fail("train -solver solver.prototxt -report absent/run.html", &["absent/run.html"]);
    project.fail("train -solver solver.prototxt -report net.prototxt", &["must end in .html"]);
    assert_eq!(project.names_with("_iter_"), [""; 0]);
    project.succeed(TRAIN);
    page(&project).assert_names(&[">Diverged<", "not a finite number at iteration"]);
    assert!(!page(&project).0.contains("NaN"));

    project.write("net.prototxt", NET.replace("num_output: 10", "num_output: 3"));
    project.fail(TRAIN, &["label"]);
    page(&project).assert_names(&[">Failed<", "is outside the range 0 to 2"]);
}

fn names_stay_text() {
    let project = Project::with_net(Program::Ours);
    project.write("net.prototxt", NET.replace("Stripes", AWKWARD_NAME).replace("accuracy", AWKWARD_NAME));
    project.write_solver("max_iter: 1 test_iter: 1 test_interval: 1");
    project.succeed(TRAIN);
    let page = page(&project);
    page.assert_names(&["<h1>&lt;/script&gt;&lt;/title&gt;&lt;b id=&#39;x&#39;&gt;", "猫"]);
    assert!(!page.0.contains("<b id") && !page.0.contains('\x1b'));
    let name = "test </script></title><b id='x'>]]>&amp;\"\x1b[31m\n猫";
    assert_eq!(column(&page, "accuracy", name, 0), [0.0, 1.0]);
}
