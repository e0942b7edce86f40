//! Nets that share weights also share what is derived from them.

use std::thread;

use ferrocaffe_engine::memory::{live_device_bytes, live_host_bytes};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Access, Blob, ErrorKind, Net, NetOptions};
use ferrocaffe_proto::text;
use ferrocaffe_tests::nets::{self, input, layer, noise};
use ferrocaffe_tests::{Executor, Outcome, Suite, environment, relative_error};

use crate::meter;

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::OPTIMISED, "sharing::nets_keep_one_copy_of_their_filters", one_copy_alone);
    suite.add_on(&Executor::OPTIMISED, "sharing::concurrent_nets_follow_their_weights", concurrent_nets);
    suite.add_on(&Executor::OPTIMISED, "sharing::other_arithmetic_on_the_same_weights_is_not_shared", other_arithmetic);
    suite.add_on(&Executor::OPTIMISED, "sharing::every_change_of_cached_weights_is_seen", cached_weights);
    suite.add_on(&Executor::OPTIMISED, "sharing::dropped_blobs_follow_every_pass", dropped_blobs);
    suite.add_on(&[Executor::Cpu], "sharing::a_forgotten_pass_keeps_no_copy_of_its_input", forgotten_pass);
}

/// A convolution with a BatchNorm and a Scale to fold in.
fn unit(name: &str, bottom: &str, settings: &str, epsilon: f32) -> String {
    layer(name, "Convolution", bottom, name, &format!("convolution_param {{ {settings} }}"))
        + &layer(&format!("{name}/bn"), "BatchNorm", name, name, &format!("batch_norm_param {{ eps: {epsilon} }}"))
        + &layer(&format!("{name}/scale"), "Scale", name, name, "scale_param { bias_term: true }")
}

