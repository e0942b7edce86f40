//! The verifier of plans. Kernels turn a plan's locations into pointers, so a fault here would corrupt the host.
//!
//! It shares no code with the scheduling passes. It runs the steps symbolically, tracking which value each byte holds
//! and, with vector clocks, which steps have finished. That takes O(n log n) time for n steps.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{ALIGNMENT, Legality, Location, MAX_CHAIN, PlanData, Stage, Step, Target, VIEW_CHANNELS};
use crate::ir::{DType, Layout, Node, Op, ValueId};
use crate::{Result, ensure, error, shape};

impl PlanData {
    /// Fails with an internal error unless the plan is safe to run. `owners` are as for [`crate::ir::Graph::owners`].
    pub(crate) fn verify(&self, owners: &[ValueId], target: &Target) -> Result<()> {
        let has_owners = owners.len() == self.values.len() && owners.iter().all(|&v| owners.get(v) == Some(&v));
        ensure!(has_owners, Internal, "not every value has an owner of its memory");
        ensure!(self.steps.is_sorted_by_key(|step| step.node.stage), Internal, "the stages are out of order");
        let mut end = self.stage(Stage::Main).start;
        for chain in &self.chains {
            let fits = end <= chain.start && chain.end <= self.stage(Stage::Main).end;
            ensure!(fits && (2..=MAX_CHAIN).contains(&chain.len()), Internal, "steps {chain:?} cannot be a chain");
            end = chain.end;
        }

        let mut simulation = Simulation::new(self, owners, target);
        let mut chains = self.chains.iter().peekable();
        for (index, step) in self.steps.iter().enumerate() {
            let mut check = || {
                self.verify_node(&step.node, owners, target)?;
                simulation.run(index, step)?;
                chains.next_if(|chain| chain.end == index + 1).map_or(Ok(()), |chain| simulation.end_chain(chain))
            };
            check().map_err(|error| step.node.blame(index, error))?;
        }
        Ok(())
    }

    fn verify_node(&self, node: &Node, owners: &[ValueId], target: &Target) -> Result<()> {
        ensure!(!node.op.is_alias(), Internal, "it is no step");
        for id in node.all_parts().iter().flat_map(Node::values) {
            let value = self.values.get(id).ok_or_else(|| error!(Internal, "%{id} does not exist"))?;
            ensure!(value.tensor.count() <= shape::MAX_COUNT, Internal, "%{id} is too large");
        }
        ensure!(node.hidden().all(|id| self.tensor(id).gap == 0), Internal, "a hidden value is a view");
        for id in node.values() {
            ensure!(id < self.values.len(), Internal, "%{id} does not exist");
            ensure!(self.is_within_owner(id, owners[id]), Internal, "%{id} is not in the memory of %{}", owners[id]);
            let value = &self.values[owners[id]];
            let tensor = &value.tensor;
            let lies_in = |offset: usize, bytes: usize| {
                offset.is_multiple_of(ALIGNMENT) && offset.checked_add(tensor.bytes()).is_some_and(|end| end <= bytes)
            };
            let fits_floats = |count: usize| tensor.dtype == DType::F32 && tensor.count() <= count;
            let is_placed = match value.location {
                Location::Nowhere => false,
                Location::Slot(index) => self.slots.get(index).is_some_and(|used| fits_floats(used.count)),
                Location::Arena(offset) => lies_in(offset, self.arena_bytes),
                Location::Constants(offset) => lies_in(offset, self.constants_bytes),
                Location::OnDemand(filter) => target.packs_filters && filter == owners[id],
                Location::Loss => fits_floats(1),
            };
            ensure!(is_placed, Internal, "%{id}, which is {tensor}, does not fit {:?}", value.location);
        }
        node.verify(|value| self.tensor(value))?;
        target.verify(node, |value| self.tensor(value), Legality::DTypes)
    }

