//! Caffe's blob: a shape, values and their gradient.

use std::fmt;
use std::sync::{Arc, Weak};

use ferrocaffe_proto::weights::StoredBlob;
use parking_lot::Mutex;

use crate::memory::{Storage, Watcher, Watchers};
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure};

/// A handle to a blob. Clones are the same blob, and any thread may use them.
#[derive(Clone)]
pub struct Blob(Arc<Mutex<Parts>>);

#[derive(Clone)]
struct Parts {
    shape: Shape,
    data: Storage,
    diff: Storage,
    /// The diff is what [`Blob::share_diff`] was given.
    has_foreign_diff: bool,
    /// They hear of a new shape or storage.
    watchers: Watchers,
}

impl Blob {
    /// A blob of zeros. It takes no memory until it is used.
    pub fn new(shape: &[usize]) -> Result<Self> {
        shape::check(shape)?;
        let count = shape::count(shape);
        Ok(Self::from_parts(shape.to_vec(), count))
    }

    /// A blob with one axis and no elements.
    pub(crate) fn empty() -> Self {
        Self::from_parts(vec![0], 0)
    }

    fn from_parts(shape: Shape, count: usize) -> Self {
        let (data, diff) = (Storage::new(count), Storage::new(count));
        Self(Arc::new(Mutex::new(Parts { shape, data, diff, has_foreign_diff: false, watchers: Watchers::default() })))
    }

    pub fn shape(&self) -> Shape {
        self.0.lock().shape.clone()
    }

    pub fn has_shape(&self, shape: &[usize]) -> bool {
        let parts = self.0.lock();
        parts.shape == shape && parts.data.len() == shape::count(shape)
    }

    pub fn count(&self) -> usize {
        self.0.lock().data.len()
    }

    pub fn data(&self) -> Storage {
        self.0.lock().data.clone()
    }

    pub fn diff(&self) -> Storage {
        self.0.lock().diff.clone()
    }

    /// Alerts the watcher when the blob next gets another shape or storage.
    pub(crate) fn watch(&self, watcher: &Weak<dyn Watcher>) {
        self.0.lock().watchers.add(watcher.clone());
    }

    /// Alerts the watcher when the shape or the data next changes.
    pub(crate) fn watch_data(&self, watcher: &Weak<dyn Watcher>) {
        self.watch(watcher);
        self.data().watch(watcher.clone());
    }

    /// Whether both handles are to the same blob.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Changes the shape. Within the largest count so far the values stay; beyond it they become zeros, and old host
    /// views are retired.
    pub fn reshape(&self, shape: &[usize]) -> Result<()> {
        let parts = &mut *self.0.lock();
        let count = shape::count(shape);
        if parts.shape == shape && parts.data.len() == count {
            return Ok(());
        }
        shape::check(shape)?;
        parts.watchers.alert();
        parts.shape = shape.to_vec();
        parts.has_foreign_diff &= parts.diff.can_hold(count);
        for storage in [&mut parts.data, &mut parts.diff] {
            let resized = storage.resized(count);
            if !resized.is_same(storage) {
                storage.retire();
            }
            *storage = resized;
        }
        Ok(())
    }

    /// Copies the data of another blob, or its diff into this one's diff. The shapes must be equal unless `reshape`.
    pub fn copy_from(&self, source: &Self, diff: bool, reshape: bool) -> Result<()> {
        let source = source.0.lock().clone();
        if reshape {
            self.reshape(&source.shape)?;
        }
        let own = self.0.lock().clone();
        let (from, to) = (describe(&source.shape), describe(&own.shape));
        ensure!(own.shape == source.shape, Shape, "cannot copy a blob of shape {from} into one of shape {to}");
        if diff { own.diff.copy_from(&source.diff) } else { own.data.copy_from(&source.data) }
    }

    /// Uses the memory of another blob's data from now on.
    pub fn share_data(&self, owner: &Self) -> Result<()> {
        self.share(owner.data(), |parts| &mut parts.data)
    }

