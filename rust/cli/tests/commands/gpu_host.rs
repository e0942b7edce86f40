//! The doctor, the cache and device faults on a real GPU. `--nocapture` shows the figures.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::time::Instant;
use std::{env, thread};

use ferrocaffe_cuda::{AlgoFamily, Code, Nvrtc, backend_preferring};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Device, ErrorKind, Net, NetOptions, context, settings};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, input, layer};
use ferrocaffe_tests::{Executor, logs};
use log::Level;
use parking_lot::Mutex;

use crate::cache_states::{Job, copy_section, loads_cuda, section};
use crate::doctor::Report;
use crate::project::{Log, Program, Project, assert_close, finish};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_warm_doctor_compiles_no_kernel,
    a_hundred_seeds_give_one_verdict,
    the_full_doctor_passes,
    a_wrong_kernel_fails_the_doctor,
    a_cache_in_any_state_gives_the_right_answer,
    eight_processes_start_at_once,
    eight_threads_run_a_net_each,
    cpu_mode_loads_no_cuda_library,
    fp32_is_exact,
    after_a_fatal_error_nets_name_the_first_cause,
];

/// They fill the card, or disturb the whole process.
pub const TESTS_ALONE: Tests = tests![
    closing_nets_spoils_no_capture,
    a_smaller_batch_works_after_memory_ran_out,
    the_doctor_passes_with_512_mib_beyond_its_context,
    on_a_nearly_full_card_the_doctor_passes_or_lacks_memory,
];

const MIB: usize = 1 << 20;

/// Held by each test that must be alone.
static TURN: Mutex<()> = Mutex::new(());

/// The doctor on the first card only, with the user's cache.
fn doctor(project: &Project, flags: &str) -> Command {
    let mut command = project.command(Program::Ours, &format!("doctor --require-gpu {flags}"));
    let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0".to_owned());
    command.env("CUDA_VISIBLE_DEVICES", visible.split(',').next().unwrap());
    command
}

/// Runs a doctor that must pass, and prints how long it took and what it found of the card.
fn passes(flags: &str) {
    let (project, start) = (Project::new(), Instant::now());
    let (report, time) = (Report::of(doctor(&project, flags), 0), start.elapsed());
    let [card, kernels] = ["GPU 0", "GPU 0 kernels"].map(|subject| report.expect(subject, "ok", &[]));
    let tests = kernels["facts"]["tests"].as_array().unwrap();
    println!("doctor {flags}: {time:.2?}, {} tests; {}; {}", tests.len(), card["message"], kernels["message"]);
    for precision in ["fp32", "tf32", "bf16"] {
        let share = |test: &&serde_json::Value| test["error"].as_f64().unwrap() / test["tolerance"].as_f64().unwrap();
        let tests = tests.iter().filter(|test| test["precision"] == precision);
        tests.max_by(|left, right| share(left).total_cmp(&share(right))).inspect(|worst| println!("  worst: {worst}"));
    }
}

/// Compiling is what makes a cold doctor slow.
fn a_warm_doctor_compiles_no_kernel() {
    let project = Project::new();
    let root = project.path("cache");
    settings::cache_dir().inspect(|usual| copy_section(usual, &root, "tuning"));
    let [cold, warm] = ["cold", "warm"].map(|state| {
        let mut command = doctor(&project, "");
        command.env("FERROCAFFE_CACHE_DIR", &root);
        let start = Instant::now();
        Report::of(command, 0);
        println!("A {state} doctor took {:.2?}", start.elapsed());
        let kernels = root.join("kernels").read_dir().unwrap().map(Result::unwrap);
        BTreeMap::from_iter(kernels.map(|kernel| (kernel.file_name(), kernel.metadata().unwrap().modified().unwrap())))
    });
    assert!(!cold.is_empty());
    assert_eq!(cold, warm);
}

fn a_hundred_seeds_give_one_verdict() {
    passes("--seed 1-100");
}

fn the_full_doctor_passes() {
    passes("--full");
}

/// NVRTC recurses deeply.
fn compile(source: &str, architecture: usize) -> Vec<u8> {
    let work = || Nvrtc::find().unwrap().compile(source, Code::Cubin(architecture)).unwrap();
    thread::scope(|scope| {
        thread::Builder::new().stack_size(32 * MIB).spawn_scoped(scope, work).unwrap().join().unwrap()
    })
}

