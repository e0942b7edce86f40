//! What images may take: pixels in one, and bytes in all that are being worked on at a time.
//!
//! Only its decoder learns how large an image is, so both apply where decoders allocate, to the thread's present image.

use std::cell::Cell;
use std::path::Path;

use ferrocaffe_engine::settings;
use ferrocaffe_proto::files;
use ferrocaffe_proto::limits::MAX_PIXELS;
use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// For all of the process's images but the one that came first, which never waits.
const BUDGET_BYTES: usize = 512 << 20;
/// Smaller buffers are not counted, so small photos share no lock.
const LEAST_COUNTED_BYTES: usize = 2 << 20;

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger { accounts: Vec::new(), opened: 0 });
static RELEASED: Condvar = Condvar::new();

thread_local! {
    static CHOSEN_MAX_PIXELS: Cell<Option<usize>> = const { Cell::new(None) };
    static WORK: Cell<Work> = const { Cell::new(Work::None) };
}

struct Ledger {
    /// The oldest first.
    accounts: Vec<Account>,
    opened: u64,
}

struct Account {
    id: u64,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    None,
    Small,
    Counted { account: u64 },
}

/// Runs when it is dropped, even by a panic.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

pub(super) fn max_pixels() -> usize {
    CHOSEN_MAX_PIXELS.get().unwrap_or(MAX_PIXELS)
}

/// Holds the images that `work` makes to this limit.
pub(crate) fn with_max_pixels<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    let outer = CHOSEN_MAX_PIXELS.replace(Some(limit));
    let _restore = Finally(|| CHOSEN_MAX_PIXELS.set(outer));
    work()
}

/// The limit is the caller's, or else the setting.
pub(super) fn with_chosen_max_pixels<T>(work: impl FnOnce() -> T) -> Result<T> {
    let limit = CHOSEN_MAX_PIXELS.get().map_or_else(settings::max_pixels, Ok);
    Ok(with_max_pixels(limit.map_err(|cause| Error::Format(cause.to_string()))?, work))
}

/// Counts the large buffers of `work` against the budget until it ends. It waits for room before it allocates one.
pub(crate) fn within_budget<T>(work: impl FnOnce() -> T) -> T {
    if WORK.get() != Work::None {
        return work();
    }
    WORK.set(Work::Small);
    let _close = Finally(|| {
        if let Work::Counted { account } = WORK.replace(Work::None) {
            LEDGER.lock().accounts.retain(|other| other.id != account);
            RELEASED.notify_all();
        }
    });
    work()
}

/// Waits until the present work may allocate so many more bytes.
pub(super) fn take(bytes: usize) {
    if bytes < LEAST_COUNTED_BYTES || WORK.get() == Work::None {
        return;
    }
    let mut ledger = LEDGER.lock();
    let id = match WORK.get() {
        Work::Counted { account } => account,
        _ => {
            ledger.opened += 1;
            let id = ledger.opened;
            ledger.accounts.push(Account { id, bytes: 0 });
            id
        }
    };
    WORK.set(Work::Counted { account: id });
    RELEASED.wait_while(&mut ledger, |Ledger { accounts, .. }| {
        let needed = accounts[1..].iter().fold(bytes, |sum, account| sum.saturating_add(account.bytes));
        accounts[0].id != id && needed > BUDGET_BYTES
    });
    if let Some(account) = ledger.accounts.iter_mut().find(|account| account.id == id) {
        account.bytes = account.bytes.saturating_add(bytes);
    }
}

/// Reads an image file, which counts as its pixels do.
pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    take(path.metadata().map_or(0, |metadata| metadata.len() as usize));
    files::read_bytes(path)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn work_that_grows_stays_within_the_budget_and_all_of_it_ends() {
        const STEP: usize = BUDGET_BYTES / 4;
        let steps_held = AtomicUsize::new(0);
        let grow = || {
            for _ in 0..3 {
                take(STEP);
                assert!(steps_held.fetch_add(1, SeqCst) < 4 + 3, "the budget, and the oldest work");
                std::thread::yield_now();
            }
            steps_held.fetch_sub(3, SeqCst);
        };
        std::thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(|| (0..10).for_each(|_| within_budget(grow)));
            }
            scope.spawn(|| within_budget(|| take(2 * BUDGET_BYTES)));
        });
        assert!(LEDGER.lock().accounts.is_empty());
    }
}
