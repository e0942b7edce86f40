//! `doctor` and `cache` on whatever host this is, and the self-test's own qualities.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;

use ferrocaffe::doctor::self_test::{Fit, Outcome, SelfTest, Variant};
use ferrocaffe_cuda::{AlgoFamily, TARGET, TEST_TARGET, kernels};
use ferrocaffe_engine::plan::{Plan, Target};
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Backend, Device, Precision, Program, Result, Session};
use ferrocaffe_gpu::cache::Cache;
use ferrocaffe_tests::{Executor, environment};
use parking_lot::Mutex;
use serde_json::Value;

use crate::project::{Program::Ours, Project, finish};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_host_without_a_card_is_healthy_unless_one_is_required,
    one_seed_gives_one_report,
    bad_flags_and_settings_are_named,
    the_cache_is_shown_and_cleared,
    simulated_rounding_stays_well_within_the_tolerances,
    rounding_that_was_not_asked_for_fails,
    sizes_follow_the_free_memory,
];

pub const CHECKOUT_TESTS: Tests = tests![the_cases_reach_every_operation_and_kernel_file];

/// A report in JSON.
pub struct Report(pub Value);

impl Report {
    /// Runs a doctor's command that must end with this status.
    #[track_caller]
    pub fn of(mut command: Command, status: i32) -> Report {
        let output = command.arg("--json").output().unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let report = Report(serde_json::from_str(&out).unwrap_or_else(|_| panic!("{command:?} printed:\n{out}{err}")));
        let messages: Vec<_> =
            report.findings().map(|finding| format!("{} {}", finding["subject"], finding["message"])).collect();
        assert_eq!(
            output.status.code(),
            Some(status),
            "{command:?} found:\n{}",
            messages.join("\n").replace("\\n", "\n")
        );
        assert_eq!(report.0["healthy"], status == 0);
        assert!(report.findings().all(|finding| finding["remedy"].is_string() == (finding["status"] != "ok")), "{out}");
        report
    }

    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.0["findings"].as_array().unwrap().iter()
    }

    /// The finding on a subject, which must have this status, and these facts in its message or remedy.
    #[track_caller]
    pub fn expect(&self, subject: &str, status: &str, facts: &[&str]) -> &Value {
        let found = self.findings().find(|finding| finding["subject"] == subject);
        let finding = found.unwrap_or_else(|| panic!("nothing is said of {subject} in {:#}", self.0));
        let text = ["message", "remedy"].map(|field| finding[field].as_str().unwrap_or_default()).join(" ");
        assert!(finding["status"] == status && facts.iter().all(|fact| text.contains(fact)), "{facts:?}: {text}");
        finding
    }
}

fn without_gpu(project: &Project, line: &str) -> Command {
    let mut command = project.command(Ours, line);
    command.env("CUDA_VISIBLE_DEVICES", "").env("FERROCAFFE_CACHE_DIR", project.path("cache"));
    command
}

fn a_host_without_a_card_is_healthy_unless_one_is_required() {
    let project = Project::new();
    finish(without_gpu(&project, "doctor"), 0).assert_names(&["CPU kernels", "there is no GPU", "seed 1: healthy"]);
    let mut required = without_gpu(&project, "doctor --require-gpu");
    required.env("FERROCAFFE_CPU_FALLBACK", "1");
    let report = Report::of(required, 1);
    report.expect("NVIDIA driver", "problem", &["driver"]);
    report.expect("Cache", "ok", &[project.path("cache").to_str().unwrap()]);
}

fn one_seed_gives_one_report() {
    let project = Project::new();
    let [first, again, other] = ["7", "7", "8-9 --full"].map(|seeds| {
        let report = Report::of(without_gpu(&project, &format!("doctor --seed {seeds}")), 0);
        report.expect("CPU kernels", "ok", &[&format!("seed {}", &seeds[..1])])["facts"].clone()
    });
    assert!(first == again && first["tests"][0]["error"] != other["tests"][0]["error"]);
    assert!(other["batch"].as_u64() > first["batch"].as_u64());
}

fn bad_flags_and_settings_are_named() {
    let project = Project::new();
    project.fail("doctor -seed -1", &["-seed", "\"-1\""]);
    project.fail("doctor -seed 5-2", &["5-2"]);
    project.fail("doctor -timeout 0", &["-timeout"]);
    project.fail("cache", &["info or clear"]);
    project.fail("cache empty", &["\"empty\""]);
    let mut command = without_gpu(&project, "doctor");
    project.write("file", "");
    command.env("FERROCAFFE_THREADS", "many").env("FERROCAFFE_CACHE_DIR", project.path("file"));
    let report = Report::of(command, 1);
    report.expect("Settings", "problem", &["FERROCAFFE_THREADS", "many"]);
    report.expect("Cache", "note", &["cannot be written", "FERROCAFFE_CACHE_DIR"]);
}

fn the_cache_is_shown_and_cleared() {
    let project = Project::new();
    let run = |line| finish(without_gpu(&project, line), 0);
    run("cache clear").assert_names(&["Removed 0.0 MiB"]);
    Cache::new(Some(project.path("cache")), "kernels").put("key", &vec![0; 1 << 20]);
    project.write("cache/tuning/0123456789abcdef.bin", "damaged");
    project.write("cache/kernels/notes.txt", "mine");
    let info = run("cache info");
    assert_eq!([info.numbers("\nkernels"), info.numbers("\ntuning")], [[1.0], [1.0]]);
    Report::of(without_gpu(&project, "doctor"), 0).expect("Cache", "note", &["2 entries", "1 are damaged"]);
    run("cache clear").assert_names(&["Removed 1.0 MiB"]);
    assert_eq!(run("cache info").numbers("\nkernels"), [0.0]);
    assert_eq!(project.read("cache/kernels/notes.txt"), b"mine");
}

