//! cuDNN's graph API: the library, handles, and descriptors that own what they refer to.

mod graph;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Attribute, cudnnBackendAttributeType_t as Type, cudnnBackendDescriptor_t,
    cudnnBackendDescriptorType_t as Kind, cudnnHandle_t,
};
use cudarc::driver::sys::CUstream;
use ferrocaffe_engine::{Result, ensure, error};
pub(crate) use graph::{Engines, ExecutionPlan, Role};

use crate::driver::{self, Stream};
use crate::libraries::search::Loaded;
use crate::libraries::{describe_version, function_table};

/// Statuses from here on are failures inside cuDNN, not refusals of a request.
const INTERNAL_ERROR: c_int = 4000;

/// `CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED`.
const NO_DEVICE_MEMORY: c_int = 4004;

function_table!(Functions {
    fn cudnnGetVersion() -> usize;
    fn cudnnGetCudartVersion() -> usize;
    fn cudnnGetErrorString(c_int) -> *const c_char;
    fn cudnnGetLastErrorString(*mut c_char, usize);
    fn cudnnCreate(*mut cudnnHandle_t) -> c_int;
    fn cudnnDestroy(cudnnHandle_t) -> c_int;
    fn cudnnSetStream(cudnnHandle_t, CUstream) -> c_int;
    fn cudnnBackendCreateDescriptor(Kind, *mut cudnnBackendDescriptor_t) -> c_int;
    fn cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t) -> c_int;
    fn cudnnBackendSetAttribute(cudnnBackendDescriptor_t, Attribute, Type, i64, *const c_void) -> c_int;
    fn cudnnBackendGetAttribute(cudnnBackendDescriptor_t, Attribute, Type, i64, *mut i64, *mut c_void) -> c_int;
    fn cudnnBackendFinalize(cudnnBackendDescriptor_t) -> c_int;
    fn cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) -> c_int;
});

pub(crate) struct Library {
    functions: Functions,
    pub version: usize,
    pub cuda_major: usize,
    /// Its version and file, for messages.
    pub origin: String,
}

impl Library {
    pub fn new(library: &Loaded) -> Result<Self> {
        let functions = Functions::resolve(library)?;
        // SAFETY: neither takes an argument or needs a device.
        let (version, cuda) = unsafe { ((functions.cudnnGetVersion)(), (functions.cudnnGetCudartVersion)()) };
        let origin = format!("cuDNN {} ({})", describe_version(version), library.path.display());
        Ok(Self { functions, version, cuda_major: cuda / 1000, origin })
    }

    fn check(&self, status: c_int, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        if status == NO_DEVICE_MEMORY {
            return Err(driver::out_of_memory("cuDNN needs more"));
        }
        let mut detail = [0_u8; 512];
        // SAFETY: the first gives a static string for any status, and the second stays within the length.
        let name = unsafe {
            (self.functions.cudnnGetLastErrorString)(detail.as_mut_ptr().cast(), detail.len() - 1);
            CStr::from_ptr((self.functions.cudnnGetErrorString)(status)).to_string_lossy()
        };
        let detail = CStr::from_bytes_until_nul(&detail).unwrap_or_default().to_string_lossy();
        let error = error!(Device, "{} cannot {action}: {name} {detail}", self.origin);
        Err(if status >= INTERNAL_ERROR { driver::blame_full_card(error) } else { error })
    }
}

/// A handle for one stream.
pub(crate) struct Handle {
    library: &'static Library,
    raw: cudnnHandle_t,
}

// SAFETY: any thread may use a handle, one at a time.
unsafe impl Send for Handle {}

