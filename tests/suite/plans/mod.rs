//! Optimisation is invisible: whatever a user does to a random net, its blobs are those of plain execution.
//!
//! The oracle runs unfused, one layer at a time, and stores every blob.

mod graph;

use std::ops::Range;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Blob, Shape, Solver, Storage};
use ferrocaffe_tests::nets::{self, pick};
use ferrocaffe_tests::{Executor, Outcome, Suite, relative_error};
use graph::{CLASSES, Graph, Style};

/// Each new formula costs a GPU a compilation, so it gets only the first graphs.
const SMALL_GRAPHS: u64 = 120;
const SMALL_GRAPHS_ON_GPU: u64 = 32;
const LARGE_GRAPHS: u64 = 4;

/// Enough for a GPU to run a plan, capture it and replay it.
const WARM: usize = 4;

/// The size below which an element counts as zero: some gradients are nothing but rounding.
const NEGLIGIBLE: f64 = 0.05;

pub fn register(suite: &mut Suite) {
    for seed in 0..SMALL_GRAPHS {
        let executors = &Executor::OPTIMISED[..if seed < SMALL_GRAPHS_ON_GPU { 3 } else { 2 }];
        let style = Style { large: false, smooth: false };
        let executors = &[executors, &Executor::OTHER_CPUS].concat();
        suite.add_on(executors, &format!("plans::small_{seed}"), move |executor| check(seed, style, executor));
    }
    for seed in 0..LARGE_GRAPHS {
        for (name, smooth, executors) in [
            ("large", false, &Executor::DEVICES[..]),
            ("large_smooth", true, &[Executor::Cpu, Executor::Gpu, Executor::GpuTf32]),
        ] {
            let style = Style { large: true, smooth };
            let graph = 1000 + 2 * seed + u64::from(smooth);
            // The oracle is slow on these.
            let executors = &[executors, if seed == 0 { &Executor::OTHER_CPUS } else { &[] }].concat();
            suite.add_on(executors, &format!("plans::{name}_{seed}"), move |executor| check(graph, style, executor));
        }
    }
}

#[derive(Clone, Debug)]
enum Action {
    /// New inputs of this shape.
    Feed(Shape),
    Forward(Range<usize>),
    Backward(Range<usize>),
    ForwardBackward,
    Step,
    ClearDiffs,
    /// Changes the data or the diff of a blob, counting the parameters after the named blobs.
    Write {
        blob: usize,
        diff: bool,
    },
    Read {
        blob: usize,
    },
    ReadAll,
}

struct Twins {
    subject: Solver,
    oracle: Solver,
    /// For data and for diffs.
    tolerances: [f64; 2],
    rng: Rng,
}

fn check(seed: u64, style: Style, executor: Executor) -> Outcome {
    let graph = Graph::random(seed, style)?;
    let definition = graph.definition(&graph.shapes[0]);
    let mut rng = Rng::new(!seed);
    let algorithm = pick(&mut rng, &["type: 'SGD'", "type: 'Nesterov' iter_size: 2"]);
    let settings =
        format!("{algorithm} base_lr: 0.05 momentum: 0.5 weight_decay: 0.01 clip_gradients: 2 random_seed: {seed}");
    let tolerances = match executor {
        // TF32 rounds each operand by up to 5e-4.
        Executor::GpuTf32 => [1e-2, 2e-2],
        // Among 100,000 elements one may lie so near a kink that rounding sends its gradient another way.
        _ if style.large && !style.smooth => [3e-4, 1e-2],
        _ => [3e-4, 1e-3],
    };
    let mut twins = Twins {
        subject: nets::solver(&settings, &definition, executor)?,
        oracle: nets::solver(&format!("{settings} debug_info: true display: 1"), &definition, Executor::Reference)?,
        tolerances,
        rng,
    };
    twins.oracle.net().set_debug_info(true);
    for solver in [&twins.subject, &twins.oracle] {
        let (mut rng, params) = (Rng::new(seed), solver.net().params());
        for statistics in params.iter().filter(|param| param.lr_mult == 0.0) {
            statistics.blob.data().overwrite(|values| values.fill_with(|| 0.5 + rng.uniform()))?;
        }
    }
    let script = if style.large { short_script(&graph, executor) } else { twins.random_script(&graph) };
    for (done, action) in script.iter().enumerate() {
        twins.perform(action).map_err(|failure| {
            format!("{}\nafter {:?}\nin\n{definition}", failure.message().unwrap_or_default(), &script[..=done])
        })?;
    }
    Ok(())
}

/// The oracle is slow on large nets, so they repeat a pass only where that replays it.
fn short_script(graph: &Graph, executor: Executor) -> Vec<Action> {
    let feed = Action::Feed(graph.shapes[0].clone());
    let passes = vec![[feed.clone(), Action::ForwardBackward]; if executor == Executor::Gpu { WARM } else { 1 }];
    [passes.concat(), vec![feed, Action::ReadAll, Action::Step, Action::ReadAll]].concat()
}

/// The named blobs, then the parameters.
fn blobs(solver: &Solver) -> Vec<(String, Blob)> {
    let net = solver.net();
    let params =
        net.params().iter().map(|param| (format!("parameter {:?}", (param.layer, param.position)), param.blob.clone()));
    net.blobs().iter().map(|named| (named.name.clone(), named.blob.clone())).chain(params).collect()
}

fn part(blob: &Blob, diff: bool) -> Storage {
    if diff { blob.diff() } else { blob.data() }
}

