//! A plan on a backend, and the storages that it runs on.

use std::sync::Arc;

use ferrocaffe_proto::headroom;

use super::lineage::LineageTracer;
use crate::ir::{Graph, Slot, Stage, claim_for_nodes};
use crate::memory::{Buffer, Derived, DeviceMemory, Fingerprint, Lineage, Place, Use};
use crate::plan::{Plan, SlotUse};
use crate::{Backend, Bindings, BufferHandle, Precision, Program, Result, Session, Storage, ensure, error};

/// A backend's session, with the one arena that all its plans share.
pub(super) struct DeviceSession {
    pub backend: Arc<dyn Backend>,
    pub precision: Precision,
    memory: Option<Arc<dyn DeviceMemory>>,
    session: Box<dyn Session>,
    arena: Option<Buffer>,
}

impl DeviceSession {
    pub fn open(backend: Arc<dyn Backend>, precision: Precision) -> Result<Self> {
        Ok(Self { memory: backend.memory(), session: backend.open(precision)?, arena: None, backend, precision })
    }

    pub fn waive_repeatability(&mut self) {
        self.session.waive_repeatability();
    }

    pub fn compile(&mut self, graph: Graph) -> Result<Executable> {
        let plan = Arc::new(Plan::new(graph, &self.backend.target().at(self.precision))?);
        let _room = claim_for_nodes(plan.values.len() + 3 * plan.steps.len())?;
        log::debug!("Plan for {}: {plan}", self.backend.device());
        let mut stable = vec![false; plan.slots.len()];
        plan.stable_slots().for_each(|index| stable[index] = true);
        // A backend that packs filters reads them whenever it needs to.
        let lends = self.memory.is_some() && !self.backend.target().packs_filters;
        let is_lent = |(used, &is_stable): (&SlotUse, &bool)| lends && is_stable && used.read == [true, false, false];
        let lent = plan.slots.iter().zip(&stable).map(is_lent).collect();
        let executor = Fingerprint::of((Arc::as_ptr(&self.backend).addr(), self.precision));
        let (tracer, program) = (LineageTracer::new(&plan, executor), self.session.compile(plan.clone())?);
        let is_on_device = self.memory.is_some();
        Ok(Executable { plan, program, is_on_device, stable, lent, tracer, constants: Constants::default() })
    }

    /// Makes the arena large enough. It only grows, so plans keep their bindings.
    fn reserve(&mut self, plan: &Plan) -> Result<&Buffer> {
        // The old arena goes first: both may not fit.
        let arena = self.arena.take().filter(|arena| arena.bytes() >= plan.arena_bytes);
        let new = || Buffer::partly_used(Place::of(self.memory.as_ref()), plan.arena_bytes, plan.touched_arena_bytes());
        let arena = arena.map_or_else(new, Ok)?;
        Ok(self.arena.insert(arena))
    }
}

/// A plan, the program that a backend made of it, and its constants.
pub(super) struct Executable {
    pub plan: Arc<Plan>,
    /// Whether it runs in a device's own memory.
    pub is_on_device: bool,
    program: Box<dyn Program>,
    /// For each slot, whether it is stable: weights that the pass does not write, and that the set-up stage may read.
    stable: Vec<bool>,
    /// For each slot, whether only the set-up stage reads it, so that it need not stay on a device.
    lent: Vec<bool>,
    tracer: LineageTracer,
    constants: Constants,
}

/// The results of the set-up stage, which all plans that would compute the same ones share.
#[derive(Default)]
struct Constants {
    /// The lineages of the slots in the latest main stage.
    sources: Option<Vec<Lineage>>,
    /// The constants' own, traced from `sources`.
    lineage: Lineage,
    claim: Derived,
    /// The constants of the latest main stage, if a deferred one may follow.
    for_deferred: Option<Buffer>,
}

/// A plan's stable slots, bound for reading. Any other slot has the default lineage and no buffer; nor has a lent one.
pub(super) struct StableSlots {
    handles: Vec<BufferHandle>,
    lineages: Vec<Lineage>,
    /// These keep the memory alive, whatever other threads do to the blobs meanwhile.
    _buffers: Vec<Buffer>,
}

type StorageOf<'a> = &'a dyn Fn(Slot) -> Result<Storage>;

fn storage_for(used: &SlotUse, storage_of: StorageOf<'_>) -> Result<Storage> {
    let storage = storage_of(used.slot)?;
    ensure!(storage.len() == used.count, State, "a blob was reshaped by another thread during a pass");
    Ok(storage)
}

impl Executable {
    pub fn bind_stable(&self, session: &DeviceSession, storage_of: StorageOf<'_>) -> Result<StableSlots> {
        let mut handles = vec![BufferHandle::NONE; self.stable.len()];
        let mut lineages = vec![Lineage::default(); self.stable.len()];
        let mut buffers = Vec::new();
        for (index, used) in self.plan.slots.iter().enumerate().filter(|&(index, _)| self.stable[index]) {
            let storage = storage_for(used, storage_of)?;
            lineages[index] = storage.lineage();
            if self.lent[index] {
                continue;
            }
            let buffer = storage.acquire(Place::of(session.memory.as_ref()), Use::Read)?;
            handles[index] = buffer.handle();
            buffers.push(buffer);
        }
        Ok(StableSlots { handles, lineages, _buffers: buffers })
    }

