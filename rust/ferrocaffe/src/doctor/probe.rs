//! The child process, which does all that may crash or hang.

use std::io::{self, Write};
use std::sync::Arc;

use ferrocaffe_cpu::InstructionSet;
use ferrocaffe_cuda::{Kind, Obstacle, Part};
use ferrocaffe_engine::{Backend, Device, Error, ErrorKind, Precision, Result, context, settings};
use serde_json::{Value, json};

use super::self_test::{self, Fit, Outcome, PRECISIONS, SelfTest, Variant};
use super::{Finding, Options, describe_seeds, mebibytes};

/// Sets the probe's lines apart from whatever a library prints.
const MARK: &str = "ferrocaffe-probe ";

const SUSPECT_THE_CARD: &str = "look for Xid errors in dmesg and ECC errors in nvidia-smi -q; the card may be failing";

/// Kernels of ours that no net is sure to reach, with the precisions in which they differ.
const CHOSEN_ONLY_BY_TIMING: [(Kind, &[Precision]); 4] = [
    (Kind::Tiled, &[Precision::Tf32, Precision::Bf16]),
    (Kind::FilterGradient, &[Precision::Tf32]),
    (Kind::Shifted, &[Precision::Tf32]),
    (Kind::SmallProduct, &[Precision::Tf32]),
];

pub(super) enum Message {
    /// What the probe is about to do, as it reads after "while".
    Step(String),
    Finding(Finding),
    Done,
}

impl Message {
    fn send(self) {
        let json = match self {
            Self::Step(step) => json!({ "step": step }),
            Self::Finding(finding) => finding.to_json(),
            Self::Done => Value::Null,
        };
        // A library may have left a line open.
        let _ = io::stdout().write_all(format!("\n{MARK}{json}\n").as_bytes());
    }

    pub fn parse(line: &str) -> Option<Self> {
        let json: Value = serde_json::from_str(line.strip_prefix(MARK)?).ok()?;
        match json["step"].as_str() {
            Some(step) => Some(Self::Step(step.to_owned())),
            None if json.is_null() => Some(Self::Done),
            None => Finding::from_json(&json).map(Self::Finding),
        }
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
    // SAFETY: the pointer is to a temporary. A crash is an expected result here, not worth a core file.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        // SAFETY: nobody listens any more. Exit handlers could wait for a driver that is stuck.
        unsafe { libc::_exit(1) }
    });
    examine_cpu(options);
    if examine_software(options) {
        let count = context::gpu_count().unwrap_or(0);
        let cards: Vec<_> = (0..count).filter_map(|ordinal| examine_card(ordinal, options)).collect();
        examine_copies(&cards, options);
    }
    Message::Done.send();
}

fn examine_cpu(options: &Options) {
    // Only a setting can keep the backend from starting, and the doctor has named that already.
    let Ok(backend) = context::backend(Device::Cpu) else { return };
    let others = InstructionSet::ALL.into_iter().filter(|&set| options.full && set != InstructionSet::best());
    let others = others.filter_map(|set| Some(Variant::new(set, ferrocaffe_cpu::backend_with(set, 2).ok()?)));
    let variants: Vec<_> = [Variant::new(InstructionSet::best(), backend)].into_iter().chain(others).collect();
    test_kernels(&variants, Fit::to(None, options.full), options);
}

/// Reports the driver and the libraries, and tells whether all are fit for use.
fn examine_software(options: &Options) -> bool {
    let inspect = |part: &Part| {
        step(format!("loading {}", if *part == Part::Driver { "the NVIDIA driver" } else { part.name() }));
        let outcome = part.inspect();
        report(match &outcome {
            Ok(found) => Finding::ok(part.name(), format!("{} ({})", found.version, found.path.display()))
                .with("version", &*found.version)
                .with("path", found.path.to_string_lossy()),
            Err(Obstacle { cause, remedy, is_absence: true }) if !options.require_gpu => {
                Finding::note(part.name(), format!("there is no GPU: {cause}"), remedy)
            }
            Err(Obstacle { cause, remedy, .. }) if *part == Part::Nccl => Finding::note(part.name(), cause, remedy),
            Err(Obstacle { cause, remedy, .. }) => Finding::problem(part.name(), cause, remedy),
        });
        outcome.is_ok()
    };
    // All that is missing is named at once.
    let is_fit = inspect(&Part::Driver) && Part::LIBRARIES.iter().filter(|part| !inspect(part)).count() == 0;
    if is_fit {
        inspect(&Part::Nccl);
    }
    is_fit
}

