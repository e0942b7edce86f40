//! The child process, which does all that may crash or hang.

use std::io::{self, Write};
use std::sync::Arc;

use ferrocaffe_cpu::InstructionSet;
use ferrocaffe_engine::images::Decoder;
use ferrocaffe_engine::provider::{Advice, Component, KernelVariant, Need, Obstacle, Provider};
use ferrocaffe_engine::{Backend, Device, Error, ErrorKind, Properties, Result, context, settings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::self_test::{self, Fit, Outcome, SelfTest, Variant};
use super::{Finding, Options, decoder, describe_seeds, mebibytes};
use crate::platform;

/// Sets the probe's lines apart from whatever a library prints.
const MARK: &str = "ferrocaffe-probe ";

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// What the probe is about to do, as it reads after "while".
    Step(String),
    Finding(Finding),
    Done,
}

impl Message {
    fn send(self) {
        // A library may have left a line open.
        let _ = io::stdout().write_all(format!("\n{MARK}{}\n", json!(self)).as_bytes());
    }

    pub fn parse(line: &str) -> Option<Self> {
        serde_json::from_str(line.strip_prefix(MARK)?).ok()
    }
}

fn step(step: String) {
    Message::Step(step).send();
}

fn report(finding: Finding) {
    Message::Finding(finding).send();
}

/// Makes this process the probe.
pub fn run(options: &Options) {
    // A crash is an expected result here.
    platform::crash_quietly();
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        // Nobody listens any more. Exit handlers could wait for a driver that is stuck.
        platform::exit_at_once();
    });
    examine_cpu(options);
    match gpu_candidates() {
        Ok(providers) => providers.iter().for_each(|&provider| examine_gpus(provider, options)),
        Err(cause) => {
            let finding = if options.require_gpu { Finding::problem } else { Finding::note };
            report(finding("GPU", cause, "check FERROCAFFE_GPU_BACKEND, and the build's features `cuda` and `opencl`"));
        }
    }
    Message::Done.send();
}

fn examine_cpu(options: &Options) {
    // Only a setting can keep the backend from starting, and the doctor has named that already.
    let Ok(backend) = context::backend(Device::Cpu) else { return };
    let others = InstructionSet::ALL.into_iter().filter(|&set| options.full && set != InstructionSet::best());
    let others = others.filter_map(|set| Some(Variant::new(set, ferrocaffe_cpu::backend_with(set, 2).ok()?)));
    let variants: Vec<_> = [Variant::new(InstructionSet::best(), backend)].into_iter().chain(others).collect();
    let remedy = "the processor or its memory may be failing; if other hosts agree, report it";
    test_kernels(&variants, Fit::to(None, options.full), remedy, options);
}

/// Choosing among providers loads their drivers, so each is announced first.
fn gpu_candidates() -> Result<&'static [&'static dyn Provider]> {
    if settings::gpu_backend()?.is_none() {
        context::gpu_providers().iter().any(|provider| {
            provider.components().iter().take(1).for_each(|driver| step(format!("loading the {}", driver.name)));
            provider.is_installed()
        });
    }
    context::gpu_candidates()
}

fn examine_gpus(provider: &dyn Provider, options: &Options) {
    if examine_software(provider, options) {
        let count = provider.device_count().unwrap_or(0);
        let cards: Vec<_> = (0..count).filter_map(|ordinal| examine_card(provider, ordinal, options)).collect();
        examine_copies(&cards, provider.advice(), options);
    }
}

/// Reports the driver and the libraries, and tells whether all are fit for use.
fn examine_software(provider: &dyn Provider, options: &Options) -> bool {
    let inspect = |&Component { name, need, inspect }: &Component| {
        step(format!("loading {}{name}", if need == Need::Driver { "the " } else { "" }));
        let outcome = inspect();
        report(match &outcome {
            Ok(found) => Finding::ok(name, format!("{} ({})", found.version, found.path.display()))
                .with("version", &*found.version)
                .with("path", found.path.to_string_lossy()),
            Err(Obstacle { cause, remedy, is_absence: true }) if !options.require_gpu => {
                Finding::note(name, format!("there is no GPU: {cause}"), remedy)
            }
            Err(Obstacle { cause, remedy, .. }) if !is_needed(need) => Finding::note(name, cause, remedy),
            Err(Obstacle { cause, remedy, .. }) => Finding::problem(name, cause, remedy),
        });
        outcome.is_ok()
    };
    // All that is missing is named at once.
    let are_fit = |need| provider.components().iter().filter(|part| part.need == need && !inspect(part)).count() == 0;
    let is_fit = are_fit(Need::Driver) && are_fit(Need::Library);
    if is_fit {
        are_fit(Need::Optional);
        are_fit(Need::Decoder);
    }
    is_fit
}

fn is_needed(need: Need) -> bool {
    match need {
        Need::Driver | Need::Library => true,
        Need::Optional => false,
        Need::Decoder => settings::decoder() == Ok(Decoder::Gpu),
    }
}

