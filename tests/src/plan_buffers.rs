//! The buffers of a plan that a test runs without a net.

use std::collections::HashMap;

use ferrocaffe_engine::ir::Slot;
use ferrocaffe_engine::memory::{Buffer, Place};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Backend, Bindings};

use crate::Outcome;

/// The contents of slots.
pub type Values = HashMap<Slot, Vec<f32>>;

pub struct PlanBuffers<'a> {
    plan: &'a Plan,
    slots: Vec<Buffer>,
    arena: Buffer,
    constants: Buffer,
}

impl<'a> PlanBuffers<'a> {
    /// In the backend's memory. All but the sources hold NaN, which stays where no step writes.
    pub fn new(plan: &'a Plan, sources: &Values, backend: &dyn Backend) -> Outcome<Self> {
        let memory = backend.memory();
        let place = Place::of(memory.as_ref());
        let poisoned = |count: usize| filled(place, &vec![f32::NAN; count]);
        let slots = plan.slots.iter().map(|used| match sources.get(&used.slot) {
            Some(values) => filled(place, values),
            None => poisoned(used.count),
        });
        Ok(Self {
            plan,
            slots: slots.collect::<Outcome<_>>()?,
            arena: poisoned(plan.arena_bytes / size_of::<f32>())?,
            constants: poisoned(plan.constants_bytes / size_of::<f32>())?,
        })
    }

    pub fn bindings(&self) -> Bindings {
        let slots = self.slots.iter().map(Buffer::handle).collect();
        Bindings { slots, arena: self.arena.handle(), constants: self.constants.handle() }
    }

    /// The slots that the plan writes.
    pub fn outputs(&self) -> Outcome<Values> {
        let written = self.plan.slots.iter().zip(&self.slots).filter(|(used, _)| used.written.is_some());
        written.map(|(used, buffer)| Ok((used.slot, read(buffer)?))).collect()
    }
}

fn filled(place: Place<'_>, values: &[f32]) -> Outcome<Buffer> {
    let buffer = Buffer::new(place, values.len())?;
    // SAFETY: the buffer is new, and has room for the values.
    unsafe {
        match place.memory() {
            Some(device) => device.upload(buffer.handle().at(0), values.as_ptr().cast(), size_of_val(values))?,
            None => buffer.host_ptr().copy_from(values.as_ptr(), values.len()),
        }
    }
    Ok(buffer)
}

fn read(buffer: &Buffer) -> Outcome<Vec<f32>> {
    let mut values = vec![0.0_f32; buffer.capacity()];
    // SAFETY: both have that many elements.
    unsafe {
        match buffer.place().memory() {
            Some(device) => device.download(values.as_mut_ptr().cast(), buffer.handle().at(0), buffer.bytes())?,
            None => buffer.host_ptr().copy_to(values.as_mut_ptr(), values.len()),
        }
    }
    Ok(values)
}
