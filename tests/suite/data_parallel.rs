//! Solvers that average their gradients: on threads through host memory, and in two processes through NCCL.

use std::path::Path;
use std::process::{Child, Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ferrocaffe_cuda::nccl;
use ferrocaffe_engine::plan::Stage;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::solver::{self, AllReduce, Barrier, Bucket, DataParallel};
use ferrocaffe_engine::{Result, Solver};
use ferrocaffe_tests::nets::{self, input, layer, refused};
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, environment, relative_error};
use parking_lot::Mutex;

/// Makes this executable one rank of a group. Its value is the rank, the scenario and a folder.
const PEER: &str = "FERROCAFFE_TEST_PEER";
const BATCH: usize = 8;
const SIDE: usize = 12;
/// A GPU's plan runs step by step, is then tuned and captured, and is then replayed.
const STEPS: usize = 6;
const SGD: &str = "base_lr: 0.02 momentum: 0.9 weight_decay: 0.001 random_seed: 1";
const TOLERANCE: f64 = 1e-4;
/// For a peer that has stopped answering, after the first steps.
const TIMEOUT: Duration = Duration::from_secs(12);

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::DEVICES, "data_parallel::half_batches_give_the_weights_of_a_whole_one", half_batches);
    suite.add_on(&Executor::DEVICES, "data_parallel::statistics_are_averaged", statistics);
    suite.add("data_parallel::buckets_are_ready_before_the_pass_ends", early_buckets);
    suite.add("data_parallel::hdf5_rows_are_dealt_out_in_turn", hdf5_shares);
    suite.add("data_parallel::a_broadcast_gives_all_ranks_the_weights_of_the_first", broadcast);
    suite.add("data_parallel::seeking_gives_the_rate_of_stepping", seeking);
    suite.add_needing(&[Need::Cuda], "data_parallel::nccl_gives_the_weights_of_one_worker::gpu", || {
        agree(&through_nccl("plain")?, &alone(SGD, Executor::Gpu)?)
    });
    suite.add_needing(&[Need::Cuda], "data_parallel::nccl_averages_statistics::gpu", || {
        agree(&through_nccl("normalised")?, &on_threads(2, SGD, true, Executor::Gpu)?[0])
    });
    for fate in ["absent", "dead", "hung"] {
        suite.add_needing(&[Need::Cuda], &format!("data_parallel::nccl_reports_a_peer_that_is_{fate}::gpu"), || {
            lost_peer(fate)
        });
    }
}

/// Its gradients fill two buckets, and two of its layers share their weights.
fn new_solver(settings: &str, batch: usize, normalised: bool, executor: Executor) -> Result<Solver> {
    let weighted = |kind: &str, sizes: &str| format!("{kind}_param {{ {sizes} weight_filler {{ type: 'xavier' }} }}");
    let convolution = weighted("convolution", "num_output: 8 kernel_size: 3 pad: 1");
    let shared = format!("{convolution} param {{ name: 'filters' }}");
    let normalisation = layer("norm", "BatchNorm", "a", "a", "")
        + &layer("scale", "Scale", "a", "a", "scale_param { bias_term: true }");
    let net = [
        input("x", &[batch, 3, SIDE, SIDE]),
        input("label", &[batch]),
        layer("a", "Convolution", "x", "a", &convolution),
        if normalised { normalisation } else { String::new() },
        layer("bend", "TanH", "a", "bent", ""),
        layer("b", "Convolution", "bent", "b", &shared),
        layer("c", "Convolution", "b", "c", &shared),
        layer("hidden", "InnerProduct", "c", "hidden", &weighted("inner_product", "num_output: 240")),
        layer("scores", "InnerProduct", "hidden", "scores", &weighted("inner_product", "num_output: 3")),
        layer("loss", "SoftmaxWithLoss", "scores label", "loss", ""),
    ];
    nets::solver(settings, &net.concat(), executor)
}

