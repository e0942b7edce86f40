//! Grows a graph, and checks the shapes of every node on the way in, so that a misfit is an error in its layer.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ferrocaffe_proto::headroom::{self, Claim};

use super::algebra::Notes;
use super::{Epilogue, Formula, Graph, Node, Op, Output, Slot, Source, Stage, Tensor, Term, ValueId, Var};
use crate::shape::{self, Shape};
use crate::{Error, Result, error};

/// What a node and its value take, at most, and in how many allocations.
const NODE_BYTES: usize = 768;
const NODE_ALLOCATIONS: usize = 5;

/// Claims room for so many nodes, or for as much that is made from them.
pub(crate) fn claim_for_nodes(count: usize) -> Result<Claim> {
    Ok(headroom::claim(count * NODE_BYTES, count * NODE_ALLOCATIONS)?)
}

/// The memory for a graph's growth.
#[derive(Default)]
struct Room {
    /// The claim lasts until the graph has this many values.
    values: usize,
    claim: Option<Claim>,
    /// Set once there is none. Nodes are then no longer kept, and values of one shape are one value.
    stand_ins: Option<HashMap<Shape, ValueId>>,
}

/// A graph under construction.
///
/// Arithmetic on [`Var`]s cannot return errors, so the first misfit is recorded, and [`Builder::check`] reports it.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    zeros: RefCell<HashSet<ValueId>>,
    pub(super) notes: RefCell<Notes>,
    misfit: RefCell<Option<Error>>,
    room: RefCell<Room>,
    stage: Cell<Stage>,
    layer: RefCell<Arc<str>>,
}

impl Builder {
    /// Goes on with a graph, so that a pass can write nodes in the notation of [`Var`].
    pub(crate) fn continuing(graph: Graph) -> Self {
        // The planner has claimed the room.
        let room = RefCell::new(Room { values: usize::MAX, ..Room::default() });
        Self { graph: RefCell::new(graph), room, ..Self::default() }
    }

    /// Adds a node of that graph as it is.
    pub(crate) fn append(&self, node: Node) {
        self.graph.borrow_mut().nodes.push(node);
    }

