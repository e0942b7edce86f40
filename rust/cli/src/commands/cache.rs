use ferrocaffe::doctor::{self, mebibytes};
use ferrocaffe_engine::{Result, error};
use ferrocaffe_gpu::cache::{SECTION_LIMIT_BYTES, SECTIONS};

use super::{Command, Work};
use crate::console;
use crate::flags::Arguments;

pub const COMMAND: Command = Command {
    name: "cache",
    synopsis: "info|clear",
    summary: "Show or empty the cache of compiled GPU kernels.",
    details: "The cache mends itself and keeps to its size. Clearing it is safe while jobs run, and removes only what\n\
              Ferrocaffe wrote. FERROCAFFE_CACHE_DIR chooses the folder.",
    flags: &[],
    examples: &[("Where is it, and how large?", "info"), ("Start afresh", "clear")],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let action = match &arguments.positional[..] {
        [word] if word == "info" => info,
        [word] if word == "clear" => clear,
        other => return Err(error!(InvalidArgument, "expected info or clear, but got {other:?}")),
    };
    Ok(Box::new(move |_| action().map(|text| console::print_output(&text))))
}

fn info() -> Result<String> {
    let Some((root, usage)) = doctor::cache_usage() else {
        return Ok("There is no cache: neither FERROCAFFE_CACHE_DIR nor HOME is set.\n".to_owned());
    };
    let lines = usage.map(|part| {
        let limit = SECTIONS.contains(&part.name).then(|| format!(" of {}", mebibytes(SECTION_LIMIT_BYTES)));
        format!("{:10}{:6} entries, {}{}\n", part.name, part.entries, mebibytes(part.bytes), limit.unwrap_or_default())
    });
    Ok(format!("{}\n{}", root.display(), lines.concat()))
}

fn clear() -> Result<String> {
    Ok(format!("Removed {}.\n", mebibytes(doctor::clear_cache()?)))
}
