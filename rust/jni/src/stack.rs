//! Runs the engine on a stack of its own.
//!
//! A Java thread may have as little as 256 KiB, and NVRTC and cuDNN need more. Switching stacks costs nanoseconds and
//! keeps the thread, with its device context, so every call does it. The JVM must never run on such a stack, since
//! it checks the stack pointer against the thread's bounds: calls into Java switch back.

use std::cell::Cell;
use std::ptr;

use corosensei::stack::DefaultStack;
use corosensei::{CoroutineResult, ScopedCoroutine, Yielder};
use ferrocaffe_engine::{Result, error};
use ferrocaffe_proto::headroom;
use parking_lot::Mutex;

/// Address space only: pages become real when they are first used.
const STACK_BYTES: usize = 8 << 20;

/// As many as there have been calls at one time. A thread's own could not be freed when the library is unloaded.
static SPARE_STACKS: Mutex<Vec<SpareStack>> = Mutex::new(Vec::new());

struct SpareStack(DefaultStack);

// SAFETY: a stack that nothing runs on is plain memory.
unsafe impl Send for SpareStack {}

thread_local! {
    /// The way back to the Java stack, or null while on it.
    static WAY_BACK: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

/// Sets the way back until dropped, even by a panic.
struct Switch(*const Yielder<(), ()>);

impl Switch {
    fn to(way_back: *const Yielder<(), ()>) -> Self {
        Self(WAY_BACK.replace(way_back))
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        WAY_BACK.set(self.0);
    }
}

fn new_stack() -> Result<DefaultStack> {
    let _claim = headroom::claim(STACK_BYTES, 0)?;
    DefaultStack::new(STACK_BYTES)
        .map_err(|cause| error!(OutOfMemory, "cannot map a stack of {STACK_BYTES} bytes: {cause}"))
}

pub fn free_spare_stacks() {
    SPARE_STACKS.lock().clear();
}

/// Runs `work`, which must not use JNI, on a large stack. A panic passes through.
pub fn on_engine_stack<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let spare = SPARE_STACKS.lock().pop();
    let mut stack = spare.map_or_else(new_stack, |spare| Ok(spare.0))?;
    let coroutine = ScopedCoroutine::with_stack(&mut stack, |yielder: &Yielder<(), ()>, ()| {
        let _switch = Switch::to(yielder);
        work()
    });
    let outcome = coroutine.scope(|mut coroutine| coroutine.resume(()));
    SPARE_STACKS.lock().push(SpareStack(stack));
    match outcome {
        CoroutineResult::Return(result) => result,
        CoroutineResult::Yield(()) => unreachable!("nothing suspends the engine's stack"),
    }
}

/// Runs `call` on the stack that the thread was born with, where it may use JNI.
pub fn on_thread_stack<T>(call: impl FnOnce() -> T + Send) -> T {
    let switch = Switch::to(ptr::null());
    // SAFETY: the pointer is non-null only while this thread runs inside the coroutine that lent the yielder.
    match unsafe { switch.0.as_ref() } {
        Some(yielder) => yielder.on_parent_stack(call),
        None => call(),
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    fn stack_position() -> usize {
        let marker = 0u8;
        black_box(&raw const marker) as usize
    }

    fn use_kibibytes(count: usize) -> usize {
        let mut frame = [1u8; 1024];
        black_box(&mut frame);
        if count == 0 { 0 } else { use_kibibytes(count - 1) + usize::from(black_box(&frame)[0]) }
    }

    #[test]
    fn deep_work_runs_on_a_small_thread() {
        let thread = std::thread::Builder::new().stack_size(64 << 10);
        let depth = thread.spawn(|| on_engine_stack(|| Ok(use_kibibytes(2048)))).unwrap().join().unwrap();
        assert_eq!(depth, Ok(2048));
    }

    #[test]
    fn callbacks_return_to_the_thread_stack_and_may_call_in_again() {
        let home = stack_position();
        let nested = || on_engine_stack(|| Ok((stack_position(), on_thread_stack(stack_position))));
        let (away, back) = on_engine_stack(|| on_thread_stack(nested)).unwrap();
        assert!(away.abs_diff(home) > 1 << 20);
        assert!(back < home && home - back < 64 << 10);
    }

    #[test]
    fn a_panic_passes_through_and_leaves_the_thread_usable() {
        assert!(std::panic::catch_unwind(|| on_engine_stack::<()>(|| panic!("expected"))).is_err());
        assert!(WAY_BACK.get().is_null());
        assert_eq!(on_engine_stack(|| Ok(7)), Ok(7));
    }
}
