//! What each release stored must keep opening. `tests/data/released` has a folder for each.

use std::fs;
use std::path::Path;

use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::BlobProto;
use ferrocaffe_tests::environment;

use crate::project::{Log, Project, assert_close};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![snapshots_resume_to_the_same_loss, databases_and_their_mean_are_read_whole];

const BACKENDS: [&str; 2] = ["lmdb", "leveldb"];

/// A copy of each release's files.
fn releases() -> Vec<Project> {
    let copy = |release: &Path| {
        let project = Project::new();
        environment::copy_contents(release, &project.path("")).unwrap();
        project
    };
    let folders = fs::read_dir(environment::data().join("released")).unwrap().map(|entry| entry.unwrap().path());
    let releases: Vec<Project> = folders.filter(|path| path.is_dir()).map(|path| copy(&path)).collect();
    assert!(!releases.is_empty());
    releases
}

fn snapshots_resume_to_the_same_loss() {
    for release in releases() {
        let expected = Log(String::from_utf8(release.read("expected")).unwrap()).numbers("LOSS=");
        for backend in BACKENDS {
            let state = &release.names_with(&format!("from_{backend}_iter_6.solverstate"))[0];
            let log = release.succeed(&format!("train -solver {backend}_solver.prototxt -snapshot {state}"));
            let losses = log.numbers("Train net output #0: loss =");
            assert_eq!(losses.len(), 4, "iterations 6 to 9 are left:\n{}", log.0);
            assert_close(&losses[3..], &expected, 1e-5);
        }
    }
}

/// The release computed the mean from all the records.
fn databases_and_their_mean_are_read_whole() {
    for release in releases() {
        let mean = |name| files::read_binary::<BlobProto>(&release.path(name)).unwrap().data;
        assert_eq!(release.records("lmdb"), release.records("leveldb"));
        for backend in BACKENDS {
            release.succeed(&format!("compute_image_mean {backend} again.binaryproto"));
            assert_close(&mean("again.binaryproto"), &mean("mean.binaryproto"), 1e-6);
        }
    }
}
