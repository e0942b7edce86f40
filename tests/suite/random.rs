//! Random layers and fillers draw from the right distributions, and one seed gives one result.

use std::collections::HashSet;

use ferrocaffe_engine::{Blob, context, filler};
use ferrocaffe_proto::text;
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, input, layer};
use ferrocaffe_tests::{Executor, Outcome, Suite, relative_error};

/// How many standard errors a statistic may be off. The seeds are fixed, so the verdict never changes.
const SIGMAS: f64 = 4.5;

pub fn register(suite: &mut Suite) {
    suite.add("random::fillers_have_their_moments", fillers_have_their_moments);
    suite.add("random::sparse_and_unit_fillers", sparse_and_unit_fillers);
    suite.add("random::bilinear_filler_is_a_tent", bilinear_filler_is_a_tent);
    suite.add_on(&Executor::EXACT, "random::dropout_keeps_its_share", dropout_keeps_its_share);
    suite.add_on(&Executor::EXACT, "random::stochastic_pooling_draws_by_size", stochastic_pooling_draws_by_size);
    suite.add_on(&Executor::OPTIMISED, "random::one_seed_gives_one_result", one_seed_gives_one_result);
    let cpus = [&[Executor::Cpu][..], &Executor::OTHER_CPUS].concat();
    suite.add_on(&cpus, "random::a_busy_pool_changes_no_bit", a_busy_pool_changes_no_bit);
}

fn filled(settings: &str, shape: &[usize]) -> Outcome<Vec<f32>> {
    let blob = Blob::new(shape)?;
    filler::fill(&blob, &text::parse(settings.as_bytes(), "filler")?)?;
    Ok(blob.data().to_vec()?)
}

/// Checks the mean of independent samples against the expected one.
fn check_mean(what: &str, samples: impl Iterator<Item = f64>, expected: f64) {
    let samples: Vec<f64> = samples.collect();
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let standard_error = samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>().sqrt() / count;
    assert!((mean - expected).abs() <= SIGMAS * standard_error, "{what} is {mean}, but should be {expected}");
}

fn check_share(what: &str, events: impl Iterator<Item = bool>, expected: f64) {
    check_mean(what, events.map(f64::from), expected);
}

fn fillers_have_their_moments() -> Outcome {
    const UNIFORM_KURTOSIS: f64 = 1.8;
    const NORMAL_KURTOSIS: f64 = 3.0;
    let (shape, fan_in, fan_out) = ([200, 50, 3, 3], 450.0, 1800.0);
    context::set_random_seed(1);
    for (settings, mean, variance, kurtosis) in [
        ("type: 'uniform' min: -1 max: 5", 2.0, 3.0, UNIFORM_KURTOSIS),
        ("type: 'gaussian' mean: 3 std: 0.5", 3.0, 0.25, NORMAL_KURTOSIS),
        ("type: 'xavier'", 0.0, 1.0 / fan_in, UNIFORM_KURTOSIS),
        ("type: 'xavier' variance_norm: FAN_OUT", 0.0, 1.0 / fan_out, UNIFORM_KURTOSIS),
        ("type: 'msra'", 0.0, 2.0 / fan_in, NORMAL_KURTOSIS),
        ("type: 'msra' variance_norm: AVERAGE", 0.0, 4.0 / (fan_in + fan_out), NORMAL_KURTOSIS),
    ] {
        let standard: Vec<f64> =
            filled(settings, &shape)?.iter().map(|&x| (f64::from(x) - mean) / f64::sqrt(variance)).collect();
        for (power, moment) in [(1, 0.0), (2, 1.0), (3, 0.0), (4, kurtosis)] {
            check_mean(&format!("moment {power} of {settings}"), standard.iter().map(|x| x.powi(power)), moment);
        }
        check_mean(&format!("the correlation of {settings}"), standard.chunks(2).map(|pair| pair[0] * pair[1]), 0.0);
    }
    Ok(())
}

fn sparse_and_unit_fillers() -> Outcome {
    context::set_random_seed(2);
    let sparse = filled("type: 'gaussian' sparse: 15", &[100, 500])?;
    check_share("the density", sparse.iter().map(|&value| value != 0.0), 0.15);
    for row in filled("type: 'positive_unitball'", &[7, 5, 6])?.chunks(30) {
        assert!(row.iter().all(|&value| value > 0.0) && (row.iter().sum::<f32>() - 1.0).abs() < 1e-5, "{row:?}");
    }
    Ok(())
}

fn bilinear_filler_is_a_tent() -> Outcome {
    for tent in [&[0.5, 1.0, 0.5][..], &[0.25, 0.75, 0.75, 0.25]] {
        let square: Vec<f32> = tent.iter().flat_map(|row| tent.iter().map(move |column| row * column)).collect();
        assert_eq!(filled("type: 'bilinear'", &[2, 1, tent.len(), tent.len()])?, square.repeat(2));
    }
    Ok(())
}

