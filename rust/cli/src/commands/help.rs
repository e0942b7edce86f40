//! The help texts.

use ferrocaffe_engine::Error;

use super::{CAFFE_COMMANDS, Command, FAILURE, HOST_COMMANDS, OWN_COMMANDS, TOOLS, all_commands};
use crate::console;
use crate::flags::Flag;

const FIRST_STEPS: &str = "\
From a folder of images to a tested model:
  ferrocaffe convert_imageset -shuffle -resize_height 64 -resize_width 64 images/ train.txt train_lmdb
  ferrocaffe compute_image_mean train_lmdb mean.binaryproto
  ferrocaffe train -solver solver.prototxt
  ferrocaffe test -model net.prototxt -weights solver_iter_10000.caffemodel

`ferrocaffe COMMAND --help` explains a command, with examples.
";

pub fn overview() -> String {
    let list = |commands: &[Command]| {
        commands.iter().map(|command| format!("  {:27}{}\n", command.name, command.summary)).collect::<String>()
    };
    format!(
        "Ferrocaffe trains and runs Caffe models, with Caffe's commands, flags and files.\n\n\
         Usage: ferrocaffe COMMAND [FLAGS] [ARGUMENTS]\n\nModels:\n{}\nData and files:\n{}\nThis host:\n{}\n{FIRST_STEPS}",
        list(CAFFE_COMMANDS) + &list(OWN_COMMANDS),
        list(TOOLS),
        list(HOST_COMMANDS)
    )
}

pub fn manual(command: &Command) -> String {
    let mut text = format!("{}\n\n{}\n{}\n", usage(command), command.summary, command.details);
    if !command.flags.is_empty() {
        text += &format!("\nFlags, as -flag value or --flag=value:\n{}", flag_list(command.flags));
    }
    text += &format!("\nLogging:\n{}\nExamples:\n", flag_list(console::LOG_FLAGS));
    for (purpose, arguments) in command.examples {
        text += format!("  # {purpose}\n  ferrocaffe {} {arguments}", command.name).trim_end();
        text.push('\n');
    }
    text
}

/// Reports a mistake in the command line, and returns the exit status.
pub fn refuse(command: Option<&Command>, mistake: &Error) -> i32 {
    let advice = match command {
        Some(command) => format!("{}\n`ferrocaffe {} --help` explains it.", usage(command), command.name),
        None => {
            let names: Vec<_> = all_commands().map(|command| command.name).collect();
            format!("The commands are {}.\n`ferrocaffe --help` explains them.", names.join(", "))
        }
    };
    console::print_line(&format!("ferrocaffe: {mistake}\n{advice}"));
    FAILURE
}

fn usage(command: &Command) -> String {
    format!("Usage: ferrocaffe {} {}", command.name, command.synopsis)
}

fn flag_list(flags: &[Flag]) -> String {
    let line = |flag: &Flag| {
        let spelling = format!("-{} {}", flag.name, flag.value.unwrap_or_default());
        let default = if flag.default.is_empty() { String::new() } else { format!(" Default: {}.", flag.default) };
        format!("  {spelling:23}{}{default}\n", flag.help)
    };
    flags.iter().filter(|flag| !flag.help.is_empty()).map(line).collect()
}
