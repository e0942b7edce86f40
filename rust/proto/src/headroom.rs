//! Keeps work within the process's limits on memory (`ulimit -v` and `ulimit -d`).
//!
//! Rust aborts when an ordinary allocation fails, and so does a JVM. So one large vector is allocated fallibly, with
//! [`try_with_capacity`], and work that allocates piecemeal or inside a library first [`claim`]s the most that it may
//! need. Both leave a margin for the rest of the process.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use prost::Message;

use crate::platform::spare_bytes;
use crate::schema::{LayerParameter, NetParameter};
use crate::{Error, Result};

/// Small requests may use some of what large ones must leave, so that small work goes on after a refusal.
const LEAST_MARGIN: usize = 4 << 20;
const MOST_MARGIN: usize = 16 << 20;
/// Requests add up to this many bytes before the system is asked again.
const CHECK_INTERVAL: usize = 1 << 20;

/// glibc needs this much to add a heap for a thread. With less it maps a page for every allocation, however small.
const NEW_HEAP: usize = 128 << 20;
const PAGE: usize = 4096;

static CLAIMED: AtomicUsize = AtomicUsize::new(0);
static UNCHECKED: AtomicUsize = AtomicUsize::new(0);

/// Room that other requests leave alone until this is dropped.
#[must_use]
pub struct Claim(usize);

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Relaxed);
    }
}

/// Claims room for work that holds at most so many bytes, in so many allocations, at a time.
pub fn claim(bytes: usize, allocations: usize) -> Result<Claim> {
    let needed = bytes.saturating_add(allocations.saturating_mul(PAGE).min(NEW_HEAP));
    // No sum of claims can overflow then.
    if needed as u64 > 1 << 48 {
        return Err(shortage(needed));
    }
    let others = CLAIMED.fetch_add(needed, Relaxed);
    let claim = Claim(needed);
    if UNCHECKED.fetch_add(needed, Relaxed).saturating_add(needed) >= CHECK_INTERVAL {
        let margin = needed.clamp(LEAST_MARGIN, MOST_MARGIN);
        if let Some(spare) = spare_bytes().map(|spare| spare.saturating_sub(others + margin))
            && spare < needed
        {
            let cause = format!("the process's limit on memory leaves {spare}");
            return Err(Error::OutOfMemory(format!("{}, but {cause}", shortage(needed))));
        }
        UNCHECKED.store(0, Relaxed);
    }
    Ok(claim)
}

/// A [`claim`] that ends at once: for a step of a loop that goes on allocating.
pub fn check(bytes: usize, allocations: usize) -> Result<()> {
    claim(bytes, allocations).map(drop)
}

/// Claims room for a new thread's stack and thread-local values.
pub fn claim_for_thread(stack_bytes: usize) -> Result<Claim> {
    claim(stack_bytes, 64)
}

/// Claims room for so many copies of some layers' definitions, or for as much that is made from them.
/// The values of their blobs count once.
pub fn claim_for_layers<'a>(layers: impl IntoIterator<Item = &'a LayerParameter>, copies: usize) -> Result<Claim> {
    // A name or a small message takes this many times its size in a file, at most.
    const GROWTH: usize = 24;
    let (mut bytes, mut allocations) = (0, 0);
    for layer in layers {
        let values: usize = layer.blobs.iter().map(Message::encoded_len).sum();
        bytes += values + copies * (size_of::<LayerParameter>() + GROWTH * (layer.encoded_len() - values));
        allocations += copies * (6 + 3 * (layer.bottom.len() + layer.top.len() + layer.param.len()));
    }
    claim(bytes, allocations)
}

/// [`claim_for_layers`] for a definition that may have to be upgraded.
pub fn claim_for_net(net: &NetParameter, copies: usize) -> Result<[Claim; 2]> {
    let old_values: usize = net.layers.iter().map(Message::encoded_len).sum();
    let old = copies * (2 * net.layers.len() + net.input.len() / 8);
    Ok([claim_for_layers(&net.layer, copies)?, claim(old_values + old * size_of::<LayerParameter>(), 12 * old)?])
}

/// The error for an allocation that the system refused.
pub fn shortage(bytes: usize) -> Error {
    Error::OutOfMemory(format!("out of host memory: {bytes} more bytes are needed"))
}

/// An empty vector with room for `count` items, or an error in place of the allocator's abort.
pub fn try_with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    try_reserve(&mut items, count)?;
    Ok(items)
}

/// [`Vec::reserve`], or an error in place of the allocator's abort.
pub fn try_reserve<T>(items: &mut Vec<T>, additional: usize) -> Result<()> {
    if additional <= items.capacity() - items.len() {
        return Ok(());
    }
    let capacity = items.len().saturating_add(additional).max(items.capacity().saturating_mul(2));
    let bytes = capacity.saturating_mul(size_of::<T>());
    let _claim = claim(bytes, 1)?;
    items.try_reserve_exact(capacity - items.len()).map_err(|_| shortage(bytes))
}

/// [`slice::to_vec`], or an error in place of the allocator's abort.
pub fn try_copy<T: Copy>(items: &[T]) -> Result<Vec<T>> {
    let mut copy = try_with_capacity(items.len())?;
    copy.extend_from_slice(items);
    Ok(copy)
}
