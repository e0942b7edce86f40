//! Random nets on the CPU in int8 and bf16 stay close to the reference in fp32, wherever the types meet.

use ferrocaffe_engine::ir::Quantization;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, input, layer, noise, pick};
use ferrocaffe_tests::{Executor, Outcome, Retargeted, Suite, relative_error};

const SEEDS: u64 = 150;
/// Each quantised image and filter is off by about 1e-2.
const INT8_TOLERANCE: f64 = 8e-2;
/// Each stored image and filter is rounded by up to 2e-3.
const BF16_TOLERANCE: f64 = 3e-2;

pub fn register(suite: &mut Suite) {
    suite.add("mixed_precision::int8_inference", || for_seeds(int8_inference));
    suite.add("mixed_precision::bf16_inference", || for_seeds(|rng| bf16(rng, false)));
    suite.add("mixed_precision::bf16_training", || for_seeds(|rng| bf16(rng, true)));
}

fn for_seeds(check: impl Fn(&mut Rng) -> Outcome) -> Outcome {
    (0..SEEDS).try_for_each(|seed| check(&mut Rng::new(seed)).inspect_err(|_| println!("with seed {seed}")))
}

#[derive(Clone)]
struct Image {
    name: String,
    channels: usize,
    side: usize,
}

/// No layer works in place, so the reference shows every layer's input. Training gets no kink for rounding to tip.
fn definition(rng: &mut Rng, is_training: bool) -> String {
    let first = Image { name: "x".to_owned(), channels: pick(rng, &[1, 3, 16]), side: 6 + rng.below(9) };
    let mut text = input("x", &[2 + rng.below(3), first.channels, first.side, first.side]);
    let mut images = vec![first];
    for index in 0..3 + rng.below(8) {
        let bottom = if rng.below(4) == 0 { pick(rng, &images) } else { images[images.len() - 1].clone() };
        let (mut top, mut bottoms) = (Image { name: format!("l{index}"), ..bottom }, bottom.name);
        let alike: Vec<_> = images.iter().filter(|image| image.side == top.side).cloned().collect();
        let (other, stride) = (pick(rng, &alike), if top.side > 5 { pick(rng, &[1, 1, 2]) } else { 1 });
        let (kind, settings) = match if index == 0 { 0 } else { rng.below(13) } {
            choice @ 0..=3 => {
                let (group, size) = (if choice == 3 { top.channels } else { 1 }, pick(rng, &[1, 3]));
                top.channels = if choice == 3 { group } else { pick(rng, &[5, 16, 24]) };
                top.side = top.side.div_ceil(stride);
                let window = format!("kernel_size: {size} pad: {} stride: {stride}", size / 2);
                ("Convolution", format!("convolution_param {{ num_output: {} group: {group} {window} }}", top.channels))
            }
            4 if top.side < 8 => {
                (top.channels, top.side) = (8, 2 * top.side);
                ("Deconvolution", "convolution_param { num_output: 8 kernel_size: 4 stride: 2 pad: 1 }".to_owned())
            }
            5 => {
                let method = if is_training { "AVE" } else { pick(rng, &["AVE", "MAX"]) };
                top.side = (top.side - 1).div_ceil(stride) + 1;
                ("Pooling", format!("pooling_param {{ pool: {method} kernel_size: 3 pad: 1 stride: {stride} }}"))
            }
            6 | 7 if other.channels == top.channels => {
                bottoms += &format!(" {}", other.name);
                ("Eltwise", String::new())
            }
            6 | 7 => {
                bottoms += &format!(" {}", other.name);
                top.channels += other.channels;
                ("Concat", String::new())
            }
            8 => ("BatchNorm", "batch_norm_param { use_global_stats: true }".to_owned()),
            9 => pick(rng, &[("Scale", "scale_param { bias_term: true }".to_owned()), ("LRN", String::new())]),
            _ if is_training => ("TanH", String::new()),
            _ => (pick(rng, &["ReLU", "ReLU", "PReLU", "Sigmoid"]), String::new()),
        };
        text += &layer(&top.name, kind, &bottoms, &top.name, &settings);
        // Every path goes through the first convolution.
        images.retain(|image| image.name != "x");
        images.push(top);
    }
    text + &layer(
        "scores",
        "InnerProduct",
        &images[images.len() - 1].name,
        "scores",
        "inner_product_param { num_output: 20 }",
    )
}

