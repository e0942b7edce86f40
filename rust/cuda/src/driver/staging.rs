//! Uploads pageable memory through pinned pieces. One core copies far less than the bus carries, so several do, and
//! each fills one piece while its other is on the way.

use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrocaffe_engine::{Address, Result, settings};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::{Context, Event, Stream, gated};

/// Two of them stay in a core's cache.
const PIECE_BYTES: usize = 512 << 10;
/// So many fill the bus.
const MOST_THREADS: usize = 8;
const MAX_IDLE: usize = 2 * MOST_THREADS;

/// Page-locked host memory.
pub(crate) struct PinnedBytes {
    context: Context,
    start: *mut u8,
    length: usize,
}

// SAFETY: it owns its memory.
unsafe impl Send for PinnedBytes {}

impl PinnedBytes {
    /// The context must be bound.
    pub fn new(context: Context, length: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: the pointer is to a local, and then to the new allocation.
        unsafe {
            gated!(cuMemHostAlloc(&mut start, length, 0))?;
            start.cast::<u8>().write_bytes(0, length);
        }
        Ok(Self { context, start: start.cast(), length })
    }
}

impl Deref for PinnedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is ours and initialised.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

impl DerefMut for PinnedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`, and whoever uploads it waits for that.
        let _ = self.context.bind().and_then(|()| unsafe { gated!(cuMemFreeHost(self.start.cast())) });
    }
}

/// What one thread uploads with.
struct Channel {
    stream: Stream,
    /// Each with the event after its latest upload.
    pieces: [(PinnedBytes, Event); 2],
}

/// Slices that are uploaded end to end.
struct Upload<'a> {
    to: Address,
    parts: &'a [&'a [u8]],
    /// Where each part ends.
    ends: Vec<usize>,
    next_piece: AtomicUsize,
}

impl Upload<'_> {
    fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Fills `out` with the bytes from `start` on.
    fn gather(&self, mut start: usize, mut out: &mut [u8]) {
        let first = self.ends.partition_point(|&end| end <= start);
        for (part, end) in self.parts.iter().zip(&self.ends).skip(first) {
            let rest = &part[part.len() - (end - start)..];
            let (filled, left) = out.split_at_mut(rest.len().min(out.len()));
            filled.copy_from_slice(&rest[..filled.len()]);
            (start, out) = (*end, left);
            if out.is_empty() {
                break;
            }
        }
    }
}

impl Channel {
    fn new(context: Context) -> Result<Self> {
        let piece = || -> Result<_> { Ok((PinnedBytes::new(context, PIECE_BYTES)?, Event::new(context)?)) };
        Ok(Self { stream: Stream::new(context)?, pieces: [piece()?, piece()?] })
    }

    /// Enqueues pieces until none is left.
    ///
    /// # Safety
    /// The device's range must be allocated until the stream has finished.
    unsafe fn send(&mut self, upload: &Upload<'_>) -> Result<()> {
        for turn in 0.. {
            let start = upload.next_piece.fetch_add(1, Ordering::Relaxed) * PIECE_BYTES;
            if start >= upload.bytes() {
                break;
            }
            let (piece, sent) = &mut self.pieces[turn % 2];
            if turn >= 2 {
                sent.synchronise()?;
            }
            let piece = &mut piece[..PIECE_BYTES.min(upload.bytes() - start)];
            upload.gather(start, piece);
            // SAFETY: by the caller, and the piece is left alone until its event.
            unsafe { self.stream.upload(upload.to + start, piece)? };
            self.stream.record(sent)?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Staging {
    /// The threads besides the caller's, unless the process may have none.
    helpers: OnceCell<Option<ThreadPool>>,
    idle: Mutex<Vec<Channel>>,
}

impl Staging {
    /// Returns when the parts have arrived.
    ///
    /// # Safety
    /// The device's range must be allocated, and nothing else may use it.
    pub unsafe fn upload(&self, context: Context, to: Address, parts: &[&[u8]]) -> Result<()> {
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.len();
            Some(*end)
        });
        let upload = Upload { to, parts, ends: ends.collect(), next_piece: AtomicUsize::new(0) };
        let failure = Mutex::new(Ok(()));
        let attempt = || {
            context.bind()?;
            let idle = self.idle.lock().pop();
            let mut channel = idle.map_or_else(|| Channel::new(context), Ok)?;
            // SAFETY: by the caller, and the stream is awaited next.
            let sent = unsafe { channel.send(&upload) };
            channel.stream.synchronise().and(sent)?;
            let mut idle = self.idle.lock();
            if idle.len() < MAX_IDLE {
                idle.push(channel);
            }
            Ok(())
        };
        let work = || _ = attempt().map_err(|cause| *failure.lock() = Err(cause));
        match self.helpers.get_or_init(start_helpers) {
            None => work(),
            Some(helpers) => helpers.in_place_scope(|scope| {
                let wanted = upload.bytes().div_ceil(PIECE_BYTES).saturating_sub(1);
                (0..wanted.min(helpers.current_num_threads())).for_each(|_| scope.spawn(|_| work()));
                work();
            }),
        }
        failure.into_inner()
    }
}

fn start_helpers() -> Option<ThreadPool> {
    let threads = Some(settings::usable_threads().ok()?.min(MOST_THREADS) - 1).filter(|&threads| threads > 0)?;
    ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "ferrocaffe-upload".into()).build().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_the_parts_is_gathered() {
        let all: Vec<u8> = (0..20).collect();
        let ends = vec![0, 3, 3, 4, 15, 20];
        let parts = [0..0, 0..3, 3..3, 3..4, 4..15, 15..20].map(|range| &all[range]);
        let upload = Upload { to: 0, parts: &parts, ends, next_piece: AtomicUsize::new(0) };
        for (start, end) in (0..20).flat_map(|start| (start..=20).map(move |end| (start, end))) {
            let mut out = vec![99; end - start];
            upload.gather(start, &mut out);
            assert_eq!(out, all[start..end]);
        }
    }
}