/// Gives each cached kernel that calls `expf` another meaning of it, with a checksum that holds.
fn redefine_exp(root: &Path, meaning: &str) {
    let (kernels, mut planted) = (section(root, "kernels"), 0);
    for key in kernels.keys() {
        let (options, source) = key.split_once('\n').unwrap();
        let architecture = options.split_once("sm_").unwrap().1.split(['a', '"']).next().unwrap().parse().unwrap();
        if source.contains("expf(") {
            kernels.put(&key, &compile(&format!("#define expf(x) ({meaning})\n{source}"), architecture));
            planted += 1;
        }
    }
    assert!(planted > 0);
}

fn a_wrong_kernel_fails_the_doctor() {
    let (project, start) = (Project::new(), Instant::now());
    let root = project.path("cache");
    let run = |status| {
        let mut command = doctor(&project, "");
        command.env("FERROCAFFE_CACHE_DIR", &root);
        Report::of(command, status)
    };
    settings::cache_dir().inspect(|usual| copy_section(usual, &root, "tuning"));
    run(0);
    println!("With no kernel in its cache the doctor took {:.1?}", start.elapsed());
    redefine_exp(&root, "expf(1.001f * (x))");
    let report = run(1);
    let finding = report.expect("GPU 0 kernels", "problem", &["formulas (fp32)", "softmax", "cache clear"]);
    println!("With exp wrong by 0.1%: {}", finding["message"]);
    assert!(!finding["message"].to_string().contains("pooling"));
}

