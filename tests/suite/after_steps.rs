//! After a solver's step every blob reads as that step's value, however far the update has moved the weights.

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::solver::HostAllReduce;
use ferrocaffe_engine::{Net, Solver};
use ferrocaffe_tests::nets::{self, TRAIN, input, layer, noise};
use ferrocaffe_tests::{Executor, Outcome, Suite, relative_error};

const ITEMS: usize = 4;
/// With these the weights grow a million times in each step.
const SGD: &str = "base_lr: 0.01 momentum: 0.9 weight_decay: 0.001";
const ADAM: &str = "type: 'Adam' base_lr: 1e4 momentum: 0.9";

pub fn register(suite: &mut Suite) {
    let executors = [&Executor::EXACT[..], &[Executor::Parted]].concat();
    for (name, settings, width, all_reduces) in [
        ("small_weights", SGD, 8, false),
        ("large_weights", SGD, 1024, false),
        ("adam", ADAM, 8, false),
        ("with_all_reduce", SGD, 8, true),
        ("large_weights_with_all_reduce", SGD, 1024, true),
    ] {
        suite.add_on(&executors, &format!("after_steps::{name}"), move |executor| {
            (1..=2).try_for_each(|steps| diverge(settings, width, all_reduces, steps, executor))
        });
    }
    suite.add_on(&executors, "after_steps::an_update_of_its_own", separate_update);
    suite.add_on(&[Executor::Fused, Executor::Cpu], "after_steps::large_weights_are_not_copied", no_copy);
}

/// A regression on pixels from 0 to 255.
fn definition(width: usize) -> String {
    let dense = |name, bottom, outputs| {
        let settings = format!("inner_product_param {{ num_output: {outputs} weight_filler {{ type: 'xavier' }} }}");
        layer(name, "InnerProduct", bottom, name, &settings)
    };
    let filters = "convolution_param { num_output: 4 kernel_size: 1 weight_filler { type: 'xavier' } }";
    [
        TRAIN,
        &input("x", &[ITEMS, 3, 16, 16]),
        &input("target", &[ITEMS, 1]),
        &layer("features", "Convolution", "x", "features", filters),
        &dense("hidden", "features", width),
        &layer("relu", "ReLU", "hidden", "hidden", "relu_param { negative_slope: 0.5 }"),
        &dense("y", "hidden", 1),
        &layer("loss", "EuclideanLoss", "y target", "loss", "loss_weight: 1e-2"),
    ]
    .concat()
}

fn new_solver(settings: &str, width: usize, executor: Executor) -> Outcome<Solver> {
    let solver = nets::solver(&format!("{settings} random_seed: 1"), &definition(width), executor)?;
    let pixels = noise(&mut Rng::new(2), ITEMS * 3 * 16 * 16).into_iter().map(|value| 127.5 * (value + 1.0));
    nets::set_data(solver.net(), "x", &pixels.collect::<Vec<_>>())?;
    Ok(solver)
}

/// A blob that was read is stored from then on, so only the last step's are read.
fn diverge(settings: &str, width: usize, all_reduces: bool, steps: usize, executor: Executor) -> Outcome {
    let solver = new_solver(settings, width, executor)?;
    if all_reduces {
        solver.set_all_reduce(Some(Box::new(HostAllReduce(|_: &mut [f32]| Ok(())))));
    }
    solver.step(steps - 1)?;
    let oracle = new_solver(settings, width, Executor::Reference)?.net().clone();
    for (param, values) in oracle.params().iter().zip(nets::weights(solver.net())?) {
        param.blob.data().set(&values)?;
    }
    oracle.forward_backward()?;
    solver.step(1)?;
    compare(&solver, &oracle, steps)
}

/// From the second pass on, the pass itself keeps the weights that the update will overwrite.
fn separate_update(executor: Executor) -> Outcome {
    let (solver, oracle) = (new_solver(SGD, 8, executor)?, new_solver(SGD, 8, Executor::Reference)?);
    let mut slots = Vec::new();
    for _ in 0..2 {
        for solver in [&oracle, &solver] {
            solver.net().clear_param_diffs()?;
            solver.net().forward_backward()?;
            slots.push(solver.net().latest_plan()?.ok_or("no pass has run")?.slots.len());
            solver.apply_update()?;
        }
    }
    assert!(slots[3] > slots[1], "the second pass has no checkpoints: {slots:?}");
    compare(&solver, oracle.net(), 2)
}

fn compare(solver: &Solver, oracle: &Net, steps: usize) -> Outcome {
    for (named, expected) in solver.net().blobs().iter().zip(oracle.blobs()) {
        for (part, actual, expected) in
            [("data", named.blob.data(), expected.blob.data()), ("diff", named.blob.diff(), expected.blob.diff())]
        {
            let error = relative_error(&actual.to_vec()?, &expected.to_vec()?, 1e-6);
            assert!(error <= 1e-4, "after {steps} steps the {part} of {} is off by {error:.1e}", named.name);
        }
    }
    Ok(())
}

fn no_copy(executor: Executor) -> Outcome {
    let solver = new_solver(SGD, 1024, executor)?;
    solver.step(1)?;
    let plan = solver.net().latest_plan()?.ok_or("no pass has run")?;
    // The weights, their diff and their history.
    assert_eq!(plan.slots.iter().filter(|used| used.count == 1 << 20).count(), 3, "{plan}");
    Ok(())
}
