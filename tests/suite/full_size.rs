//! At their full size on a GPU, the benchmark nets have the gradients of the unfused plan, and any blob can be read.
//!
//! Plain loops would take hours, so the unfused plan runs on the GPU too, on the libraries' kernels. These nets amplify
//! rounding, which tips ReLUs and the argmax of pooling, so each tolerance is a multiple of what rounding alone does to
//! the unfused plan.

use std::sync::Arc;

use ferrocaffe_cuda::{AlgoFamily, TARGET, backend_preferring, gpu_count};
use ferrocaffe_engine::plan::Target;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Backend, Net, NetOptions, Phase, Precision, context};
use ferrocaffe_proto::files;
use ferrocaffe_tests::nets::{self, noise};
use ferrocaffe_tests::{Need, Outcome, Retargeted, Suite, environment, relative_error};
use libtest_mimic::Completion;

const NETS: [&str; 5] = ["lenet", "cifar10_quick", "alexnet", "googlenet", "resnet50"];

/// An error may be so many times that of rounding, within these bounds.
const ROUNDING_MULTIPLE: f64 = 4.0;
const LEAST_TOLERANCE: f64 = 1e-3;
const GREATEST_TOLERANCE: f64 = 0.5;

/// The net and the result that hold only rounding: the gradient of conv1's bias, which BatchNorm cancels.
const CANCELLED: (&str, usize) = ("resnet50", 1);

pub fn register(suite: &mut Suite) {
    for name in NETS {
        suite.add_skippable(&[Need::Gpu], &format!("full_size::{name}::gpu"), move || match gpu_count() {
            Ok(_) => check(name).map(|()| Completion::Completed),
            Err(_) => Ok(Completion::ignored_with("the unfused plan needs CUDA, whichever back end is tested")),
        });
    }
}

/// Plans as the layers wrote them, but for the layouts that a GPU's kernels need.
const UNFUSED: Target =
    Target { image_layout: TARGET.image_layout, filter_layout: TARGET.filter_layout, ..Target::UNFUSED };

/// The diff of each parameter after so many passes, then the data and the diff of a blob in the middle.
/// `jolt` changes the images by that share.
fn results(
    name: &str,
    backend: Arc<dyn Backend>,
    precision: Precision,
    passes: usize,
    jolt: f32,
) -> Outcome<Vec<Vec<f32>>> {
    let mut definition = files::read_net(&environment::bench_nets().join(format!("{name}.prototxt")))?;
    definition.state.get_or_insert_default().set_phase(Phase::Train);
    context::set_random_seed(1);
    let net = Net::new(&definition, NetOptions { backend: Some(backend), precision: Some(precision), device: None })?;
    // With many units near zero, fifty normalised layers are chaotic, and no two sums would give the same gradients.
    // So half the channels are mostly on and half mostly off: the same in each layer, for the residual sums to gate too.
    let bias = |channel: usize| if channel.count_ones().is_multiple_of(2) { 2.0 } else { -2.0 };
    for scale in net.layers().iter().filter(|layer| layer.type_name() == "Scale") {
        let biases = &scale.params()[1];
        biases.data().set(&Vec::from_iter((0..biases.count()).map(bias)))?;
    }
    let mut rng = Rng::new(1);
    nets::blob(&net, "label")?.data().overwrite(|labels| labels.fill_with(|| rng.below(10) as f32))?;
    let mut images = noise(&mut rng, nets::blob(&net, "data")?.count());
    images.iter_mut().for_each(|value| *value *= 1.0 + jolt * (2.0 * rng.uniform() - 1.0));
    nets::set_data(&net, "data", &images)?;
    for _ in 0..passes {
        context::set_random_seed(2);
        net.clear_param_diffs()?;
        net.forward_backward()?;
    }
    let middle = &net.blobs()[net.blobs().len() / 2].blob;
    let storages = net.params().iter().map(|param| param.blob.diff()).chain([middle.data(), middle.diff()]);
    storages.map(|storage| Ok(storage.to_vec()?)).collect()
}

fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

fn check(name: &str) -> Outcome {
    let fused = context::gpu_provider()?.open(0)?;
    // SAFETY: it is the GPU's own target with fewer fusions.
    let unfused = Arc::new(unsafe { Retargeted::new(backend_preferring(0, Some(AlgoFamily::Cudnn))?, UNFUSED) });
    let expected = results(name, unfused.clone(), Precision::Fp32, 1, 0.0)?;
    let errors = |actual: Vec<Vec<f32>>| -> Vec<f64> {
        actual.iter().zip(&expected).map(|(actual, expected)| relative_error(actual, expected, 1e-30)).collect()
    };
    // A jolt of the size of one long sum's rounding stands for another order of summation, and rounds TF32 anew.
    for (precision, jolt) in [(Precision::Fp32, 1e-5), (Precision::Tf32, 1e-3)] {
        if fused.precision(Some(precision)) != precision {
            continue;
        }
        let rounding = errors(results(name, unfused.clone(), precision, 1, jolt)?);
        // The third pass replays the tuned graph.
        let actual = errors(results(name, fused.clone(), precision, 3, 0.0)?);
        let median = |errors: &[f64]| {
            let mut sorted: Vec<f64> = errors.iter().copied().filter(|&error| error > 0.0).collect();
            sorted.sort_by(f64::total_cmp);
            sorted.get(sorted.len() / 2).copied().unwrap_or_default()
        };
        let usual = median(&rounding);
        println!("{name} in {precision}: the median error is {:.1e}, and rounding's {usual:.1e}", median(&actual));
        if ROUNDING_MULTIPLE * usual > GREATEST_TOLERANCE {
            return Err(format!("in {precision}, rounding alone gives {usual:.1e}, which would hide a fault").into());
        }
        for (index, (error, rounding)) in actual.into_iter().zip(rounding).enumerate() {
            // A cancelled gradient must be negligible beside that of the layer's filters.
            let greatest = match (name, index) == CANCELLED {
                true => LEAST_TOLERANCE * norm(&expected[index - 1]) / norm(&expected[index]),
                false => GREATEST_TOLERANCE,
            };
            let tolerance = LEAST_TOLERANCE.max(ROUNDING_MULTIPLE * rounding.max(usual)).min(greatest);
            if error.is_nan() || error > tolerance {
                return Err(format!(
                    "in {precision}, result {index} is off by {error:.1e}; rounding by {rounding:.1e}"
                )
                .into());
            }
        }
    }
    Ok(())
}
