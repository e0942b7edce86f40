//! Starts the probe, passes on its findings, and makes a finding of its death or its silence.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use ferrocaffe_engine::{context, settings};

use super::probe::Message;
use super::{Finding, Launcher, Options, describe_seeds};
use crate::platform;

const SUBJECT: &str = "Probe";

/// How many of the lines that are not the probe's own are quoted.
const QUOTED_LINES: usize = 6;

/// How long a process gets to end. One that is stuck inside the driver does not end even when killed.
const GRACE: Duration = Duration::from_secs(5);

pub(super) fn run(options: &Options, launcher: &Launcher, add: &mut dyn FnMut(Finding)) {
    let (mut child, lines) = match start(options, launcher) {
        Ok(started) => started,
        Err(cause) => {
            let message = format!("{} cannot be started: {cause}", launcher.program.display());
            return add(Finding::problem(SUBJECT, message, "let this process start others, and run the doctor again"));
        }
    };
    let mut step = "starting".to_owned();
    let mut step_started = Instant::now();
    let mut last_lines = VecDeque::new();
    let failure = loop {
        // Only the probe's own messages count as progress: a stuck driver may well go on printing.
        let remaining = options.time_limit.checked_sub(step_started.elapsed()).ok_or(RecvTimeoutError::Timeout);
        let line = match remaining.and_then(|remaining| lines.recv_timeout(remaining)) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => break Some(format!("hung for {} s", options.time_limit.as_secs_f64())),
            Err(RecvTimeoutError::Disconnected) => break Some(describe_end(await_end(&mut child))),
        };
        match Message::parse(&line) {
            Some(Message::Step(next)) => (step, step_started) = (next, Instant::now()),
            Some(Message::Finding(finding)) => add(finding),
            Some(Message::Done) => break None,
            None if line.is_empty() => {}
            None => {
                log::debug!("The probe printed: {line}");
                last_lines.push_back(line);
                last_lines.drain(..last_lines.len().saturating_sub(QUOTED_LINES));
            }
        }
    };
    let _ = child.kill();
    await_end(&mut child);

    if let Some(failure) = failure {
        let quoted: String = last_lines.iter().map(|line| format!("\n> {line}")).collect();
        let remedy = "do not use this host for nets as it is. If the step is a GPU's, look at nvidia-smi and dmesg, \
                      remove the driver's own cache ~/.nv/ComputeCache, and reboot or install the driver again. If the \
                      host is only slow, raise -timeout";
        add(Finding::problem(SUBJECT, format!("the probe {failure} while {step}{quoted}"), remedy).with("step", step));
    }
}

/// The running probe, and the lines of both its streams.
fn start(options: &Options, launcher: &Launcher) -> io::Result<(Child, Receiver<String>)> {
    let mut command = Command::new(&launcher.program);
    command.args(&launcher.arguments).args(["doctor", "-probe", "-seed", &describe_seeds(&options.seeds)]);
    command.args([format!("-full={}", options.full), format!("-require_gpu={}", options.require_gpu)]);
    command.args(if log::log_enabled!(log::Level::Debug) { ["-v", "1"] } else { ["-minloglevel", "1"] });
    command.envs(settings::overrides_as_variables());
    for setting in context::gpu_providers().iter().filter_map(|provider| provider.path_setting()) {
        let folders = settings::folders(setting).into_iter().chain(settings::bundled_libraries());
        command.env(settings::variable(setting), env::join_paths(folders).map_err(io::Error::other)?);
    }
    // Agents and ports that are meant for the caller's JVM would fail in a second one.
    for variable in ["GLOG_log_dir", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"] {
        command.env_remove(variable);
    }

    let ((reader, writer), (sender, lines)) = (io::pipe()?, channel());
    thread::Builder::new().name("ferrocaffe-doctor".into()).spawn(move || {
        let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
    })?;
    // The probe ends when its input closes, so it does not outlive a doctor that is killed.
    let child = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    Ok((child, lines))
}

fn await_end(child: &mut Child) -> Option<ExitStatus> {
    let deadline = Instant::now() + GRACE;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait().ok()? {
            return Some(status);
        }
        thread::sleep(Duration::from_millis(5));
    }
    None
}

fn describe_end(status: Option<ExitStatus>) -> String {
    match status.map(|status| (platform::crash_of(status), status.code())) {
        Some((Some(crash), _)) => format!("crashed with {crash}"),
        Some((_, Some(code))) => format!("ended with status {code}"),
        _ => "fell silent".to_owned(),
    }
}
