//! Keeps calls that can stall the driver apart from NCCL's kernels.
//!
//! To allocate, pin or free memory, or to load a module, the driver may wait for the kernels of every card, and hold up
//! other threads' launches meanwhile. If one of those kernels waits for such a launch, the process hangs.

use parking_lot::{Condvar, Mutex};

static GATE: Gate = Gate::new();

/// Waits until no exchange is under way, and keeps the next from starting. A thread may hold several.
pub(crate) fn pass() -> Pass<'static> {
    GATE.pass()
}

/// Waits for the passes that are out, and makes new ones wait. Until it is dropped, neither this thread nor any that it
/// waits for may need one.
pub(crate) fn close() -> Closure<'static> {
    GATE.close()
}

struct Gate {
    counts: Mutex<Counts>,
    changed: Condvar,
}

struct Counts {
    /// Those that are waited for count too, so that they are given out between two exchanges.
    passes: usize,
    closures: usize,
}

#[must_use]
pub(crate) struct Pass<'a>(&'a Gate);

#[must_use]
pub(crate) struct Closure<'a>(&'a Gate);

impl Gate {
    const fn new() -> Self {
        Self { counts: Mutex::new(Counts { passes: 0, closures: 0 }), changed: Condvar::new() }
    }

    fn pass(&self) -> Pass<'_> {
        let mut counts = self.counts.lock();
        counts.passes += 1;
        self.changed.wait_while(&mut counts, |counts| counts.closures > 0);
        Pass(self)
    }

    fn close(&self) -> Closure<'_> {
        let mut counts = self.counts.lock();
        // A rank that has closed it already is waiting for this one, and no pass is in use then.
        self.changed.wait_while(&mut counts, |counts| counts.passes > 0 && counts.closures == 0);
        counts.closures += 1;
        self.changed.notify_all();
        Closure(self)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.counts.lock().passes -= 1;
        self.0.changed.notify_all();
    }
}

impl Drop for Closure<'_> {
    fn drop(&mut self) {
        self.0.counts.lock().closures -= 1;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::thread;

    use super::Gate;

    #[test]
    fn exchanges_and_nested_passes_take_turns() {
        const RANKS: usize = 3;
        const ROUNDS: usize = 300;
        let (gate, meeting) = (Gate::new(), Barrier::new(RANKS));
        let [exchanging, overlaps] = [0; 2].map(AtomicUsize::new);
        let allocate = || {
            let _outer = gate.pass();
            thread::yield_now();
            let _inner = gate.pass();
            overlaps.fetch_add(exchanging.load(SeqCst), SeqCst);
        };
        let step = || {
            allocate();
            meeting.wait();
            let _closure = gate.close();
            exchanging.fetch_add(1, SeqCst);
            // As the kernels do, each waits for all the others.
            meeting.wait();
            exchanging.fetch_sub(1, SeqCst);
        };
        thread::scope(|scope| {
            for _ in 0..RANKS {
                scope.spawn(|| (0..ROUNDS).for_each(|_| step()));
                scope.spawn(|| (0..ROUNDS).for_each(|_| allocate()));
            }
        });
        assert_eq!(overlaps.into_inner(), 0);
    }
}
