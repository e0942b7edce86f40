//! The thread pool.
//!
//! The caller always works on its own job, and waits only for workers that have joined it. So a worker that is asleep
//! or has lost its core delays nobody, and a caller that finds the pool busy with another net just works alone.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, PoisonError};
use std::time::{Duration, Instant};

use ferrocaffe_engine::fork;
use ferrocaffe_engine::memory::headroom;
use parking_lot::Mutex;

use crate::float_mode::{Denormals, FloatMode};

/// A waiting thread spins until the first, yields until the second, and then sleeps.
const SPIN: Duration = Duration::from_micros(30);
const LINGER: Duration = Duration::from_micros(400);

/// The fewest elements that are worth handing to another thread to copy.
const LEAST_COPY: usize = 16 << 10;

const STACK_BYTES: usize = 2 << 20;

// The bits of `Shared::state`: how many workers have joined the job, whether more may join, and the job's epoch.
const OPEN: u64 = 1 << 16;
const JOINED: u64 = OPEN - 1;
const EPOCH: u64 = OPEN << 1;

/// The `index`th of `parts` nearly equal parts of `0..count`.
#[inline]
pub fn share(count: usize, parts: usize, index: usize) -> Range<usize> {
    count * index / parts..count * (index + 1) / parts
}

/// Called with a task's index and a worker index, below [`Pool::threads`], that no other running task of the job has.
type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

struct Job<'a> {
    work: Work<'a>,
    tasks: usize,
    workers: usize,
    /// The caller's, which the workers adopt.
    denormals: Denormals,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

#[derive(Default)]
struct Shared {
    state: CachePadded<AtomicU64>,
    job: AtomicPtr<Job<'static>>,
    /// For each worker, the next task of its share.
    cursors: Vec<CachePadded<AtomicUsize>>,
    sleepers: AtomicUsize,
    /// Not parking_lot's, whose global table would list the sleepers even in a child of `fork`, where they are gone.
    sleep_lock: std::sync::Mutex<()>,
    wakeup: Condvar,
    stopping: AtomicBool,
}

pub struct Pool {
    threads: usize,
    /// Locked during a job.
    crew: Mutex<Option<Crew>>,
}

/// The threads that help the caller.
struct Crew {
    shared: Arc<Shared>,
    /// The [`fork::generation`] in which they run.
    generation: usize,
}

impl Pool {
    /// A pool in which so many threads, the caller included, work on one job. They start with the first large job.
    pub fn new(threads: usize) -> Self {
        Self { threads, crew: Mutex::new(None) }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Runs every task once. A task's panic continues on the calling thread, after all others have ended.
    pub fn run(&self, tasks: usize, work: Work<'_>) {
        let workers = self.threads().min(tasks);
        let Some(mut crew) = (workers > 1).then(|| self.crew.try_lock()).flatten() else {
            return (0..tasks).for_each(|task| work(task, 0));
        };
        crew.take_if(|crew| crew.generation != fork::generation());
        let shared = &*crew.get_or_insert_with(|| Crew::start(self.threads)).shared;
        let job = Job { work, tasks, workers, denormals: Denormals::current(), panic: Mutex::new(None) };
        for worker in 0..workers {
            shared.cursors[worker].0.store(share(tasks, workers, worker).start, Relaxed);
        }
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.state.0.fetch_add(EPOCH + OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            shared.wake();
        }
        shared.work_on(&job, 0);
        shared.state.0.fetch_and(!OPEN, SeqCst);
        while !wait_briefly(|| shared.state.0.load(Acquire) & JOINED == 0) {}
        if let Some(payload) = job.panic.into_inner() {
            panic::resume_unwind(payload);
        }
    }

    /// It starts no thread, since a failure to do so is logged.
    pub fn copy(&self, to: &mut [f32], from: &[f32]) {
        assert_eq!(to.len(), from.len());
        let is_started = |crew: &Crew| crew.generation == fork::generation();
        let has_crew = self.crew.try_lock().is_some_and(|crew| crew.as_ref().is_some_and(is_started));
        let tasks = if has_crew { (from.len() / LEAST_COPY).clamp(1, 2 * self.threads) } else { 1 };
        let size = from.len().div_ceil(tasks).max(1);
        let pieces = Vec::from_iter(to.chunks_mut(size).map(Mutex::new).zip(from.chunks(size)));
        self.run(pieces.len(), &|task, _| pieces[task].0.lock().copy_from_slice(pieces[task].1));
    }
}

impl Crew {
    fn start(threads: usize) -> Self {
        let cursors = (0..threads).map(|_| CachePadded::default()).collect();
        let shared = Arc::new(Shared { cursors, ..Shared::default() });
        for worker in 1..threads {
            let shared = shared.clone();
            let builder = std::thread::Builder::new().name(format!("ferrocaffe-{worker}")).stack_size(STACK_BYTES);
            let room = headroom::claim_for_thread(STACK_BYTES).map_err(std::io::Error::other);
            if let Err(cause) = room.and_then(|_room| builder.spawn(move || shared.worker_loop(worker))) {
                log::warn!("only {worker} of {threads} CPU threads could be started: {cause}");
                break;
            }
        }
        Self { shared, generation: fork::generation() }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            self.shared.stopping.store(true, SeqCst);
            self.shared.wake();
        }
    }
}

