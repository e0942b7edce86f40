//! Several solvers in one process, each on a thread and a device of its own, that train as one.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{NetParameter, Phase, SolverParameter};
use parking_lot::{Condvar, Mutex, RwLock};

use super::{AllReduce, HostAllReduce, Observer, Solver};
use crate::{Blob, Error, Net, NetOptions, Result, ensure, error};

/// As large as the main thread's stack, on which plans and kernels are otherwise compiled.
const STACK_BYTES: usize = 8 << 20;

/// The samples that a data layer reads: of every `stride`, the one at `offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub offset: usize,
    pub stride: usize,
}

thread_local! {
    static SHARD: Cell<Shard> = const { Cell::new(Shard::ALL) };
}

impl Shard {
    pub const ALL: Self = Self { offset: 0, stride: 1 };

    /// The shard of one rank among `count`.
    pub fn of_rank(rank: usize, count: usize) -> Result<Self> {
        ensure!(rank < count, InvalidArgument, "the solver's rank is {rank}, but must be below their count, {count}");
        Ok(Self { offset: rank, stride: count })
    }

    /// Builds a net that reads this shard if it is in the TRAIN phase, and else all samples.
    pub fn net(self, definition: &NetParameter, options: NetOptions) -> Result<Net> {
        let trains = definition.state.as_ref().is_some_and(|state| state.phase() == Phase::Train);
        if trains { self } else { Self::ALL }.applies_to(|| Net::new(definition, options))
    }

    /// The shard of the net that this thread is building.
    pub fn current() -> Self {
        SHARD.get()
    }

    /// How many samples to pass over before the next one is read.
    pub fn next_gap(&mut self) -> usize {
        std::mem::replace(&mut self.offset, self.stride - 1)
    }

    pub(super) fn applies_to<T>(self, build: impl FnOnce() -> T) -> T {
        let outer = SHARD.replace(self);
        let built = build();
        SHARD.set(outer);
        built
    }
}

/// A barrier for the solvers of one process. Any thread can abort it, for good, with a cause.
pub struct Barrier {
    size: usize,
    /// The number of arrivals so far, or why it was aborted.
    arrivals: Mutex<Result<usize>>,
    changed: Condvar,
}

impl Barrier {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, arrivals: Mutex::new(Ok(0)), changed: Condvar::new() })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Waits until all have arrived.
    pub fn wait(&self) -> Result<()> {
        let mut arrivals = self.arrivals.lock();
        let arrived = arrivals.clone()? + 1;
        *arrivals = Ok(arrived);
        self.changed.notify_all();
        while arrivals.clone()? < arrived.next_multiple_of(self.size) {
            self.changed.wait(&mut arrivals);
        }
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        self.arrivals.lock().clone().map(drop)
    }

    /// The first cause stays.
    pub fn abort(&self, cause: Error) {
        let mut arrivals = self.arrivals.lock();
        *arrivals = arrivals.clone().and(Err(cause));
        self.changed.notify_all();
    }
}

/// Aborts the barrier however its thread ends, so that nobody is left waiting after a panic.
struct AbortOnDrop<'a>(&'a Barrier);

impl Drop for AbortOnDrop<'_> {
    fn drop(&mut self) {
        self.0.abort(error!(Internal, "another rank has stopped"));
    }
}

/// Makes the all-reduce of the solver with this rank. It is called on that solver's thread, for all at once.
pub type Connect = Box<dyn Fn(usize, Arc<Barrier>) -> Result<Box<dyn AllReduce>> + Sync>;

/// Connects solvers through host memory.
pub fn connect_on_host(size: usize) -> Connect {
    let posted: Arc<Vec<RwLock<Vec<f32>>>> = Arc::new((0..size).map(|_| RwLock::default()).collect());
    Box::new(move |rank, barrier| {
        let posted = posted.clone();
        Ok(Box::new(HostAllReduce(move |values: &mut [f32]| {
            headroom::check(size_of_val(values), 1)?;
            values.clone_into(&mut posted[rank].write());
            barrier.wait()?;
            // All add in one order, so that their weights stay equal to the last bit.
            values.fill(0.0);
            for other in posted.iter() {
                values.iter_mut().zip(other.read().iter()).for_each(|(mean, value)| *mean += value / size as f32);
            }
            barrier.wait()
        })))
    })
}

