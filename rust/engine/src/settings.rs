//! Settings. Each is an environment variable `FERROCAFFE_<NAME>`; a value given to [`set`] wins over it.

use std::collections::HashMap;
use std::path::PathBuf;

use ferrocaffe_proto::limits::MAX_PIXELS;
use once_cell::sync::{Lazy, OnceCell};
use parking_lot::RwLock;

use crate::images::Decoder;
use crate::{Precision, Result, context, ensure, error, platform};

/// The engine's own. Each provider of GPUs may add one.
const NAMES: [&str; 7] =
    ["precision", "cache_dir", "plan_cache_mib", "threads", "cpu_fallback", "max_pixels", "decoder"];

/// Those that choose among GPUs.
const GPU_NAMES: [&str; 2] = ["gpu_backend", "opencl_devices"];

static OVERRIDES: Lazy<RwLock<HashMap<String, String>>> = Lazy::new(RwLock::default);

/// The names that [`set`] accepts, once the providers are installed.
pub fn names() -> Vec<&'static str> {
    let of_providers = context::gpu_providers().iter().filter_map(|provider| provider.path_setting());
    NAMES.into_iter().chain(GPU_NAMES).chain(of_providers).collect()
}

/// Overrides the environment.
pub fn set(name: &str, value: &str) -> Result<()> {
    ensure!(names().contains(&name), InvalidArgument, "unknown setting '{name}'; there are {}", names().join(", "));
    OVERRIDES.write().insert(name.to_owned(), value.to_owned());
    Ok(())
}

fn get(name: &str) -> Option<String> {
    let value = OVERRIDES.read().get(name).cloned().or_else(|| std::env::var(variable(name)).ok())?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// What [`set`] was given, as the environment of a child process.
pub fn overrides_as_variables() -> Vec<(String, String)> {
    OVERRIDES.read().iter().map(|(name, value)| (variable(name), value.clone())).collect()
}

/// The environment variable of a setting.
pub fn variable(name: &str) -> String {
    format!("FERROCAFFE_{}", name.to_uppercase())
}

fn parsed<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(value) = get(name) else { return Ok(None) };
    let refused =
        || error!(InvalidArgument, "{} (ferrocaffe.{name}) is '{value}'; expected {expected}", variable(name));
    parse(&value.to_lowercase()).map(Some).ok_or_else(refused)
}

/// The precision that the user asked for, if any.
pub fn precision() -> Result<Option<Precision>> {
    parsed("precision", "fp32, tf32, bf16, fp16 or int8", |value| value.parse().ok())
}

/// The number of CPU threads that the user asked for, if any.
pub fn threads() -> Result<Option<usize>> {
    parsed("threads", "a whole number from 1 to 4096", |value| value.parse().ok().filter(|n| (1..=4096).contains(n)))
}

/// The memory in which all nets on the CPU together keep plans for earlier shapes.
pub fn plan_cache_bytes() -> Result<usize> {
    let mebibytes = parsed("plan_cache_mib", "a whole number", |value| value.parse::<usize>().ok())?;
    Ok(mebibytes.unwrap_or(64).saturating_mul(1 << 20))
}

/// The threads that the process's work may use: the setting, or else `OMP_NUM_THREADS`, or else its cores.
pub fn usable_threads() -> Result<usize> {
    let open_mp = || open_mp_threads(&std::env::var("OMP_NUM_THREADS").ok()?);
    Ok(threads()?.or_else(open_mp).unwrap_or_else(platform::usable_cores).min(4096))
}

/// The variable lists a count for each level of nesting. It is not ours, so nonsense in it is passed over.
fn open_mp_threads(value: &str) -> Option<usize> {
    value.split(',').next()?.trim().parse().ok().filter(|&threads| threads > 0)
}

/// The most pixels that an image may have.
pub fn max_pixels() -> Result<usize> {
    let limit = |value: &str| value.parse().ok().filter(|pixels| (1..=MAX_PIXELS).contains(pixels));
    Ok(parsed("max_pixels", &format!("a whole number from 1 to {MAX_PIXELS}"), limit)?.unwrap_or(MAX_PIXELS))
}

/// What decodes JPEG files.
pub fn decoder() -> Result<Decoder> {
    let named = |value: &str| match value {
        "cpu" => Some(Decoder::Cpu),
        "gpu" => Some(Decoder::Gpu),
        _ => None,
    };
    Ok(parsed("decoder", "cpu or gpu", named)?.unwrap_or_default())
}

/// Whether a request for an unusable GPU may run on the CPU.
pub fn cpu_fallback() -> Result<bool> {
    let switch = |value: &str| match value {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    };
    Ok(parsed("cpu_fallback", "true or false", switch)?.unwrap_or(false))
}

/// The family of GPUs that the user asked for, by its provider's name. `None` leaves the choice open.
pub fn gpu_backend() -> Result<Option<&'static str>> {
    let named = |value: &str| ["auto", "cuda", "opencl"].into_iter().find(|&name| name == value);
    Ok(parsed("gpu_backend", "auto, cuda or opencl", named)?.filter(|&name| name != "auto"))
}

/// Whether OpenCL's CPU devices count as GPUs.
pub fn all_opencl_devices() -> Result<bool> {
    let is_all = |value: &str| ["gpu", "all"].contains(&value).then_some(value == "all");
    Ok(parsed("opencl_devices", "gpu or all", is_all)?.unwrap_or(false))
}

/// The folders that a setting lists, in the manner of `PATH`.
pub fn folders(name: &str) -> Vec<PathBuf> {
    get(name).map(|paths| std::env::split_paths(&paths).collect()).unwrap_or_default()
}

type Unpack = Box<dyn Fn() -> Vec<PathBuf> + Send + Sync>;

static UNPACK: OnceCell<Unpack> = OnceCell::new();

/// Lets a front end offer the GPU libraries that it ships. `unpack` is called at most once, and only on demand.
pub fn offer_bundled_libraries(unpack: impl Fn() -> Vec<PathBuf> + Send + Sync + 'static) {
    UNPACK.get_or_init(|| Box::new(unpack));
}

/// The folders with those libraries, which a provider searches after the ones that the user named.
pub fn bundled_libraries() -> Vec<PathBuf> {
    static FOLDERS: OnceCell<Vec<PathBuf>> = OnceCell::new();
    UNPACK.get().map(|unpack| FOLDERS.get_or_init(unpack).clone()).unwrap_or_default()
}

/// Where compiled kernels are kept, if the user has such a place.
pub fn cache_dir() -> Option<PathBuf> {
    get("cache_dir").map(PathBuf::from).or_else(|| Some(platform::user_cache_dir()?.join("ferrocaffe")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_open_mp_variable_gives_its_outermost_count() {
        let counts = ["4", " 3,2 ", "0", "", "many", "-1"].map(open_mp_threads);
        assert_eq!(counts, [Some(4), Some(3), None, None, None, None]);
    }
}