impl Shared {
    fn wake(&self) {
        let _sleep_lock = self.sleep_lock.lock();
        self.wakeup.notify_all();
    }

    fn worker_loop(&self, worker: usize) {
        let mut epoch = 0;
        while !self.stopping.load(SeqCst) {
            let has_news = || self.state.0.load(SeqCst) / EPOCH != epoch || self.stopping.load(SeqCst);
            if !wait_briefly(has_news) {
                let sleep_lock = self.sleep_lock.lock().unwrap_or_else(PoisonError::into_inner);
                self.sleepers.fetch_add(1, SeqCst);
                let _sleep_lock = self.wakeup.wait_while(sleep_lock, |()| !has_news());
                self.sleepers.fetch_sub(1, SeqCst);
            }
            let joined = self.state.0.fetch_update(SeqCst, SeqCst, |state| (state & OPEN != 0).then_some(state + 1));
            epoch = joined.unwrap_or_else(|state| state) / EPOCH;
            if joined.is_ok() {
                // SAFETY: the job was stored before `OPEN` was set, and `run` keeps it until `JOINED` is 0.
                let job = unsafe { &*self.job.load(Relaxed) };
                if worker < job.workers {
                    let _mode = FloatMode::new(job.denormals);
                    self.work_on(job, worker);
                }
                self.state.0.fetch_sub(1, Release);
            }
        }
    }

    /// Runs the worker's own share first, which its cache holds from the step before, and then steals from the others.
    fn work_on(&self, job: &Job<'_>, worker: usize) {
        let drain = || {
            for owner in (worker..job.workers).chain(0..worker) {
                let (cursor, end) = (&self.cursors[owner].0, share(job.tasks, job.workers, owner).end);
                while let Ok(task) = cursor.fetch_update(Relaxed, Relaxed, |task| (task < end).then_some(task + 1)) {
                    (job.work)(task, worker);
                }
            }
        };
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(drain)) {
            job.panic.lock().get_or_insert(payload);
        }
    }
}

/// Whether the condition came true within [`LINGER`].
fn wait_briefly(condition: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > LINGER => return false,
            waited if waited > SPIN => std::thread::yield_now(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_each_task_runs_once(pool: &Pool, tasks: usize) {
        let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        let workers: Vec<Mutex<()>> = (0..pool.threads()).map(|_| Mutex::new(())).collect();
        pool.run(tasks, &|task, worker| {
            let _worker = workers[worker].try_lock().expect("a worker index was given out twice");
            runs[task].fetch_add(1, Relaxed);
        });
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
    }

    #[test]
    fn a_copy_is_whole_with_and_without_the_workers() {
        let pool = Pool::new(3);
        for count in [5 * LEAST_COPY, 0, 1, 2 * LEAST_COPY + 1, 20 * LEAST_COPY - 1] {
            let (from, mut to) = (Vec::from_iter((0..count).map(|index| index as f32)), vec![-1.0; count]);
            pool.copy(&mut to, &from);
            assert!(to == from);
            assert_eq!(pool.crew.lock().is_some(), count != 5 * LEAST_COPY);
            assert_each_task_runs_once(&pool, 3);
        }
    }

    #[test]
    fn several_callers_share_one_pool() {
        let pool = Pool::new(4);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..500).for_each(|round| assert_each_task_runs_once(&pool, round % 37)));
            }
        });
    }

    #[test]
    fn a_panic_on_a_worker_reaches_the_caller_and_the_pool_goes_on() {
        let pool = Pool::new(2);
        let both_are_in = std::sync::Barrier::new(2);
        let work = |_, worker| {
            both_are_in.wait();
            assert!(worker == 0, "on a worker");
        };
        let payload = panic::catch_unwind(AssertUnwindSafe(|| pool.run(2, &work))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&"on a worker"));
        assert_each_task_runs_once(&pool, 20);
    }

    #[test]
    fn idle_workers_sleep_and_wake_for_the_next_job() {
        let pool = Pool::new(3);
        let all_are_in = std::sync::Barrier::new(3);
        for _ in 0..2 {
            pool.run(3, &|_, _| _ = all_are_in.wait());
            let start = Instant::now();
            while pool.crew.lock().as_ref().unwrap().shared.sleepers.load(SeqCst) < 2 {
                assert!(start.elapsed() < Duration::from_secs(30), "the workers stay awake");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
