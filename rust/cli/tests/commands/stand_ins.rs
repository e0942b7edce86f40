//! Drivers and libraries that are wrong in one way each, as `tests/stand-ins` plays them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ferrocaffe_gpu::cache;
use ferrocaffe_tests::environment;
use ferrocaffe_tests::nets::{input, layer};

use crate::cache_states::{Job, fill_the_disk, loads_cuda};
use crate::doctor::Report;
use crate::fixtures::NET;
use crate::project::{Log, PATIENCE, Program, Project, finish};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_driver_that_cannot_start_is_an_error_and_a_diagnosis,
    a_driver_that_crashes_is_a_diagnosis,
    a_driver_that_hangs_is_a_diagnosis_and_leaves_no_process,
    wrong_kernels_and_bad_memory_are_found_on_each_card,
    a_card_that_cannot_work_fails_when_it_is_chosen,
    nets_leave_room_for_the_libraries,
    no_library_is_called_on_a_card_that_libraries_have_filled,
    a_kernel_that_found_no_room_is_loaded_anew,
    one_binary_serves_cuda_12_and_13,
    a_card_or_a_compiler_may_be_newer_than_the_rest,
    volta_needs_a_cudnn_that_serves_it,
    a_convolution_without_an_engine_is_a_warning,
    the_driver_wins_over_the_toolkits_stub,
    an_nccl_that_cannot_be_aborted_is_refused,
    no_thread_stalls_the_driver_while_ranks_wait_for_each_other,
    a_rank_that_fails_in_nccl_stops_all_ranks,
    cudnns_family_is_never_mixed,
    the_precision_in_use_is_logged_once,
    an_older_card_is_autotuned_unless_bits_must_repeat,
    autotuning_compiles_each_kernel_once,
    a_second_doctor_compiles_no_kernel,
    only_the_chosen_device_is_touched,
    a_cache_in_any_state_lets_the_job_run,
];

/// Real libraries would take the place of those that these tests leave out.
pub const TESTS_WITHOUT_CUDA: Tests =
    tests![libraries_are_searched_for_in_order, every_missing_or_damaged_library_is_named_with_its_remedy,];

const CUDNN_FOR_VOLTA: &str = "pip install 'nvidia-cudnn-cu12==9.10.*'";
const TIME: &str = "time -model net.prototxt -iterations 1";

fn stand_in(name: &str) -> PathBuf {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-ins");
        fs::create_dir_all(&folder).unwrap();
        let mut build = Command::new(environment::checkout().unwrap().join("tests/stand-ins/build.sh"));
        build.arg(&folder);
        finish(build, 0);
        folder
    });
    BUILT.join(name)
}

fn joined(folders: &[PathBuf]) -> String {
    std::env::join_paths(folders).unwrap().into_string().unwrap()
}

impl Project {
    /// A command on the stand-ins for CUDA 13, with no variables but these on top.
    fn staged(&self, line: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = self.command(Program::Ours, line);
        command.env_clear().env("LD_LIBRARY_PATH", stand_in("driver")).env("FERROCAFFE_CUDA_PATH", stand_in("cuda13"));
        command.env("FERROCAFFE_CACHE_DIR", self.path("cache")).env("STAND_IN_LOG", self.path("events"));
        command.envs(variables.iter().copied());
        command
    }

    /// The doctor's report. The stand-in's kernels compute nothing, so a card that starts is unhealthy too.
    fn diagnosis(&self, variables: &[(&str, &str)]) -> Report {
        Report::of(self.staged("doctor", variables), 1)
    }

    /// The report on the libraries alone, which is quicker: the cards do not start.
    fn libraries(&self, variables: &[(&str, &str)]) -> Report {
        self.diagnosis(&[variables, &[("STAND_IN", "idle_card")]].concat())
    }

    fn choose_gpu(&self, variables: &[(&str, &str)], status: i32) -> Log {
        finish(self.staged("device_query -gpu 0", variables), status)
    }

    /// The values of one kind of the stand-ins' events, which are then forgotten.
    fn take_events(&self, kind: &str) -> Vec<f32> {
        let events = Log(fs::read_to_string(self.path("events")).unwrap_or_default());
        let _ = fs::remove_file(self.path("events"));
        events.numbers(kind)
    }

