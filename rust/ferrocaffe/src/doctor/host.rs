//! What can be told without running anything: the processor, the settings and the cache.

use std::fs;
use std::path::PathBuf;

use ferrocaffe_cpu::InstructionSet;
use ferrocaffe_engine::{Result, context, settings};
use ferrocaffe_gpu::cache::{self, Usage};
use serde_json::{Map, json};

use super::{Finding, mebibytes};

/// The features that decide which kernels run.
const FEATURES: [&str; 8] = ["sse4_2", "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"];

pub(super) fn findings() -> Vec<Finding> {
    let refusals = [
        settings::precision().err(),
        settings::threads().err(),
        settings::plan_cache_bytes().err(),
        settings::cpu_fallback().err(),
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

/// A value from a file of `name: value` lines in `/proc`.
fn system_fact(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

fn processor() -> Finding {
    let name = system_fact("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    let flags = system_fact("/proc/cpuinfo", "flags").unwrap_or_default();
    let features: Vec<&str> =
        FEATURES.into_iter().filter(|feature| flags.split(' ').any(|is| is == *feature)).collect();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let kibibytes =
        system_fact("/proc/meminfo", "MemAvailable").and_then(|size| size.strip_suffix(" kB")?.parse().ok());
    let free = kibibytes.map(|size: u64| format!(", {} MiB of memory free", size >> 10)).unwrap_or_default();
    let message = format!("{name}, {cores} cores{free}; has {}", features.join(" "));
    let finding = match InstructionSet::best() {
        InstructionSet::Portable => {
            Finding::note("CPU", message, "CPU nets are several times faster with AVX2 and FMA; a VM may hide them")
        }
        _ => Finding::ok("CPU", message),
    };
    let finding = finding.with("name", name).with("cores", cores).with("features", features);
    finding.with("free_bytes", kibibytes.map(|size| size << 10))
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
        return Finding::note("Cache", "there is none, because HOME is not set", CHOOSE);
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
