//! Tops that share memory, as in Caffe. `data/corners` has more cases, with Caffe's own values.

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Access, Blob, Net};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, input, layer, noise, pick};
use ferrocaffe_tests::{Executor, Outcome, Suite, relative_error};

const SEEDS: u64 = 300;
/// Each new formula costs a GPU a compilation.
const SEEDS_ON_GPU: u64 = 24;

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::EXACT, "aliases::a_pass_from_a_reader_sees_what_was_written", pass_from_a_reader);
    suite.add_on(&Executor::EXACT, "aliases::an_in_place_layer_reaches_later_readers", in_place_after_flatten);
    suite.add_on(&Executor::EXACT, "aliases::a_reshaped_top_takes_other_features", reshaped_top);
    suite.add_on(&Executor::EXACT, "aliases::a_top_follows_its_source_to_other_memory", source_moves);
    suite.add_on(&Executor::EXACT, "aliases::a_diff_that_the_user_shared_stays", foreign_diff);
    suite.add_on(&Executor::EXACT, "aliases::random_nets_equal_their_out_of_place_form", random_nets);
}

fn times(name: &str, bottom: &str, factor: f32) -> String {
    layer(name, "Power", bottom, name, &format!("power_param {{ scale: {factor} }}"))
}

fn from(net: &Net, name: &str) -> Outcome {
    net.forward_range(net.layer_index(name).ok_or("no such layer")?..net.layers().len())?;
    Ok(())
}

fn pass_from_a_reader(executor: Executor) -> Outcome {
    let text = [input("x", &[1, 2]), times("h", "x", 1.0), times("a", "h", 2.0), times("b", "h", 3.0)];
    let net = nets::net(&text.concat(), executor)?;
    for round in 1..=4 {
        nets::set_data(&net, "x", &[7.0, 7.0])?;
        net.forward()?;
        let value = round as f32;
        nets::set_data(&net, "h", &[value, -value])?;
        from(&net, "a")?;
        assert_eq!(nets::data(&net, "a")?, [2.0 * value, -2.0 * value]);
        assert_eq!(nets::data(&net, "b")?, [3.0 * value, -3.0 * value]);
        nets::set_data(&net, "h_h_0_split_1", &[5.0, 6.0])?;
        assert_eq!(nets::data(&net, "h")?, [5.0, 6.0]);
    }
    Ok(())
}

fn in_place_after_flatten(executor: Executor) -> Outcome {
    let text = [
        input("x", &[1, 2, 1]),
        times("before", "x", 1.0),
        layer("flat", "Flatten", "x", "flat", ""),
        layer("relu", "ReLU", "flat", "flat", ""),
        times("after", "x", 1.0),
    ];
    let net = nets::net(&text.concat(), executor)?;
    for by_layer in [false, true, false] {
        nets::set_data(&net, "x", &[-1.0, 2.0])?;
        match by_layer {
            true => (0..net.layers().len()).try_for_each(|index| net.forward_range(index..index + 1).map(drop))?,
            false => drop(net.forward()?),
        }
        assert_eq!(nets::data(&net, "before")?, [-1.0, 2.0]);
        for name in ["x", "flat", "after"] {
            assert_eq!(nets::data(&net, name)?, [0.0, 2.0], "{name}");
        }
    }
    Ok(())
}

fn flattened() -> String {
    [input("x", &[1, 2, 1]), layer("flat", "Flatten", "x", "flat", ""), times("y", "flat", 2.0)].concat()
}

/// As in Caffe, a top that outgrows the memory has its own until its layer runs again.
fn reshaped_top(executor: Executor) -> Outcome {
    let net = nets::net(&flattened(), executor)?;
    nets::set_data(&net, "x", &[1.0, 2.0])?;
    net.forward()?;
    nets::blob(&net, "flat")?.reshape(&[2, 2])?;
    nets::set_data(&net, "flat", &[3.0, 4.0, 5.0, 6.0])?;
    from(&net, "y")?;
    assert_eq!(nets::data(&net, "y")?, [6.0, 8.0, 10.0, 12.0]);
    nets::blob(&net, "x")?.data().host_view(Access::Read)?.refresh(Access::Write)?;
    net.forward()?;
    assert_eq!([nets::data(&net, "flat")?, nets::data(&net, "y")?], [[1.0, 2.0], [2.0, 4.0]]);
    Ok(())
}

