//! The CPU takes a large batch in parts, which changes its memory and not its answers.

use ferrocaffe_cpu::{InstructionSet, backend_with};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, input, layer, noise, pick};
use ferrocaffe_tests::{Executor, Outcome, Retargeted, Suite, relative_error};

const SEEDS: u64 = 40;
const CLASSES: usize = 5;
const ITEM: [usize; 3] = [2, 12, 12];

pub fn register(suite: &mut Suite) {
    suite.add("parts::uneven_parts_give_the_whole_batchs_answers", uneven_parts);
    suite.add("parts::ten_times_a_large_batch_needs_no_more_working_memory", bounded_memory);
    suite.add("parts::a_batch_that_is_normalised_together_stays_whole", normalised_batch);
    suite.add("parts::only_the_first_layers_of_a_net_with_large_weights_are_cut", first_layers);
}

/// `between` works in place on the convolution's result.
fn classifier(batch: usize, filters: usize, between: &str, loss: &str) -> String {
    let convolution = format!("convolution_param {{ num_output: {filters} kernel_size: 3 pad: 1 }}");
    let pooling = "pooling_param { pool: MAX kernel_size: 4 stride: 4 }";
    [
        TRAIN,
        &input("x", &[&[batch], &ITEM[..]].concat()),
        &input("label", &[batch]),
        &layer("conv", "Convolution", "x", "conv", &convolution),
        &layer("between", between, "conv", "conv", ""),
        &layer("pool", "Pooling", "conv", "pool", pooling),
        &layer("scores", "InnerProduct", "pool", "scores", &format!("inner_product_param {{ num_output: {CLASSES} }}")),
        &layer("loss", "SoftmaxWithLoss", "scores label", "loss probabilities", &format!("loss_weight: [1, 0] {loss}")),
        &layer("accuracy", "Accuracy", "scores label", "accuracy", ""),
    ]
    .concat()
}

/// How often the latest plan runs the convolution.
fn parts(net: &Net) -> Outcome<usize> {
    let plan = net.latest_plan()?.ok_or("no pass has run")?;
    Ok(plan.steps.iter().filter(|step| step.node.op.name() == "convolve").count())
}

/// The outputs and all gradients after two passes, and last what the plan has dropped.
fn results(net: &Net, seed: u64) -> Outcome<Vec<Vec<f32>>> {
    let mut rng = Rng::new(seed);
    let [x, label, conv] = [nets::blob(net, "x")?, nets::blob(net, "label")?, nets::blob(net, "conv")?];
    for storage in net.params().iter().map(|param| param.blob.data()).chain([x.data()]) {
        storage.set(&noise(&mut rng, storage.len()))?;
    }
    label.data().overwrite(|labels| labels.fill_with(|| rng.below(CLASSES) as f32))?;
    ferrocaffe_engine::context::set_random_seed(seed);
    for _ in 0..2 {
        match seed % 2 {
            0 => drop(net.forward_backward()?),
            _ => net.forward().and_then(|_| net.backward())?,
        }
    }
    let (outputs, diffs) =
        (net.outputs().map(|top| top.blob.data()), net.params().iter().map(|param| param.blob.diff()));
    outputs.chain(diffs).chain([x.diff(), conv.data(), conv.diff()]).map(|storage| Ok(storage.to_vec()?)).collect()
}

fn uneven_parts() -> Outcome {
    for seed in 0..SEEDS {
        let rng = &mut Rng::new(seed);
        // As many filters as items must not pass for a batch.
        let (batch, filters) = pick(rng, &[(7, 7), (11, 4), (12, 24), (23, 8)]);
        let loss = pick(rng, &["", "loss_param { ignore_label: 1 }", "loss_param { normalization: NONE }"]);
        let definition = pick(rng, &["", FORCE_BACKWARD]).to_owned()
            + &classifier(batch, filters, pick(rng, &["TanH", "Dropout", "PReLU"]), loss);
        let image_bytes = batch * filters * ITEM[1] * ITEM[2] * size_of::<f32>();
        let backend = Some(Retargeted::parting_at(image_bytes / pick(rng, &[2, 3])));
        let (net, oracle) = (
            nets::net_with(&definition, NetOptions { backend, ..Default::default() })?,
            nets::net(&definition, Executor::Reference)?,
        );
        let (actual, expected) = (results(&net, seed)?, results(&oracle, seed)?);
        assert!(parts(&net)? > 1, "seed {seed} was not cut:\n{definition}");
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let error = relative_error(actual, expected, 1e-3);
            assert!(error <= 1e-4, "seed {seed}: result {index} is off by {error:.1e} in\n{definition}");
        }
    }
    Ok(())
}

/// With the parts that users get on two threads.
fn after_a_pass(definition: &str) -> Outcome<Net> {
    let backend = Some(backend_with(InstructionSet::best(), 2)?);
    let net = nets::net_with(definition, NetOptions { backend, ..Default::default() })?;
    net.forward_backward()?;
    Ok(net)
}

fn bounded_memory() -> Outcome {
    let arena_bytes = |batch| -> Outcome<usize> {
        let net = after_a_pass(&classifier(batch, 64, "TanH", ""))?;
        Ok(net.latest_plan()?.ok_or("no pass has run")?.arena_bytes)
    };
    let (small, large) = (arena_bytes(400)?, arena_bytes(4000)?);
    assert!(large <= small * 9 / 8, "{small} bytes have grown to {large}");
    Ok(())
}

fn normalised_batch() -> Outcome {
    let [plain, normalised] = ["TanH", "BatchNorm"].map(|between| after_a_pass(&classifier(1000, 64, between, "")));
    assert!(parts(&plain?)? > 1);
    assert_eq!(parts(&normalised?)?, 1);
    Ok(())
}

/// The reference would take minutes, so each image's own pass gives the answers.
fn first_layers() -> Outcome {
    const BATCH: usize = 9;
    let dense = |outputs| format!("inner_product_param {{ num_output: {outputs} weight_filler {{ type: 'xavier' }} }}");
    let convolution = |filters| {
        format!("convolution_param {{ num_output: {filters} kernel_size: 1 weight_filler {{ type: 'xavier' }} }}")
    };
    let definition = [
        input("x", &[BATCH, 1, 128, 128]),
        layer("wide", "Convolution", "x", "wide", &convolution(64)),
        layer("pool", "Pooling", "wide", "pool", "pooling_param { kernel_size: 64 stride: 64 }"),
        layer("light", "InnerProduct", "pool", "light", &dense(3000)),
        layer("heavy", "InnerProduct", "light", "heavy", &dense(1000)),
    ];
    let backend = Some(backend_with(InstructionSet::best(), 2)?);
    let net = nets::net_with(&definition.concat(), NetOptions { backend, ..Default::default() })?;
    let images = noise(&mut Rng::new(1), BATCH * 128 * 128);
    nets::set_data(&net, "x", &images)?;
    net.forward()?;
    let (plan, together) = (net.latest_plan()?.ok_or("no pass has run")?, nets::data(&net, "heavy")?);
    assert_eq!((parts(&net)?, plan.steps.iter().filter(|step| &*step.node.layer == "heavy").count()), (2, 1), "{plan}");
    nets::blob(&net, "x")?.reshape(&[1, 1, 128, 128])?;
    for (image, expected) in images.chunks(128 * 128).zip(together.chunks(1000)) {
        nets::set_data(&net, "x", image)?;
        net.forward()?;
        assert!(relative_error(&nets::data(&net, "heavy")?, expected, 1e-3) <= 1e-4);
    }
    Ok(())
}
