//! What is computed from weights alone, such as folded and packed filters. The process keeps one copy of each.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Weak};

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::storage::new_version;
use super::{Buffer, BufferHandle, HostBuffer, Place};
use crate::{Result, error};

/// A hash that is long enough to stand for what it was made from. Its keys are drawn anew in each process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Fingerprint([u64; 2]);

impl Fingerprint {
    pub fn of(facts: impl Hash) -> Self {
        static HASHERS: Lazy<[RandomState; 2]> = Lazy::new(Default::default);
        Self(HASHERS.each_ref().map(|hasher| hasher.hash_one(&facts)))
    }
}

/// Where a stable value comes from. Values of one lineage are equal, in whichever net or plan they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lineage {
    /// Which storages it is computed from, and how.
    pub recipe: Fingerprint,
    /// The versions of those storages.
    pub state: Fingerprint,
}

impl Lineage {
    pub(super) fn of_storage(identity: u64, version: u64) -> Self {
        Self { recipe: Fingerprint([identity, 0]), state: Fingerprint([version, 0]) }
    }

    /// That of a value which equals no other.
    pub fn unique() -> Self {
        Self::of_storage(new_version(), 0)
    }

    /// That of what a method makes of some values.
    pub fn derived(method: impl Hash, operands: &[Self]) -> Self {
        let each = |part: fn(&Self) -> Fingerprint| operands.iter().map(part).collect::<Vec<_>>();
        Self {
            recipe: Fingerprint::of((method, each(|operand| operand.recipe))),
            state: Fingerprint::of(each(|operand| operand.state)),
        }
    }
}

static RESULTS: Lazy<Mutex<HashMap<Fingerprint, Weak<Shared>>>> = Lazy::new(Mutex::default);

/// The latest result of a recipe.
struct Shared {
    recipe: Fingerprint,
    latest: Mutex<Option<(Fingerprint, Buffer)>>,
}

impl Shared {
    fn find(recipe: Fingerprint) -> Arc<Self> {
        let mut results = RESULTS.lock();
        results.get(&recipe).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shared = Arc::new(Self { recipe, latest: Mutex::new(None) });
            results.insert(recipe, Arc::downgrade(&shared));
            shared
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut results = RESULTS.lock();
        // Another thread may have entered a successor already.
        if results.get(&self.recipe).is_some_and(|entry| entry.strong_count() == 0) {
            results.remove(&self.recipe);
        }
    }
}

/// One user's claim on a derived value, whose memory is freed with the last claim.
#[derive(Default)]
pub struct Derived(Option<Arc<Shared>>);

impl Derived {
    /// The value of a lineage, on the host. It stays as it is for as long as the result is held.
    /// `compute` is called, with room for so many bytes, unless someone has computed it already.
    pub fn on_host(
        &mut self,
        lineage: Lineage,
        bytes: usize,
        compute: impl FnOnce(BufferHandle) -> Result<()>,
    ) -> Result<Arc<HostBuffer>> {
        match self.at(Place::Host, lineage, bytes, compute)? {
            Buffer::Host(buffer) => Ok(buffer),
            Buffer::Device(_) => Err(error!(Internal, "a value of the host is on a device")),
        }
    }

    /// As [`Derived::on_host`], at any place.
    pub(crate) fn at(
        &mut self,
        place: Place<'_>,
        lineage: Lineage,
        bytes: usize,
        compute: impl FnOnce(BufferHandle) -> Result<()>,
    ) -> Result<Buffer> {
        self.0.take_if(|shared| shared.recipe != lineage.recipe);
        // The lock makes all who need the value wait for the one who computes it.
        let mut latest = self.0.get_or_insert_with(|| Shared::find(lineage.recipe)).latest.lock();
        latest.take_if(|(_, buffer)| !buffer.is_at(place) || buffer.bytes() != bytes);
        if let Some((_, buffer)) = latest.as_ref().filter(|(state, _)| *state == lineage.state) {
            return Ok(buffer.clone());
        }
        // Weights in training change all the time, and a GPU's captured graphs need their buffers to stay.
        let unused = latest.take().map(|(_, buffer)| buffer).filter(Buffer::is_sole_owner);
        let buffer = unused.map_or_else(|| Buffer::with_bytes(place, bytes), Ok)?;
        compute(buffer.handle())?;
        *latest = Some((lineage.state, buffer.clone()));
        Ok(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(lineage: Lineage) -> Lineage {
        Lineage { state: Fingerprint::of(lineage.state), ..lineage }
    }

    fn is_computed(claim: &mut Derived, lineage: Lineage) -> bool {
        let mut is_computed = false;
        let compute = |_| {
            is_computed = true;
            Ok(())
        };
        claim.on_host(lineage, 4, compute).unwrap();
        is_computed
    }

    #[test]
    fn a_value_is_computed_once_and_goes_with_its_last_claim() {
        let (lineage, [mut first, mut second]) = (Lineage::unique(), <[Derived; 2]>::default());
        assert!(is_computed(&mut first, lineage) && !is_computed(&mut second, lineage));
        assert!(is_computed(&mut second, changed(lineage)) && !is_computed(&mut first, changed(lineage)));
        drop((first, second));
        assert!(!RESULTS.lock().contains_key(&lineage.recipe));
    }

    #[test]
    fn memory_is_reused_unless_a_pass_holds_it() {
        let (lineage, [mut first, mut second]) = (Lineage::unique(), <[Derived; 2]>::default());
        let address = first.on_host(lineage, 4, |_| Ok(())).unwrap().as_ptr();
        let held = second.on_host(changed(lineage), 4, |_| Ok(())).unwrap();
        assert_eq!(held.as_ptr(), address);
        assert_ne!(first.on_host(lineage, 4, |_| Ok(())).unwrap().as_ptr(), held.as_ptr());
    }

    #[test]
    fn a_failed_computation_is_tried_again() {
        let (lineage, mut claim) = (Lineage::unique(), Derived::default());
        assert!(is_computed(&mut claim, lineage));
        assert!(claim.on_host(changed(lineage), 4, |_| Err(error!(Device, "it failed"))).is_err());
        assert!(is_computed(&mut claim, lineage));
    }
}
