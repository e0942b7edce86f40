//! The format of write-ahead logs and manifests: records, cut into checksummed fragments that fit 32 KiB blocks.

use std::fs::File;
use std::path::Path;

use super::{LOCK_FILE, checksum};
use crate::db::{DataFile, number, platform};
use crate::{Error, Result};

const BLOCK_SIZE: usize = 32 << 10;
const HEADER_SIZE: usize = 7;

const WHOLE: u8 = 1;
const FIRST: u8 = 2;
const MIDDLE: u8 = 3;
const LAST: u8 = 4;

/// Hands each record to `visit`, which answers `None` for a malformed one. One that is still being written is left out.
pub fn read(path: &Path, mut visit: impl FnMut(&[u8]) -> Option<()>) -> Result<()> {
    let file = DataFile::open(path.to_owned())?;
    // In this order, since a writer that has left by now has finished its record.
    let is_growing = || Ok::<_, Error>(has_writer(path) || file.current_size()? > file.size);
    let mut unfinished: Option<Vec<u8>> = None;
    for offset in (0..file.size).step_by(BLOCK_SIZE) {
        let block = file.read(offset, (file.size - offset).min(BLOCK_SIZE as u64))?;
        let mut rest = &block[..];
        // Zeros fill the end of a block, and the room that some versions set aside in advance.
        while rest.iter().any(|&byte| byte != 0) {
            let position = offset + (block.len() - rest.len()) as u64;
            let fail = |cause: &str| file.damaged(format_args!("the record at offset {position} {cause}"));
            let fragment = number(rest, 4, 2).and_then(|length| rest.split_off(..HEADER_SIZE + length as usize));
            let Some(fragment) = fragment else {
                let is_last = offset + block.len() as u64 == file.size;
                return if is_last && is_growing()? { Ok(()) } else { Err(fail("is cut short")) };
            };
            if number(fragment, 0, 4) != Some(checksum(&fragment[HEADER_SIZE - 1..])) {
                return Err(fail("fails its checksum"));
            }
            let kind = fragment[HEADER_SIZE - 1];
            let mut record = match (kind, unfinished.take()) {
                (WHOLE | FIRST, None) => Vec::new(),
                // Early versions of LevelDB left an empty first fragment at the end of a block.
                (WHOLE | FIRST, Some(start)) if start.is_empty() => start,
                (MIDDLE | LAST, Some(start)) => start,
                _ => return Err(fail("is out of place")),
            };
            record.extend_from_slice(&fragment[HEADER_SIZE..]);
            match kind {
                WHOLE | LAST => visit(&record).ok_or_else(|| fail("is malformed"))?,
                _ => unfinished = Some(record),
            }
        }
    }
    match unfinished {
        Some(_) if !is_growing()? => Err(file.damaged("the last record is cut short")),
        _ => Ok(()),
    }
}

fn has_writer(journal: &Path) -> bool {
    File::open(journal.with_file_name(LOCK_FILE)).is_ok_and(|lock| platform::is_locked(&lock))
}