fn self_test(backend: Arc<dyn Backend>, last_seed: u64) -> Vec<Outcome> {
    let variants = &[Variant::new("", backend)];
    SelfTest { variants, seeds: 1..=last_seed, fit: Fit::to(None, false), announce: &|_| {} }.run()
}

/// The simulation rounds to bf16 wherever a GPU's plan does.
fn simulated_rounding_stays_well_within_the_tolerances() {
    let outcomes = self_test(Executor::Fused.options().backend.unwrap(), 3);
    assert!(outcomes.iter().any(|outcome| outcome.precision == Precision::Bf16 && outcome.share_of_tolerance() > 0.02));
    for outcome in outcomes {
        assert!(outcome.share_of_tolerance() < 0.5, "{outcome}");
    }
}

fn rounding_that_was_not_asked_for_fails() {
    let outcomes = self_test(Arc::new(Reference { target: TEST_TARGET.at(Precision::Bf16) }), 1);
    let passed = |family| outcomes.iter().find(|outcome| outcome.family == family).unwrap().has_passed();
    assert!(!passed("convolution") && !passed("depthwise convolution") && passed("matrix products"));
}

fn sizes_follow_the_free_memory() {
    let [tight, small, large] = [40 << 20, 512 << 20, 80 << 30].map(|free| Fit::to(Some(free), true));
    assert!(tight.batch < small.batch && tight.threads == 1 && small.threads <= 2);
    assert!(tight.memory_bytes < 8 << 20 && small.memory_bytes < large.memory_bytes);
}

/// The reference on a GPU's plans, which it keeps.
#[derive(Clone)]
struct Recorder {
    target: Target,
    plans: Arc<Mutex<Vec<Arc<Plan>>>>,
}

// SAFETY: the reference runs any plan, in host memory.
unsafe impl Backend for Recorder {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "CPU: a recorder of plans".to_owned()
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        requested.filter(|&precision| precision == Precision::Tf32).unwrap_or(Precision::Fp32)
    }

    fn target(&self) -> Target {
        self.target
    }

    fn open(&self, _: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: the reference compiles the plan that is given.
unsafe impl Session for Recorder {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        self.plans.lock().push(plan.clone());
        Reference { target: self.target }.compile(plan)
    }
}

/// A new operation or file of kernels needs a case in `src/doctor/cases.prototxt`.
fn the_cases_reach_every_operation_and_kernel_file() {
    let (plans, checkout) = (Arc::<Mutex<Vec<_>>>::default(), environment::checkout().unwrap());
    // The probe's backends that prefer a family plan as tests do.
    for target in [TARGET, TEST_TARGET] {
        assert!(self_test(Arc::new(Recorder { target, plans: plans.clone() }), 1).iter().all(Outcome::has_passed));
    }
    let (mut operations, mut launches) = (BTreeSet::from(["reshape", "slice", "join"]), Vec::new());
    for plan in plans.lock().iter() {
        for (index, node) in plan.steps.iter().map(|step| &step.node).enumerate() {
            operations.extend(node.all_parts().iter().chain([node]).map(|part| part.op.name()));
            let card = &kernels::Card::H100;
            // Our plain convolution is launched only where no library takes it.
            let is_ours =
                !kernels::is_tunable(node) || node.op.convolution().is_some_and(|geometry| geometry.axes.len() > 3);
            launches.extend(kernels::launches(plan, index, card).unwrap().into_iter().filter(|_| is_ours));
            launches.extend((!is_ours && !node.epilogue.is_empty()).then(|| kernels::epilogue(plan, node)));
            // The probe has a backend that prefers each family that the heuristic would not choose.
            let families = AlgoFamily::ALL.into_iter().filter(|&family| family != AlgoFamily::Direct);
            launches.extend(families.flat_map(|family| family.all_launches(plan, index, Precision::Tf32, card)));
        }
    }

    let sources: BTreeSet<_> = launches.iter().map(|launch| launch.source.text()).collect();
    let entries: BTreeSet<_> = launches.iter().map(|launch| &*launch.entry).collect();
    for large in ["map_columns", "reduce_columns"] {
        assert!(entries.iter().any(|entry| entry.starts_with(large)), "{large} is not among {entries:?}");
    }
    let names = <ferrocaffe_engine::ir::Op as strum::VariantNames>::VARIANTS;
    let mut unreached: Vec<_> =
        names.iter().filter(|name| !operations.contains(**name)).map(|name| name.to_string()).collect();
    for file in checkout.join("kernels/cuda").read_dir().unwrap().map(|file| file.unwrap().path()) {
        // It is in no plan. The probe's check of the JPEG decoder runs it.
        if file.ends_with("images.cu") {
            continue;
        }
        let text = std::fs::read_to_string(&file).unwrap();
        unreached.extend((!sources.iter().any(|source| source.contains(&text))).then(|| file.display().to_string()));
    }
    assert!(unreached.is_empty(), "no case reaches {unreached:?}");
}