    /// It is the same for all plans whose latest main stages had one buffer of constants.
    pub fn constants_recipe(&self) -> Fingerprint {
        self.constants.lineage.recipe
    }

    /// Whether the latest main stage had these very values.
    pub fn last_ran_on(&self, stable: &StableSlots) -> bool {
        self.constants.sources.as_ref() == Some(&stable.lineages)
    }

    /// Brings the constants up to date for a main stage.
    ///
    /// # Safety
    /// As for [`Program::run`] of the set-up stage, but for the lent slots and the constants' own buffer.
    unsafe fn set_up(
        &mut self,
        place: Place<'_>,
        sources: &[Lineage],
        bindings: &Bindings,
        storage_of: StorageOf<'_>,
    ) -> Result<Buffer> {
        let Self { plan, program, lent, tracer, constants, .. } = self;
        constants.for_deferred = None;
        let is_first = constants.sources.is_none();
        if constants.sources.as_deref() != Some(sources) {
            let _room = headroom::claim(4 * plan.values.len() * size_of::<Lineage>(), 4)?;
            let (values, lineage) = tracer.trace(sources.to_vec());
            program.note_lineages(&values);
            (constants.sources, constants.lineage) = (Some(sources.to_vec()), lineage);
        }
        let buffer = constants.claim.at(place, constants.lineage, plan.constants_bytes, |constants| {
            let (mut bindings, mut held) = (Bindings { constants, ..bindings.clone() }, Vec::new());
            for (index, used) in plan.slots.iter().enumerate().filter(|&(index, _)| lent[index]) {
                let storage = storage_for(used, storage_of)?;
                // A second set-up means that weights change. Kept on the device, only changed ones travel again.
                let buffer = if is_first { storage.lend(place) } else { storage.acquire(place, Use::Read) }?;
                bindings.slots[index] = buffer.handle();
                held.push(buffer);
            }
            // SAFETY: by the caller; the lent slots are held, and no other program holds these constants.
            unsafe { program.run(Stage::Setup, &bindings) }.map(drop)
        })?;
        constants.for_deferred = (!plan.stage(Stage::Deferred).is_empty()).then(|| buffer.clone());
        Ok(buffer)
    }

    /// Runs the main or the deferred stage. `before_writing` is called when the operands are on the device, and
    /// nothing has been overwritten.
    pub fn run(
        &mut self,
        session: &mut DeviceSession,
        stage: Stage,
        stable: &StableSlots,
        storage_of: StorageOf<'_>,
        before_writing: &mut dyn FnMut() -> Result<()>,
    ) -> Result<f32> {
        let arena = session.reserve(&self.plan)?.handle();
        let mut bindings = Bindings { slots: stable.handles.clone(), arena, constants: BufferHandle::NONE };
        let place = Place::of(session.memory.as_ref());
        // Held for the same reason as those of the stable slots.
        let mut buffers = Vec::new();
        let mut written = Vec::new();
        for (index, used) in self.plan.slots.iter().enumerate() {
            let is_read = used.read[stage as usize];
            let is_written = used.written == Some(stage);
            if self.stable[index] || !is_read && !is_written {
                continue;
            }
            let storage = storage_for(used, storage_of)?;
            if is_written {
                written.push((index, storage, if is_read { Use::Modify } else { Use::Overwrite }));
            } else {
                let buffer = storage.acquire(place, Use::Read)?;
                bindings.slots[index] = buffer.handle();
                buffers.push(buffer);
            }
        }
        before_writing()?;

        let mut attempt = || {
            for (index, storage, usage) in &written {
                let buffer = storage.acquire(place, *usage)?;
                bindings.slots[*index] = buffer.handle();
                buffers.push(buffer);
            }
            // SAFETY: each slot of the stage, and each stable one, is bound to a held buffer of its planned count, in
            // the backend's memory. The arena and the constants have this plan's sizes, and are held too.
            unsafe {
                let constants = match stage {
                    Stage::Deferred if self.plan.stage(stage).is_empty() => return Ok(0.0),
                    Stage::Deferred => self.constants.for_deferred.take(),
                    _ => Some(self.set_up(place, &stable.lineages, &bindings, storage_of)?),
                };
                let constants = constants.ok_or_else(|| error!(Internal, "a deferred stage follows no main stage"))?;
                bindings.constants = constants.handle();
                self.program.run(stage, &bindings)
            }
        };
        let loss = attempt().inspect_err(|_| {
            // What was to be overwritten may hold anything now; for a parameter's diff, it was zeros.
            written.iter().filter(|(.., usage)| *usage == Use::Overwrite).for_each(|(_, storage, _)| storage.discard());
        })?;
        written.iter().try_for_each(|(_, storage, _)| storage.publish())?;
        Ok(loss)
    }
}
