//! Gives each virtual thread a mode, a device and a random state of its own.
//!
//! The engine keeps them for each of the system's threads, among which a virtual thread moves between calls. So its
//! state lives in Java, and is lent to the carrier for a call. Java is asked only after a call that changed the state,
//! until a virtual thread has made one.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

use ferrocaffe_engine::context::{self, Mode, ThreadState};
use jni::Env;
use jni::errors::Result;
use jni::objects::JLongArray;

use crate::engine_class;

/// Zeros stand for a thread that has chosen nothing. `VirtualThreads.WORDS` is the length.
type Words = [i64; 5];

static ANY_HAS_STATE: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// A virtual thread cannot leave its carrier in a callback, so calls from there find its state in place.
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

fn encode(ThreadState { mode, ordinal, seed, forks }: ThreadState) -> Words {
    let mode = mode.map_or(0, |mode| if mode == Mode::Cpu { 1 } else { 2 });
    let ordinal = ordinal.map_or(0, |ordinal| ordinal as i64 + 1);
    [mode, ordinal, seed.is_some().into(), seed.unwrap_or(0).cast_signed(), forks.cast_signed()]
}

fn decode([mode, ordinal, has_seed, seed, forks]: Words) -> ThreadState {
    ThreadState {
        mode: (mode > 0).then_some(if mode == 1 { Mode::Cpu } else { Mode::Gpu }),
        ordinal: (ordinal as usize).checked_sub(1),
        seed: (has_seed > 0).then_some(seed.cast_unsigned()),
        forks: forks.cast_unsigned(),
    }
}

/// Where Java keeps the calling thread's state, if that is a virtual one.
fn home<'local>(env: &mut Env<'local>) -> Result<Option<JLongArray<'local>>> {
    let array = engine_class::virtual_thread_state(env)?;
    // SAFETY: the method returns a long[], and this takes over its local reference.
    Ok((!array.is_null()).then(|| unsafe { JLongArray::from_raw(env, array.into_raw()) }))
}

/// Runs `work` with the state of the calling Java thread, and keeps its changes for that thread.
pub fn with_own_state<T>(env: &mut Env, work: impl FnOnce() -> T) -> Result<T> {
    if IS_IN_CALL.get() {
        return Ok(work());
    }
    let carriers = context::thread_state();
    let asks_first = ANY_HAS_STATE.load(Ordering::Relaxed);
    let known_home = if asks_first { home(env)? } else { None };
    if let Some(array) = &known_home {
        let mut words = Words::default();
        array.get_region(env, 0, &mut words)?;
        context::set_thread_state(decode(words));
    }

    let before = context::thread_state();
    IS_IN_CALL.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_IN_CALL.set(false);
    let after = context::thread_state();

    context::set_thread_state(carriers);
    if after != before {
        match if asks_first { known_home } else { home(env)? } {
            Some(array) => {
                ANY_HAS_STATE.store(true, Ordering::Relaxed);
                array.set_region(env, 0, &encode(after))?;
            }
            None => context::set_thread_state(after),
        }
    }
    Ok(outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_state_comes_back_from_java() {
        let unchosen = ThreadState { mode: None, ordinal: None, seed: None, forks: 0 };
        assert_eq!(encode(unchosen), Words::default());
        for state in [
            unchosen,
            ThreadState { mode: Some(Mode::Cpu), ordinal: Some(0), seed: Some(0), forks: 1 },
            ThreadState { mode: Some(Mode::Gpu), ordinal: Some(7), seed: Some(u64::MAX), forks: 1 << 40 },
        ] {
            assert_eq!(decode(encode(state)), state);
        }
    }
}