fn broadcast() -> Outcome {
    const SIZE: usize = 3;
    let solver_of = |rank| new_solver(&format!("base_lr: 1 random_seed: {rank}"), BATCH, false, Executor::Reference);
    let solvers = (0..SIZE).map(solver_of).collect::<Result<Vec<_>>>()?;
    let weights = |solver: &Solver| -> Result<Vec<f32>> {
        let values = solver.net().params().iter().map(|param| param.blob.data().to_vec());
        Ok(values.collect::<Result<Vec<_>>>()?.concat())
    };
    let expected = weights(&solvers[0])?;
    assert_ne!(weights(&solvers[1])?, expected);
    let (connect, barrier) = (&solver::connect_on_host(SIZE), &Barrier::new(SIZE));
    thread::scope(|scope| {
        for (rank, solver) in solvers.iter().enumerate() {
            scope.spawn(move || solver.broadcast_weights(&mut *connect(rank, barrier.clone())?, rank, SIZE));
        }
    });
    assert!(relative_error(&weights(&solvers[0])?, &expected, 1e-6) < 1e-6);
    assert_eq!([weights(&solvers[1])?, weights(&solvers[2])?], [weights(&solvers[0])?, weights(&solvers[0])?]);
    Ok(())
}

/// One iteration on this rank's part of the iteration's batch.
fn step(solver: &Solver, rank: usize, size: usize) -> Outcome {
    let mut rng = Rng::new(solver.iteration() as u64);
    let images = nets::noise(&mut rng, BATCH * 3 * SIDE * SIDE);
    let labels: Vec<f32> = (0..BATCH).map(|_| rng.below(3) as f32).collect();
    for (name, all) in [("x", images), ("label", labels)] {
        nets::set_data(solver.net(), name, &all[rank * all.len() / size..][..all.len() / size])?;
    }
    Ok(solver.step(1).map(drop)?)
}

fn train(solver: &Solver, rank: usize, size: usize) -> Outcome<Vec<Vec<f32>>> {
    (0..STEPS).try_for_each(|_| step(solver, rank, size))?;
    nets::weights(solver.net())
}

fn alone(settings: &str, executor: Executor) -> Outcome<Vec<Vec<f32>>> {
    train(&new_solver(settings, BATCH, false, executor)?, 0, 1)
}

/// The weights of each rank.
fn on_threads(size: usize, settings: &str, normalised: bool, executor: Executor) -> Outcome<Vec<Vec<Vec<f32>>>> {
    let (connect, barrier) = (solver::connect_on_host(size), Barrier::new(size));
    let work = |rank| {
        let solver = new_solver(settings, BATCH / size, normalised, executor)?;
        solver.set_all_reduce(Some(connect(rank, barrier.clone())?));
        train(&solver, rank, size)
    };
    let guarded = |rank| work(rank).inspect_err(|cause| barrier.abort(ferrocaffe_engine::error!(State, "{cause:?}")));
    thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || guarded(rank))).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| "a solver panicked")?).collect()
    })
}

