//! What belongs to no net: start-up, the mode, the log, the schema, images and the commands.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use ferrocaffe::doctor::Launcher;
use ferrocaffe_data::image::{ColorMode, Image};
use ferrocaffe_engine::context::{self, Mode};
use ferrocaffe_engine::layers::registry;
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Result, settings};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::boundary::{self, Outcome};
use crate::{layer, platform};

pub fn start(py: Python<'_>) -> Outcome<()> {
    // NVIDIA's wheels may be in an environment that is not activated.
    let path = py.import("sys")?.getattr("path")?.try_iter()?;
    let folders: Vec<PathBuf> = path.filter_map(|entry| entry.ok()?.extract().ok()).collect();
    let has_wheels = |folder: &&PathBuf| folder.is_absolute() && folder.join("nvidia").is_dir();
    settings::offer_bundled_libraries(move || folders.iter().filter(has_wheels).cloned().collect());

    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start_once = || {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                ferrocaffe_engine::fork::note_child();
            }
            // SAFETY: the handler is async-signal-safe, and Python never unloads a module.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
        ferrocaffe::init();
        registry::register(layer::TYPE_NAME, Arc::new(layer::create))
    };
    STARTED.get_or_init(start_once).clone()?;
    Ok(ferrocaffe_cli::log_to_stderr(None)?)
}

pub fn export(module: &Bound<'_, PyModule>) -> Outcome<()> {
    export!(module:
        version(), schema(), layer_types(), set_log_level(level), log_text(text), set_mode(gpu), set_device(ordinal),
        set_random_seed(seed), shard_being_built(), has_nccl(), decode_image(bytes, source), is_tool(name),
        run_command(interpreter, words),
    );
    Ok(())
}

fn version(_: Python<'_>) -> Outcome<&'static str> {
    Ok(env!("CARGO_PKG_VERSION"))
}

/// A `FileDescriptorProto`.
fn schema(_: Python<'_>) -> Outcome<&'static [u8]> {
    Ok(ferrocaffe_proto::DESCRIPTOR)
}

fn layer_types(_: Python<'_>) -> Outcome<Vec<String>> {
    Ok(registry::type_names())
}

fn set_log_level(_: Python<'_>, level: i32) -> Outcome<()> {
    Ok(ferrocaffe_cli::log_to_stderr(Some(level))?)
}

fn log_text(py: Python<'_>, text: String) -> Outcome<()> {
    py.detach(|| log::info!("{text}"));
    Ok(())
}

fn set_mode(py: Python<'_>, gpu: bool) -> Outcome<()> {
    Ok(py.detach(|| context::set_mode(if gpu { Mode::Gpu } else { Mode::Cpu }))?)
}

fn set_device(py: Python<'_>, ordinal: usize) -> Outcome<()> {
    Ok(py.detach(|| context::set_device(ordinal))?)
}

fn set_random_seed(_: Python<'_>, seed: u64) -> Outcome<()> {
    context::set_random_seed(seed);
    Ok(())
}

/// The rank and the number of ranks, while this thread builds the training net of one among several.
fn shard_being_built(_: Python<'_>) -> Outcome<Option<(usize, usize)>> {
    Ok(Some(Shard::current()).filter(|&shard| shard != Shard::ALL).map(|shard| (shard.offset, shard.stride)))
}

fn has_nccl(py: Python<'_>) -> Outcome<bool> {
    let components = || context::gpu_count().and_then(|_| Ok(context::gpu_provider()?.components())).unwrap_or(&[]);
    Ok(py.detach(|| components().iter().any(|component| component.name == "NCCL" && (component.inspect)().is_ok())))
}

/// The pixels as they are stored, blue first; and the channels, the height and the width.
fn decode_image(py: Python<'_>, bytes: &[u8], source: String) -> Outcome<(Py<PyBytes>, [usize; 3])> {
    let image = py.detach(|| Image::decode(bytes, ColorMode::Native, &source))?;
    Ok((PyBytes::new(py, image.pixels()).unbind(), image.shape()))
}

fn is_tool(_: Python<'_>, name: String) -> Outcome<bool> {
    Ok(ferrocaffe_cli::is_tool(&name))
}

/// Returns the exit status. The command's message names a Python layer's exception, and this adds its traceback.
fn run_command(py: Python<'_>, interpreter: PathBuf, words: Vec<String>) -> Outcome<i32> {
    let arguments = ["-m", "ferrocaffe"].map(String::from).into();
    Launcher { program: interpreter, arguments, native_library: None }.install();
    let status = py.detach(|| ferrocaffe_cli::run(&words, Some(platform::watch_signals)));
    boundary::take_exception().filter(|_| status != 0).inspect(|exception| exception.display(py));
    Ok(status)
}