    fn is_within_owner(&self, id: ValueId, owner: ValueId) -> bool {
        let (value, owner) = (&self.values[id], &self.values[owner]);
        let (part, whole) = (&value.tensor, &owner.tensor);
        let Some(first) = value.first_channel else {
            return value.location == owner.location
                && (part.count(), part.dtype, part.gap, whole.gap) == (whole.count(), whole.dtype, 0, 0);
        };
        let (&[_, channels, ..], &[_, all, ..], Location::Arena(start)) =
            (&part.shape[..], &whole.shape[..], owner.location)
        else {
            return false;
        };
        let pixels = part.count() / channels.max(1);
        value.location == Location::Arena(start.saturating_add(first.saturating_mul(part.dtype.bytes())))
            && [first, channels, all].iter().all(|count| count.is_multiple_of(VIEW_CHANNELS))
            && first.saturating_add(channels) <= all
            && (pixels * all, part.dtype, whole.gap) == (whole.count(), whole.dtype, 0)
            && whole.count() <= shape::MAX_COUNT
            && (pixels == 1 || (part.layout == Layout::ChannelsLast && part.pitch() == all))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Buffer {
    Arena,
    Constants,
    Slot(usize),
    OnDemand(ValueId),
    Loss,
}

/// An index into [`Simulation::contents`]: a value that owns memory or, after those, what a slot held at the start.
type ContentId = usize;

#[derive(Clone, Default)]
struct Content {
    /// The step that writes it, or its first view.
    writer: Option<usize>,
    /// If it is written through views, each of those with its step.
    views: Vec<(ValueId, usize)>,
    /// The last users of what it replaced, for which the writers of all views must wait.
    predecessors: Vec<usize>,
    is_overwritten: bool,
}

/// Bytes that were last written with one content.
#[derive(Clone, Copy)]
struct Extent {
    end: usize,
    content: ContentId,
}

struct Simulation<'a> {
    plan: &'a PlanData,
    owners: &'a [ValueId],
    streams: usize,
    /// They are disjoint, and keyed by where they start.
    extents: BTreeMap<(Buffer, usize), Extent>,
    contents: Vec<Content>,
    /// By content and stream, the last step that touched it.
    last_users: Vec<Option<u32>>,
    /// By step and stream, the latest step that precedes it or is it.
    clocks: Vec<Option<u32>>,
    /// The latest step of each stream.
    latest: Vec<Option<usize>>,
}

impl<'a> Simulation<'a> {
    fn new(plan: &'a PlanData, owners: &'a [ValueId], target: &Target) -> Self {
        let contents = plan.values.len() + plan.slots.len();
        let at_start = |slot| ((Buffer::Slot(slot), 0), Extent { end: 1, content: plan.values.len() + slot });
        Self {
            plan,
            owners,
            streams: target.streams,
            extents: (0..plan.slots.len()).map(at_start).collect(),
            contents: vec![Content::default(); contents],
            last_users: vec![None; contents * target.streams],
            clocks: vec![None; plan.steps.len() * target.streams],
            latest: vec![None; target.streams],
        }
    }

    fn run(&mut self, index: usize, step: &Step) -> Result<()> {
        let node = &step.node;
        self.advance_clock(index, step)?;
        for (position, value) in node.operands().enumerate() {
            self.check_stage_of_read(node, position, value)?;
            self.read(index, value)?;
        }
        for &value in &node.outputs {
            let is_view = self.plan.values[value].first_channel.is_some();
            if is_view { self.write_view(index, value) } else { self.write(index, value) }?;
        }
        let own = node.outputs.iter().copied().chain(node.operands().filter(|&value| !self.is_in_place(node, value)));
        self.check_intact(own)
    }

    fn advance_clock(&mut self, index: usize, step: &Step) -> Result<()> {
        let streams = self.streams;
        ensure!(step.stream < streams, Internal, "there is no stream {}", step.stream);
        for &earlier in &step.waits {
            let is_earlier = earlier < index && self.plan.steps[earlier].node.stage == step.node.stage;
            ensure!(is_earlier, Internal, "it waits for step {earlier}, which is no earlier one of its stage");
        }
        for earlier in step.waits.iter().copied().chain(self.latest[step.stream].replace(index)) {
            for stream in 0..streams {
                let at = index * streams + stream;
                self.clocks[at] = self.clocks[at].max(self.clocks[earlier * streams + stream]);
            }
        }
        self.clocks[index * streams + step.stream] = Some(index as u32);
        Ok(())
    }

