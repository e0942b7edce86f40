//! A plan on a backend, and the storages that it runs on.

use std::sync::Arc;

use crate::ir::{Graph, Slot, Stage};
use crate::memory::{Buffer, DeviceMemory, Use};
use crate::plan::{Location, Plan};
use crate::{Backend, Bindings, Precision, Program, Result, Session, Storage, ensure};

/// A session, with the one arena that all its plans share.
pub(super) struct Machine {
    pub backend: Arc<dyn Backend>,
    pub precision: Precision,
    memory: Option<Arc<dyn DeviceMemory>>,
    session: Box<dyn Session>,
    arena: Option<Buffer>,
}

impl Machine {
    pub fn open(backend: Arc<dyn Backend>, precision: Precision) -> Result<Self> {
        Ok(Self { memory: backend.memory(), session: backend.open(precision)?, arena: None, backend, precision })
    }

    pub fn compile(&mut self, graph: Graph) -> Result<Executable> {
        let plan = Arc::new(Plan::new(graph, &self.backend.target().at(self.precision))?);
        log::debug!("Plan for {}: {plan}", self.backend.device());
        let mut stable = vec![false; plan.slots.len()];
        for value in plan.values.iter().filter(|value| value.stable) {
            if let Location::Slot(index) = value.location {
                stable[index] = true;
            }
        }
        let constants = Buffer::new(self.memory.as_ref(), plan.constants_bytes / size_of::<f32>())?;
        Ok(Executable { program: self.session.compile(plan.clone())?, plan, stable, constants, set_up_for: None })
    }

    /// Makes the arena large enough. It only grows, so plans keep their addresses.
    fn reserve(&mut self, plan: &Plan) -> Result<&Buffer> {
        let needed = plan.arena_bytes / size_of::<f32>();
        // The old arena goes first: both may not fit.
        let arena = self.arena.take().filter(|arena| arena.capacity() >= needed);
        let arena = arena.map_or_else(|| Buffer::new(self.memory.as_ref(), needed), Ok)?;
        Ok(self.arena.insert(arena))
    }
}

pub(super) struct Executable {
    pub plan: Arc<Plan>,
    program: Box<dyn Program>,
    /// For each slot, whether the set-up stage may derive something from it.
    stable: Vec<bool>,
    constants: Buffer,
    /// The versions of the stable slots when the set-up stage last ran.
    set_up_for: Option<Vec<u64>>,
}

impl Executable {
    /// Runs the main or the deferred stage. `before_writing` is called when the operands are on the device, and
    /// nothing has been overwritten.
    pub fn run(
        &mut self,
        machine: &mut Machine,
        stage: Stage,
        storage_of: &dyn Fn(Slot) -> Result<Storage>,
        before_writing: &mut dyn FnMut() -> Result<()>,
    ) -> Result<f32> {
        let arena = machine.reserve(&self.plan)?.address();
        let mut bindings =
            Bindings { slots: vec![0; self.plan.slots.len()], arena, constants: self.constants.address() };
        let place = machine.memory.as_ref();
        // These keep the memory alive, whatever other threads do to the blobs meanwhile.
        let mut buffers = Vec::with_capacity(bindings.slots.len());
        let mut versions = Vec::new();
        let mut written = Vec::new();
        for (index, used) in self.plan.slots.iter().enumerate() {
            let is_read = used.read[stage as usize] || self.stable[index];
            let is_written = used.written == Some(stage);
            if !is_read && !is_written {
                continue;
            }
            let storage = storage_of(used.slot)?;
            ensure!(storage.len() == used.count, State, "a blob was reshaped by another thread during a pass");
            if self.stable[index] {
                versions.push(storage.version());
            }
            if is_written {
                written.push((index, storage, if is_read { Use::Modify } else { Use::Overwrite }));
            } else {
                let buffer = storage.acquire(place, Use::Read)?;
                bindings.slots[index] = buffer.address();
                buffers.push(buffer);
            }
        }
        before_writing()?;

        let mut attempt = || {
            for (index, storage, usage) in &written {
                let buffer = storage.acquire(place, *usage)?;
                bindings.slots[*index] = buffer.address();
                buffers.push(buffer);
            }
            // SAFETY: each slot of the stage is bound to a held buffer of its planned count, in the backend's memory,
            // and the arena and the constants were allocated for this plan's sizes.
            let mut run = |stage| unsafe { self.program.run(stage, &bindings) };
            if stage == Stage::Main && self.set_up_for.as_ref() != Some(&versions) {
                self.set_up_for = None;
                run(Stage::Setup)?;
                self.set_up_for = Some(std::mem::take(&mut versions));
            }
            run(stage)
        };
        let loss = attempt().inspect_err(|_| {
            // What was to be overwritten may hold anything now; for a parameter's diff, it was zeros.
            written.iter().filter(|(.., usage)| *usage == Use::Overwrite).for_each(|(_, storage, _)| storage.discard());
        })?;
        written.iter().try_for_each(|(_, storage, _)| storage.publish())?;
        Ok(loss)
    }
}
