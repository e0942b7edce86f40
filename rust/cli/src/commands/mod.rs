//! The commands. Each describes itself in a [`Command`], from which the help is made.

mod blueprint;
mod cache;
mod convert_annoset;
mod convert_cifar;
mod convert_imageset;
mod convert_mnist;
mod device_query;
mod doctor;
mod draw;
mod export;
mod extract_features;
mod help;
mod image_mean;
mod new_database;
mod options;
mod photos;
mod summary;
mod test;
mod time;
mod train;
mod upgrade;

use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrocaffe_engine::{Result, error};

use crate::console;
use crate::flags::{Arguments, Flag};

pub use train::{Signals, WatchSignals};

const SUCCESS: i32 = 0;
const FAILURE: i32 = 1;

struct Command {
    name: &'static str,
    /// What follows the name in the usage line.
    synopsis: &'static str,
    summary: &'static str,
    details: &'static str,
    flags: &'static [Flag],
    /// What each example does, and its arguments.
    examples: &'static [(&'static str, &'static str)],
    /// Checks the arguments and returns the work, so that only a mistake in them is answered with the usage line.
    prepare: for<'a> fn(&'a Arguments) -> Result<Work<'a>>,
}

type Work<'a> = Box<dyn FnOnce(Option<WatchSignals>) -> Result<()> + 'a>;

/// The commands of the `caffe` binary, which has one set of flags for all of them.
const CAFFE_COMMANDS: &[Command] = &[train::COMMAND, test::COMMAND, time::COMMAND, device_query::COMMAND];

/// The commands that Caffe lacks.
const OWN_COMMANDS: &[Command] = &[
    photos::classify::COMMAND,
    photos::detect::COMMAND,
    photos::finetune::COMMAND,
    photos::evaluate::COMMAND,
    photos::quantize::COMMAND,
    summary::COMMAND,
    draw::COMMAND,
    export::COMMAND,
];

/// Those that look after the host.
const HOST_COMMANDS: &[Command] = &[doctor::COMMAND, cache::COMMAND];

/// What Caffe has a program of its own for.
const TOOLS: &[Command] = &[
    convert_imageset::COMMAND,
    convert_annoset::COMMAND,
    convert_mnist::COMMAND,
    convert_mnist::SIAMESE,
    convert_cifar::COMMAND,
    image_mean::COMMAND,
    extract_features::COMMAND,
    upgrade::NET_TEXT,
    upgrade::NET_BINARY,
    upgrade::SOLVER_TEXT,
];

const HELP: Flag = Flag::switch("help", "");
const SHORT_HELP: Flag = Flag::switch("h", "");
const VERSION: Flag = Flag::switch("version", "");

/// Whether a program of this name, such as a link to ours, stands for one of Caffe's tools.
pub fn is_tool(name: &str) -> bool {
    TOOLS.iter().any(|tool| tool.name == name)
}

/// Runs a command line, without the program's name, and returns the exit status.
///
/// It neither ends the process nor installs a signal handler: `train` calls `watch_signals` for that. It logs to
/// standard error unless the program has a logger of its own.
pub fn run(words: &[String], watch_signals: Option<WatchSignals>) -> i32 {
    let all_flags = flags_of(all_commands());
    // Flags may come before the command, so finding it takes the flags of every command.
    let first_word = words.first().filter(|word| !word.starts_with('-')).cloned();
    let name = first_word.or_else(|| Arguments::parse(words, &all_flags).ok()?.positional.into_iter().next());
    let command = name.as_deref().and_then(find);
    let flags = match command {
        Some(other) if CAFFE_COMMANDS.iter().all(|command| command.name != other.name) => flags_of([other]),
        _ => flags_of(CAFFE_COMMANDS),
    };
    let mut arguments = match Arguments::parse(words, &flags) {
        Ok(arguments) => arguments,
        Err(mistake) => return help::refuse(command, &mistake),
    };
    let text = match (name.as_deref(), command) {
        _ if arguments.is_on(&VERSION) => format!("ferrocaffe {}\n", env!("CARGO_PKG_VERSION")),
        (_, Some(command)) if arguments.is_on(&HELP) || arguments.is_on(&SHORT_HELP) => help::manual(command),
        (_, Some(command)) => {
            arguments.positional.remove(0);
            return execute(command, &arguments, watch_signals);
        }
        (Some("help"), _) => {
            arguments.positional.get(1).and_then(|name| find(name)).map_or_else(help::overview, help::manual)
        }
        (Some(unknown), _) => return help::refuse(None, &error!(InvalidArgument, "unknown command \"{unknown}\"")),
        (None, _) if words.is_empty() || arguments.is_on(&HELP) || arguments.is_on(&SHORT_HELP) => help::overview(),
        (None, _) => return help::refuse(None, &error!(InvalidArgument, "no command is given")),
    };
    console::print_output(&text);
    SUCCESS
}

fn all_commands() -> impl Iterator<Item = &'static Command> {
    CAFFE_COMMANDS.iter().chain(OWN_COMMANDS).chain(TOOLS).chain(HOST_COMMANDS)
}

fn find(name: &str) -> Option<&'static Command> {
    all_commands().find(|command| command.name == name)
}

fn flags_of(commands: impl IntoIterator<Item = &'static Command>) -> Vec<&'static Flag> {
    let own = commands.into_iter().flat_map(|command| command.flags);
    own.chain(console::LOG_FLAGS).chain([&HELP, &SHORT_HELP, &VERSION]).collect()
}

fn execute(command: &Command, arguments: &Arguments, watch_signals: Option<WatchSignals>) -> i32 {
    let work = match console::start_logging(arguments).and_then(|()| (command.prepare)(arguments)) {
        Ok(work) => work,
        Err(mistake) => return help::refuse(Some(command), &mistake),
    };
    ferrocaffe::init();
    let outcome = catch_unwind(AssertUnwindSafe(|| work(watch_signals)));
    match outcome.unwrap_or_else(|_| Err(error!(Internal, "{} stopped on a fault in Ferrocaffe", command.name))) {
        Ok(()) => SUCCESS,
        Err(error) => {
            log::error!("{error}");
            FAILURE
        }
    }
}