impl Twins {
    fn random_script(&mut self, graph: &Graph) -> Vec<Action> {
        use Action::{Backward, ClearDiffs, Feed, Forward, ForwardBackward, Read, ReadAll, Step, Write};
        let (rng, layers, blobs) = (&mut self.rng, self.oracle.net().layers().len(), blobs(&self.oracle));
        let (named, params) = (self.oracle.net().blobs().len(), self.oracle.net().params());
        let learned: Vec<usize> = (named..blobs.len()).filter(|at| params[at - named].lr_mult != 0.0).collect();
        let writable: Vec<usize> =
            (0..named).filter(|&at| blobs[at].1.shape().len() > 1).chain(learned.clone()).collect();
        let passes = [vec![ForwardBackward], vec![Forward(0..layers), Backward(0..layers)], vec![Step]];
        let mut shape = graph.shapes[0].clone();
        let mut script = [vec![Feed(shape.clone())], pick(rng, &passes)].concat();
        for _ in 0..8 {
            let start = rng.below(layers);
            let range = start..start + 1 + rng.below(layers - start);
            script.extend(match rng.below(13) {
                0 | 1 => {
                    let round = [vec![Feed(shape.clone()), ClearDiffs], pick(rng, &passes)].concat();
                    vec![round; WARM].concat()
                }
                2 => pick(rng, &passes),
                3 => vec![Forward(0..layers)],
                4 => vec![Backward(0..layers)],
                5 => vec![Forward(range)],
                6 => vec![Backward(range)],
                7 => {
                    shape = pick(rng, &graph.shapes);
                    [vec![Feed(shape.clone())], pick(rng, &passes)].concat()
                }
                8 => vec![Feed(shape.clone())],
                // What a warm plan derived from the weights must follow them.
                9 => {
                    let passes = vec![[Feed(shape.clone()), Forward(0..layers)]; WARM].concat();
                    [passes, vec![Write { blob: pick(rng, &learned), diff: false }, Forward(0..layers)]].concat()
                }
                10 => vec![
                    Forward(0..layers),
                    Write { blob: pick(rng, &writable), diff: rng.below(2) == 0 },
                    Backward(0..layers),
                ],
                _ => vec![Write { blob: pick(rng, &writable), diff: rng.below(2) == 0 }],
            });
            // A blob that was read is stored from then on, so most must stay unread until the end.
            script.extend((rng.below(2) == 0).then(|| Read { blob: rng.below(blobs.len()) }));
        }
        [script, vec![ReadAll], pick(rng, &passes), vec![ReadAll]].concat()
    }

    fn perform(&mut self, action: &Action) -> Outcome {
        let seed = self.rng.next_u64();
        let (loss, expected) = (act(&self.subject, action, seed)?, act(&self.oracle, action, seed)?);
        compare("the loss", &[loss], &[expected], self.tolerances[0])?;
        let pairs = blobs(&self.subject).into_iter().zip(blobs(&self.oracle)).enumerate();
        for (index, ((name, blob), (_, expected))) in pairs {
            let is_read =
                matches!(action, Action::ReadAll) || matches!(action, Action::Read { blob } if *blob == index);
            for diff in [false, true] {
                let expected = part(&expected, diff).to_vec()?;
                if is_read {
                    let what = format!("the {} of {name}", if diff { "diff" } else { "data" });
                    compare(&what, &part(&blob, diff).to_vec()?, &expected, self.tolerances[usize::from(diff)])?;
                }
            }
            if blob.shape() != expected.shape() {
                return Err(format!("{name} is {blob:?}, but should be {expected:?}").into());
            }
        }
        Ok(())
    }
}

/// Returns the loss, if the action gives one.
fn act(solver: &Solver, action: &Action, seed: u64) -> Outcome<f32> {
    let (net, mut rng) = (solver.net(), Rng::new(seed));
    match action {
        Action::Forward(layers) => return Ok(net.forward_range(layers.clone())?),
        Action::ForwardBackward => return Ok(net.forward_backward()?),
        Action::Step => return Ok(solver.step(1)?),
        Action::Backward(layers) => net.backward_range(layers.clone())?,
        Action::ClearDiffs => net.clear_param_diffs()?,
        Action::Feed(shape) => {
            let (data, label) = (nets::blob(net, "data")?, nets::blob(net, "label")?);
            data.reshape(shape)?;
            label.reshape(&shape[..1])?;
            data.data().set(&nets::noise(&mut rng, data.count()))?;
            label.data().overwrite(|labels| labels.fill_with(|| rng.below(CLASSES) as f32))?;
        }
        Action::Write { blob, diff } => {
            let storage = part(&blobs(solver)[*blob].1, *diff);
            // One kind of write needs the old values, and the other does not.
            match rng.below(2) {
                0 => storage
                    .write(|values| values.iter_mut().step_by(2).for_each(|value| *value = 0.3 * rng.normal()))?,
                _ => storage.overwrite(|values| values.fill_with(|| 0.3 * rng.normal()))?,
            }
        }
        Action::Read { .. } | Action::ReadAll => {}
    }
    Ok(0.0)
}

fn compare(what: &str, values: &[f32], expected: &[f32], tolerance: f64) -> Outcome {
    let error = relative_error(values, expected, NEGLIGIBLE * (expected.len() as f64).sqrt());
    if error <= tolerance { Ok(()) } else { Err(format!("{what} is off by {error:.2e}").into()) }
}