/// Reports a device's own decoder, if it has one that can be loaded.
fn examine_decoder(backend: &dyn Backend, options: &Options) {
    if backend.image_writer().is_none_or(|writer| writer.check_decoder().is_err()) {
        return;
    }
    let subject = format!("{} JPEG decoder", backend.device());
    step(format!("testing the {subject}"));
    report(match decoder::difference(backend, *options.seeds.start()) {
        Ok(levels) => {
            Finding::ok(subject, format!("its pixels are within {levels} of the CPU's")).with("levels", levels)
        }
        Err(cause) if is_needed(Need::Decoder) => Finding::problem(subject, cause, "unset FERROCAFFE_DECODER"),
        Err(cause) => Finding::note(subject, cause, "leave FERROCAFFE_DECODER unset"),
    });
}

fn device_problem(subject: impl ToString, cause: &Error, advice: &Advice, remedy: &str) -> Finding {
    let is_full = cause.kind() == ErrorKind::OutOfMemory;
    Finding::problem(subject, cause, if is_full { advice.out_of_memory } else { remedy })
}

/// Returns the card unless it has failed outright.
fn examine_card(provider: &dyn Provider, ordinal: usize, options: &Options) -> Option<Arc<dyn Backend>> {
    let device = Device::Gpu(ordinal);
    let advice = provider.advice();
    let examine = || -> Result<_> {
        step(format!("starting {device}, with {}", advice.started_with));
        let backend = context::backend(device)?;
        let (free, total) = backend.free_and_total_bytes()?.unwrap_or_default();
        report(describe_card(&*backend, free, total)?);
        let fit = Fit::to(Some(free), options.full);
        step(format!("testing the memory of {device}"));
        report(transfer(format!("{device} memory"), &[&backend], fit.memory_bytes, advice, options));

        let mut variants = vec![Variant::new("", backend.clone())];
        for KernelVariant { name, backend, precisions } in provider.variants(ordinal, options.full)? {
            variants.push(Variant { name, backend, products_only: true, precisions });
        }
        let remedy =
            format!("run `ferrocaffe cache clear`, and the doctor again. If it stays, {}", advice.wrong_results);
        test_kernels(&variants, fit, &remedy, options);
        if options.full || is_needed(Need::Decoder) {
            examine_decoder(&*backend, options);
        }
        Ok(backend)
    };
    let problem = |cause: &Error| report(device_problem(device, cause, advice, advice.failed_start));
    let backend = examine().inspect_err(problem).ok()?;
    backend.check().is_ok().then_some(backend)
}

fn describe_card(backend: &dyn Backend, free: usize, total: usize) -> Result<Finding> {
    let Properties { name, version_label, version, .. } = backend.properties()?;
    let precision = backend.precision(settings::precision().unwrap_or_default()).to_string();
    let message =
        format!("{name}, {version_label} {version}, {} of {} MiB free, precision {precision}", free >> 20, total >> 20);
    let finding =
        Finding::ok(backend.device(), message).with("name", name).with(&version_label.replace(' ', "_"), version);
    Ok(finding.with("free_bytes", free).with("total_bytes", total).with("precision", precision))
}

fn transfer(subject: String, route: &[&Arc<dyn Backend>], bytes: usize, advice: &Advice, options: &Options) -> Finding {
    match self_test::transfer(route, bytes, *options.seeds.start()) {
        Ok(()) => Finding::ok(subject, format!("{} arrived intact", mebibytes(bytes as u64))).with("bytes", bytes),
        Err(cause) => device_problem(subject, &cause, advice, advice.wrong_results),
    }
}

fn examine_copies(cards: &[Arc<dyn Backend>], advice: &Advice, options: &Options) {
    const BYTES: usize = 1 << 20;
    for from in cards {
        for to in cards.iter().filter(|to| to.device() != from.device()) {
            let route = format!("{} to {}", from.device(), to.device());
            step(format!("copying from {route}"));
            report(transfer(route, &[from, to], BYTES, advice, options));
        }
    }
}

fn test_kernels(variants: &[Variant], fit: Fit, remedy: &str, options: &Options) {
    let (device, seeds) = (variants[0].backend.device(), describe_seeds(&options.seeds));
    let announce = |family: &str| step(format!("testing {family} on {device}"));
    let outcomes = SelfTest { variants, seeds: options.seeds.clone(), fit, announce: &announce }.run();

    let failures: Vec<_> = outcomes.iter().filter(|outcome| !outcome.has_passed()).collect();
    let subject = format!("{device} kernels");
    let finding = if failures.is_empty() {
        let closest = outcomes.iter().map(Outcome::share_of_tolerance).fold(0.0, f64::max);
        let (families, batch) = (self_test::family_count(), fit.batch);
        let message = format!(
            "{families} families agree with the reference at seed {seeds}, batch {batch}; the worst error is {:.0}% of \
             its tolerance",
            100.0 * closest
        );
        Finding::ok(subject, message)
    } else {
        let mut lines: Vec<_> = failures.iter().map(ToString::to_string).collect();
        lines.insert(0, format!("{} of {} tests failed:", failures.len(), outcomes.len()));
        let is_full = |outcome: &&Outcome| outcome.is_out_of_memory();
        let remedy =
            if failures.iter().all(is_full) { "end other processes that hold this device's memory" } else { remedy };
        Finding::problem(subject, lines.join("\n"), remedy)
    };
    report(finding.with("batch", fit.batch).with("tests", outcomes.iter().map(Outcome::to_json).collect::<Value>()));
}
