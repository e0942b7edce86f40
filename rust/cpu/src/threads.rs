//! The thread pool.
//!
//! The caller always works on its own job, and waits only for workers that have joined it. So a worker that is asleep
//! or has lost its core delays nobody, and a caller that finds the pool taken by another net just works alone.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ferrocaffe_engine::memory::headroom;
use parking_lot::{Condvar, Mutex};

use crate::float_mode::{Denormals, FloatMode};

/// How long a waiting thread keeps its core to itself, and how long it then offers it to others before it sleeps.
const SPIN: Duration = Duration::from_micros(30);
const LINGER: Duration = Duration::from_micros(400);

const STACK_BYTES: usize = 2 << 20;

// The door to the current job: the number of workers inside, whether more may enter, and the job's serial number.
const OPEN: u64 = 1 << 16;
const INSIDE: u64 = OPEN - 1;
const SERIAL: u64 = OPEN << 1;

/// The `index`th of `parts` nearly equal parts of `0..count`.
#[inline]
pub fn share(count: usize, parts: usize, index: usize) -> Range<usize> {
    count * index / parts..count * (index + 1) / parts
}

/// Called with a task's index and a seat, below [`Pool::threads`], that no other running task of the job has.
type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

struct Job<'a> {
    work: Work<'a>,
    tasks: usize,
    seats: usize,
    /// The caller's, which the workers adopt.
    denormals: Denormals,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

#[derive(Default)]
struct Shared {
    door: OwnCacheLine<AtomicU64>,
    job: AtomicPtr<Job<'static>>,
    /// For each seat, the next task of its share.
    cursors: Vec<OwnCacheLine<AtomicUsize>>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
    stopping: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    started: Once,
    taken: Mutex<()>,
}

impl Pool {
    /// A pool in which so many threads, the caller included, work on one job. They start with the first large job.
    pub fn new(threads: usize) -> Self {
        let shared = Shared { cursors: (0..threads).map(|_| OwnCacheLine::default()).collect(), ..Shared::default() };
        Self { shared: Arc::new(shared), started: Once::new(), taken: Mutex::new(()) }
    }

    pub fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Runs every task once. A task's panic continues on the calling thread, after all others have ended.
    pub fn run(&self, tasks: usize, work: Work<'_>) {
        let seats = self.threads().min(tasks);
        let Some(_taken) = (seats > 1).then(|| self.taken.try_lock()).flatten() else {
            return (0..tasks).for_each(|task| work(task, 0));
        };
        self.started.call_once(|| self.start());
        let shared = &*self.shared;
        let job = Job { work, tasks, seats, denormals: Denormals::current(), panic: Mutex::new(None) };
        for seat in 0..seats {
            shared.cursors[seat].0.store(share(tasks, seats, seat).start, Relaxed);
        }
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.door.0.fetch_add(SERIAL + OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            shared.wake();
        }
        shared.work_on(&job, 0);
        shared.door.0.fetch_and(!OPEN, SeqCst);
        while !wait_briefly(|| shared.door.0.load(Acquire) & INSIDE == 0) {}
        if let Some(payload) = job.panic.into_inner() {
            panic::resume_unwind(payload);
        }
    }

    fn start(&self) {
        for seat in 1..self.threads() {
            let shared = self.shared.clone();
            let builder = std::thread::Builder::new().name(format!("ferrocaffe-{seat}")).stack_size(STACK_BYTES);
            let room = headroom::claim_for_thread(STACK_BYTES).map_err(std::io::Error::other);
            if let Err(cause) = room.and_then(|_room| builder.spawn(move || shared.serve(seat))) {
                return log::warn!("only {seat} of {} CPU threads could be started: {cause}", self.threads());
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.wake();
    }
}

impl Shared {
    fn wake(&self) {
        let _bed = self.bed.lock();
        self.alarm.notify_all();
    }

    fn serve(&self, seat: usize) {
        let mut served = 0;
        while !self.stopping.load(SeqCst) {
            let is_called = || self.door.0.load(SeqCst) / SERIAL != served || self.stopping.load(SeqCst);
            if !wait_briefly(is_called) {
                let mut bed = self.bed.lock();
                self.sleepers.fetch_add(1, SeqCst);
                self.alarm.wait_while(&mut bed, |()| !is_called());
                self.sleepers.fetch_sub(1, SeqCst);
            }
            let entry = self.door.0.fetch_update(SeqCst, SeqCst, |door| (door & OPEN != 0).then_some(door + 1));
            served = entry.unwrap_or_else(|door| door) / SERIAL;
            if entry.is_ok() {
                // SAFETY: the job was stored before the door opened, and `run` keeps it until nobody is inside.
                let job = unsafe { &*self.job.load(Relaxed) };
                if seat < job.seats {
                    let _mode = FloatMode::new(job.denormals);
                    self.work_on(job, seat);
                }
                self.door.0.fetch_sub(1, Release);
            }
        }
    }

    /// Takes the seat's own share first, which is what its cache holds from the step before, and then helps the others.
    fn work_on(&self, job: &Job<'_>, seat: usize) {
        let drain = || {
            for owner in (seat..job.seats).chain(0..seat) {
                let (cursor, end) = (&self.cursors[owner].0, share(job.tasks, job.seats, owner).end);
                while let Ok(task) = cursor.fetch_update(Relaxed, Relaxed, |task| (task < end).then_some(task + 1)) {
                    (job.work)(task, seat);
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
        let seats: Vec<Mutex<()>> = (0..pool.threads()).map(|_| Mutex::new(())).collect();
        pool.run(tasks, &|task, seat| {
            let _seat = seats[seat].try_lock().expect("a seat was given out twice");
            runs[task].fetch_add(1, Relaxed);
        });
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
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
        let work = |_, seat| {
            both_are_in.wait();
            assert!(seat == 0, "on a worker");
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
            while pool.shared.sleepers.load(SeqCst) < 2 {
                assert!(start.elapsed() < Duration::from_secs(30), "the workers stay awake");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
