//! The records of a database and the items of a list, round and round, for one shard.

use std::path::Path;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Result, context, error};
use ferrocaffe_proto::headroom;

use crate::db::{Cursor, Record};

/// A shuffled record is drawn from those that come next, up to so many bytes.
const POOL_BYTES: usize = 256 << 20;

pub struct Records {
    cursor: Cursor,
    shard: Shard,
    pool: Option<Pool>,
}

/// It is emptied at the end of the database, so that each round has each record once.
struct Pool {
    records: Vec<Record>,
    bytes: usize,
    is_at_end: bool,
    rng: Rng,
}

fn bytes_of(record: &Record) -> usize {
    size_of::<Record>() + record.key.len() + record.value.len()
}

impl Records {
    pub fn open(source: &str, shuffles: bool) -> Result<Self> {
        let cursor = Cursor::open(Path::new(source))?;
        log::info!("Opened database {source}");
        let pool = shuffles.then(|| Pool { records: Vec::new(), bytes: 0, is_at_end: false, rng: context::fork_rng() });
        Ok(Self { cursor, shard: Shard::current(), pool })
    }

    /// The database's first, which will come again. Call it before [`Records::next`].
    pub fn first(&mut self) -> Result<Record> {
        let first = wrapping(&mut self.cursor, &mut false)?;
        self.cursor.rewind()?;
        Ok(first)
    }

    pub fn next(&mut self) -> Result<Record> {
        let Self { cursor, shard, pool } = self;
        let mut read = |has_wrapped: &mut bool| {
            (0..shard.next_gap()).try_for_each(|_| wrapping(cursor, has_wrapped).map(drop))?;
            wrapping(cursor, has_wrapped)
        };
        let Some(pool) = pool else { return read(&mut false) };
        // After the end, the last record is already of the next round.
        pool.is_at_end &= pool.records.len() > 1;
        while !pool.is_at_end && (pool.bytes < POOL_BYTES || pool.records.len() < 2) {
            let record = read(&mut pool.is_at_end)?;
            pool.bytes += bytes_of(&record);
            headroom::try_reserve(&mut pool.records, 1)?;
            pool.records.push(record);
            pool.is_at_end &= pool.records.len() > 1;
        }
        let count = pool.records.len() - usize::from(pool.is_at_end);
        pool.records.swap(pool.rng.below(count), count - 1);
        let record = pool.records.remove(count - 1);
        pool.bytes -= bytes_of(&record);
        Ok(record)
    }
}

fn wrapping(cursor: &mut Cursor, has_wrapped: &mut bool) -> Result<Record> {
    if let Some(record) = cursor.next_record()? {
        return Ok(record);
    }
    *has_wrapped = true;
    cursor.rewind()?;
    cursor.next_record()?.ok_or_else(|| error!(File, "{}: the database is empty", cursor.path().display()))
}

/// The items of a list that is not empty.
pub struct Items<T> {
    items: Vec<T>,
    next: usize,
    shard: Shard,
    /// Present if the order is shuffled for each round.
    shuffler: Option<Rng>,
}

impl<T: Clone> Items<T> {
    /// It starts at a random one of the first `skip` items.
    pub fn new(mut items: Vec<T>, shuffles: bool, skip: u32) -> Self {
        log::info!("A total of {} images.", items.len());
        let mut rng = context::fork_rng();
        if shuffles {
            crate::shuffle(&mut items, &mut rng);
        }
        let next = rng.below(skip as usize) % items.len();
        Self { items, next, shard: Shard::current(), shuffler: shuffles.then_some(rng) }
    }

    pub fn upcoming(&self) -> T {
        self.items[self.next].clone()
    }

    pub fn next(&mut self) -> T {
        (0..self.shard.next_gap()).for_each(|_| self.advance());
        let item = self.upcoming();
        self.advance();
        item
    }

    fn advance(&mut self) {
        self.next = (self.next + 1) % self.items.len();
        if let (0, Some(rng)) = (self.next, &mut self.shuffler) {
            crate::shuffle(&mut self.items, rng);
        }
    }
}