    /// Uses the memory of another blob's diff from now on.
    pub fn share_diff(&self, owner: &Self) -> Result<()> {
        self.alias_diff(owner)?;
        self.0.lock().has_foreign_diff = true;
        Ok(())
    }

    /// [`Blob::share_diff`] on a net's behalf.
    pub(crate) fn alias_diff(&self, owner: &Self) -> Result<()> {
        self.share(owner.diff(), |parts| &mut parts.diff)
    }

    /// Whether the user has chosen the diff's memory, which a net then leaves alone.
    pub(crate) fn has_foreign_diff(&self) -> bool {
        self.0.lock().has_foreign_diff
    }

    fn share(&self, storage: Storage, part: fn(&mut Parts) -> &mut Storage) -> Result<()> {
        let mut parts = self.0.lock();
        let own = part(&mut parts);
        let (needed, offered) = (own.len(), storage.len());
        ensure!(needed == offered, Shape, "a blob of {needed} elements cannot share the memory of one of {offered}");
        if !std::mem::replace(own, storage.clone()).is_same(&storage) {
            parts.watchers.alert();
        }
        Ok(())
    }

    /// The diff, or else the data.
    pub fn part(&self, diff: bool) -> Storage {
        if diff { self.diff() } else { self.data() }
    }

    /// The sum of the absolute values.
    pub fn asum(&self, diff: bool) -> Result<f32> {
        Ok(self.part(diff).sum_of(f64::abs)? as f32)
    }

    /// The sum of the squares.
    pub fn sumsq(&self, diff: bool) -> Result<f32> {
        Ok(self.part(diff).sum_of(|value| value.powi(2))? as f32)
    }

    pub fn scale(&self, diff: bool, factor: f32) -> Result<()> {
        self.part(diff).write(|values| values.iter_mut().for_each(|value| *value *= factor))
    }

    /// Subtracts the diff from the data.
    pub fn update(&self) -> Result<()> {
        let (data, diff) = (self.data(), self.diff().to_vec()?);
        ensure!(data.len() == diff.len(), State, "the blob was reshaped during its update");
        data.write(|values| values.iter_mut().zip(diff).for_each(|(value, step)| *value -= step))
    }

    /// The blob as a file holds it.
    pub fn to_stored(&self, with_diff: bool) -> Result<StoredBlob> {
        let Parts { shape, data, diff, .. } = self.0.lock().clone();
        let diff = if with_diff { diff.to_vec()? } else { Vec::new() };
        Ok(StoredBlob { shape, legacy_shape: false, data: data.to_vec()?, diff })
    }

    /// Fails unless a stored blob has this one's shape. Old files give every shape four axes, with ones in front.
    pub fn check_fits(&self, stored: &StoredBlob) -> Result<()> {
        let own = self.shape();
        let mut expected = own.clone();
        if stored.legacy_shape && own.len() < 4 {
            expected.splice(..0, vec![1; 4 - own.len()]);
        }
        // Converters store a scalar, such as Normalize's shared scale, with one axis.
        let fits = stored.shape == expected || (own.is_empty() && stored.shape == [1]);
        let (given, own) = (describe(&stored.shape), describe(&own));
        ensure!(fits, Shape, "the stored blob has shape {given}, but {own} is needed");
        Ok(())
    }

    /// Takes the values of a stored blob, and its diff if it has one. The shapes must fit unless `reshape`.
    pub fn load(&self, stored: &StoredBlob, reshape: bool) -> Result<()> {
        if reshape {
            self.reshape(&stored.shape)?;
        }
        self.check_fits(stored)?;
        self.data().set(&stored.data)?;
        if stored.diff.is_empty() { Ok(()) } else { self.diff().set(&stored.diff) }
    }
}

impl Default for Blob {
    /// A blob with no axes and, unlike a scalar, no elements: what Caffe makes before the first reshape.
    fn default() -> Self {
        Self::from_parts(Shape::new(), 0)
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({})", describe(&self.shape()))
    }
}