    fn check_order(&self, earlier: usize, index: usize, hazard: &str, value: ValueId) -> Result<()> {
        let (first, second) = (&self.plan.steps[earlier], &self.plan.steps[index]);
        let precedes = first.node.stage != second.node.stage
            || self.clocks[index * self.streams + first.stream] >= Some(earlier as u32);
        ensure!(precedes, Internal, "it {hazard} %{value} without waiting for step {earlier}");
        Ok(())
    }

    /// What an operand stands for. In a slot, one that no step has written is what the slot held at the start.
    fn content(&self, value: ValueId) -> ContentId {
        let owner = self.owners[value];
        match self.plan.values[value].location {
            Location::Slot(slot) if self.contents[owner].writer.is_none() => self.plan.values.len() + slot,
            _ => owner,
        }
    }

    /// Stages run apart, and the set-up stage perhaps in another program, so only some memory lasts between them.
    fn check_stage_of_read(&self, node: &Node, position: usize, id: ValueId) -> Result<()> {
        let (plan, value) = (self.plan, &self.plan.values[id]);
        let written_in = self.contents[self.owners[id]].writer.map(|writer| plan.steps[writer].node.stage);
        let is_on_demand = |&output: &ValueId| matches!(plan.values[output].location, Location::OnDemand(_));
        let runs_in_setup = node.stage == Stage::Setup && !node.outputs.iter().any(is_on_demand);
        let is_there = match value.location {
            Location::Slot(slot) => written_in == Some(node.stage) || plan.slots[slot].read[node.stage as usize],
            Location::Arena(_) => written_in.is_some_and(|stage| stage != Stage::Setup || runs_in_setup),
            Location::Constants(_) => written_in.is_some(),
            Location::OnDemand(_) => written_in.is_some() && node.stage != Stage::Setup && node.is_filter(position),
            Location::Nowhere | Location::Loss => false,
        };
        ensure!(is_there, Internal, "it reads %{id}, which is not in {:?} then", value.location);
        ensure!(node.stage != Stage::Setup || value.stable, Internal, "the set-up stage reads the unstable %{id}");
        Ok(())
    }

    fn read(&mut self, index: usize, value: ValueId) -> Result<()> {
        self.check_intact([value].into_iter())?;
        let content = self.content(value);
        let (values, Content { writer, views, .. }) = (&self.plan.values, &self.contents[content]);
        if views.is_empty() {
            writer.map_or(Ok(()), |writer| self.check_order(writer, index, "reads", value))?;
        } else {
            let wanted = values[value].channels();
            let mut missing = wanted.len().min(values[content].tensor.shape[1]);
            for &(view, writer) in views.iter().filter(|(view, _)| values[*view].meets(&values[value])) {
                self.check_order(writer, index, "reads", value)?;
                missing -=
                    values[view].channels().end.min(wanted.end) - values[view].channels().start.max(wanted.start);
            }
            ensure!(missing == 0, Internal, "it reads %{value} before all its channels are written");
        }
        self.touch(content, index);
        Ok(())
    }

    fn write_view(&mut self, index: usize, id: ValueId) -> Result<()> {
        let (owner, values) = (self.owners[id], &self.plan.values);
        ensure!(self.plan.steps[index].node.stage != Stage::Setup, Internal, "the set-up stage writes the view %{id}");
        if self.contents[owner].views.is_empty() {
            self.write(index, owner)?;
        }
        let Content { views, predecessors, .. } = &self.contents[owner];
        ensure!(!views.iter().any(|(view, _)| values[*view].meets(&values[id])), Internal, "%{id} is defined twice");
        predecessors.iter().try_for_each(|&user| self.check_order(user, index, "writes", id))?;
        self.contents[owner].views.push((id, index));
        self.touch(owner, index);
        Ok(())
    }

