//! The table of readers in `lock.mdb`, as LMDB 0.9 lays it out. No writer reuses a page that a listed reader can reach.
//!
//! Each process that uses the table has a shared lock on the file's first byte, and one that finds no other starts the
//! table afresh. The library would also create the file, wait for ever, and raise a signal on a full disk.

use std::fs::File;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::{DATA_FILE, MAGIC};
use crate::db::platform::{self, Lock, SharedMutex};

/// Version 1, in which readers lock the byte of their process id.
const FORMAT: u32 = 0x1_0001;

/// The least size of the file: the library's room for 126 readers.
const BYTES: usize = 8192;

/// Our slots stand under ids that no process has, so each has a lock of its own, and shows when it was abandoned.
const FIRST_ID: u32 = 1 << 30;

/// How long another process may take to start the table, or to take a slot.
const PATIENCE: Duration = Duration::from_secs(1);

#[repr(C, align(64))]
struct Line<T>(T);

#[repr(C)]
struct Header {
    magic: u32,
    format: u32,
    slots_mutex: SharedMutex,
    /// The latest that was committed.
    transaction: u64,
    slots_in_use: u32,
    writers_mutex: Line<SharedMutex>,
}

/// The slots follow the header.
#[repr(C, align(64))]
struct Entry {
    transaction: u64,
    /// 0 in a free slot.
    id: u32,
}

fn path_for(data_file: &Path) -> PathBuf {
    if data_file.ends_with(DATA_FILE) {
        return data_file.with_file_name("lock.mdb");
    }
    let mut name = data_file.as_os_str().to_owned();
    name.push("-lock");
    name.into()
}

/// A lock file whose table no other process starts afresh.
pub struct Table(File);

impl Table {
    /// For the library's own table. Its lock belongs to the process, and ends when any reader here closes the file.
    #[cfg(feature = "lmdb")]
    pub fn keep(data_file: &Path) -> Option<Table> {
        let table = Table(File::open(path_for(data_file)).ok()?);
        table.share().then_some(table)
    }

    fn share(&self) -> bool {
        let start = Instant::now();
        while !platform::try_lock(&self.0, 0, Lock::Shared) {
            if start.elapsed() > PATIENCE {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }

    fn join(data_file: &Path, latest: impl Fn() -> Option<u64>) -> Option<Table> {
        let table = Table(File::options().read(true).write(true).open(path_for(data_file)).ok()?);
        let is_lock_file = table.word(offset_of!(Header, magic)) == Some(MAGIC as u32);
        if !is_lock_file || !platform::is_local(&table.0) {
            return None;
        }
        if platform::try_lock(&table.0, 0, Lock::Exclusive) {
            table.start(latest()?)?;
        }
        (table.share() && table.word(offset_of!(Header, format)) == Some(FORMAT)).then_some(table)
    }

    fn start(&self, transaction: u64) -> Option<()> {
        let (mut bytes, mutex) = ([0; BYTES], platform::new_shared_mutex()?);
        let mut set = |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
        set(offset_of!(Header, magic), &(MAGIC as u32).to_ne_bytes());
        set(offset_of!(Header, format), &FORMAT.to_ne_bytes());
        set(offset_of!(Header, slots_mutex), &mutex);
        set(offset_of!(Header, transaction), &transaction.to_ne_bytes());
        set(offset_of!(Header, writers_mutex), &mutex);
        self.write(0, &bytes)
    }

    /// Finds a slot for a transaction, and locks its id. Readers of one transaction share one, so they never run out.
    fn claim(&self, transaction: u64) -> Option<u32> {
        let room = self.0.metadata().ok()?.len().checked_sub(size_of::<Header>() as u64)? / size_of::<Entry>() as u64;
        let in_use = self.word(offset_of!(Header, slots_in_use)).filter(|&in_use| u64::from(in_use) <= room)?;
        let has = |index| self.entry(index) == Some((transaction, FIRST_ID + index));
        // Its last reader may have been leaving.
        let share = |&index: &u32| has(index) && self.lock_id(index, Lock::Shared) && has(index);
        if let Some(index) = (0..in_use).find(share) {
            return Some(index);
        }
        let is_free =
            |index| index == in_use || self.entry(index).is_some_and(|(_, id)| [0, FIRST_ID + index].contains(&id));
        let take = |&index: &u32| u64::from(index) < room && is_free(index) && self.lock_id(index, Lock::Exclusive);
        let index = (0..=in_use).find(take)?;
        // Writers read the table without the mutex, so the order matters.
        self.write(place(index) + offset_of!(Entry, transaction), &transaction.to_ne_bytes())?;
        self.write(place(index) + offset_of!(Entry, id), &(FIRST_ID + index).to_ne_bytes())?;
        self.write(offset_of!(Header, slots_in_use), &in_use.max(index + 1).to_ne_bytes())?;
        self.lock_id(index, Lock::Shared).then_some(index)
    }

    fn lock_id(&self, index: u32, lock: Lock) -> bool {
        platform::try_lock(&self.0, FIRST_ID + index, lock)
    }

    /// A slot's transaction and id.
    fn entry(&self, index: u32) -> Option<(u64, u32)> {
        let transaction = u64::from_ne_bytes(self.read(place(index) + offset_of!(Entry, transaction))?);
        Some((transaction, self.word(place(index) + offset_of!(Entry, id))?))
    }

    fn word(&self, offset: usize) -> Option<u32> {
        self.read(offset).map(u32::from_ne_bytes)
    }

    fn read<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        platform::read_at(&self.0, offset as u64, &mut bytes).ok().map(|()| bytes)
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Option<()> {
        platform::write_at(&self.0, offset as u64, bytes).ok()
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started has the file too.
        platform::try_lock(&self.0, 0, Lock::None);
    }
}

fn place(index: u32) -> usize {
    size_of::<Header>() + index as usize * size_of::<Entry>()
}

/// A reader's place in the table.
pub struct Slot {
    table: Table,
    index: u32,
}

impl Slot {
    /// Protects the latest transaction and all later ones. `None` if there is no lock file, or it cannot be used.
    pub fn take(data_file: &Path, latest: impl Fn() -> Option<u64>) -> Option<Slot> {
        let table = Table::join(data_file, &latest)?;
        let mutex = offset_of!(Header, slots_mutex);
        let index = platform::with_shared_mutex(&table.0, mutex, PATIENCE, || table.claim(latest()?))??;
        Some(Slot { table, index })
    }

    /// Whether the writer of this transaction knew of the slot. One that takes no locks, or has another lock file, does
    /// not announce its commits in this table.
    pub fn is_heeded_by(&self, transaction: u64) -> bool {
        let announced = self.table.read(offset_of!(Header, transaction)).map(u64::from_ne_bytes);
        announced.is_some_and(|announced| announced >= transaction.saturating_sub(1))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Slot { table, index } = &*self;
        if table.lock_id(*index, Lock::None) && table.lock_id(*index, Lock::Exclusive) {
            // Another reader may have freed it in between, and the library taken it.
            if table.entry(*index).is_some_and(|(_, id)| id == FIRST_ID + index) {
                table.write(place(*index) + offset_of!(Entry, id), &0_u32.to_ne_bytes());
            }
            table.lock_id(*index, Lock::None);
        }
    }
}