/// Training on the GPU, which must give the CPU's losses.
fn with_training(test: impl FnOnce(Job<'_>)) {
    let project = &Project::with_net(Program::Ours);
    project.write_solver("max_iter: 20 snapshot_after_train: false solver_mode: CPU");
    let expected = project.succeed("train -solver solver.prototxt").numbers(", loss =");
    let check = &|log: &Log| {
        log.assert_names(&["Running on GPU 0"]);
        assert_close(&log.numbers(", loss ="), &expected, 5e-3);
    };
    test(Job { project, command: &|| project.command(Program::Ours, "train -solver solver.prototxt -gpu 0"), check });
}

fn a_cache_in_any_state_gives_the_right_answer() {
    let properties = context::backend(Device::Gpu(0)).unwrap().properties().unwrap();
    let other_card = if properties.version.starts_with("8.") { 90 } else { 80 };
    with_training(|job| job.run_in_every_state(&compile("__global__ void stale() {}", other_card)));
}

fn eight_processes_start_at_once() {
    with_training(|job| job.run_eight_at_once());
}

fn small_net(executor: Executor, seed: u64) -> Net {
    small_net_with(executor.options(), seed)
}

/// A convolution, pooling and a product, with weights and an input from the seed.
fn small_net_with(options: NetOptions, seed: u64) -> Net {
    let definition = FORCE_BACKWARD.to_owned()
        + &input("x", &[8, 8, 12, 12])
        + &layer("a", "Convolution", "x", "a", "convolution_param { num_output: 16 kernel_size: 3 }")
        + &layer("b", "Pooling", "a", "b", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }")
        + &layer("y", "InnerProduct", "b", "y", "inner_product_param { num_output: 10 }")
        + &layer("loss", "Reduction", "y", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1");
    let (net, mut rng) = (nets::net_with(&definition, options).unwrap(), Rng::new(seed));
    for blob in net.params().iter().map(|param| &param.blob).chain(net.inputs().map(|input| &input.blob)) {
        blob.data().set(&nets::noise(&mut rng, blob.count())).unwrap();
    }
    net
}

fn input_gradient(net: &Net) -> Vec<f32> {
    net.forward_backward().unwrap();
    net.blob("x").unwrap().diff().to_vec().unwrap()
}

fn eight_threads_run_a_net_each() {
    const PASSES: usize = 100;
    let (start, barrier) = (Instant::now(), &Barrier::new(8));
    thread::scope(|scope| {
        for (seed, (executor, tolerance)) in (0..8).zip([(Executor::Gpu, 1e-5), (Executor::GpuTf32, 1e-2)].repeat(4)) {
            let expected = input_gradient(&small_net(Executor::Reference, seed));
            scope.spawn(move || {
                barrier.wait();
                let net = small_net(executor, seed);
                (0..PASSES).for_each(|_| assert_close(&input_gradient(&net), &expected, tolerance));
            });
        }
    });
    println!("8 threads ran {PASSES} right passes each in {:.1?}", start.elapsed());
}

/// A backend that closes destroys its libraries' handles, as one does that has had many nets at once. At the level
/// `Debug` each step of a new net is captured too, to be timed.
fn closing_nets_spoils_no_capture() {
    const NETS: usize = 300;
    let _turn = TURN.lock();
    let preferring = |family| {
        let backend = Some(backend_preferring(0, Some(family)).unwrap());
        NetOptions { backend, ..Executor::GpuTf32.options() }
    };
    let (expected, options) = (input_gradient(&small_net(Executor::Reference, 1)), preferring(AlgoFamily::CudnnFused));
    let run_new_net = |_| {
        let net = small_net_with(options.clone(), 1);
        (0..4).for_each(|_| assert_close(&input_gradient(&net), &expected, 1e-2));
    };
    let lines = thread::scope(|scope| {
        let runner = scope.spawn(|| logs::capture(Level::Debug, || (0..NETS).for_each(run_new_net)).1);
        while !runner.is_finished() {
            input_gradient(&small_net_with(preferring(AlgoFamily::Cudnn), 2));
        }
        runner.join().unwrap()
    });
    assert!(lines.iter().any(|line| line.contains("GB/s")));
    assert_eq!(lines.iter().find(|line| line.contains("not captured") || line.contains("not timed")), None);
}

fn cpu_mode_loads_no_cuda_library() {
    let project = Project::with_net(Program::Ours);
    assert!(!loads_cuda(project.command(Program::Ours, "time -model net.prototxt -iterations 1")));
    assert!(loads_cuda(project.command(Program::Ours, "device_query -gpu 0")));
}

/// A product with the identity keeps all 24 bits.
fn fp32_is_exact() {
    const SIZE: usize = 128;
    let identity: Vec<f32> = (0..SIZE * SIZE).map(|index| f32::from(index % (SIZE + 1) == 0)).collect();
    let values = nets::noise(&mut Rng::new(1), 16 * SIZE * 64);
    for (kind, settings) in [
        ("InnerProduct", "inner_product_param { num_output: 128 axis: 3 bias_term: false }"),
        ("Convolution", "convolution_param { num_output: 128 kernel_size: 1 bias_term: false }"),
    ] {
        let shape = if kind == "Convolution" { [16, SIZE, 8, 8] } else { [16, 8, 8, SIZE] };
        let net = nets::net(&(input("x", &shape) + &layer("y", kind, "x", "y", settings)), Executor::Gpu).unwrap();
        net.params()[0].blob.data().set(&identity).unwrap();
        nets::set_data(&net, "x", &values).unwrap();
        for _ in 0..3 {
            net.forward().unwrap();
            assert!(nets::data(&net, "y").unwrap() == values, "{kind} rounded");
        }
    }
}

fn exponentials(count: usize) -> String {
    input("x", &[count]) + &layer("y", "Exp", "x", "y", "")
}

/// A trap ruins the context, so the test starts itself again, with a private cache in which `expf` traps.
fn after_a_fatal_error_nets_name_the_first_cause() {
    const IS_CHILD: &str = "FERROCAFFE_TEST_TRAPS";
    if env::var_os(IS_CHILD).is_none() {
        let project = Project::new();
        project.write("net.prototxt", exponentials(64));
        let mut compiling = project.command(Program::Ours, "time -model net.prototxt -phase TEST -iterations 1 -gpu 0");
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--nocapture", "after_a_fatal_error_nets_name_the_first_cause"]).env(IS_CHILD, "1");
        for command in [&mut compiling, &mut child] {
            command.env("FERROCAFFE_CACHE_DIR", project.path("cache"));
        }
        finish(compiling, 0);
        redefine_exp(&project.path("cache"), "__trap(), (x)");
        let log = finish(child, 0);
        log.assert_names(&["1 passed"]);
        return println!("{}", log.0.lines().find(|line| line.contains("The trap gave")).unwrap());
    }
    let (bystander, on_cpu) = (small_net(Executor::Gpu, 1), small_net(Executor::Cpu, 1));
    let expected = input_gradient(&bystander);
    let culprit = nets::net(&exponentials(64), Executor::Gpu).unwrap();
    nets::set_data(&culprit, "x", &[1.0; 64]).unwrap();
    let first = culprit.forward().unwrap_err();
    println!("The trap gave: {first}");
    assert!(first.kind() == ErrorKind::Device && first.to_string().contains("fatal error"));
    let later = [culprit.forward().err(), bystander.forward_backward().err(), context::set_device(0).err()];
    let cause = first.to_string().split_once("fatal error").unwrap().1.to_owned();
    assert!(
        later.iter().all(|error| error.as_ref().is_some_and(|error| error.to_string().ends_with(&cause))),
        "{later:?}"
    );
    drop((culprit, bystander));
    assert_close(&input_gradient(&on_cpu), &expected, 1e-5);
}

fn free_bytes() -> usize {
    context::backend(Device::Gpu(0)).unwrap().free_and_total_bytes().unwrap().unwrap().0
}

/// Runs a test while a plain allocation holds all of the card but so many bytes.
fn leaving_free(bytes: impl FnOnce() -> usize, test: impl FnOnce()) {
    struct Hog(u64);
    fn driver_function(name: &std::ffi::CStr) -> *mut c_void {
        // SAFETY: the names end in zeros, and the driver is loaded already.
        let function = unsafe { libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY), name.as_ptr()) };
        assert!(!function.is_null());
        function
    }
    impl Drop for Hog {
        fn drop(&mut self) {
            // SAFETY: that is the function's type, and the memory is ours.
            unsafe {
                std::mem::transmute::<*mut c_void, extern "C" fn(u64) -> c_int>(driver_function(c"cuMemFree_v2"))(
                    self.0,
                )
            };
        }
    }
    let (_turn, bytes, mut hog) = (TURN.lock(), bytes(), Hog(0));
    // Asking also makes the card's context this thread's.
    let surplus = free_bytes() - bytes;
    // SAFETY: that is the function's type.
    let allocate: extern "C" fn(&mut u64, usize) -> c_int =
        unsafe { std::mem::transmute(driver_function(c"cuMemAlloc_v2")) };
    assert_eq!(allocate(&mut hog.0, surplus), 0);
    println!("{} MiB of the card are free", free_bytes() / MIB);
    assert!(free_bytes() <= bytes);
    test();
}