    pub(crate) fn var(&self, value: ValueId) -> Var<'_> {
        Var::new(self, value)
    }

    /// Labels the nodes that follow.
    pub fn enter(&self, layer: Arc<str>, stage: Stage) {
        self.layer.replace(layer);
        self.stage.set(stage);
    }

    pub fn stage(&self) -> Stage {
        self.stage.get()
    }

    /// Fails if any node so far was given shapes that do not fit, or found no memory.
    pub fn check(&self) -> Result<()> {
        self.misfit.borrow().clone().map_or(Ok(()), Err)
    }

    /// The graph, which is empty again afterwards.
    pub fn finish(&self) -> Result<Graph> {
        self.check().map(|()| self.graph.take())
    }

    /// What a slot holds when the pass begins.
    pub fn source(&self, slot: Slot, shape: Shape, stable: bool) -> Var<'_> {
        let mut graph = self.graph.borrow_mut();
        let value = graph.add_value(Tensor::row_major(shape));
        graph.sources.push(Source { slot, value, stable });
        Var::new(self, value)
    }

    /// Says what a slot holds when a stage ends.
    pub fn output(&self, slot: Slot, value: Var<'_>, stage: Stage) {
        self.graph.borrow_mut().outputs.push(Output { slot, value: value.id(), stage });
    }

    /// A scalar, which broadcasts to any shape.
    pub fn constant(&self, value: f32) -> Var<'_> {
        self.filled(&[], value)
    }

    pub fn filled(&self, shape: &[usize], value: f32) -> Var<'_> {
        let filled = self.node(Op::Map(Formula::of_inputs(0, Term::Constant(value))), &[], shape.to_vec());
        if value == 0.0 {
            self.zeros.borrow_mut().insert(filled.id());
        }
        filled
    }

    /// Each position along one axis of `shape`. The other axes have size 1.
    pub fn coordinate(&self, shape: &[usize], axis: usize) -> Var<'_> {
        let mut line = vec![1; shape.len()];
        line[axis] = shape[axis];
        let term = if shape[axis] == 1 { Term::Constant(0.0) } else { Term::Coordinate(axis) };
        self.node(Op::Map(Formula::of_inputs(0, term)), &[], line)
    }

    /// Joins values that differ only in their size along `axis`.
    pub fn concat<'g>(&'g self, parts: &[Var<'g>], axis: usize) -> Var<'g> {
        let mut joined = parts.first().map(Var::shape).unwrap_or_default();
        if !self.require(axis < joined.len(), || format!("there is no axis {axis} to join along")) {
            return self.constant(0.0);
        }
        let mut total = 0;
        for part in parts {
            joined[axis] = part.shape().get(axis).copied().unwrap_or(0);
            total += joined[axis];
            part.require_shape(&joined);
        }
        joined[axis] = total;
        match parts.iter().copied().filter(|part| part.count() > 0).collect::<Vec<_>>()[..] {
            [only] if only.shape() == joined => only,
            ref parts => self.node(Op::Concat { axis }, parts, joined),
        }
    }

    pub(super) fn shape_of(&self, value: ValueId) -> Shape {
        self.graph.borrow().values[value].shape.clone()
    }

    pub(super) fn is_zero(&self, value: ValueId) -> bool {
        self.zeros.borrow().contains(&value)
    }

    /// Records a misfit unless the condition holds, and returns the condition.
    pub(super) fn require(&self, condition: bool, misfit: impl FnOnce() -> String) -> bool {
        if !condition {
            self.misfit.borrow_mut().get_or_insert_with(|| error!(Shape, "{}", misfit()));
        }
        condition
    }

    pub(super) fn node<'g>(&'g self, op: Op, inputs: &[Var<'g>], shape: Shape) -> Var<'g> {
        self.biased_node(op, inputs, None, shape)
    }

    pub(super) fn biased_node<'g>(
        &'g self,
        op: Op,
        inputs: &[Var<'g>],
        bias: Option<Var<'g>>,
        shape: Shape,
    ) -> Var<'g> {
        if let Some(bias) = bias {
            bias.require_shape(&shape[1..2]);
        }
        if shape::count(&shape) > 0 && inputs.iter().any(|input| input.count() == 0) {
            // A sum of nothing, which no backend need know about.
            let zeros = self.filled(&shape, 0.0);
            let mut channels = vec![1; shape.len()];
            return bias.map_or(zeros, |bias| {
                channels[1] = shape[1];
                zeros + bias.reshape(&channels)
            });
        }
        let epilogue = Epilogue { bias: bias.map(|bias| bias.id()), ..Epilogue::default() };
        let [output] = self.push(op, inputs, epilogue, [shape]);
        output
    }

    /// Claims room for as many values again whenever the last claim is used up.
    fn room_for(&self, present: usize) -> RefMut<'_, Room> {
        let mut room = self.room.borrow_mut();
        if room.stand_ins.is_none() && room.values <= present {
            room.claim = None;
            let more = present.max(8);
            // The vectors of the present nodes may double meanwhile.
            match claim_for_nodes(more + present) {
                Ok(claim) => (room.values, room.claim) = (present + more, Some(claim)),
                Err(error) => {
                    room.stand_ins = Some(HashMap::new());
                    self.misfit.borrow_mut().get_or_insert(error);
                }
            }
        }
        room
    }

    pub(super) fn push<const N: usize>(
        &self,
        op: Op,
        inputs: &[Var<'_>],
        epilogue: Epilogue,
        shapes: [Shape; N],
    ) -> [Var<'_>; N] {
        let mut graph = self.graph.borrow_mut();
        if let Some(known) = &mut self.room_for(graph.values.len()).stand_ins {
            let mut add = |shape: &Shape| graph.add_value(Tensor::row_major(shape.clone()));
            return shapes.map(|shape| Var::new(self, *known.entry(shape).or_insert_with_key(&mut add)));
        }
        let outputs = shapes.map(|shape| graph.add_value(Tensor::row_major(shape)));
        graph.nodes.push(Node {
            op,
            inputs: inputs.iter().map(Var::id).collect(),
            epilogue,
            outputs: outputs.to_vec(),
            stage: self.stage.get(),
            layer: self.layer.borrow().clone(),
        });
        outputs.map(|value| Var::new(self, value))
    }
}
