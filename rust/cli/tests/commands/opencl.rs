//! The commands on OpenCL, behind a library that plays one fault at a time: `tests/stand-ins/opencl.c`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use ferrocaffe_engine::context;
use ferrocaffe_gpu::cache;
use ferrocaffe_tests::{environment, values_named};
use serde_json::Value;

use crate::doctor::Report;
use crate::project::{Log, Program, Project, assert_close, finish, link_folder};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    classify_is_right_with_the_cache_in_any_state,
    a_driver_that_crashes_on_binaries_costs_one_start,
    a_drivers_failure_is_an_error_with_its_cause,
    a_cpu_device_must_be_asked_for,
    the_doctor_and_the_query_know_the_device,
];

/// With NVIDIA's driver, CUDA is chosen.
pub const TESTS_WITHOUT_CUDA: Tests = tests![a_gpu_is_found_without_settings_and_only_when_asked_for];

const CLASSIFY: &str = "classify -model data/inputs/clean.prototxt -weights data/inputs/clean.caffemodel -scale 1/64 \
                        -mean 104,117,123 -json data/photos/codes.jpg";

struct Host {
    project: Project,
}

impl Host {
    fn new() -> Self {
        let project = Project::new();
        link_folder(environment::data(), project.path("data")).unwrap();
        Self { project }
    }