    fn write(&mut self, index: usize, id: ValueId) -> Result<()> {
        let (node, value) = (&self.plan.steps[index].node, &self.plan.values[id]);
        ensure!(self.owners[id] == id && self.contents[id].writer.is_none(), Internal, "%{id} is defined twice");
        let is_setup = node.stage == Stage::Setup;
        // A buffer that holds one value at a time counts as one byte.
        let (buffer, bytes) = match value.location {
            Location::Arena(offset) => (Buffer::Arena, offset..offset + value.tensor.bytes()),
            Location::Constants(offset) if is_setup => (Buffer::Constants, offset..offset + value.tensor.bytes()),
            Location::OnDemand(_) if is_setup && node.outputs.len() == 1 => (Buffer::OnDemand(id), 0..1),
            Location::Slot(slot) if !is_setup && self.plan.slots[slot].written == Some(node.stage) => {
                (Buffer::Slot(slot), 0..1)
            }
            Location::Loss if !is_setup => (Buffer::Loss, 0..1),
            location => return Err(error!(Internal, "its stage may not write %{id} to {location:?}")),
        };
        while let Some((&(_, start), &old)) =
            self.extents.range((buffer, 0)..(buffer, bytes.end)).next_back().filter(|(_, old)| old.end > bytes.start)
        {
            // A step that runs on demand reads its constants at any time.
            ensure!(buffer != Buffer::Constants, Internal, "%{id} overlaps the constant %{}", old.content);
            let users = &self.last_users[old.content * self.streams..][..self.streams];
            users.iter().flatten().try_for_each(|&user| self.check_order(user as usize, index, "writes", id))?;
            self.contents[id].predecessors.extend(users.iter().flatten().map(|&user| user as usize));
            self.contents[old.content].is_overwritten = true;
            // Whoever writes over the rest of it must wait for the same users.
            self.extents.remove(&(buffer, start));
            if start < bytes.start {
                self.extents.insert((buffer, start), Extent { end: bytes.start, ..old });
            }
            if old.end > bytes.end {
                self.extents.insert((buffer, bytes.end), old);
            }
        }
        self.extents.insert((buffer, bytes.start), Extent { end: bytes.end, content: id });
        self.contents[id].writer = Some(index);
        self.touch(id, index);
        Ok(())
    }

    fn touch(&mut self, content: ContentId, index: usize) {
        self.last_users[content * self.streams + self.plan.steps[index].stream] = Some(index as u32);
    }

    fn check_intact(&self, mut values: impl Iterator<Item = ValueId>) -> Result<()> {
        match values.find(|&value| self.contents[self.content(value)].is_overwritten) {
            Some(value) => Err(error!(Internal, "%{value} is overwritten while it is live")),
            None => Ok(()),
        }
    }

    /// Whether an output has the operand's very memory, and the operation allows that.
    fn is_in_place(&self, node: &Node, operand: ValueId) -> bool {
        let old = &self.plan.values[operand];
        let replaces = |&output: &ValueId| {
            let new = &self.plan.values[output];
            new.location == old.location && new.tensor == old.tensor
        };
        let mut readers = node.all_parts().iter().filter(|part| part.operands().any(|value| value == operand));
        readers.all(|part| {
            let is_only_added =
                part.op.accumulates_in_place() && part.epilogue.only_adds() && !part.inputs.contains(&operand);
            part.outputs.iter().any(replaces) && (matches!(node.op, Op::Map(_)) || is_only_added)
        })
    }

    /// A chain's steps may all run at the time of its last, and the images between them need never reach memory.
    fn end_chain(&mut self, chain: &Range<usize>) -> Result<()> {
        let steps = &self.plan.steps[chain.clone()];
        self.check_intact(steps[0].node.operands())?;
        for pair in steps.windows(2) {
            let (earlier, later) = (&pair[0], &pair[1]);
            let is_link = earlier.stream == later.stream
                && matches!(earlier.node.outputs[..], [image] if later.node.inputs.first() == Some(&image)
                    && matches!(self.plan.values[image].location, Location::Arena(_)));
            ensure!(is_link, Internal, "steps {chain:?} cannot be a chain");
            self.contents[earlier.node.outputs[0]].is_overwritten = true;
            self.check_intact(later.node.operands().skip(1))?;
        }
        Ok(())
    }
}
