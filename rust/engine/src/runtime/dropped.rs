//! The blobs that a stage computes without storing them.
//!
//! Each points to a [`LatestPass`]. While nobody touches any of them, a further pass changes only that.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use super::lowered::Lowered;
use super::replay::{LatestPass, Replay};
use super::table::Table;
use crate::Result;
use crate::ir::{BlobId, Graph, Slot, Stage};
use crate::memory::{Memo, Watcher};

pub(super) struct Dropped {
    /// Its outputs are the dropped slots.
    pub graph: Arc<Graph>,
    /// The slots that the stage writes without reading: first the stored ones, and so many of those.
    replaced: (Vec<Slot>, usize),
    /// The blobs that have a dropped slot or share memory.
    watched: HashSet<BlobId>,
    /// Where the new shapes are of those blobs, and of the others.
    shapes: [Vec<usize>; 2],
    untouched: Option<Arc<Memo<LatestPass>>>,
}

impl Dropped {
    pub fn new(lowered: &Lowered, stage: Stage, graph: Graph) -> Self {
        let sources: HashSet<Slot> = lowered.graph.sources.iter().map(|source| source.slot).collect();
        let dropped: HashSet<Slot> = graph.outputs.iter().map(|output| output.slot).collect();
        let written = lowered.graph.outputs.iter().filter(|output| output.stage == stage).map(|output| output.slot);
        let mut replaced: Vec<Slot> = written.filter(|slot| *slot != Slot::Loss && !sources.contains(slot)).collect();
        replaced.sort_by_key(|slot| dropped.contains(slot));
        let stored = replaced.partition_point(|slot| !dropped.contains(slot));
        let aliased = lowered.new_aliases.iter().flat_map(|alias| [alias.slot, alias.of]).filter_map(Slot::blob);
        let blobs: HashSet<BlobId> = dropped.into_iter().filter_map(Slot::blob).chain(aliased).collect();
        let shapes = (0..lowered.new_shapes.len()).partition(|&at| blobs.contains(&lowered.new_shapes[at].0));
        let shapes = <[Vec<usize>; 2]>::from(shapes);
        Self { graph: Arc::new(graph), replaced: (replaced, stored), watched: blobs, shapes, untouched: None }
    }

    fn untouched(&self) -> Option<Arc<LatestPass>> {
        self.untouched.as_ref()?.get()
    }

    /// Whether someone has since asked for one of the values.
    pub fn is_wanted(&self, table: &Table) -> bool {
        let is_wanted = |slot| table.storage(slot).is_ok_and(|storage| storage.is_wanted());
        self.untouched().is_none() && self.graph.outputs.iter().any(|output| is_wanted(output.slot))
    }

    /// Forgets what the stage will replace, which spares copying the inputs that only the previous pass still needed,
    /// and gives the blobs their shapes and their memory.
    pub fn before_pass(&self, lowered: &Lowered, table: &Table) -> Result<()> {
        let (latest, (replaced, stored)) = (self.untouched().inspect(|latest| latest.forget()), &self.replaced);
        for &slot in if latest.is_some() { &replaced[..*stored] } else { replaced } {
            table.storage(slot)?.discard();
        }
        let due = self.shapes[usize::from(latest.is_some())..].iter().flatten();
        due.map(|&at| &lowered.new_shapes[at]).try_for_each(|(id, shape)| table.reshape(*id, shape))?;
        if latest.is_some() { Ok(()) } else { lowered.apply_aliases(table) }
    }

    pub fn after_pass(&mut self, lowered: &Lowered, table: &Table, replay: Replay) -> Result<()> {
        let replay = Some(Arc::new(replay));
        // A reader alerts before it asks for a value. So if none has by the second look, none can get an old one.
        if self
            .untouched()
            .inspect(|latest| latest.replay.lock().clone_from(&replay))
            .and_then(|_| self.untouched())
            .is_some()
        {
            return Ok(());
        }
        let (latest, memo) = (Arc::new(LatestPass { graph: self.graph.clone(), replay: replay.into() }), Memo::new());
        table.note_pass(&latest);
        let watcher: Weak<dyn Watcher> = Arc::<Memo<LatestPass>>::downgrade(&memo);
        self.watched.iter().for_each(|&id| table.blob(id).watch(&watcher));
        for output in &self.graph.outputs {
            table.storage(output.slot)?.mark_dropped(latest.clone(), output.slot, watcher.clone());
        }
        // Another thread may have reshaped one during the pass.
        if self.shapes[0].iter().map(|&at| &lowered.new_shapes[at]).all(|(id, shape)| table.blob(*id).has_shape(shape))
            && lowered.aliases_hold(table)
        {
            memo.set(latest);
        }
        self.untouched = Some(memo);
        Ok(())
    }
}