    /// A command on OpenCL's first device, of whatever kind.
    fn command(&self, line: &str, fault: &str) -> Command {
        static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-ins/opencl");
            fs::create_dir_all(&folder).unwrap();
            let mut build = Command::new(environment::checkout().unwrap().join("tests/stand-ins/build-opencl.sh"));
            build.arg(&folder);
            finish(build, 0);
            folder
        });
        let provider = context::gpu_providers().iter().find(|provider| provider.name() == "opencl").unwrap();
        let mut command = self.project.command(Program::Ours, line);
        command.env("FERROCAFFE_OPENCL_PATH", &*STAND_IN).env("FERROCAFFE_CACHE_DIR", self.project.path("cache"));
        command.env("FERROCAFFE_GPU_BACKEND", "opencl").env("FERROCAFFE_OPENCL_DEVICES", "all");
        command.env("STAND_IN_OPENCL", (provider.components()[0].inspect)().unwrap().path);
        command.env("STAND_IN_LOG", self.project.path("events")).env("STAND_IN", fault);
        command
    }

    /// How often each kind of the stand-in's events has happened. They are then forgotten.
    fn take_events<const N: usize>(&self, kinds: [&str; N]) -> [usize; N] {
        let events = Log(fs::read_to_string(self.project.path("events")).unwrap_or_default());
        let _ = fs::remove_file(self.project.path("events"));
        kinds.map(|kind| events.numbers(kind).len())
    }

    /// Requires OpenCV's scores. Returns the log.
    #[track_caller]
    fn classify_by(&self, mut command: Command) -> Log {
        let output = command.output().unwrap();
        let log = Log(String::from_utf8_lossy(&output.stderr).into_owned());
        assert!(output.status.success(), "{}: {}", output.status, log.0);
        let (entries, mut scores) = (serde_json::from_slice::<Value>(&output.stdout).unwrap(), [0.0; 5]);
        for class in entries[0]["classes"].as_array().unwrap() {
            scores[class["index"].as_u64().unwrap() as usize] = class["score"].as_f64().unwrap() as f32;
        }
        assert_close(&scores, &values_named("photos/opencv.txt", "prob_plain").unwrap(), 1e-5);
        log
    }

    /// How many programs a right answer on the device has compiled, and how many it has loaded from the cache.
    #[track_caller]
    fn classify(&self, fault: &str) -> [usize; 2] {
        self.classify_by(self.command(&format!("{CLASSIFY} -gpu 0"), fault));
        self.take_events(["compiled", "loaded"])
    }

    fn cache_files(&self) -> Vec<PathBuf> {
        self.project.path("cache/kernels").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

fn classify_is_right_with_the_cache_in_any_state() {
    let (host, other) = (Host::new(), Host::new());
    let [programs, loaded] = host.classify("");
    assert!(programs > 3 && loaded == 0 && host.cache_files().len() == programs);
    for _ in 1..10 {
        assert_eq!(host.classify(""), [0, programs]);
    }
    other.classify("other_device");
    let foreign = Vec::from_iter(other.cache_files().iter().map(|file| fs::read(file).unwrap()));
    type Spoiler<'a> = &'a dyn Fn(usize, &mut Vec<u8>);
    let spoilers: [Spoiler<'_>; 3] = [
        &|_, bytes| bytes.truncate(bytes.len() - 100),
        &|_, bytes| bytes.iter_mut().rev().step_by(7).take(40).for_each(|byte| *byte ^= 0x55),
        &|index, bytes| bytes.clone_from(&foreign[index]),
    ];
    for spoil in spoilers {
        for (index, file) in host.cache_files().into_iter().enumerate() {
            let mut bytes = fs::read(&file).unwrap();
            spoil(index, &mut bytes);
            fs::write(file, bytes).unwrap();
        }
        assert_eq!(host.classify(""), [programs, 0], "the driver saw a spoiled binary");
        assert_eq!(host.classify(""), [0, programs], "the cache did not heal");
    }
    assert_eq!(host.classify("reject"), [programs, 0]);
    assert_eq!(cache::damaged(&host.project.path("cache")), 0);
}

fn a_driver_that_crashes_on_binaries_costs_one_start() {
    let (host, line) = (Host::new(), format!("{CLASSIFY} -gpu 0"));
    let [programs, _] = host.classify("crash");
    assert_eq!(host.command(&line, "crash").output().unwrap().status.signal(), Some(libc::SIGSEGV));
    for _ in 0..2 {
        host.classify_by(host.command(&line, "crash")).assert_names(&["A process died", "ferrocaffe cache clear"]);
        assert_eq!(host.take_events(["compiled", "loaded"]), [programs, 0]);
    }
    finish(host.command("cache clear", ""), 0);
    assert_eq!([host.classify(""), host.classify("")], [[programs, 0], [0, programs]]);
}

fn a_drivers_failure_is_an_error_with_its_cause() {
    let host = Host::new();
    for function in ["clGetPlatformIDs", "clGetDeviceInfo", "clBuildProgram", "clEnqueueNDRangeKernel", "clFinish"] {
        let log = finish(host.command(&format!("{CLASSIFY} -gpu 0"), function), 1);
        log.assert_names(&[function, "CL_OUT_OF_RESOURCES"]);
    }
    Report::of(host.command("doctor", "clBuildProgram"), 1).expect("GPU 0", "problem", &["clBuildProgram", "clinfo"]);
    host.project.write("broken/libOpenCL.so", "not a library");
    for (variable, value, fact) in [
        ("FERROCAFFE_OPENCL_PATH", "broken", "broken/libOpenCL.so cannot be loaded"),
        ("FERROCAFFE_OPENCL_DEVICES", "cpu", "expected gpu or all"),
        ("FERROCAFFE_GPU_BACKEND", "vulkan", "expected auto, cuda or opencl"),
    ] {
        let mut command = host.command("device_query -gpu 0", "");
        command.env(variable, value);
        finish(command, 1).assert_names(&[fact]);
    }
}

fn a_cpu_device_must_be_asked_for() {
    let host = Host::new();
    let mut command = host.command("device_query -gpu 0", "cpu");
    command.env_remove("FERROCAFFE_OPENCL_DEVICES");
    finish(command, 1).assert_names(&["no usable GPU", "FERROCAFFE_OPENCL_DEVICES=all"]);
    let log = host.classify_by(host.command(&format!("{CLASSIFY} -gpu 0"), "cpu"));
    log.assert_names(&["Running on GPU 0: ", "(OpenCL, not a real GPU), precision fp32"]);
}

fn the_doctor_and_the_query_know_the_device() {
    let host = Host::new();
    let facts = ["OpenCL version:", "Driver version:", "Compute units:", "Precision:"];
    finish(host.command("device_query -gpu 0", ""), 0).assert_names(&facts);
    finish(host.command("device_query -gpu 99", ""), 1).assert_names(&["there is no GPU 99"]);
    let report = Report::of(host.command("doctor --require-gpu", ""), 0);
    report.expect("OpenCL driver", "ok", &["OpenCL ", "libOpenCL.so"]);
    report.expect("GPU 0", "ok", &["OpenCL ", "precision fp32"]);
    report.expect("GPU 0 memory", "ok", &["intact"]);
    report.expect("GPU 0 kernels", "ok", &["agree with the reference"]);
}

fn a_gpu_is_found_without_settings_and_only_when_asked_for() {
    let host = Host::new();
    let classify = |flags: &str| {
        let mut command = host.command(&format!("{CLASSIFY} {flags}"), "gpu");
        command.env_remove("FERROCAFFE_GPU_BACKEND").env_remove("FERROCAFFE_OPENCL_DEVICES");
        host.classify_by(command)
    };
    classify("").assert_names(&["Running on CPU"]);
    assert_eq!(host.take_events(["started"]), [0]);
    classify("-gpu 0").assert_names(&["Running on GPU 0: ", "(OpenCL), precision fp32"]);
}