fn source_moves(executor: Executor) -> Outcome {
    let net = nets::net(&(flattened() + &times("z", "y", 1.0)), executor)?;
    let (x, flat, other) = (nets::blob(&net, "x")?, nets::blob(&net, "flat")?, Blob::new(&[2, 2, 1])?);
    let expect = |values: &[f32]| {
        for _ in 0..3 {
            net.forward()?;
        }
        assert_eq!(flat.data().to_vec()?, values);
        Outcome::Ok(())
    };
    x.data().set(&[1.0, 2.0])?;
    expect(&[1.0, 2.0])?;
    x.reshape(&[2, 2, 1])?;
    // The top keeps the old memory for now, and can still be looked at.
    flat.data().host_view(Access::Read)?.refresh(Access::Read)?;
    x.data().set(&[3.0; 4])?;
    expect(&[3.0; 4])?;
    other.data().set(&[4.0; 4])?;
    x.share_data(&other)?;
    expect(&[4.0; 4])?;
    flat.share_data(&Blob::new(&[4])?)?;
    expect(&[4.0; 4])
}

fn foreign_diff(executor: Executor) -> Outcome {
    let text = [FORCE_BACKWARD, &input("x", &[1, 2, 1]), &layer("flat", "Flatten", "x", "flat", "")];
    let (net, gradient) = (nets::net(&text.concat(), executor)?, Blob::new(&[1, 2])?);
    net.forward_backward()?;
    nets::blob(&net, "flat")?.share_diff(&gradient)?;
    for value in [1.0, 2.0] {
        gradient.diff().fill(value)?;
        net.forward_backward()?;
        assert_eq!(nets::blob(&net, "x")?.diff().to_vec()?, [value; 2]);
    }
    Ok(())
}

/// A blob of a random net.
#[derive(Clone)]
struct Named {
    name: String,
    /// An index into [`Twins::versions`].
    memory: usize,
    is_matrix: bool,
    is_read: bool,
}

/// One computation on blobs of 2 x 4 elements: with aliases and in-place layers, and with neither.
struct Twins {
    aliased: String,
    plain: String,
    blobs: Vec<Named>,
    /// For each piece of memory, the blob of the plain net that holds its latest values.
    versions: Vec<String>,
}

const DENSE: &str = "inner_product_param { num_output: 4 }";

impl Twins {
    fn random(rng: &mut Rng) -> Self {
        let start = FORCE_BACKWARD.repeat(rng.below(2)) + &input("x", &[2, 4]);
        let x = Named { name: "x".into(), memory: 0, is_matrix: true, is_read: false };
        let mut twins = Self { aliased: start.clone(), plain: start, blobs: vec![x], versions: vec!["x".into()] };
        for step in 0..10 {
            let (name, at) = (format!("b{step}"), rng.below(twins.blobs.len()));
            let unread: Vec<usize> = (0..twins.blobs.len()).filter(|&at| !twins.blobs[at].is_read).collect();
            match rng.below(5) {
                0 | 1 => twins.alias(&name, at, rng),
                2 => twins.reader(&name, at, rng),
                _ => twins.in_place(&name, pick(rng, &unread), rng),
            }
        }
        for at in (0..twins.blobs.len()).filter(|_| rng.below(3) > 0) {
            let (name, loss) = (format!("end{at}"), format!("loss{at}"));
            twins.both(&name, "InnerProduct", at, &name, DENSE);
            let squares =
                layer(&loss, "Reduction", &name, &loss, "reduction_param { operation: SUMSQ } loss_weight: 1");
            twins.aliased += &squares;
            twins.plain += &squares;
        }
        twins
    }