fn agree(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Outcome {
    assert_eq!(actual.len(), expected.len());
    let errors: Vec<f64> =
        actual.iter().zip(expected).map(|(ours, theirs)| relative_error(ours, theirs, 1e-6)).collect();
    if errors.iter().all(|&error| error <= TOLERANCE) {
        Ok(())
    } else {
        Err(format!("weights differ: {errors:?}").into())
    }
}

fn half_batches(executor: Executor) -> Outcome {
    let others = "type: 'Nesterov' base_lr: 0.05 momentum: 0.5 clip_gradients: 0.5 iter_size: 2 random_seed: 2";
    for (size, settings) in [(2, SGD), (4, others)] {
        let ranks = on_threads(size, settings, false, executor)?;
        assert!(ranks.iter().all(|weights| *weights == ranks[0]), "the ranks have drifted apart");
        agree(&ranks[0], &alone(settings, executor)?)?;
    }
    Ok(())
}

fn statistics(executor: Executor) -> Outcome {
    let frozen = "base_lr: 0 random_seed: 1";
    let apart = |rank| train(&new_solver(frozen, BATCH / 2, true, executor)?, rank, 2);
    let (first, second) = (apart(0)?, apart(1)?);
    assert!(first != second, "the halves should have different statistics");
    let mean = |(first, second): (&Vec<f32>, &Vec<f32>)| first.iter().zip(second).map(|(a, b)| (a + b) / 2.0).collect();
    let expected: Vec<Vec<f32>> = first.iter().zip(&second).map(mean).collect();
    on_threads(2, frozen, true, executor)?.iter().try_for_each(|weights| agree(weights, &expected))
}

/// Notes after which share of a GPU's plan each bucket could leave.
struct Probe(ferrocaffe_engine::Net, Arc<Mutex<Vec<f32>>>);

impl AllReduce for Probe {
    fn average(&mut self, buckets: &[Bucket]) -> Result<()> {
        let plan = self.0.latest_plan()?.expect("a pass has run");
        let steps = plan.stage(Stage::Main);
        let share = |bucket: &Bucket| {
            let slots = bucket.slots_in(&plan).expect("the plan writes every bucket");
            let last = solver::last_uses(&plan, &slots).into_iter().max().expect("some step writes it");
            (last + 1 - steps.start) as f32 / steps.len() as f32
        };
        *self.1.lock() = buckets.iter().map(share).collect();
        Ok(())
    }
}

fn early_buckets() -> Outcome {
    let (solver, shares) = (new_solver(SGD, BATCH, true, Executor::Fused)?, Arc::<Mutex<Vec<f32>>>::default());
    solver.set_all_reduce(Some(Box::new(Probe(solver.net().clone(), shares.clone()))));
    (0..2).try_for_each(|_| step(&solver, 0, 1))?;
    let shares = shares.lock();
    assert!(shares.len() == 3 && shares[..2].iter().all(|&share| share < 0.8), "buckets are ready at {shares:?}");
    Ok(())
}

fn hdf5_shares() -> Outcome {
    environment::in_copy_of(&environment::data().join("conformance/formats/hdf5data_gzip_two_files"), || {
        let trained = |size: usize| {
            let net = layer(
                "in",
                "HDF5Data",
                "",
                "data",
                &format!("hdf5_data_param {{ batch_size: {} source: 'list.txt' }}", 6 / size),
            ) + &layer("sum", "InnerProduct", "data", "sum", "inner_product_param { num_output: 1 }")
                + &layer("loss", "Reduction", "sum", "loss", "reduction_param { operation: MEAN } loss_weight: 1");
            let text =
                format!("{SGD} lr_policy: 'fixed' max_iter: 9 snapshot_after_train: false net_param {{ {net} }}");
            let param = ferrocaffe_proto::text::parse(text.as_bytes(), "solver")?;
            let ranks = DataParallel::new(&param, vec![Executor::Cpu.options(); size])?;
            ranks.solve(&solver::connect_on_host(size), &mut ())?;
            nets::weights(ranks.leader().net())
        };
        agree(&trained(3)?, &trained(1)?)
    })
}

fn seeking() -> Outcome {
    let mut rng = Rng::new(6);
    let net = layer("p", "Parameter", "", "p", "parameter_param { shape { dim: 1 } } loss_weight: 1");
    for _ in 0..40 {
        let drops: Vec<usize> = (0..3).map(|_| rng.below(8)).collect();
        let (policy, start) = (nets::pick(&mut rng, &["multistep", "step", "inv"]), rng.below(8));
        let text = format!(
            "base_lr: 1 lr_policy: '{policy}' gamma: 0.5 power: 1 stepsize: 3 stepvalue: {drops:?} net_param {{ {net} }}"
        );
        let param = ferrocaffe_proto::text::parse(text.as_bytes(), "solver")?;
        let (stepped, sought) =
            (Solver::new(&param, Executor::Cpu.options())?, Solver::new(&param, Executor::Cpu.options())?);
        stepped.step(start)?;
        sought.seek(start, 0)?;
        let update = |solver: &Solver| solver.step(1).and_then(|_| solver.net().params()[0].blob.diff().to_vec());
        assert_eq!(update(&sought)?, update(&stepped)?, "at {start} of {text}");
    }
    refused(
        nets::solver("", &net, Executor::Cpu).and_then(|solver| {
            solver.set_param(ferrocaffe_proto::text::parse(b"lr_policy: 'steep'", "solver")?)?;
            solver.seek(0, 0)
        }),
        &["steep"],
    )
}

/// A rank in a process of its own, which does not outlive the test.
struct Peer(Child);

impl Peer {
    /// NCCL takes processes with different host ids for different machines, and so lets them share a card.
    fn start(rank: usize, scenario: &str, folder: &Path) -> Outcome<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.env(PEER, format!("{rank} {scenario} {}", folder.display())).env("NCCL_HOSTID", format!("rank{rank}"));
        Ok(Self(command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1").spawn()?))
    }

    fn succeeds(&mut self) -> Outcome {
        let status = eventually(|| self.0.try_wait().ok().flatten())?;
        if status.success() { Ok(()) } else { Err(format!("a rank ended with {status}").into()) }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> Outcome<T> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(120) {
        match look() {
            Some(found) => return Ok(found),
            None => thread::sleep(Duration::from_millis(20)),
        }
    }
    Err("waited for two minutes".into())
}

fn through_nccl(scenario: &str) -> Outcome<Vec<Vec<f32>>> {
    let folder = tempfile::tempdir()?;
    let mut peers = [Peer::start(0, scenario, folder.path())?, Peer::start(1, scenario, folder.path())?];
    peers.iter_mut().try_for_each(Peer::succeeds)?;
    let [first, second] = ["0", "1"].map(|rank| fs::read(folder.path().join(rank)));
    let first = first?;
    assert!(first == second?, "the ranks have drifted apart");
    Ok(serde_json::from_slice(&first)?)
}

fn lost_peer(fate: &str) -> Outcome {
    let folder = tempfile::tempdir()?;
    let _other = (fate != "absent").then(|| Peer::start(1, fate, folder.path())).transpose()?;
    Peer::start(0, fate, folder.path())?.succeeds()
}

/// Plays a rank, if this process was started as one.
pub fn as_peer() -> Option<ExitCode> {
    let role = env::var(PEER).ok()?;
    let [rank, scenario, folder] = role.splitn(3, ' ').collect::<Vec<_>>()[..] else { return Some(ExitCode::FAILURE) };
    let outcome = play(usize::from(rank == "1"), scenario, Path::new(folder));
    Some(outcome.inspect_err(|cause| eprintln!("{role}: {cause:?}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn play(rank: usize, scenario: &str, folder: &Path) -> Outcome {
    let build = || new_solver(SGD, BATCH / 2, scenario == "normalised", Executor::Gpu);
    // The kernels are compiled before anybody is kept waiting.
    let (rehearsal, solver) = (build()?, build()?);
    rehearsal.set_all_reduce(Some(solver::connect_on_host(1)(0, Barrier::new(1))?));
    train(&rehearsal, rank, 2)?;
    let [ready, id] = ["ready", "id"].map(|name| folder.join(name));
    if rank == 1 {
        fs::write(ready, "")?;
    } else {
        eventually(|| (scenario == "absent" || ready.exists()).then_some(()))?;
        ferrocaffe_proto::files::write_atomically(&id, &nccl::new_id()?)?;
    }
    let group = nccl::Group { id: eventually(|| fs::read(&id).ok()?.try_into().ok())?, size: 2, timeout: TIMEOUT };
    let join = || group.join(rank, &*solver.net().backend()?, Barrier::new(1));
    if scenario == "absent" {
        return fails_in_time(scenario, || Ok(join().map(drop)?));
    }
    solver.set_all_reduce(Some(join()?));
    let weights = train(&solver, rank, 2)?;
    match (scenario, rank) {
        ("dead" | "hung", 0) => {
            fails_in_time(scenario, || step(&solver, 0, 2))?;
            solver.set_all_reduce(None);
            assert!(nets::weights(solver.net())? == weights, "the failed step changed the weights");
            step(&solver, 0, 2)
        }
        ("dead" | "hung", _) => {
            // The other rank finishes its last good step meanwhile.
            thread::sleep(Duration::from_secs(1));
            // NCCL is for Linux alone.
            #[cfg(unix)]
            // SAFETY: neither signal has a handler.
            unsafe {
                libc::raise(if scenario == "dead" { libc::SIGKILL } else { libc::SIGSTOP });
            }
            Ok(())
        }
        _ => Ok(fs::write(folder.join(rank.to_string()), serde_json::to_vec(&weights)?)?),
    }
}

fn fails_in_time(scenario: &str, attempt: impl FnOnce() -> Outcome) -> Outcome {
    let start = Instant::now();
    let (cause, waited) = (attempt().err().ok_or("it did not fail")?, start.elapsed());
    let message = cause.message().unwrap_or_default();
    eprintln!("A peer that is {scenario} gave, after {waited:.1?}: {message}");
    assert!(waited < 2 * TIMEOUT && ["NCCL failed", "did not answer"].iter().any(|fact| message.contains(fact)));
    Ok(())
}