fn dropout_keeps_its_share(executor: Executor) -> Outcome {
    let dropout = |top| layer(top, "Dropout", "x", top, "dropout_param { dropout_ratio: 0.75 }");
    let net = nets::net(
        &[TRAIN, FORCE_BACKWARD, &input("x", &[5, 16, 15, 17]), &dropout("a"), &dropout("b")].concat(),
        executor,
    )?;
    nets::blob(&net, "x")?.data().fill(1.0)?;
    nets::blob(&net, "a")?.diff().fill(1.0)?;
    context::set_random_seed(3);
    let mut previous: Option<Vec<f32>> = None;
    for _ in 0..5 {
        net.forward_backward()?;
        let (a, b) = (nets::data(&net, "a")?, nets::data(&net, "b")?);
        assert!(a.iter().all(|value| [0.0, 4.0].contains(value)));
        assert_eq!(nets::blob(&net, "x")?.diff().to_vec()?, a, "the gradient must use the same mask");
        check_share("the share kept", a.iter().map(|&value| value > 0.0), 0.25);
        check_share("the share kept by neighbours", a.chunks(2).map(|pair| pair[0] * pair[1] > 0.0), 0.0625);
        for (what, other) in [("by another layer", Some(&b)), ("in the previous pass", previous.as_ref())] {
            other.inspect(|other| check_share(what, a.iter().zip(*other).map(|(a, b)| a * b > 0.0), 0.0625));
        }
        previous = Some(a);
    }
    Ok(())
}

fn stochastic_pooling_draws_by_size(executor: Executor) -> Outcome {
    const WINDOW: [f32; 4] = [1.0, 0.0, 3.0, 4.0];
    let pooled = |state: &str| {
        let pooling = layer("y", "Pooling", "x", "y", "pooling_param { pool: STOCHASTIC kernel_size: 2 }");
        let net = nets::net(&[state, &input("x", &[500, 20, 2, 2]), &pooling].concat(), executor)?;
        nets::set_data(&net, "x", &WINDOW.repeat(10_000))?;
        net.forward()?;
        nets::data(&net, "y")
    };
    context::set_random_seed(4);
    let drawn = pooled(TRAIN)?;
    for value in WINDOW {
        check_share(&format!("the share of {value}"), drawn.iter().map(|&y| y == value), f64::from(value) / 8.0);
    }
    assert!(pooled("")?.iter().all(|y| (y - 26.0 / 8.0).abs() < 1e-5), "a test pass gives the expected value");
    Ok(())
}

/// A net that finds the pool taken by another works alone, and must cut its sums in the same places.
fn a_busy_pool_changes_no_bit(executor: Executor) -> Outcome {
    let images = "dummy_data_param { shape { dim: 8 dim: 16 dim: 20 dim: 20 } data_filler { type: 'gaussian' } }";
    let filters = "convolution_param { num_output: 24 kernel_size: 3 weight_filler { type: 'msra' } }";
    let definition = [
        layer("x", "DummyData", "", "x", images),
        layer("a", "Convolution", "x", "a", filters),
        layer("norm", "BatchNorm", "a", "a", ""),
        layer("relu", "ReLU", "a", "a", ""),
        layer("b", "Convolution", "a", "b", filters),
        layer("loss", "Reduction", "b", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1e-4"),
    ];
    let train = || {
        let solver = nets::solver("base_lr: 0.1 random_seed: 5", &definition.concat(), executor)?;
        assert!(solver.step(4)?.is_finite());
        Outcome::Ok(nets::weights(solver.net())?.concat())
    };
    let alone = train()?;
    std::thread::scope(|scope| {
        let crowd: Vec<_> = (0..4).map(|_| scope.spawn(train)).collect();
        crowd.into_iter().for_each(|thread| assert!(thread.join().unwrap().unwrap() == alone));
    });
    Ok(())
}

fn one_seed_gives_one_result(executor: Executor) -> Outcome {
    let definition = [
        layer(
            "x",
            "DummyData",
            "",
            "x",
            "dummy_data_param { shape { dim: 6 dim: 20 } data_filler { type: 'gaussian' } }",
        ),
        layer("h", "InnerProduct", "x", "h", "inner_product_param { num_output: 30 weight_filler { type: 'msra' } }"),
        layer("thin", "Dropout", "h", "h", ""),
        layer("loss", "Reduction", "h", "loss", "reduction_param { operation: SUMSQ } loss_weight: 0.01"),
    ];
    let train = |seed: u64, executor| {
        let solver = nets::solver(&format!("base_lr: 0.1 random_seed: {seed}"), &definition.concat(), executor)?;
        let losses = (0..6).map(|_| solver.step(1).map(f32::to_bits)).collect::<Result<HashSet<_>, _>>()?;
        assert_eq!(losses.len(), 6);
        Outcome::Ok(nets::weights(solver.net())?.concat())
    };
    let weights = train(5, executor)?;
    assert_eq!(train(5, executor)?, weights);
    assert!(relative_error(&train(6, executor)?, &weights, 0.0) > 0.5);
    assert!(relative_error(&train(5, Executor::Reference)?, &weights, 0.0) < 1e-5, "every device draws alike");
    Ok(())
}
