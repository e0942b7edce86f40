use std::ops::RangeInclusive;
use std::time::Duration;

use ferrocaffe::doctor::{self, Launcher, Options};
use ferrocaffe_engine::{Result, ensure, error};

use super::{Command, Work};
use crate::console;
use crate::flags::{Arguments, Flag, whole_number};

const JSON: Flag = Flag::switch("json", "Print the report as JSON.");
const REQUIRE_GPU: Flag = Flag::switch("require_gpu", "Count a missing GPU as a problem.");
const FULL: Flag = Flag::switch("full", "Test larger sizes, more memory, and every way to run a convolution.");
const SEED: Flag = Flag::new("seed", "N", "1", "The seed of the test data, or a range of them such as 1-100.");
const TIMEOUT: Flag = Flag::new("timeout", "SECONDS", "60", "How long one step may take before it counts as hung.");
/// Makes this process the doctor's child.
const PROBE: Flag = Flag::switch("probe", "");

pub const COMMAND: Command = Command {
    name: "doctor",
    synopsis: "[-require_gpu] [-json] [-full] [-seed N]",
    summary: "Check this host, and say how to mend it.",
    details: "It reports the driver, the libraries, the cards, the cache and the CPU, and tests every family of\n\
              kernels against the reference. The exit status is 0 if the host is healthy, as one without a GPU is,\n\
              and else 1.",
    flags: &[REQUIRE_GPU, JSON, FULL, SEED, TIMEOUT, PROBE],
    examples: &[("What is amiss?", ""), ("Accept a new GPU host", "--require-gpu --json")],
    prepare,
};

fn seeds(text: &str) -> Result<RangeInclusive<u64>> {
    let (first, last) = text.split_once('-').filter(|(first, _)| !first.is_empty()).unwrap_or((text, text));
    let seeds = whole_number(first, "-seed")?..=whole_number(last, "-seed")?;
    ensure!(!seeds.is_empty(), InvalidArgument, "-seed {text} ends before it starts");
    Ok(seeds)
}

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [] = arguments.exactly()?;
    let options = Options {
        require_gpu: arguments.is_on(&REQUIRE_GPU),
        full: arguments.is_on(&FULL),
        seeds: seeds(arguments.required(&SEED)?)?,
        time_limit: Duration::from_secs(arguments.number::<u32>(&TIMEOUT)?.into()),
    };
    ensure!(!options.time_limit.is_zero(), InvalidArgument, "-timeout must be at least 1");
    Ok(Box::new(move |_| {
        if arguments.is_on(&PROBE) {
            doctor::probe::run(&options);
            return Ok(());
        }
        let launcher = Launcher::installed().ok_or_else(|| error!(State, "this program cannot start the probe"))?;
        let as_json = arguments.is_on(&JSON);
        let report = doctor::examine(&options, &launcher, &mut |finding| {
            if !as_json {
                console::print_output(&format!("{finding}\n"));
            }
        });
        console::print_output(&(if as_json { report.to_json() } else { report.verdict() } + "\n"));
        let subjects: Vec<_> = report.problems().map(|problem| &*problem.subject).collect();
        ensure!(report.is_healthy(), Device, "This host is not healthy: see {}", subjects.join(", "));
        Ok(())
    }))
}
