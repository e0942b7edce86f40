//! Loads the library and lists its devices, or says why there are none and what would help.

use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::LazyLock;

use cl3::device::*;
use cl3::error_codes::CL_PLATFORM_NOT_FOUND_KHR;
use cl3::platform::{CL_PLATFORM_NAME, CL_PLATFORM_VERSION};
use cl3::types::{cl_device_id, cl_platform_id};
use ferrocaffe_engine::provider::{Installed, Obstacle};
use ferrocaffe_engine::{Result, settings};
use itertools::Itertools;

use super::{Api, call, check, number, query, text};
use crate::platform;

pub(crate) const PATH_SETTING: &str = "opencl_path";

const OLDEST_VERSION: Version = Version { major: 1, minor: 2 };

/// It is tried once, and never unloaded: drivers keep threads of their own.
static DRIVER: LazyLock<Result<Driver, Obstacle>> = LazyLock::new(Driver::start);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub major: usize,
    pub minor: usize,
}

impl Version {
    /// Of a text such as `OpenCL 3.0 CUDA`.
    fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_whitespace().nth(1)?.split_once('.')?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }
}

/// What a device says of itself.
pub(crate) struct DeviceInfo {
    pub(super) api: Api,
    pub(super) platform_id: cl_platform_id,
    pub(super) id: cl_device_id,
    pub name: String,
    pub vendor: String,
    /// Its name and version.
    pub platform: String,
    pub driver_version: String,
    pub version: Version,
    pub is_gpu: bool,
    pub is_available: bool,
    pub shares_host_memory: bool,
    pub rounds_quotients: bool,
    pub has_denormals: bool,
    pub compute_units: usize,
    pub megahertz: usize,
    pub max_group: usize,
    pub local_bytes: usize,
    pub global_bytes: usize,
    pub allocation_bytes: usize,
    extensions: String,
}

// SAFETY: the ids only name things in the driver, whose functions any thread may call.
unsafe impl Send for DeviceInfo {}
// SAFETY: as above.
unsafe impl Sync for DeviceInfo {}

impl DeviceInfo {
    fn read(api: Api, platform_id: cl_platform_id, id: cl_device_id) -> Result<Self> {
        let ask = |name| query(|size, to, needed| call!(api, clGetDeviceInfo(id, name, size, to, needed)));
        let ask_platform =
            |name| query(|size, to, needed| call!(api, clGetPlatformInfo(platform_id, name, size, to, needed)));
        let (number, text) = (|name| ask(name).map(number), |name| ask(name).map(text));
        let kind = number(CL_DEVICE_TYPE)? as u64;
        Ok(Self {
            api,
            platform_id,
            id,
            name: text(CL_DEVICE_NAME)?,
            vendor: text(CL_DEVICE_VENDOR)?,
            platform: [ask_platform(CL_PLATFORM_NAME)?, ask_platform(CL_PLATFORM_VERSION)?].map(super::text).join(", "),
            driver_version: text(CL_DRIVER_VERSION)?,
            version: Version::parse(&text(CL_DEVICE_VERSION)?).unwrap_or_default(),
            // A simulator calls itself both.
            is_gpu: kind & CL_DEVICE_TYPE_GPU != 0 && kind & CL_DEVICE_TYPE_CPU == 0,
            is_available: number(CL_DEVICE_AVAILABLE)? != 0 && number(CL_DEVICE_COMPILER_AVAILABLE)? != 0,
            shares_host_memory: number(CL_DEVICE_HOST_UNIFIED_MEMORY).is_ok_and(|shares| shares != 0),
            rounds_quotients: number(CL_DEVICE_SINGLE_FP_CONFIG)? as u64 & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0,
            has_denormals: number(CL_DEVICE_SINGLE_FP_CONFIG)? as u64 & CL_FP_DENORM != 0,
            compute_units: number(CL_DEVICE_MAX_COMPUTE_UNITS)?.max(1),
            megahertz: number(CL_DEVICE_MAX_CLOCK_FREQUENCY)?,
            max_group: number(CL_DEVICE_MAX_WORK_GROUP_SIZE)?.min(number(CL_DEVICE_MAX_WORK_ITEM_SIZES)?).max(1),
            local_bytes: number(CL_DEVICE_LOCAL_MEM_SIZE)?,
            global_bytes: number(CL_DEVICE_GLOBAL_MEM_SIZE)?,
            allocation_bytes: number(CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
            extensions: text(CL_DEVICE_EXTENSIONS)?,
        })
    }

    pub fn has_extension(&self, name: &str) -> bool {
        self.extensions.split_whitespace().contains(name)
    }

    /// All on which the meaning of a binary, and the speed of a kernel, depend.
    pub fn identity(&self) -> String {
        format!("{}: {} {}, driver {}", self.platform, self.vendor, self.name, self.driver_version)
    }

    fn is_usable(&self) -> bool {
        self.is_available && self.version >= OLDEST_VERSION
    }
}

struct Driver {
    path: PathBuf,
    /// GPUs with memory of their own, then other GPUs, then the rest.
    devices: Vec<DeviceInfo>,
    /// Why a platform could not list or describe its devices.
    faults: Vec<String>,
}

fn fault(cause: String) -> Obstacle {
    Obstacle { cause, remedy: "install the OpenCL driver again, and check with clinfo".to_owned(), is_absence: false }
}

fn absence(cause: String) -> Obstacle {
    Obstacle { cause, remedy: platform::REMEDY.to_owned(), is_absence: true }
}

impl Driver {
    fn start() -> Result<Self, Obstacle> {
        let _signals = platform::SignalGuard::new();
        let (api, path) = load()?;
        let platforms = list(CL_PLATFORM_NOT_FOUND_KHR, "clGetPlatformIDs", |room, ids, count| {
            api.clGetPlatformIDs(room, ids, count)
        });
        let platforms = platforms.map_err(|cause| fault(format!("OpenCL did not start: {cause}")))?;
        let devices_of = |platform| {
            let ids = list(CL_DEVICE_NOT_FOUND, "clGetDeviceIDs", |room, ids, count| {
                api.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room, ids, count)
            });
            ids.map(|ids| ids.into_iter().map(move |id| DeviceInfo::read(api, platform, id)))
        };
        let outcomes = platforms.into_iter().map(devices_of).flatten_ok().map(Result::flatten);
        let (mut devices, faults): (Vec<_>, _) =
            outcomes.map(|outcome| outcome.map_err(|cause| cause.to_string())).partition_result();
        devices.sort_by_key(|device: &DeviceInfo| (!device.is_gpu, device.shares_host_memory));
        Ok(Self { path, devices, faults })
    }
}

