//! Decodes batches of JPEG files with nvJPEG: in the card's own decoders if it has any, or else in kernels.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::CUstream;
use ferrocaffe_engine::images::Jpeg;
use ferrocaffe_engine::provider::Installed;
use ferrocaffe_engine::{Address, Result, ensure, error};

use crate::driver::{self, Context, Stream};
use crate::libraries::{function_table, search};
use crate::platform;

type Handle = *mut c_void;
type State = *mut c_void;

const MAX_COMPONENTS: usize = 4;

/// `nvjpegImage_t`.
#[repr(C)]
struct Planes {
    starts: [Address; MAX_COMPONENTS],
    pitches: [usize; MAX_COMPONENTS],
}

function_table!(Library {
    fn nvjpegGetProperty(c_int, *mut c_int) -> c_int;
    fn nvjpegCreateEx(c_int, *mut c_void, *mut c_void, c_uint, *mut Handle) -> c_int;
    fn nvjpegDestroy(Handle) -> c_int;
    fn nvjpegJpegStateCreate(Handle, *mut State) -> c_int;
    fn nvjpegJpegStateDestroy(State) -> c_int;
    fn nvjpegGetImageInfo(Handle, *const u8, usize, *mut c_int, *mut c_int, *mut c_int, *mut c_int) -> c_int;
    fn nvjpegDecodeBatchedInitialize(Handle, State, c_int, c_int, c_int) -> c_int;
    fn nvjpegDecodeBatched(Handle, State, *const *const u8, *const usize, *mut c_void, CUstream) -> c_int;
});

const BACKEND_GPU_HYBRID: c_int = 2;
const BACKEND_HARDWARE: c_int = 3;
/// As libjpeg does.
const UPSAMPLING_WITH_INTERPOLATION: c_uint = 1 << 5;
const OUTPUT_Y: c_int = 2;
const OUTPUT_BGR: c_int = 4;
const STATUS_ALLOCATOR_FAILURE: c_int = 5;

pub(crate) fn load(major: usize) -> Result<(Library, Installed)> {
    let loaded = search::load(&format!("{}nvjpeg{}", platform::PREFIX, platform::suffix(major)), &[])?;
    let library = Library::resolve(&loaded)?;
    let [actual, minor, patch] = [0, 1, 2].map(|property| {
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        unsafe { (library.nvjpegGetProperty)(property, &mut number) };
        number
    });
    let (version, path) = (format!("{actual}.{minor}.{patch}"), loaded.file("nvjpegGetProperty"));
    ensure!(actual as usize == major, Device, "{} is really version {version}", path.display());
    Ok((library, Installed { version, path }))
}

fn check(status: c_int, function: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        STATUS_ALLOCATOR_FAILURE => Err(driver::out_of_memory(&format!("{function} needs more"))),
        _ => Err(driver::blame_full_card(error!(Device, "{function} failed with status {status}"))),
    }
}

/// A file, and room for its planes. Each is as high as the image, and its rows are `pitch` bytes apart.
pub(crate) struct Job<'a> {
    pub jpeg: &'a Jpeg,
    pub planes: Address,
    pub pitch: usize,
}

pub(crate) struct Decoder {
    library: &'static Library,
    context: Context,
    handle: Handle,
    state: State,
    /// The size of the batches, and their format, that the state is ready for.
    ready_for: Option<(usize, c_int)>,
}

// SAFETY: nvJPEG lets any one thread at a time use a state.
unsafe impl Send for Decoder {}

impl Decoder {
    /// The context must be bound. The driver may compile, so call it on a large stack.
    pub fn new(library: &'static Library, context: Context) -> Result<Self> {
        let null = ptr::null_mut();
        let mut decoder = Self { library, context, handle: null, state: null, ready_for: None };
        let create = |backend| {
            let mut handle = null;
            // SAFETY: the pointer is to a local, and null asks for the library's own allocators.
            let status =
                unsafe { (library.nvjpegCreateEx)(backend, null, null, UPSAMPLING_WITH_INTERPOLATION, &mut handle) };
            check(status, "nvjpegCreateEx").map(|()| handle)
        };
        let in_kernels = |cause| {
            log::debug!("JPEG files are decoded in kernels, for want of the card's decoders: {cause}");
            create(BACKEND_GPU_HYBRID)
        };
        decoder.handle = create(BACKEND_HARDWARE).or_else(in_kernels)?;
        // SAFETY: the handle is alive, and the pointer is to a field.
        check(unsafe { (library.nvjpegJpegStateCreate)(decoder.handle, &mut decoder.state) }, "nvjpegJpegStateCreate")?;
        Ok(decoder)
    }