fn definition(channels: usize, side: usize, epsilon: f32) -> String {
    input("x", &[1, channels, side, side])
        + &unit("a", "x", &format!("num_output: {channels} kernel_size: 3 pad: 1"), epsilon)
        + &unit("y", "a", &format!("num_output: {channels} kernel_size: 1"), epsilon)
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
fn one_copy_alone(executor: Executor) -> Outcome {
    let name = format!("sharing::nets_keep_one_copy_of_their_filters::{}", executor.name());
    // Each net has scratch memory for each thread, which would blur the measure on a large host.
    environment::alone(&name, &[("FERROCAFFE_THREADS", "2")], || one_copy(executor))
}

fn one_copy(executor: Executor) -> Outcome {
    // So few that the CPU packs the filter, however few the pixels.
    const CHANNELS: usize = 12;
    let is_on_host = executor == Executor::Cpu;
    let live = || if is_on_host { live_host_bytes() } else { live_device_bytes() };
    let (at_start, filters) = (live(), (1024 * CHANNELS * 7 * 7 * size_of::<f32>()) as f64);
    let text = input("x", &[1, CHANNELS, 7, 7]) + &unit("y", "x", "num_output: 1024 kernel_size: 7", 1e-5);
    let options = executor.options();
    let owner = nets::net(&text, Executor::Reference)?;
    let mut others = Vec::new();
    // The memory that one more net takes with two shapes, in units of the filters' size, and its output.
    let mut add = |owner: &Net, is_first: bool| {
        let (before, net) = (live(), sharing(owner, &text, &options)?);
        if is_first {
            draw_weights(owner, &mut Rng::new(1))?;
        }
        predict(&net, &[2, CHANNELS, 7, 7])?;
        let output = predict(&net, &[1, CHANNELS, 7, 7])?;
        others.push(net);
        Outcome::Ok(((live() - before) as f64 / filters, output))
    };
    let (first, expected) = add(&owner, true)?;
    for _ in 0..3 {
        let (further, output) = add(&owner, false)?;
        assert_eq!(output, expected);
        // One derived form is shared, and the weights, which a card does not keep. A GPU net has its own workspace.
        let (shared, copies) = (first - further, if is_on_host { 2.0 } else { 1.0 });
        assert!(
            (-0.05..0.1).contains(&(shared - copies)),
            "the first net takes {first} times the filters, and another {further}"
        );
        assert!(executor.is_gpu() || further < 0.1, "a further net takes {further} times the filters");
    }
    drop(owner);
    others.remove(0);
    assert_eq!(predict(&others[0], &[1, CHANNELS, 7, 7])?, expected);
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

/// While nobody touches the blobs that passes drop, a pass does not visit each of them.
fn dropped_blobs(executor: Executor) -> Outcome {
    let double = |name, bottom| layer(name, "Power", bottom, name, "power_param { scale: 2 }");
    let text = [input("x", &[1, 1]), double("h", "x"), double("y", "h")].concat();
    type Touch = fn(&Net, &Blob) -> ferrocaffe_engine::Result<()>;
    let touches: [Touch; 6] = [
        |_, _| Ok(()),
        |_, h| h.data().set(&[-1.0]),
        |_, h| h.reshape(&[3, 1]),
        |_, h| h.share_data(&Blob::new(&[1, 1])?),
        |net, _| net.forget_pass(),
        |net, _| net.forward_range(1..2).map(drop),
    ];
    for (touch, is_forgotten) in touches.into_iter().flat_map(|touch| [(touch, false), (touch, true)]) {
        let net = nets::net(&text, executor)?;
        for pass in 1..=6 {
            nets::set_data(&net, "x", &[pass as f32])?;
            net.forward()?;
            if pass == 3 {
                touch(&net, &nets::blob(&net, "h")?)?;
            }
        }
        nets::set_data(&net, "x", &[7.0])?;
        if is_forgotten {
            net.forget_pass()?;
        }
        let is_stored = net.latest_plan()?.is_some_and(|plan| plan.slots.len() > 2);
        let read = nets::blob(&net, "h")?.data().to_vec().map_err(|error| error.kind());
        assert_eq!(read, if is_forgotten && !is_stored { Err(ErrorKind::State) } else { Ok(vec![12.0]) });
        assert_eq!(nets::data(&net, "y")?, [24.0]);
    }
    Ok(())
}

/// After a few passes a net stops asking its weights whether they have changed.
fn cached_weights(executor: Executor) -> Outcome {
    let dense = |name, bottom| layer(name, "InnerProduct", bottom, name, "inner_product_param { num_output: 1 }");
    let net = nets::net(&[input("x", &[1, 1]), dense("h", "x"), dense("y", "h")].concat(), executor)?;
    let (weight, other) = (net.params()[0].blob.clone(), Blob::new(&[1, 1])?);
    net.params()[2].blob.data().fill(1.0)?;
    nets::set_data(&net, "x", &[1.0])?;
    let expect = |value: f32| {
        for _ in 0..4 {
            net.forward()?;
            assert_eq!(nets::data(&net, "y")?, [value]);
        }
        Outcome::Ok(())
    };
    expect(0.0)?;
    weight.data().set(&[2.0])?;
    expect(2.0)?;
    weight.data().fill(0.0)?;
    expect(0.0)?;
    other.data().set(&[3.0])?;
    weight.copy_from(&other, false, false)?;
    expect(3.0)?;
    other.data().set(&[4.0])?;
    weight.share_data(&other)?;
    expect(4.0)?;
    other.data().set(&[5.0])?;
    expect(5.0)?;

    // The inner blob that the pass dropped is still that of the old weights.
    other.data().set(&[6.0])?;
    assert_eq!(nets::data(&net, "h")?, [5.0]);
    expect(6.0)?;
    let view = other.data().host_view(Access::Write)?;
    expect(6.0)?;
    view.mark_escaped()?;
    for value in [7.0, 8.0] {
        // SAFETY: the view has one element, and no pass is running.
        unsafe { view.data_ptr().write(value) };
        expect(value)?;
    }
    drop(view);
    expect(8.0)?;
    weight.reshape(&[2, 1])?;
    assert!(net.forward().is_err());
    Ok(())
}