fn a_smaller_batch_works_after_memory_ran_out() {
    let test = || {
        let net = nets::net(&exponentials(300 * MIB), Executor::Gpu).unwrap();
        let error = net.forward().unwrap_err();
        println!("{error}");
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("1200 MiB are needed"));
        net.blob("x").unwrap().reshape(&[1000]).unwrap();
        nets::set_data(&net, "x", &[1.0; 1000]).unwrap();
        net.forward().unwrap();
        assert_close(&nets::data(&net, "y").unwrap(), &[std::f32::consts::E; 1000], 1e-6);
    };
    leaving_free(|| 512 * MIB, test);
}

/// What a process takes by choosing the card. Most of it is the driver's context: 524 MiB on an H200.
fn bytes_of_a_process() -> usize {
    let (before, log) = (free_bytes(), Project::new().succeed("device_query -gpu 0"));
    let taken = before - log.numbers("Free global memory:")[0] as usize;
    println!("A process takes {} MiB by choosing the card", taken / MIB);
    taken
}

/// From 512 MiB free upwards, until it passes: too little memory must be called that, and must crash nothing.
fn on_a_nearly_full_card_the_doctor_passes_or_lacks_memory() {
    let mut others = Vec::new();
    let passes_with = |free: &usize| {
        let mut text = String::new();
        leaving_free(
            || *free,
            || text = String::from_utf8_lossy(&doctor(&Project::new(), "").output().unwrap().stdout).into(),
        );
        text.lines().skip_while(|line| !line.contains("GPU 0")).take(5).for_each(|line| println!("  {line}"));
        let is_healthy = text.ends_with(": healthy\n");
        let lacks_memory = text.contains("out of memory") && !text.contains("is off by") && !text.contains("the probe");
        others.extend((!is_healthy && !lacks_memory).then_some(free / MIB));
        is_healthy
    };
    let least = (512 * MIB..=1280 * MIB).step_by(32 * MIB).find(passes_with);
    println!(
        "It passed with {:?} MiB free, and failed for other reasons with {others:?}",
        least.map(|free| free / MIB)
    );
    assert!(least.is_some() && others.is_empty());
}

fn the_doctor_passes_with_512_mib_beyond_its_context() {
    leaving_free(|| bytes_of_a_process() + 512 * MIB, || passes(""));
}
