//! Nets that share weights also share what is derived from them.

use std::thread;

use ferrocaffe_engine::memory::{live_device_bytes, live_host_bytes};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions};
use ferrocaffe_proto::text;
use ferrocaffe_tests::nets::{self, input, layer, noise};
use ferrocaffe_tests::{Executor, Outcome, Suite, relative_error};

use crate::meter;

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::OPTIMISED, "sharing::nets_keep_one_copy_of_their_filters", one_copy);
    suite.add_on(&Executor::OPTIMISED, "sharing::concurrent_nets_follow_their_weights", concurrent_nets);
    suite.add_on(&Executor::OPTIMISED, "sharing::other_arithmetic_on_the_same_weights_is_not_shared", other_arithmetic);
    suite.add_on(&[Executor::Cpu], "sharing::a_forgotten_pass_keeps_no_copy_of_its_input", forgotten_pass);
}

/// Two convolutions, each with a BatchNorm and a Scale to fold in.
fn definition(channels: usize, side: usize, epsilon: f32) -> String {
    let mut text = input("x", &[1, channels, side, side]);
    for (name, bottom, size) in [("a", "x", 3), ("y", "a", 1)] {
        let settings = format!("convolution_param {{ num_output: {channels} kernel_size: {size} pad: {} }}", size / 2);
        text += &layer(name, "Convolution", bottom, name, &settings);
        text +=
            &layer(&format!("{name}/bn"), "BatchNorm", name, name, &format!("batch_norm_param {{ eps: {epsilon} }}"));
        text += &layer(&format!("{name}/scale"), "Scale", name, name, "scale_param { bias_term: true }");
    }
    text
}

/// Positive, as variances must be.
fn draw_weights(net: &Net, rng: &mut Rng) -> Outcome {
    for data in net.params().iter().map(|param| param.blob.data()) {
        data.set(&noise(rng, data.len()).iter().map(|value| 1.0 + 0.9 * value).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn sharing(owner: &Net, definition: &str, options: &NetOptions) -> Outcome<Net> {
    let net = Net::new(&text::parse(definition.as_bytes(), "net")?, options.clone())?;
    net.share_weights_with(owner)?;
    Ok(net)
}

/// The output for an input that depends on its shape alone.
fn predict(net: &Net, shape: &[usize]) -> Outcome<Vec<f32>> {
    let x = nets::blob(net, "x")?;
    x.reshape(shape)?;
    x.data().set(&noise(&mut Rng::new(7), x.data().len()))?;
    net.forward()?;
    nets::data(net, "y")
}

fn assert_close(actual: &[f32], expected: &[f32]) {
    let error = relative_error(actual, expected, 0.0);
    assert!(error < 1e-4, "the relative error is {error}");
}

/// The counters are the process's, so this runs alone in a child.
fn one_copy(executor: Executor) -> Outcome {
    const CHANNELS: usize = 256;
    const ALONE: &str = "FERROCAFFE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let name = format!("sharing::nets_keep_one_copy_of_their_filters::{}", executor.name());
        let mut child = std::process::Command::new(std::env::current_exe()?);
        let output = child.args(["--exact", &name]).env(ALONE, "1").output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains(" 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
        return Ok(());
    }
    let live = || if executor == Executor::Cpu { live_host_bytes() } else { live_device_bytes() };
    let (at_start, filters) = (live(), 10 * CHANNELS * CHANNELS * size_of::<f32>());
    let (text, options) = (definition(CHANNELS, 2, 1e-5), executor.options());
    let owner = nets::net(&text, Executor::Reference)?;
    draw_weights(&owner, &mut Rng::new(1))?;
    let first = sharing(&owner, &text, &options)?;
    let expected = predict(&first, &[1, CHANNELS, 2, 2])?;
    let with_one = live() - at_start;
    // The weights, and the form in which the kernels read them.
    assert!(with_one < 2 * filters + filters / 10, "one net holds {with_one} bytes for filters of {filters}");

    let mut others = Vec::new();
    for _ in 0..4 {
        let net = sharing(&owner, &text, &options)?;
        assert_eq!(predict(&net, &[1, CHANNELS, 2, 2])?, expected);
        predict(&net, &[2, CHANNELS, 1, 1])?;
        others.push(net);
    }
    let each = (live() - at_start - with_one) / others.len();
    assert!(each < filters / 10, "each further net holds {each} bytes for filters of {filters}");
    drop((owner, first));
    assert_eq!(predict(&others[0], &[1, CHANNELS, 2, 2])?, expected);
    drop(others);
    assert_eq!(live(), at_start);
    Ok(())
}

fn concurrent_nets(executor: Executor) -> Outcome {
    const CHANNELS: usize = 16;
    // The largest suits Winograd's method, so that one filter is packed in two ways.
    let shapes = [[1, CHANNELS, 2, 2], [3, CHANNELS, 3, 2], [1, CHANNELS, 24, 24]];
    let (text, options, mut rng) = (definition(CHANNELS, 2, 1e-5), executor.options(), Rng::new(2));
    let oracle = nets::net(&text, Executor::Reference)?;
    let nets: Vec<Net> = (0..4).map(|_| sharing(&oracle, &text, &options)).collect::<Outcome<_>>()?;
    for _ in 0..3 {
        draw_weights(&oracle, &mut rng)?;
        let expected: Vec<_> = shapes.iter().map(|shape| predict(&oracle, shape)).collect::<Outcome<_>>()?;
        thread::scope(|scope| {
            for (index, net) in nets.iter().enumerate() {
                let expected = &expected;
                scope.spawn(move || {
                    for case in (index..index + 9).map(|turn| turn % shapes.len()) {
                        assert_close(&predict(net, &shapes[case]).unwrap(), &expected[case]);
                    }
                });
            }
        });
    }
    Ok(())
}

fn other_arithmetic(executor: Executor) -> Outcome {
    let (shape, options) = ([1, 8, 4, 4], executor.options());
    let owner = nets::net(&definition(8, 4, 1e-5), Executor::Reference)?;
    draw_weights(&owner, &mut Rng::new(3))?;
    let mut alive = Vec::new();
    for epsilon in [1e-5, 1.0] {
        let text = definition(8, 4, epsilon);
        let net = sharing(&owner, &text, &options)?;
        let oracle = sharing(&owner, &text, &Executor::Reference.options())?;
        assert_close(&predict(&net, &shape)?, &predict(&oracle, &shape)?);
        alive.push(net);
    }
    Ok(())
}

fn forgotten_pass(executor: Executor) -> Outcome {
    let (shape, net) = ([1, 8, 64, 64], nets::net(&definition(8, 64, 1e-5), executor)?);
    draw_weights(&net, &mut Rng::new(4))?;
    let (expected, x) = (predict(&net, &shape)?, nets::blob(&net, "x")?.data());
    let cost_of_new_input = || meter::measure(|| x.fill(1.0)).1.peak_bytes;
    assert!(cost_of_new_input() >= x.len() * size_of::<f32>());
    assert_eq!(predict(&net, &shape)?, expected);
    net.forget_pass()?;
    assert!(cost_of_new_input() < x.len());
    assert_eq!(nets::data(&net, "y")?, expected);
    Ok(())
}