impl Handle {
    /// The stream must outlive the handle.
    pub fn new(library: &'static Library, stream: &Stream) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the handle is valid once made.
        unsafe {
            library.check((library.functions.cudnnCreate)(&mut raw), "start")?;
            let handle = Self { library, raw };
            library.check((library.functions.cudnnSetStream)(raw, stream.raw()), "take a stream")?;
            Ok(handle)
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its work has finished.
        driver::between_captures(|| unsafe { (self.library.functions.cudnnDestroy)(self.raw) });
    }
}

/// The value of an attribute.
enum Setting<'a> {
    Integers(&'a [i64]),
    Float(f32),
    Flag(bool),
    /// A member of the enum of that type.
    Member(Type, u32),
    Pointers(&'a [usize]),
    Handle(&'a Handle),
    Children(&'a [&'a Arc<Descriptor>]),
}

struct Descriptor {
    library: &'static Library,
    raw: cudnnBackendDescriptor_t,
    /// Those that it refers to, which must live as long.
    children: Vec<Arc<Self>>,
}

// SAFETY: a descriptor is not tied to a thread, and belongs to one session, whose lock serialises its use.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    fn blank(library: &'static Library, kind: Kind) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        let status = unsafe { (library.functions.cudnnBackendCreateDescriptor)(kind, &mut raw) };
        library.check(status, "make a descriptor")?;
        Ok(Self { library, raw, children: Vec::new() })
    }

    /// A finalised descriptor.
    fn new(library: &'static Library, kind: Kind, settings: &[(Attribute, Setting<'_>)]) -> Result<Arc<Self>> {
        let mut descriptor = Self::blank(library, kind)?;
        for (name, setting) in settings {
            match *setting {
                Setting::Integers(values) => descriptor.set(*name, Type::CUDNN_TYPE_INT64, values),
                Setting::Float(value) => descriptor.set(*name, Type::CUDNN_TYPE_FLOAT, &[value]),
                Setting::Flag(value) => descriptor.set(*name, Type::CUDNN_TYPE_BOOLEAN, &[value]),
                Setting::Member(of, value) => descriptor.set(*name, of, &[value]),
                Setting::Pointers(values) => descriptor.set(*name, Type::CUDNN_TYPE_VOID_PTR, values),
                Setting::Handle(handle) => descriptor.set(*name, Type::CUDNN_TYPE_HANDLE, &[handle.raw]),
                Setting::Children(children) => {
                    descriptor.children.extend(children.iter().map(|&child| child.clone()));
                    let raw: Vec<_> = children.iter().map(|child| child.raw).collect();
                    descriptor.set(*name, Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, &raw)
                }
            }?;
        }
        // SAFETY: the descriptor and its children are alive.
        library.check(unsafe { (library.functions.cudnnBackendFinalize)(descriptor.raw) }, "accept a descriptor")?;
        Ok(Arc::new(descriptor))
    }

    fn set<T>(&self, name: Attribute, of: Type, values: &[T]) -> Result<()> {
        let set = self.library.functions.cudnnBackendSetAttribute;
        // SAFETY: `Descriptor::new` pairs each type with its representation, and cuDNN copies the values.
        self.library
            .check(unsafe { set(self.raw, name, of, values.len() as i64, values.as_ptr().cast()) }, "set an attribute")
    }

    /// Fills the start of `values`, and returns how many there are.
    ///
    /// # Safety
    /// `T` must represent the type. Enums are read as integers, since a newer library has more members.
    unsafe fn get<T>(&self, name: Attribute, of: Type, values: &mut [T]) -> Result<usize> {
        let (get, mut count) = (self.library.functions.cudnnBackendGetAttribute, 0);
        // SAFETY: the caller vouches for the type, and cuDNN stays within the length.
        let status = unsafe { get(self.raw, name, of, values.len() as i64, &mut count, values.as_mut_ptr().cast()) };
        self.library.check(status, "read an attribute")?;
        ensure!(count >= 0, Device, "{} counts {count} values of an attribute", self.library.origin);
        Ok((count as usize).min(values.len()))
    }

    /// Up to `most` descriptors that an attribute holds.
    fn get_descriptors(self: &Arc<Self>, name: Attribute, kind: Kind, most: usize) -> Result<Vec<Arc<Self>>> {
        let blanks = (0..most).map(|_| Self::blank(self.library, kind)).collect::<Result<Vec<_>>>()?;
        let mut raw: Vec<_> = blanks.iter().map(|blank| blank.raw).collect();
        // SAFETY: descriptors are read by filling ones that exist.
        let count = unsafe { self.get(name, Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut raw)? };
        let adopt = |mut descriptor: Self| {
            descriptor.children.push(self.clone());
            Arc::new(descriptor)
        };
        Ok(blanks.into_iter().take(count).map(adopt).collect())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours, and whatever referred to it held it.
        unsafe { (self.library.functions.cudnnBackendDestroyDescriptor)(self.raw) };
    }
}
