//! The values that a storage had at one moment, copied only if they are about to be overwritten.

use parking_lot::Mutex;

use super::Buffer;
use crate::Result;

/// Values that never change. A snapshot shares its storage's buffers for as long as it can.
pub(crate) struct Snapshot {
    pub count: usize,
    /// The version of the storage that it was taken from.
    pub version: u64,
    /// Each holds all the values. With none, they are zeros.
    copies: Mutex<Vec<Buffer>>,
}

impl Snapshot {
    pub fn new(count: usize, version: u64, copies: Vec<Buffer>) -> Self {
        Self { count, version, copies: Mutex::new(copies) }
    }

    /// Writes the values to the start of a buffer.
    pub fn copy_into(&self, buffer: &Buffer) -> Result<()> {
        let copies = self.copies.lock();
        match copies.iter().find(|copy| copy.is_at(buffer.place())).or(copies.first()) {
            Some(copy) => buffer.copy_from(copy, 0..self.count),
            None => buffer.clear(self.count),
        }
    }

    /// Stops relying on a buffer that is about to be overwritten.
    pub fn release(&self, buffer: &Buffer) -> Result<()> {
        let mut copies = self.copies.lock();
        let Some(position) = copies.iter().position(|copy| copy.is_same(buffer)) else { return Ok(()) };
        if copies.len() == 1 {
            copies[0] = buffer.duplicate(buffer.place(), self.count)?;
        } else {
            copies.remove(position);
        }
        Ok(())
    }
}