/// As in Caffe, each solver reads batches of the definition's size, so together they have that many times the batch.
pub struct DataParallel(Vec<Solver>);

impl DataParallel {
    /// One solver for each of the options, of which there must be at least one.
    pub fn new(param: &SolverParameter, options: Vec<NetOptions>) -> Result<Self> {
        let stride = options.len();
        let member = |(rank, options)| Solver::sharded(&for_rank(param, rank), options, Shard { offset: rank, stride });
        options.into_iter().enumerate().map(member).collect::<Result<_>>().map(Self)
    }

    /// The one that logs, tests and writes snapshots. The others start from its state.
    pub fn leader(&self) -> &Solver {
        &self.0[0]
    }

    /// [`Solver::solve`] on all ranks. The first error of any solver ends it.
    pub fn solve(&self, connect: &Connect, observer: &mut dyn Observer) -> Result<()> {
        let leader = self.leader();
        let barrier = &Barrier::new(self.0.len());
        if self.0.len() == 1 {
            return leader.solve(observer);
        }
        self.0[1..].iter().try_for_each(|follower| follower.copy_state(leader))?;
        let run_rank = |rank: usize, work: &mut dyn FnMut() -> Result<()>| {
            let guard = AbortOnDrop(barrier);
            let outcome = connect(rank, barrier.clone()).and_then(|all_reduce| {
                self.0[rank].set_all_reduce(Some(all_reduce));
                work()
            });
            if let Err(cause) = &outcome {
                barrier.abort(cause.clone().within(format_args!("solver {rank}")));
            }
            drop(guard);
            self.0[rank].set_all_reduce(None);
            outcome
        };
        thread::scope(|scope| {
            for (rank, follower) in self.0.iter().enumerate().skip(1) {
                // It goes on until the leader's end aborts the barrier.
                let follow = move || run_rank(rank, &mut || follower.step(usize::MAX).map(drop));
                let thread = thread::Builder::new().name("ferrocaffe-solver".into()).stack_size(STACK_BYTES);
                if let Err(cause) = thread.spawn_scoped(scope, follow) {
                    barrier.abort(error!(OutOfMemory, "the thread of solver {rank} cannot start: {cause}"));
                }
            }
            run_rank(0, &mut || leader.solve(observer))
        })
    }
}

/// The definition of one rank among several. Each has a seed of its own, and all but the first only step.
pub fn for_rank(param: &SolverParameter, rank: usize) -> SolverParameter {
    let random_seed = param.random_seed.map(|seed| if seed < 0 { seed } else { seed.saturating_add(rank as i64) });
    if rank == 0 {
        param.clone()
    } else {
        SolverParameter { random_seed, snapshot_after_train: Some(false), ..silenced(param) }
    }
}

/// The definition of a solver that only steps: it loads no weights, and neither logs, tests nor writes.
pub fn silenced(param: &SolverParameter) -> SolverParameter {
    SolverParameter {
        test_net: Vec::new(),
        test_net_param: Vec::new(),
        test_state: Vec::new(),
        test_iter: Vec::new(),
        test_interval: None,
        display: None,
        snapshot: None,
        weights: Vec::new(),
        ..param.clone()
    }
}

impl Solver {
    fn copy_state(&self, source: &Self) -> Result<()> {
        let blobs = |solver: &Self| -> Vec<Blob> {
            solver.net().params().iter().map(|param| &param.blob).chain(solver.history()).cloned().collect()
        };
        blobs(self).iter().zip(blobs(source)).try_for_each(|(own, other)| own.data().set(&other.data().to_vec()?))?;
        let (mut own, other) = (self.0.state.lock(), source.0.state.lock());
        (own.iteration, own.current_step) = (other.iteration, other.current_step);
        Ok(())
    }
}