fn device_problem(subject: impl ToString, cause: &Error, remedy: &str) -> Finding {
    let is_full = cause.kind() == ErrorKind::OutOfMemory;
    Finding::problem(subject, cause, if is_full { "end some of the processes that nvidia-smi lists" } else { remedy })
}

/// Returns the card unless it has failed outright.
fn examine_card(ordinal: usize, options: &Options) -> Option<Arc<dyn Backend>> {
    let device = Device::Gpu(ordinal);
    let examine = || -> Result<_> {
        step(format!("starting {device}, with cuDNN and cuBLASLt"));
        let backend = context::backend(device)?;
        let (free, total) = backend.free_and_total_bytes()?.unwrap_or_default();
        report(describe_card(&*backend, free, total)?);
        let fit = Fit::to(Some(free), options.full);
        step(format!("testing the memory of {device}"));
        report(transfer(format!("{device} memory"), &[&backend], fit.memory_bytes, options));

        let mut variants = vec![Variant::new("", backend.clone())];
        let ways = if options.full { &Kind::ALL.map(|kind| (kind, PRECISIONS))[..] } else { &CHOSEN_ONLY_BY_TIMING };
        for &(kind, precisions) in ways {
            let preferring = ferrocaffe_cuda::backend_preferring(ordinal, Some(kind))?;
            variants.push(Variant { products_only: true, precisions, ..Variant::new(format!("{kind:?}"), preferring) });
        }
        test_kernels(&variants, fit, options);
        Ok(backend)
    };
    let remedy = "do what the message advises, if anything; else see that nvidia-smi shows the card in the default \
                  compute mode, run `ferrocaffe cache clear`, and install the newest driver and libraries";
    let backend = examine().inspect_err(|cause| report(device_problem(device, cause, remedy))).ok()?;
    backend.check().is_ok().then_some(backend)
}

fn describe_card(backend: &dyn Backend, free: usize, total: usize) -> Result<Finding> {
    let properties = backend.properties()?;
    let property = |label| properties.iter().find(|(name, _)| *name == label).map_or("", |(_, value)| value);
    let (name, capability) =
        (property("Name"), ["Major revision number", "Minor revision number"].map(property).join("."));
    let precision = backend.precision(settings::precision().unwrap_or_default()).to_string();
    let message = format!(
        "{name}, compute capability {capability}, {} of {} MiB free, precision {precision}",
        free >> 20,
        total >> 20
    );
    let finding = Finding::ok(backend.device(), message).with("name", name).with("compute_capability", capability);
    Ok(finding.with("free_bytes", free).with("total_bytes", total).with("precision", precision))
}

fn transfer(subject: String, route: &[&Arc<dyn Backend>], bytes: usize, options: &Options) -> Finding {
    match self_test::transfer(route, bytes, *options.seeds.start()) {
        Ok(()) => Finding::ok(subject, format!("{} arrived intact", mebibytes(bytes as u64))).with("bytes", bytes),
        Err(cause) => device_problem(subject, &cause, SUSPECT_THE_CARD),
    }
}

fn examine_copies(cards: &[Arc<dyn Backend>], options: &Options) {
    const BYTES: usize = 1 << 20;
    for from in cards {
        for to in cards.iter().filter(|to| to.device() != from.device()) {
            let route = format!("{} to {}", from.device(), to.device());
            step(format!("copying from {route}"));
            report(transfer(route, &[from, to], BYTES, options));
        }
    }
}

fn test_kernels(variants: &[Variant], fit: Fit, options: &Options) {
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
        let remedy = match device {
            _ if failures.iter().all(is_full) => "end other processes that hold this device's memory".to_owned(),
            Device::Cpu => "the processor or its memory may be failing; if other hosts agree, report it".to_owned(),
            Device::Gpu(_) => {
                format!("run `ferrocaffe cache clear`, and the doctor again. If it stays, {SUSPECT_THE_CARD}")
            }
        };
        Finding::problem(subject, lines.join("\n"), remedy)
    };
    report(finding.with("batch", fit.batch).with("tests", outcomes.iter().map(Outcome::to_json).collect::<Value>()));
}