    /// Adds a layer whose top is called `top` in the net with aliases, and `name` in the other.
    fn both(&mut self, name: &str, kind: &str, at: usize, top: &str, settings: &str) {
        let bottom = &mut self.blobs[at];
        self.aliased += &layer(name, kind, &bottom.name, top, settings);
        self.plain += &layer(name, kind, &self.versions[bottom.memory], name, settings);
        bottom.is_read = bottom.name != top;
    }

    fn alias(&mut self, name: &str, at: usize, rng: &mut Rng) {
        let same = self.blobs[at].is_matrix;
        let (kind, settings, is_matrix) = pick(
            rng,
            &[
                ("Flatten", "", true),
                ("Reshape", "reshape_param { shape { dim: 2 dim: 2 dim: 2 } }", false),
                ("Split", "", same),
                ("Concat", "", same),
                ("Slice", "", same),
                ("Permute", "", same),
            ],
        );
        self.aliased += &layer(name, kind, &self.blobs[at].name, name, settings);
        self.blobs[at].is_read = true;
        self.blobs.push(Named { name: name.into(), memory: self.blobs[at].memory, is_matrix, is_read: false });
    }

    fn reader(&mut self, name: &str, at: usize, rng: &mut Rng) {
        let (kind, settings) = pick(rng, &[("InnerProduct", DENSE), ("TanH", ""), ("Swish", "")]);
        self.both(name, kind, at, name, settings);
        let is_matrix = kind == "InnerProduct" || self.blobs[at].is_matrix;
        self.blobs.push(Named { name: name.into(), memory: self.versions.len(), is_matrix, is_read: false });
        self.versions.push(name.into());
    }

    fn in_place(&mut self, name: &str, at: usize, rng: &mut Rng) {
        let kinds = [
            ("ReLU", ""),
            ("ReLU", "relu_param { negative_slope: -0.5 }"),
            ("Sigmoid", ""),
            ("ELU", ""),
            ("Power", "power_param { scale: -1.5 shift: 0.3 }"),
            ("Scale", "scale_param { axis: 0 }"),
            ("InnerProduct", DENSE),
        ];
        let Named { name: top, memory, is_matrix, .. } = self.blobs[at].clone();
        let (kind, settings) = pick(rng, &kinds[..kinds.len() - usize::from(!is_matrix)]);
        self.both(name, kind, at, &top, settings);
        self.versions[memory] = name.into();
    }
}

fn random_nets(executor: Executor) -> Outcome {
    for seed in 0..if executor.is_gpu() { SEEDS_ON_GPU } else { SEEDS } {
        let twins = Twins::random(&mut Rng::new(seed));
        let run = |text: &str, executor, way: u64| {
            let (net, mut rng) = (nets::net(text, executor)?, Rng::new(seed));
            for storage in net.params().iter().map(|param| param.blob.data()).chain([nets::blob(&net, "x")?.data()]) {
                storage.set(&noise(&mut rng, storage.len()))?;
            }
            net.set_debug_info(way == 2);
            let loss = match way {
                0 => net.forward_backward()?,
                _ => net.forward().and_then(|loss| net.backward().map(|()| loss))?,
            };
            let forced = text.contains(FORCE_BACKWARD).then_some(nets::blob(&net, "x")?.diff());
            let diffs = net.params().iter().map(|param| param.blob.diff()).chain(forced);
            let diffs = diffs.map(|diff| diff.to_vec()).collect::<Result<Vec<_>, _>>()?;
            Outcome::Ok((net, [vec![loss], diffs.concat()]))
        };
        let (plain, expected) = run(&twins.plain, Executor::Reference, 0)?;
        let (aliased, actual) = run(&twins.aliased, executor, seed % 3)?;
        let check = |what: &str, actual: &[f32], expected: &[f32]| {
            let error = relative_error(actual, expected, 1e-3);
            assert!(error <= 1e-4, "seed {seed}: {what} is off by {error:.1e} in\n{}", twins.aliased);
        };
        check("the loss", &actual[0], &expected[0]);
        check("the gradient", &actual[1], &expected[1]);
        for Named { name, memory, .. } in &twins.blobs {
            check(name, &nets::data(&aliased, name)?, &nets::data(&plain, &twins.versions[*memory])?);
        }
    }
    Ok(())
}
