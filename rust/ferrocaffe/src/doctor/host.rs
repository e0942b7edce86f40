//! What can be told without running anything: the processor, the settings and the cache.

use std::path::PathBuf;

use ferrocaffe_cpu::InstructionSet;
use ferrocaffe_engine::{Result, context, settings};
use ferrocaffe_gpu::cache::{self, Usage};
use serde_json::{Map, json};

use super::{Finding, mebibytes};
use crate::platform;

pub(super) fn findings() -> Vec<Finding> {
    let refusals = [
        settings::precision().err(),
        settings::threads().err(),
        settings::plan_cache_bytes().err(),
        settings::gpu_backend().err(),
        settings::all_opencl_devices().err(),
        settings::cpu_fallback().err(),
        settings::max_pixels().err(),
        settings::decoder().err(),
    ];
    let refusals =
        refusals.into_iter().flatten().map(|cause| Finding::problem("Settings", cause, "correct or unset it"));
    let absent = context::gpu_providers().iter().filter_map(|provider| provider.path_setting()).flat_map(|setting| {
        settings::folders(setting).into_iter().filter(|folder| !folder.is_dir()).map(move |folder| {
            let message = format!("{} names {}, which is not a folder", settings::variable(setting), folder.display());
            Finding::note("Settings", message, "correct or unset it")
        })
    });
    [processor()].into_iter().chain(refusals).chain(absent).chain([cache()]).collect()
}

fn processor() -> Finding {
    let name = platform::processor_name().unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    let (features, free_bytes) = (platform::processor_features(), platform::available_bytes());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let free = free_bytes.map(|size| format!(", {} MiB of memory free", size >> 20)).unwrap_or_default();
    let message = format!("{name}, {cores} cores{free}; has {}", features.join(" "));
    let finding = match InstructionSet::best() {
        InstructionSet::Portable => {
            Finding::note("CPU", message, "CPU nets are several times faster with AVX2 and FMA; a VM may hide them")
        }
        _ => Finding::ok("CPU", message),
    };
    let finding = finding.with("name", name).with("cores", cores).with("features", features);
    finding.with("free_bytes", free_bytes)
}

/// The cache's folder and what it holds, unless the user has no such folder.
pub fn cache_usage() -> Option<(PathBuf, [Usage; 3])> {
    let root = settings::cache_dir()?;
    let usage = cache::usage(&root);
    Some((root, usage))
}

/// Returns the bytes freed.
pub fn clear_cache() -> Result<u64> {
    settings::cache_dir().map_or(Ok(0), |root| cache::clear(&root))
}

/// No state of the cache is a problem, because none fails a job.
fn cache() -> Finding {
    const CHOOSE: &str = "set FERROCAFFE_CACHE_DIR to a writable folder, or every start compiles its GPU kernels anew";
    let Some((root, usage)) = cache_usage() else {
        return Finding::note("Cache", "there is none, because the user has no home folder", CHOOSE);
    };
    let (entries, bytes) =
        usage.iter().fold((0, 0), |(entries, bytes), part| (entries + part.entries, bytes + part.bytes));
    let (message, damaged) =
        (format!("{}: {entries} entries, {}", root.display(), mebibytes(bytes)), cache::damaged(&root));
    let finding = match cache::check_writable(&root) {
        Err(cause) => Finding::note("Cache", format!("{message}; it cannot be written: {cause}"), CHOOSE),
        Ok(()) if damaged > 0 => Finding::note(
            "Cache",
            format!("{message}; {damaged} are damaged"),
            "none is needed, since they are made again when used; `ferrocaffe cache clear` removes them",
        ),
        Ok(()) => Finding::ok("Cache", message),
    };
    let parts =
        usage.iter().map(|part| (part.name.to_owned(), json!({ "entries": part.entries, "bytes": part.bytes })));
    finding.with("path", root.to_string_lossy()).with("damaged", damaged).with("parts", parts.collect::<Map<_, _>>())
}