    /// The height and width that nvJPEG reads in a file, and so would write.
    fn size_of(&self, bytes: &[u8]) -> Option<[usize; 2]> {
        let (mut components, mut subsampling, [mut widths, mut heights]) = (0, 0, [[0; MAX_COMPONENTS]; 2]);
        // SAFETY: the length is the slice's, and the arrays have room for every component.
        let status = unsafe {
            (self.library.nvjpegGetImageInfo)(
                self.handle,
                bytes.as_ptr(),
                bytes.len(),
                &mut components,
                &mut subsampling,
                widths.as_mut_ptr(),
                heights.as_mut_ptr(),
            )
        };
        (status == 0).then_some([heights[0] as usize, widths[0] as usize])
    }

    /// Enqueues the decoding to gray, or to blue, green and red. An error of the kind `File` blames some file.
    ///
    /// # Safety
    /// Each job must have room for so many planes. That, and the files, must last until the stream has finished.
    pub unsafe fn decode(&mut self, jobs: &[Job<'_>], channels: usize, stream: &Stream) -> Result<()> {
        let are_known = jobs.iter().all(|Job { jpeg, .. }| self.size_of(&jpeg.bytes) == Some(jpeg.size));
        ensure!(are_known, File, "nvJPEG cannot read the header of a file");
        let (library, format) = (self.library, if channels == 1 { OUTPUT_Y } else { OUTPUT_BGR });
        if self.ready_for.take() != Some((jobs.len(), format)) {
            // SAFETY: the handle and its state are alive.
            let status = unsafe {
                (library.nvjpegDecodeBatchedInitialize)(self.handle, self.state, jobs.len() as c_int, 1, format)
            };
            check(status, "nvjpegDecodeBatchedInitialize")?;
        }
        let (starts, lengths): (Vec<_>, Vec<_>) =
            jobs.iter().map(|Job { jpeg, .. }| (jpeg.bytes.as_ptr(), jpeg.bytes.len())).unzip();
        let planes_of = |&Job { jpeg, planes, pitch }: &Job<'_>| {
            let start = |channel| if channel < channels { planes + channel * jpeg.size[0] * pitch } else { 0 };
            let starts: [Address; MAX_COMPONENTS] = std::array::from_fn(start);
            Planes { starts, pitches: starts.map(|start| if start == 0 { 0 } else { pitch }) }
        };
        let mut planes: Vec<Planes> = jobs.iter().map(planes_of).collect();
        // SAFETY: the three lists have the length that the state is ready for, and the caller vouches for the memory.
        let status = unsafe {
            let (starts, lengths, planes) = (starts.as_ptr(), lengths.as_ptr(), planes.as_mut_ptr().cast());
            (library.nvjpegDecodeBatched)(self.handle, self.state, starts, lengths, planes, stream.raw())
        };
        // Damaged data gives any status. A fault of the card shows again in the driver's next call.
        ensure!(matches!(status, 0 | STATUS_ALLOCATOR_FAILURE), File, "nvJPEG refuses a file, with status {status}");
        check(status, "nvjpegDecodeBatched")?;
        self.ready_for = Some((jobs.len(), format));
        Ok(())
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        let _bound = self.context.bind();
        // SAFETY: both are ours, and every batch ends with a synchronisation.
        driver::between_captures(|| unsafe {
            if !self.state.is_null() {
                (self.library.nvjpegJpegStateDestroy)(self.state);
            }
            if !self.handle.is_null() {
                (self.library.nvjpegDestroy)(self.handle);
            }
        });
    }
}