/// Its weights keep the images' magnitude, and its variances are positive.
fn filled(definition: &str, options: NetOptions) -> Outcome<Net> {
    let (net, rng) = (nets::net_with(definition, options)?, &mut Rng::new(1));
    for layer in net.layers() {
        for param in layer.params() {
            let (shape, values) = (param.shape(), noise(rng, param.count()));
            let gain = ((param.count() / shape[0]) as f32).sqrt().recip();
            let adjusted =
                |value: &f32| if layer.type_name() == "BatchNorm" { 1.0 + value / 4.0 } else { gain * value };
            param.data().set(&values.iter().map(adjusted).collect::<Vec<_>>())?;
        }
    }
    for storage in [nets::blob(&net, "x")?.data(), nets::blob(&net, "scores")?.diff()] {
        storage.set(&noise(rng, storage.len()))?;
    }
    Ok(net)
}

/// The worst error is above fp32's own, which shows that the narrow type was used.
fn check(definition: &str, [actual, expected]: [Vec<Vec<f32>>; 2], tolerance: f64) -> Outcome {
    let errors: Vec<f64> = actual.iter().zip(&expected).map(|(a, e)| relative_error(a, e, 0.1)).collect();
    match errors.iter().all(|&error| error < tolerance) && errors.iter().any(|&error| error > 1e-5) {
        true => Ok(()),
        false => Err(format!("off by {errors:.4?} in\n{definition}").into()),
    }
}

fn outputs(net: &Net) -> Outcome<Vec<Vec<f32>>> {
    Ok(net.outputs().map(|output| output.blob.data().to_vec()).collect::<Result<_, _>>()?)
}

fn int8_inference(rng: &mut Rng) -> Outcome {
    let definition = definition(rng, false);
    let reference = filled(&definition, Executor::Reference.options())?;
    let net = filled(&definition, NetOptions { precision: None, ..Executor::Cpu.options() })?;
    reference.forward()?;
    // Some layers stay in fp32, as those do that `quantize` is told to keep.
    for layer in reference.layers().iter().filter(|layer| layer.int8_axis().is_some()) {
        let values = reference.blobs()[layer.bottoms[0]].blob.data().to_vec()?;
        let [least, most] = [f32::min, f32::max].map(|extreme| values.iter().copied().fold(0.0, extreme));
        let is_quantised = layer.name() == "scores" || rng.below(5) > 0;
        net.calibrate([(layer.name(), is_quantised.then(|| Quantization::covering(least, most)))])?;
    }
    net.forward()?;
    check(&definition, [outputs(&net)?, outputs(&reference)?], INT8_TOLERANCE)
}

fn bf16(rng: &mut Rng, is_training: bool) -> Outcome {
    let header = if is_training { FORCE_BACKWARD.to_owned() + TRAIN } else { String::new() };
    let definition = header + &definition(rng, is_training);
    let results = |options| -> Outcome<Vec<Vec<f32>>> {
        let net = filled(&definition, options)?;
        if !is_training {
            net.forward()?;
            return outputs(&net);
        }
        net.forward_backward()?;
        let blobs = net.params().iter().map(|param| &param.blob).chain(net.inputs().map(|input| &input.blob));
        Ok(blobs.map(|blob| blob.diff().to_vec()).collect::<Result<_, _>>()?)
    };
    // Half of the nets take their batch in parts.
    let backend = Retargeted::granting_bf16(pick(rng, &[1 << 12, 1 << 30]));
    let options = NetOptions { backend: Some(backend), precision: Some(Precision::Bf16), device: None };
    check(&definition, [results(options)?, results(Executor::Reference.options())?], BF16_TOLERANCE)
}
