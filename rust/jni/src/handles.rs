//! The table through which Java names Rust objects. No number that Java passes is ever used as an address.

use std::any::Any;
use std::sync::Arc;

use ferrocaffe_engine::{Result, error};
use parking_lot::RwLock;

pub type Object = Arc<dyn Any + Send + Sync>;

pub static HANDLES: RwLock<Table> = RwLock::new(Table::new());

/// An id is a slot's generation and index, so the id of a closed object never names the slot's next tenant.
/// It is never 0.
pub struct Table {
    slots: Vec<Slot>,
    vacant: Vec<u32>,
}

struct Slot {
    generation: u32,
    object: Option<Object>,
}

fn split(id: i64) -> (u32, u32) {
    ((id >> 32) as u32, id as u32)
}

impl Table {
    pub const fn new() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }

    pub fn insert(&mut self, object: Object) -> i64 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot { generation: 0, object: None });
            (self.slots.len() - 1) as u32
        });
        let slot = &mut self.slots[index as usize];
        *slot = Slot { generation: slot.generation + 1, object: Some(object) };
        i64::from(slot.generation) << 32 | i64::from(index)
    }

    fn find(&self, id: i64) -> Option<&Object> {
        let (generation, index) = split(id);
        self.slots.get(index as usize).filter(|slot| slot.generation == generation)?.object.as_ref()
    }

    /// The caller shares the object, so closing it during a call only defers its end.
    pub fn get<T: Any + Send + Sync>(&self, id: i64) -> Result<Arc<T>> {
        let name = || std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        let object = self.find(id).ok_or_else(|| error!(State, "the {} has been closed", name()))?;
        object.clone().downcast().map_err(|_| error!(Internal, "the handle is not that of a {}", name()))
    }

    /// Returns the object, to be dropped once the table is unlocked. Removing twice does nothing.
    pub fn remove(&mut self, id: i64) -> Option<Object> {
        self.find(id)?;
        let (generation, index) = split(id);
        // A slot that has run out of generations is never used again.
        if generation < u32::MAX {
            self.vacant.push(index);
        }
        self.slots[index as usize].object.take()
    }
}

#[cfg(test)]
mod tests {
    use ferrocaffe_engine::ErrorKind;

    use super::*;

    #[test]
    fn a_closed_id_never_names_the_next_tenant() {
        let mut table = Table::new();
        let first = table.insert(Arc::new(1u8));
        assert!(table.remove(first).is_some());
        let second = table.insert(Arc::new(2u8));
        assert_eq!(split(first).1, split(second).1);
        assert_eq!(table.get::<u8>(first).unwrap_err().kind(), ErrorKind::State);
        assert!(table.remove(first).is_none());
        assert_eq!(*table.get::<u8>(second).unwrap(), 2);
    }

    #[test]
    fn closing_during_a_call_defers_the_drop() {
        let mut table = Table::new();
        let id = table.insert(Arc::new(String::from("net")));
        let in_use = table.get::<String>(id).unwrap();
        drop(table.remove(id));
        assert_eq!((in_use.as_str(), Arc::strong_count(&in_use)), ("net", 1));
    }

    #[test]
    fn foreign_ids_and_types_are_errors() {
        let mut table = Table::new();
        let id = table.insert(Arc::new(1u8));
        assert_eq!(table.get::<u16>(id).unwrap_err().kind(), ErrorKind::Internal);
        for foreign in [0, -1, id + 1, i64::MAX, i64::MIN] {
            assert!(table.get::<u8>(foreign).is_err() && table.remove(foreign).is_none());
        }
    }
}
