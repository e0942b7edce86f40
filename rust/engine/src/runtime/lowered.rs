//! A pass as a graph, and the guards that say whether that graph still applies.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::table::{Alias, Table};
use crate::ir::{BlobId, Graph, Slot};
use crate::update_rule::Rule;
use crate::{Param, Result, Shape};

/// What one plan is to do.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Request {
    pub forward: Range<usize>,
    pub backward: Range<usize>,
    /// The backward pass is a stage of its own, which the caller may never ask for.
    pub deferred: bool,
    pub update: Option<Rule>,
    /// A later plan is expected to update the weights.
    pub precedes_update: bool,
    /// It also does the work of the host layer that follows the forward range.
    pub offloads: bool,
    /// It runs on the CPU, since the net's device lacks some of its operations.
    pub on_cpu: bool,
}

/// What the runtime needs of a net.
pub(crate) trait Lower {
    /// The graph of a request, for the blobs' present shapes.
    fn lower(&self, table: &mut Table, request: &Request) -> Result<Lowered>;

    /// What is sure to be read: the outputs, the parameters, forced gradients, and what passes a host layer.
    fn always_stored(&self) -> impl Iterator<Item = Slot>;

    fn params(&self) -> &[Param];
}

/// What a graph assumed about the memory of an alias.
pub(crate) enum AssumedMemory {
    /// The layer that makes the alias `slot` is not in the pass, and `home` is the first of `group` with its memory.
    Home { slot: Slot, group: Arc<[Slot]>, home: Slot },
    /// Whether the user has chosen its diff's memory.
    ForeignDiff(BlobId, bool),
}

impl AssumedMemory {
    fn holds(&self, table: &Table) -> bool {
        match self {
            Self::Home { slot, group, home } => table.present_home(group, *slot) == *home,
            Self::ForeignDiff(id, is_foreign) => table.blob(*id).has_foreign_diff() == *is_foreign,
        }
    }
}

/// A request as a graph, and what it assumed about the blobs.
#[derive(Default)]
pub(crate) struct Lowered {
    /// Its outputs are every slot that Caffe would have written.
    pub graph: Graph,
    /// The shapes that it read.
    pub assumed_shapes: Vec<(BlobId, Shape)>,
    /// For each diff that it read, whether it was known to be zeros.
    pub assumed_zeros: Vec<(BlobId, bool)>,
    pub assumed_memory: Vec<AssumedMemory>,
    /// The shapes that it gives, by ascending blob.
    pub new_shapes: Vec<(BlobId, Shape)>,
    /// The memory that it shares once those shapes are given, in this order.
    pub new_aliases: Vec<Alias>,
    /// For each alias that it touches, the slot that stands for it in the graph.
    pub homes: HashMap<Slot, Slot>,
    /// Slots that a later pass will read.
    pub carried: HashSet<Slot>,
    pub draws_random: bool,
}

impl Lowered {
    /// Whether the zeros and the aliases are still as this graph assumed.
    pub fn memory_is_as_assumed(&self, table: &Table) -> bool {
        self.assumed_zeros.iter().all(|&(id, zeros)| table.blob(id).diff().is_zeros() == zeros)
            && self.assumed_memory.iter().all(|assumed| assumed.holds(table))
    }

    /// Whether the aliases are as the pass leaves them.
    pub fn aliases_hold(&self, table: &Table) -> bool {
        self.new_aliases.iter().all(|&alias| table.is_shared(alias))
    }

    pub fn apply_aliases(&self, table: &Table) -> Result<()> {
        self.new_aliases.iter().try_for_each(|&alias| table.share(alias))
    }

    pub fn apply_shapes(&self, table: &Table) -> Result<()> {
        table.reshape(&self.new_shapes)?;
        self.apply_aliases(table)
    }
}