    /// Copies a generation's libraries into a folder, and returns its path.
    fn install(&self, generation: &str, folder: &str) -> String {
        for library in stand_in(generation).read_dir().unwrap().map(Result::unwrap) {
            self.write(&format!("{folder}/{}", library.file_name().display()), fs::read(library.path()).unwrap());
        }
        self.path(folder).display().to_string()
    }
}

fn a_driver_that_cannot_start_is_an_error_and_a_diagnosis() {
    let (project, lacking) = (Project::new(), stand_in("lacking"));
    let faults: [(_, &[&str], _); 5] = [
        (("STAND_IN_CUDA", "11080"), &["CUDA 11.8", "525"], "problem"),
        (("LD_LIBRARY_PATH", lacking.to_str().unwrap()), &["cuGraphLaunch", "lacking/libcuda.so.1", "525"], "problem"),
        (("STAND_IN", "mismatch"), &["cuInit", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"], "problem"),
        (("STAND_IN", "no_device"), &["no card", "nvidia-smi"], "note"),
        (("STAND_IN", "zero_cards"), &["no card", "nvidia-smi"], "note"),
    ];
    for (variable, facts, status) in faults {
        project.choose_gpu(&[variable], 1).assert_names(facts);
        Report::of(project.staged("doctor", &[variable]), (status == "problem").into()).expect(
            "NVIDIA driver",
            status,
            facts,
        );
    }
}

/// Its threads' timing must not decide which variants of a kernel it tests.
fn a_second_doctor_compiles_no_kernel() {
    let project = Project::new();
    let [cold, warm] = [(); 2].map(|()| {
        // With less memory it has one thread.
        project.diagnosis(&[("STAND_IN_MIB", "2048")]);
        project.path("cache/kernels").read_dir().unwrap().count()
    });
    assert!(cold > 0);
    assert_eq!(cold, warm);
}

fn a_driver_that_crashes_is_a_diagnosis() {
    let project = Project::new();
    let facts = ["signal 11", "while loading the NVIDIA driver", "> last words of the driver"];
    project.diagnosis(&[("STAND_IN", "crash")]).expect("Probe", "problem", &facts);
    let report = project.diagnosis(&[("STAND_IN", "cudnn_crash")]);
    report.expect("Probe", "problem", &["signal 6", "while starting GPU 0, with cuDNN"]);
    report.expect("cuDNN", "ok", &["9.19.0"]);
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn a_driver_that_hangs_is_a_diagnosis_and_leaves_no_process() {
    let (project, hang) = (Project::new(), &[("STAND_IN", "hang")]);
    let has_ended = |id: &str| !fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    let probe_id =
        || Some(fs::read_to_string(project.path("events")).ok()?.strip_prefix("process ")?.trim().to_owned());
    let report = Report::of(project.staged("doctor -timeout 3", hang), 1);
    report.expect("Probe", "problem", &["hung for 3 s while loading the NVIDIA driver", "-timeout"]);
    assert!(has_ended(&probe_id().unwrap()));

    fs::remove_file(project.path("events")).unwrap();
    let mut doctor = project.staged("doctor -json", hang).spawn().unwrap();
    wait_until("the probe started", || probe_id().is_some());
    doctor.kill().and_then(|()| doctor.wait()).unwrap();
    wait_until("the probe ended with its doctor", || has_ended(&probe_id().unwrap()));
}

fn wrong_kernels_and_bad_memory_are_found_on_each_card() {
    let project = Project::new();
    let report = project.diagnosis(&[]);
    report.expect("GPU 1", "ok", &["Stand-in 1", "9.0", "of 256 MiB free"]);
    report.expect(
        "GPU 1 kernels",
        "problem",
        &[
            "convolution (bf16)",
            "(ImplicitGemm bf16)",
            "(Pipelined tf32)",
            "(SmallGemm tf32)",
            "top-k (fp32)",
            "at seed 1",
            "cache clear",
        ],
    );
    for subject in ["GPU 0 memory", "GPU 1 memory", "GPU 0 to GPU 1", "GPU 1 to GPU 0"] {
        report.expect(subject, "ok", &["intact"]);
    }
    let report = project.diagnosis(&[("STAND_IN", "bad_memory")]);
    report.expect("GPU 0 memory", "ok", &[]);
    for subject in ["GPU 1 memory", "GPU 0 to GPU 1", "GPU 1 to GPU 0"] {
        report.expect(subject, "problem", &["1 of", "came back changed"]);
    }
    let report = project.diagnosis(&[("STAND_IN", "trap")]);
    report.expect("GPU 0 kernels", "problem", &["CUDA_ERROR_LAUNCH_FAILED"]);
    report.expect("GPU 1 memory", "ok", &[]);
}

fn a_card_that_cannot_work_fails_when_it_is_chosen() {
    let project = Project::new();
    project
        .choose_gpu(&[("STAND_IN", "idle_card")], 1)
        .assert_names(&["GPU 0 cannot be used", "a trial kernel gave 0"]);
    let report = project.diagnosis(&[("STAND_IN", "full_card")]);
    report.expect("GPU 0", "problem", &["no room for a CUDA context", "nvidia-smi"]);
    report.expect("GPU 1", "ok", &[]);
}

/// The card has 256 MiB, and the net an input and an output of one size.
fn nets_leave_room_for_the_libraries() {
    let project = Project::new();
    for (mebibytes, status) in [(20, 0), (110, 1)] {
        project.write("net.prototxt", input("x", &[mebibytes << 18]) + &layer("y", "Exp", "x", "y", ""));
        let log = finish(project.staged(&format!("{TIME} -phase TEST -gpu 0"), &[]), status);
        log.assert_names(&[if status == 0 { "Benchmark ends" } else { "110 MiB are needed, besides 128" }]);
    }
}

/// A handle takes 200 of the card's 256 MiB.
fn no_library_is_called_on_a_card_that_libraries_have_filled() {
    let settings = "convolution_param { num_output: 8 kernel_size: 3 }";
    let branches = ["a", "b", "c", "d"].map(|name| layer(name, "Convolution", "x", name, settings));
    let project = Project::new();
    project.write("net.prototxt", input("x", &[1, 8, 5, 5]) + &branches.concat());
    let command = project
        .staged(&format!("{TIME} -phase TEST -gpu 0"), &[("STAND_IN", "greedy_cudnn"), ("STAND_IN_HANDLE_MIB", "200")]);
    finish(command, 1).assert_names(&["out of memory", "libraries need 128 MiB"]);
}

/// Autotuning tries the same kernels on both layers.
fn a_kernel_that_found_no_room_is_loaded_anew() {
    let settings = "convolution_param { num_output: 8 kernel_size: 3 pad: 1 }";
    let layers = layer("a", "Convolution", "x", "a", settings) + &layer("b", "Convolution", "a", "b", settings);
    let project = Project::new();
    project.write("net.prototxt", input("x", &[1, 8, 5, 5]) + &layers);
    finish(project.staged(&format!("{TIME} -phase TEST -gpu 0"), &[("STAND_IN", "no_room_for_a_kernel")]), 0);
    assert_eq!(project.take_events("spoiled"), [1.0]);
}

fn one_binary_serves_cuda_12_and_13() {
    let (project, both) = (Project::new(), joined(&["cuda13", "cuda12"].map(stand_in)));
    let old = stand_in("cuda12").display().to_string();
    for (driver, folders, major) in
        [("13010", &both, 13), ("12040", &both, 12), ("13010", &old, 12), ("14000", &both, 13)]
    {
        let variables = [("STAND_IN_CUDA", driver), ("FERROCAFFE_CUDA_PATH", folders)];
        let report = project.libraries(&variables);
        for library in ["cuDNN", "cuBLASLt", "NVRTC"] {
            report.expect(library, "ok", &[&format!("/cuda{major}/lib")]);
        }
        project.choose_gpu(&variables, 0);
    }
}

fn a_card_or_a_compiler_may_be_newer_than_the_rest() {
    let project = Project::new();
    // The compiler is 13.4, and knows sm_75, sm_80, sm_86, sm_90, sm_100 and a Tegra's sm_101.
    for (card, target) in [("86", 86.0), ("89", 80.0), ("103", 100.0), ("101", 101.0)] {
        project.choose_gpu(&[("STAND_IN_CARD", card), ("STAND_IN_CUDA", "13000")], 0);
        assert_eq!(project.take_events("compiled"), [target]);
    }
    project.choose_gpu(&[("STAND_IN_CARD", "120")], 1).assert_names(&["sm_120", "NVRTC 13.4", "sm_101", "newer NVRTC"]);
    project
        .choose_gpu(&[("STAND_IN_CARD", "70"), ("STAND_IN_CUDNN", "91002")], 1)
        .assert_names(&["sm_70", "sm_75", "CUDA 12"]);
    project.choose_gpu(&[("STAND_IN", "refuse_cubins")], 1).assert_names(&["NVRTC 13.4", "driver for CUDA 13.0"]);
}

fn volta_needs_a_cudnn_that_serves_it() {
    let (project, folder) = (Project::new(), stand_in("cuda12").display().to_string());
    let host = |card, cudnn| [("STAND_IN_CARD", card), ("STAND_IN_CUDNN", cudnn), ("FERROCAFFE_CUDA_PATH", &*folder)];
    project.choose_gpu(&host("70", "91100"), 1).assert_names(&["sm_70", "cuDNN 9.11.0", CUDNN_FOR_VOLTA]);
    project.choose_gpu(&host("70", "91002"), 0);
    project.choose_gpu(&host("75", "91100"), 0);
    project.choose_gpu(&[("STAND_IN_CARD", "70")], 1).assert_names(&[CUDNN_FOR_VOLTA, "nvidia-cuda-nvrtc-cu12"]);
}

/// The stand-in's cuDNN has no engines.
fn a_convolution_without_an_engine_is_a_warning() {
    let (project, settings) = (Project::new(), "convolution_param { num_output: 8 kernel_size: 3 }");
    project.write("net.prototxt", input("x", &[1, 8, 5, 5]) + &layer("conv", "Convolution", "x", "y", settings));
    let log = finish(project.staged(&format!("{TIME} -gpu 0"), &[]), 0);
    assert_eq!(log.0.matches("has no engine for layer 'conv' on GPU 0").count(), 1, "{}", log.0);
}

fn the_driver_wins_over_the_toolkits_stub() {
    let project = Project::new();
    for folders in [["stub", "driver"], ["driver", "stub"], ["linked", "driver"], ["driver", "linked"]] {
        // This cuDNN opens the driver too, and dies of the stub.
        let variables = [("LD_LIBRARY_PATH", &*joined(&folders.map(stand_in))), ("STAND_IN", "greedy_cudnn")];
        project.choose_gpu(&variables, 0).assert_names(&["Stand-in 0"]);
    }
}

/// Trains on both cards, with batches so large that the data layers' threads pin them and send them ahead.
fn train_through_nccl(variable: (&str, &str), status: i32) -> (Project, Log) {
    let (project, folders) = (Project::with_net(Program::Ours), joined(&["cuda13", "nccl"].map(stand_in)));
    project.write("net.prototxt", NET.replace("batch_size: 10", "batch_size: 200"));
    project.write_solver("max_iter: 16 snapshot_after_train: false");
    let variables = [("FERROCAFFE_CUDA_PATH", &*folders), ("FERROCAFFE_PRECISION", "fp32"), variable];
    let log = finish(project.staged("train -solver solver.prototxt -gpu all", &variables), status);
    (project, log)
}

fn an_nccl_that_cannot_be_aborted_is_refused() {
    let (_, log) = train_through_nccl(("STAND_IN_NCCL", "21805"), 1);
    log.assert_names(&["nccl/libnccl.so.2 is NCCL 2.18.5", "2.19.1 or later"]);
}

fn no_thread_stalls_the_driver_while_ranks_wait_for_each_other() {
    let (project, _) = train_through_nccl(("STAND_IN", "slow_pinning"), 0);
    let events = Log(String::from_utf8(project.read("events")).unwrap());
    let [averaged, pinned, stalled] = ["averaged", "pinned", "stalled"].map(|kind| events.numbers(kind).len());
    assert!(averaged == 2 * 16 && pinned >= 2 && stalled == 0, "{averaged}, {pinned} and {stalled}");
}

fn a_rank_that_fails_in_nccl_stops_all_ranks() {
    train_through_nccl(("STAND_IN", "broken_link"), 1).1.assert_names(&["sending gradients", "the link is down"]);
}

fn cudnns_family_is_never_mixed() {
    let project = Project::new();
    // The system's loader would give the first of these folders' members to the other's front library.
    let rival = project.install("cuda12", "rival");
    let library_path = joined(&[stand_in("driver"), rival.into()]);
    project.choose_gpu(&[("LD_LIBRARY_PATH", &library_path)], 0);

    let partial = project.install("cuda13", "partial");
    fs::remove_file(project.path("partial/libcudnn_heuristic.so.9")).unwrap();
    let folders = joined(&[partial.into(), stand_in("cuda12")]);
    project.libraries(&[("FERROCAFFE_CUDA_PATH", &folders)]).expect("cuDNN", "ok", &["cuda12/libcudnn.so.9"]);

    let (both, resident) = (joined(&["cuda13", "cuda12"].map(stand_in)), stand_in("cuda12/libcudnn_graph.so.9"));
    let report = project.libraries(&[("FERROCAFFE_CUDA_PATH", &both), ("LD_PRELOAD", resident.to_str().unwrap())]);
    report.expect("cuDNN", "ok", &["cuda12/libcudnn.so.9"]);

    project.write("rival/libcudnn_heuristic.so.9.19.0", project.read("rival/libcudnn_heuristic.so.9"));
    let facts = ["mixed", "rival/libcudnn_heuristic.so.9.19.0", "cuda13/libcudnn_heuristic.so.9"];
    project.choose_gpu(&[("LD_LIBRARY_PATH", &library_path)], 1).assert_names(&facts);
}

fn libraries_are_searched_for_in_order() {
    let project = Project::new();
    let places =
        ["named/lib64", "venv/lib/python3.12/site-packages/nvidia/cu13/lib", "conda/lib", "toolkit/lib64", "system"];
    let folders = places.map(|place| project.install("cuda13", place));
    for folder in &folders {
        // A card that does not start spares the doctor its kernels.
        let mut command = project.staged("doctor", &[("STAND_IN", "idle_card")]);
        for (variable, root) in [
            ("FERROCAFFE_CUDA_PATH", "named"),
            ("VIRTUAL_ENV", "venv"),
            ("CONDA_PREFIX", "conda"),
            ("CUDA_HOME", "toolkit"),
        ] {
            command.env(variable, project.path(root));
        }
        command.env("LD_LIBRARY_PATH", joined(&[stand_in("driver"), project.path("system")]));
        let report = Report::of(command, 1);
        for library in ["cuDNN", "cuBLASLt", "NVRTC"] {
            report.expect(library, "ok", &[&format!("({folder}/lib")]);
        }
        fs::remove_dir_all(folder).unwrap();
    }
}

fn every_missing_or_damaged_library_is_named_with_its_remedy() {
    let project = Project::new();
    project.choose_gpu(&[("LD_LIBRARY_PATH", "")], 1).assert_names(&["libcuda.so.1 was not found", "--gpus all"]);
    let stub = stand_in("linked").display().to_string();
    project.choose_gpu(&[("LD_LIBRARY_PATH", &stub)], 1).assert_names(&["linked/libcuda.so.1", "toolkit's stub"]);
    let report = project.diagnosis(&[("FERROCAFFE_CUDA_PATH", ""), ("STAND_IN_CARD", "70")]);
    report.expect("cuDNN", "problem", &[CUDNN_FOR_VOLTA]);
    report.expect("NVRTC", "problem", &["pip install nvidia-cuda-nvrtc-cu12"]);
    let report = project.diagnosis(&[("FERROCAFFE_CUDA_PATH", "")]);
    report.expect("cuDNN", "problem", &["libcudnn.so.9 was not found", "pip install nvidia-cudnn-cu13"]);
    report.expect("cuBLASLt", "problem", &["libcublasLt.so.13 was not found", "nvidia-cublas"]);
    report.expect("NVRTC", "problem", &["libnvrtc.so.13 was not found", "nvidia-cuda-nvrtc"]);
    project.libraries(&[]).expect("NCCL", "note", &["several GPUs", "pip install nvidia-nccl-cu13"]);
    let facts = ["libnvjpeg.so.13 was not found", "nvidia-nvjpeg"];
    project.libraries(&[]).expect("nvJPEG", "note", &facts);
    project.libraries(&[("FERROCAFFE_DECODER", "gpu")]).expect("nvJPEG", "problem", &facts);
    let facts = ["built for CUDA 13", "only CUDA 12.4", "nvidia-cudnn-cu12"];
    project.choose_gpu(&[("STAND_IN_CUDA", "12040")], 1).assert_names(&facts);

    let damaged = project.install("cuda13", "damaged");
    fs::remove_file(project.path("damaged/libcudnn_graph.so.9")).unwrap();
    project.write("damaged/libcublasLt.so.13", &project.read("damaged/libcublasLt.so.13")[..5000]);
    project.write("damaged/libnvrtc.so.13", fs::read(stand_in("cuda12/libnvrtc.so.12")).unwrap());
    let report = project.diagnosis(&[("FERROCAFFE_CUDA_PATH", &damaged)]);
    report.expect("cuDNN", "problem", &["lacks libcudnn_graph.so.9"]);
    report.expect("cuBLASLt", "problem", &["cut short", "5000"]);
    report.expect("NVRTC", "problem", &["is really version 12.4"]);
}

fn the_precision_in_use_is_logged_once() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 3 test_iter: 1 test_interval: 2 snapshot_after_train: false");
    for (card, wish, precision) in
        [("90", "", "tf32"), ("90", "fp32", "fp32"), ("75", "", "fp32"), ("75", "bf16", "fp32")]
    {
        let variables = [("STAND_IN_CARD", card), ("FERROCAFFE_PRECISION", wish)];
        let log = finish(project.staged("train -solver solver.prototxt -gpu 0", &variables), 0);
        log.assert_names(&[&format!("Running on GPU 0: Stand-in 0, precision {precision}")]);
        assert_eq!(log.0.matches("Running on").count(), 1);
    }
}

fn an_older_card_is_autotuned_unless_bits_must_repeat() {
    for (seed, wish, is_tuned) in [(-1, "", true), (7, "", false), (-1, "fp32", false)] {
        let project = Project::with_net(Program::Ours);
        project.write(
            "solver.prototxt",
            format!("net: 'net.prototxt' base_lr: 0.1 lr_policy: 'fixed' max_iter: 4 random_seed: {seed}"),
        );
        let variables = [("STAND_IN_CARD", "75"), ("FERROCAFFE_PRECISION", wish), ("GLOG_v", "1")];
        let log = finish(project.staged("train -solver solver.prototxt -gpu 0", &variables), 0);
        assert_eq!(log.0.contains(" runs as "), is_tuned, "{}", log.0);
    }
}

/// Other threads compile ahead of the one that tunes, and must hand their images over even if no cache takes them.
fn autotuning_compiles_each_kernel_once() {
    let project = Project::with_net(Program::Ours);
    project.write("file", "");
    let compiled = |iterations: usize, cache: &str| {
        let solver = format!("net: 'net.prototxt' base_lr: 0.1 lr_policy: 'fixed' max_iter: {iterations}");
        project.write("solver.prototxt", solver);
        let cache = project.path(cache).display().to_string();
        finish(project.staged("train -solver solver.prototxt -gpu 0", &[("FERROCAFFE_CACHE_DIR", &cache)]), 0);
        project.take_events("compiled").len()
    };
    let tuned = compiled(4, "tuned");
    assert!(tuned > compiled(1, "untuned"));
    assert_eq!(tuned, cache::Cache::new(Some(project.path("tuned")), "kernels").keys().len());
    assert_eq!(compiled(4, "file/cache"), tuned);
}

fn only_the_chosen_device_is_touched() {
    let project = Project::with_net(Program::Ours);
    assert!(!loads_cuda(project.staged(TIME, &[])));
    assert!(loads_cuda(project.staged(&format!("{TIME} -gpu 1"), &[])));
    let cards = project.take_events("card");
    assert!(cards.contains(&1.0) && !cards.contains(&0.0), "{cards:?}");
}

/// The stand-in's driver aborts if it is given a damaged image.
fn a_cache_in_any_state_lets_the_job_run() {
    let project = &Project::with_net(Program::Ours);
    let command = &|| project.staged(&format!("{TIME} -gpu 0"), &[]);
    let job = Job { project, command, check: &|log| log.assert_names(&["Benchmark ends"]) };
    job.run_in_every_state(b"stand-in cubin for sm_75, whole\0");
    job.run_eight_at_once();
    assert!(!project.take_events("compiled").is_empty());
    job.run_in(&project.path("garbled"), |_| {});
    assert!(project.take_events("compiled").is_empty());

    job.run_in(&project.path("full"), fill_the_disk);
    assert_eq!(cache::usage(&project.path("full"))[0].bytes, 0);
}
