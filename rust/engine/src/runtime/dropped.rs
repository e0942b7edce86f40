//! The blobs that a stage computes without storing them.
//!
//! All refer to one [`LatestPass`]. While nobody touches any of them, the next pass updates that and visits none.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use super::lowered::Lowered;
use super::replay::{LatestPass, Record, Replay};
use super::table::Table;
use crate::ir::{BlobId, Graph, Slot, Stage};
use crate::memory::{Memo, Watcher};
use crate::{Result, Shape};

pub(super) struct Dropped {
    /// Its outputs are the dropped slots.
    pub graph: Arc<Graph>,
    /// The slots that the stage writes without reading, by whether it stores them.
    replaced_stored: Vec<Slot>,
    replaced_dropped: Vec<Slot>,
    /// The blobs that have a dropped slot or share memory.
    watched: HashSet<BlobId>,
    /// The [`Lowered::new_shapes`], by whether the blob is watched.
    watched_shapes: Vec<(BlobId, Shape)>,
    other_shapes: Vec<(BlobId, Shape)>,
    /// Valid until someone reads, writes, reshapes or re-points a watched blob.
    untouched: Option<Arc<Memo<LatestPass>>>,
}

impl Dropped {
    pub fn new(lowered: &Lowered, stage: Stage, graph: Graph) -> Self {
        let sources: HashSet<Slot> = lowered.graph.sources.iter().map(|source| source.slot).collect();
        let dropped: HashSet<Slot> = graph.outputs.iter().map(|output| output.slot).collect();
        let written = lowered.graph.outputs.iter().filter(|output| output.stage == stage).map(|output| output.slot);
        let replaced = written.filter(|slot| *slot != Slot::Loss && !sources.contains(slot));
        let (replaced_dropped, replaced_stored) = replaced.partition(|slot| dropped.contains(slot));
        let aliased = lowered.new_aliases.iter().flat_map(|alias| [alias.slot, alias.of]).filter_map(Slot::blob);
        let watched: HashSet<BlobId> = dropped.into_iter().filter_map(Slot::blob).chain(aliased).collect();
        let (watched_shapes, other_shapes) =
            lowered.new_shapes.iter().cloned().partition(|(id, _)| watched.contains(id));
        let graph = Arc::new(graph);
        Self { graph, replaced_stored, replaced_dropped, watched, watched_shapes, other_shapes, untouched: None }
    }

    fn untouched(&self) -> Option<Arc<LatestPass>> {
        self.untouched.as_ref()?.get()
    }

    /// Whether someone has since asked for one of the values.
    pub fn is_wanted(&self, table: &Table) -> bool {
        let is_wanted = |slot| table.storage(slot).is_ok_and(|storage| storage.is_wanted());
        self.untouched().is_none() && self.graph.outputs.iter().any(|output| is_wanted(output.slot))
    }

    /// Discards what the stage will replace, which spares copying the inputs that only the previous pass still needed,
    /// and gives the blobs their shapes and their memory.
    pub fn before_pass(&self, lowered: &Lowered, table: &Table) -> Result<()> {
        let discard = |slots: &[Slot]| slots.iter().try_for_each(|&slot| table.storage(slot).map(|old| old.discard()));
        let untouched = self.untouched().inspect(|latest| latest.set(Record::Unfinished));
        discard(&self.replaced_stored)?;
        if untouched.is_some() {
            return table.reshape(&self.other_shapes);
        }
        discard(&self.replaced_dropped)?;
        table.reshape(&self.watched_shapes)?;
        table.reshape(&self.other_shapes)?;
        lowered.apply_aliases(table)
    }

    /// Points the dropped slots to this pass.
    pub fn after_pass(&mut self, lowered: &Lowered, table: &Table, replay: Replay) -> Result<()> {
        let replay = Arc::new(replay);
        if let Some(latest) = self.untouched() {
            latest.set(Record::Finished(replay.clone()));
            // A reader alerts before it asks for a value. So if none has by now, none can have got an old one.
            if self.untouched().is_some() {
                return Ok(());
            }
        }
        let latest = Arc::new(LatestPass::new(replay));
        let memo = Memo::new();
        table.note_pass(&latest);
        let watcher: Weak<dyn Watcher> = Arc::<Memo<LatestPass>>::downgrade(&memo);
        self.watched.iter().for_each(|&id| table.blob(id).watch(&watcher));
        for output in &self.graph.outputs {
            table.storage(output.slot)?.mark_dropped(latest.clone(), output.slot, watcher.clone());
        }
        // Another thread may have reshaped one during the pass.
        if table.has_shapes(&self.watched_shapes) && lowered.aliases_hold(table) {
            memo.set(latest);
        }
        self.untouched = Some(memo);
        Ok(())
    }
}