/// The ids from a function that is asked for their number and then for them. It says `none` if there are none.
fn list<Id: Default + Clone>(
    none: i32,
    function: &str,
    ask: impl Fn(u32, *mut Id, *mut u32) -> Option<i32>,
) -> Result<Vec<Id>> {
    let mut count = 0;
    let status = ask(0, ptr::null_mut(), &raw mut count);
    if status == Some(none) {
        return Ok(Vec::new());
    }
    check(status, function)?;
    let mut ids = vec![Id::default(); count as usize];
    if count > 0 {
        check(ask(count, ids.as_mut_ptr(), ptr::null_mut()), function)?;
    }
    Ok(ids)
}

/// The first library in the user's folders, on the system's path, or where vendors put theirs.
fn load() -> Result<(Api, PathBuf), Obstacle> {
    let files_in = |folder: PathBuf| {
        let files = platform::NAMES.iter().filter_map(|name| Path::new(name).file_name());
        files.map(move |name| folder.join(name)).filter(|file| file.is_file())
    };
    let open = |path: PathBuf| {
        // SAFETY: an OpenCL library has well-behaved initialisers, and its functions have the table's types.
        let library = unsafe { cl3::OpenClRuntime::load(&path) };
        let library = library.map_err(|cause| fault(format!("{} cannot be loaded: {cause}", path.display())))?;
        Ok((&**Box::leak(Box::new(library)), path))
    };
    if let Some(named) = settings::folders(PATH_SETTING).into_iter().flat_map(files_in).next() {
        return open(named);
    }
    let usual = platform::FOLDERS.iter().map(PathBuf::from).flat_map(files_in);
    let found = platform::NAMES.iter().map(PathBuf::from).chain(usual).find_map(|path| open(path).ok());
    found.ok_or_else(|| absence(format!("OpenCL's library {} was not found", platform::NAMES[0])))
}

/// The devices that count as GPUs, of which there is at least one.
pub(crate) fn devices() -> Result<Vec<&'static DeviceInfo>, Obstacle> {
    let refused = |cause: ferrocaffe_engine::Error| Obstacle {
        remedy: "correct or unset it".to_owned(),
        ..fault(cause.to_string())
    };
    let admits_all = settings::all_opencl_devices().map_err(refused)?;
    let driver = DRIVER.as_ref().map_err(Obstacle::clone)?;
    let (admitted, others): (Vec<_>, Vec<_>) = driver.devices.iter().partition(|device| admits_all || device.is_gpu);
    let (usable, unusable): (Vec<_>, Vec<_>) = admitted.into_iter().partition(|device| device.is_usable());
    match (&unusable[..], &driver.faults[..], &others[..]) {
        _ if !usable.is_empty() => Ok(usable),
        ([device, ..], ..) => {
            Err(fault(format!("{} is not available with OpenCL 1.2 and a compiler", device.identity())))
        }
        (_, [cause, ..], _) => Err(fault(format!("an OpenCL driver did not start: {cause}"))),
        (.., [device, ..]) => Err(absence(format!(
            "OpenCL has no GPU, only '{}', which FERROCAFFE_OPENCL_DEVICES=all would admit",
            device.name
        ))),
        _ => Err(absence("OpenCL has no device".to_owned())),
    }
}

pub(crate) fn inspect() -> Result<Installed, Obstacle> {
    let version = devices()?.iter().map(|device| &device.platform).unique().join("; ");
    DRIVER.as_ref().map(|driver| Installed { version, path: driver.path.clone() }).map_err(Obstacle::clone)
}
