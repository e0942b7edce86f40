//! The `ferrocaffe` binary. Only here are signal handlers installed, never by the library.

mod platform;

use std::path::Path;
use std::process::ExitCode;

use ferrocaffe::doctor::Launcher;

fn main() -> ExitCode {
    if let Ok(program) = std::env::current_exe() {
        Launcher { program, arguments: Vec::new(), native_library: None }.install();
    }
    // Windows' shells leave `*.jpg` to the program.
    let mut words = wild::args_os().map(|word| word.into_string());
    let program = words.next().and_then(Result::ok).unwrap_or_default();
    // Through a link named `convert_imageset` or `convert_imageset.bin`, this program is that tool.
    let tool =
        Path::new(&program).file_stem().and_then(|name| name.to_str()).filter(|name| ferrocaffe_cli::is_tool(name));
    match tool.map(|name| Ok(name.to_owned())).into_iter().chain(words).collect::<Result<Vec<_>, _>>() {
        Ok(words) => ExitCode::from(ferrocaffe_cli::run(&words, Some(platform::watch_signals)) as u8),
        Err(word) => {
            eprintln!("ferrocaffe: the argument {word:?} is not UTF-8");
            ExitCode::FAILURE
        }
    }
}
