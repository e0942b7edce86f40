//! The corpus that BVLC Caffe computed. `data/conformance/README.md` describes the cases.

mod case;
mod structure;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use case::Case;
use ferrocaffe_proto::schema::NetState;
use ferrocaffe_tests::{Executor, Need, Suite, TensorFile, environment};

const CASES: usize = 328;

pub fn register(suite: &mut Suite) {
    let root = environment::data().join("conformance");
    let groups = ["layers", "solvers", "nets", "nets/structure", "formats"];
    let mut found = HashSet::new();
    for (group, folder) in groups.into_iter().flat_map(|group| folders_in(&root.join(group)).map(move |f| (group, f))) {
        let name = format!("conformance::{}::{}", group.replace('/', "::"), folder.file_name().unwrap().display());
        if folder.join("tensors.safetensors").exists() {
            register_values(suite, &name, &folder);
            found.insert(folder.clone());
        }
        if folder.join("structure.json").exists() {
            let needs = if folder.join("net.prototxt").exists() { &[][..] } else { &[Need::Shared] };
            found.insert(folder.clone());
            suite.add_needing(needs, &format!("{name}::structure"), move || structure::check(&folder));
        }
    }
    for group in ["corners", "forks"] {
        for folder in folders_in(&environment::data().join(group)) {
            register_values(suite, &format!("{group}::{}", folder.file_name().unwrap().display()), &folder);
        }
    }
    suite.add("conformance::the_corpus_is_complete", move || {
        assert_eq!(found.len(), CASES, "in {}", root.display());
        Ok(())
    });
}

fn register_values(suite: &mut Suite, name: &str, folder: &Path) {
    let file = TensorFile::read(&folder.join("tensors.safetensors")).expect("the case should be readable");
    let has_upgrade = file.metadata.keys().any(|key| key.starts_with("upgraded_"));
    let case = Case { folder: folder.to_owned(), file, upgraded: false };
    if has_upgrade {
        let case = Case { upgraded: true, ..case.clone() };
        suite.add_on(&Executor::EXACT, &format!("{name}::upgraded"), move |executor| case.run(executor));
    }
    suite.add_on(&[&Executor::EXACT[..], &Executor::OTHER_CPUS].concat(), name, move |executor| case.run(executor));
}

fn folders_in(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter().filter(|path| path.is_dir())
}

fn state(phase: &str, level: i32, stage: Vec<String>) -> NetState {
    NetState { phase: ferrocaffe_engine::Phase::from_str_name(phase).map(Into::into), level: Some(level), stage }
}
