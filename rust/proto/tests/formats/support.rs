//! What the tests of file formats share: sample files, a seeded mutator, and a watch on allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fmt::Display;
use std::path::{Path, PathBuf};

pub fn sample(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data").join(relative)
}

pub fn corpus(relative: &str) -> PathBuf {
    sample("conformance/formats").join(relative)
}

/// Asserts that `result` is an error whose message names every one of `facts`.
#[track_caller]
pub fn assert_error<T>(result: Result<T, impl Display>, facts: &[&str]) {
    let Err(error) = result else { panic!("no error, but one naming {facts:?} was expected") };
    let message = error.to_string();
    assert!(facts.iter().all(|fact| message.contains(fact)), "{message:?} does not name all of {facts:?}");
}

/// [`assert_error`] for input beyond a limit: refused within a second, with no allocation of 64 MiB or more.
#[track_caller]
pub fn assert_refused<T, E: Display>(attempt: impl Fn() -> Result<T, E>, facts: &[&str]) {
    let ((result, largest), seconds) = with_processor_time(|| with_largest_allocation(attempt));
    assert_error(result, facts);
    assert!(largest < 64 << 20, "allocated {largest} bytes at once");
    assert!(seconds < 1.0, "the refusal took {seconds} s");
}

/// The result of `work`, and the seconds that it kept this thread busy. Other tests share the machine, so the time on
/// the clock says little.
pub fn with_processor_time<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = cpu_time::ThreadTime::now();
    (work(), start.elapsed().as_secs_f64())
}

/// SplitMix64.
pub struct Dice(pub u64);

impl Dice {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.bits() as u8).collect()
    }

    fn mutate(&mut self, bytes: &mut Vec<u8>) {
        const SPLICES: &[&[u8]] =
            &[b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"{", b"}", b"\"", b"\\", b"["];
        if bytes.is_empty() {
            return;
        }
        // Formats with pages are mostly zeros, in which a change does nothing.
        let at = (0..8).map(|_| self.below(bytes.len())).find(|&at| bytes[at] != 0).unwrap_or(0);
        let at = (at + self.below(2) * self.below(8)).min(bytes.len() - 1);
        let end = bytes.len().min(at + 1 + self.below(16));
        match self.below(10) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..end)),
            2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            3 | 4 => bytes[at..].iter_mut().zip(SPLICES[self.below(SPLICES.len())]).for_each(|(old, new)| *old = *new),
            5 | 6 => bytes[at] ^= 1 << self.below(8),
            _ => bytes[at] = self.bits() as u8,
        }
    }
}

/// Gives `rounds` seeded mutations of `original` to `accepts`, which must not panic, allocate 256 MiB or take long.
/// `FERROCAFFE_FUZZ_FACTOR` multiplies the rounds.
pub fn fuzz(original: &[u8], rounds: u64, mut accepts: impl FnMut(&[u8]) -> bool) {
    let factor = std::env::var("FERROCAFFE_FUZZ_FACTOR").map_or(1, |factor| factor.parse().unwrap());
    assert!(accepts(original), "the unchanged input is refused");
    let mut refusals = 0;
    for seed in 0..rounds * factor {
        let (mut dice, mut bytes) = (Dice(seed), original.to_vec());
        (0..=dice.below(3)).for_each(|_| dice.mutate(&mut bytes));
        let ((accepted, largest), seconds) = with_processor_time(|| with_largest_allocation(|| accepts(&bytes)));
        assert!(largest < 256 << 20, "seed {seed} allocated {largest} bytes at once");
        assert!(seconds < 2.0, "seed {seed} took {seconds} s");
        refusals += usize::from(!accepted);
    }
    assert!(refusals > 0, "no mutation was refused");
}

thread_local! {
    static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) };
}

pub fn with_largest_allocation<T>(work: impl FnOnce() -> T) -> (T, usize) {
    LARGEST_ALLOCATION.set(0);
    (work(), LARGEST_ALLOCATION.get())
}

struct WatchedAllocator;

#[global_allocator]
static ALLOCATOR: WatchedAllocator = WatchedAllocator;

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for WatchedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got the pointer from the system's allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}
