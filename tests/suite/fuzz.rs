//! Absurd definitions: each must give a net or a clear error, and a net must run alike everywhere.

use std::panic;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{ErrorKind, Net, Result, context};
use ferrocaffe_tests::nets::{self, pick};
use ferrocaffe_tests::{Executor, Outcome, Suite};

use crate::samples::{DIFFERENTIABLE, OTHERS, Sample};

const NUMBERS: [i64; 18] =
    [0, 0, 0, 1, 1, 1, 2, 3, 4, -1, -2, -5, 33, 20_001, 65_536, 2_147_483_647, 4_294_967_295, -2_147_483_648];

/// Larger nets are only built.
const MOST_ELEMENTS_TO_RUN: usize = 20_000;

pub fn register(suite: &mut Suite) {
    for seed in 0..4 {
        suite.add_on(&[Executor::Fused, Executor::Cpu], &format!("fuzz::definitions_{seed}"), move |executor| {
            fuzz(seed, 2500, executor)
        });
    }
    suite.add_on(&[Executor::Gpu], "fuzz::definitions", |executor| fuzz(0, 300, executor));
}

fn fuzz(seed: u64, definitions: usize, executor: Executor) -> Outcome {
    let (samples, mut rng) = ([DIFFERENTIABLE, OTHERS].concat(), Rng::new(seed));
    let (mut ran, mut faults) = (0, Vec::new());
    for _ in 0..definitions {
        let definition = mutated(&pick(&mut rng, &samples), &samples, &mut rng);
        let fault =
            match panic::catch_unwind(|| (exercise(&definition, executor), exercise(&definition, Executor::Reference)))
            {
                Err(_) => "a panic".to_owned(),
                Ok((Ok(values), Ok(expected))) if agree(&values, &expected) => {
                    ran += usize::from(!values.is_empty());
                    continue;
                }
                Ok((Err(error), Err(_))) if !matches!(error.kind(), ErrorKind::Internal | ErrorKind::Device) => {
                    continue;
                }
                Ok((values, expected)) => format!("{values:.3?}\nwhere the reference gives\n{expected:.3?}"),
            };
        faults.push(format!("{definition}gives {fault:.600}"));
    }
    assert!(
        faults.is_empty(),
        "{} faults, of which the first are:\n{}",
        faults.len(),
        faults[..faults.len().min(3)].join("\n")
    );
    assert!(ran > definitions / 10, "only {ran} nets ran");
    Ok(())
}

/// Absurd settings overflow, and then must do so alike.
fn agree(values: &[f32], expected: &[f32]) -> bool {
    let is_close = |(&value, &expected): (&f32, &f32)| match expected.is_finite() {
        true => (value - expected).abs() <= 1e-3 + 2e-4 * expected.abs(),
        false => value == expected || value.is_nan() && expected.is_nan(),
    };
    values.len() == expected.len() && values.iter().zip(expected).all(is_close)
}

fn mutated(sample: &Sample, samples: &[Sample], rng: &mut Rng) -> String {
    let mut sample = *sample;
    match rng.below(12) {
        0 => sample.bottoms = pick(rng, samples).bottoms,
        1 => sample.tops = rng.below(4),
        2 => sample.settings = "",
        _ => {}
    }
    let mut words: Vec<String> = sample.definition(rng.below(6) == 0).split(' ').map(str::to_owned).collect();
    let numbers: Vec<usize> = (0..words.len()).filter(|&at| words[at].parse::<f32>().is_ok()).collect();
    for _ in 0..if numbers.is_empty() { 0 } else { 1 + rng.below(3) } {
        let at = pick(rng, &numbers);
        let number = pick(rng, &NUMBERS).to_string();
        match (rng.below(8), words[at - 1].as_str()) {
            (_, "") => {}
            (0, _) => words[at - 1..=at].fill(String::new()),
            (1, "dim:") => words[at] += &format!(" dim: {number}"),
            // Bottoms often must match, so a size changes wherever it occurs.
            (2..=4, _) => {
                let old = words[at].clone();
                words.iter_mut().filter(|word| **word == old).for_each(|word| word.clone_from(&number));
            }
            _ => words[at] = number,
        }
    }
    let text = words.join(" ");
    match rng.below(12) {
        0 => text.replace("TRAIN", "TEST"),
        1 => text.replace("dim: ", "#").lines().map(without_sizes).collect(),
        _ => text,
    }
}

/// Makes a scalar of a line's blob, whose sizes were turned into a comment.
fn without_sizes(line: &str) -> String {
    line.split_once('#').map_or_else(|| format!("{line}\n"), |(start, _)| format!("{start}}} }} }}\n"))
}

/// Builds the net and, if it is small, returns all that a forward and a backward pass give.
fn exercise(definition: &str, executor: Executor) -> Result<Vec<f32>> {
    context::set_random_seed(3);
    let net = nets::net(definition, executor)?;
    let blobs = || net.blobs().iter().map(|named| &named.blob).chain(net.params().iter().map(|param| &param.blob));
    if blobs().map(|blob| blob.count()).sum::<usize>() > MOST_ELEMENTS_TO_RUN {
        return Ok(Vec::new());
    }
    // These are valid as labels, indices and probabilities.
    let mut rng = Rng::new(5);
    blobs().try_for_each(|blob| blob.data().overwrite(|values| values.fill_with(|| 0.2 + 1.5 * rng.uniform())))?;
    run_passes(&net)?;
    let values = blobs().flat_map(|blob| [blob.data().to_vec(), blob.diff().to_vec()]);
    Ok(values.collect::<Result<Vec<_>>>()?.concat())
}

fn run_passes(net: &Net) -> Result<()> {
    net.forward()?;
    net.outputs().try_for_each(|output| output.blob.diff().fill(0.5))?;
    net.backward()
}
