//! Every kernel compiles, and takes a struct of the size that the host packs. It needs NVRTC, but no GPU.

use std::collections::{BTreeSet, HashMap};

use ferrocaffe_cuda::kernels::{self, Card, Launch};
use ferrocaffe_cuda::{AlgoFamily, Code, Nvrtc, TEST_TARGET};
use ferrocaffe_engine::Precision;
use ferrocaffe_engine::images::Batch;
use ferrocaffe_engine::ir::{
    Axis, Builder, Convolution, IndexRange, Lrn, Matching, PoolMethod, Pooling, Reduction, Regions, Resampling,
    Selection, Slot, Stage, Var,
};
use ferrocaffe_engine::plan::Plan;
use libtest_mimic::{Arguments, Failed, Trial};

/// Every operation, and every function of a formula, on an image with so many channels.
fn all_operations(builder: &Builder, channels: usize) -> Vec<Var<'_>> {
    let image = builder.source(Slot::Data(0), vec![2, channels, 6, 6], false);
    let indices = builder.source(Slot::Data(1), vec![2], false);
    let axis = Axis { input: 6, output: 4, kernel: 3, ..Axis::UNIT };
    let convolution = Convolution { batch: 2, channels, filters: channels, groups: channels, axes: vec![axis; 2] };
    let filter = builder.source(Slot::Data(2), convolution.filter_shape(), true);
    let dense = Convolution { groups: 1, ..convolution.clone() };
    let dense_filter = builder.source(Slot::Data(3), dense.filter_shape(), true);
    let pooling = Pooling { method: PoolMethod::Max, batch: 2, channels, rows: axis, columns: axis };
    let smaller = Axis { input: 4, output: 2, ..axis };
    let (thin, whole) = (Convolution { filters: 8, ..dense.clone() }, Axis { kernel: 6, output: 1, ..axis });
    let lrn = Lrn { size: 5, alpha: 1.0, beta: 0.75, k: 1.0 };

    let features = image.convolve(filter, None, &convolution).relu();
    let (pooled, argmax) = image.pool(&pooling, None);
    let halving = Axis { input: 6, output: 3, stride: 2, ..axis };
    let halving = Pooling { rows: halving, columns: halving, ..pooling };
    let (halved, lrn_argmax) = image.lrn(lrn).pool(&halving, None);
    let table = image.reshape(&[2 * channels, 36]);
    let unary = image.abs().exp().ln().sqrt().tanh().trunc().relu();
    let binary = ((unary + image - 1.0) * image / 3.0).pow(2.0).max(image).min(image).gate(image);
    // No filter gradient reads it.
    let planes = builder.source(Slot::Data(4), image.shape(), false);
    let (boxes, objects) = (image.reshape(&[4, 1, 18 * channels]), table.slice(0, 0, 4).slice(1, 0, 2));
    let selection = Selection { least_score: 0.0, background: None, entering: 5, threshold: 0.5, border: 0.0 };
    indices.check_indices(IndexRange { noun: "label", limit: 2, ignored: None });
    vec![
        features.convolve_input_gradient(filter, None, &convolution),
        image.convolve_filter_gradient(features, &convolution),
        image.convolve(dense_filter, None, &dense),
        image.convolve_filter_gradient(features, &dense),
        planes.convolve(builder.source(Slot::Data(5), thin.filter_shape(), true), None, &thin),
        image.pool(&Pooling { method: PoolMethod::Average, rows: whole, columns: whole, ..pooling }, None).0,
        image.square().sum_per_channel(),
        image.convolve(dense_filter, None, &dense).moments()[1],
        features.convolve_input_gradient(dense_filter, None, &dense),
        table.matmul(false, table, true, None),
        (image - image.sum_per_channel()).relu(),
        (features.lrn_gradient(features.lrn(lrn), lrn) * features).convolve_input_gradient(filter, None, &convolution),
        features.pool(&Pooling { rows: smaller, columns: smaller, ..pooling }, None).0.sum(),
        image.unfold(&convolution).fold(&convolution),
        pooled.pool_gradient(&pooling, argmax),
        image.pool(&Pooling { method: PoolMethod::Average, ..pooling }, None).0,
        image.lrn_gradient(image.lrn(lrn), lrn),
        image.lrn_gradient(halved.pool_gradient(&halving, lrn_argmax), lrn),
        binary.greater(image).select(image.greater_or_equal(0.0), image.equal(builder.coordinate(&image.shape(), 1))),
        image.sum_per_channel(),
        indices.reduce_to(Reduction::Max, &[1]),
        image.softmax(1).softmax(3).top_k(1, 2).0,
        builder.concat(&[image, image.slice(3, 1, 4)], 3),
        table.gather(indices).scatter(indices, 5),
        indices.random(0, &[7]),
        image.permute(&[3, 1, 0, 2]).resample(Resampling::aligned(0, 6, 9), 9),
        table.pick(table).place(table, 5, true) + table.place(table, 5, false),
        image.pool_regions(table.slice(1, 0, 5), Regions { rows: 2, columns: 2, scale: 1.0 }).0,
        boxes.match_boxes(indices, objects, 2, Matching { threshold: 0.5 })[0].mark_greatest(indices.reshape(&[2, 1])),
        image.reshape(&[4, 1, 18 * channels, 1]).suppress_boxes(image.reshape(&[1, 18 * channels, 4]), 3, selection),
    ]
}

fn all_launches(architecture: usize) -> Result<Vec<Launch>, Failed> {
    let mut launches = Vec::new();
    let card = &Card { has_tf32: architecture >= 80, has_wgmma: architecture == 90, ..Card::H100 };
    // Both kinds of halves share their code, so each card compiles one.
    let half = if architecture >= 80 { Precision::Bf16 } else { Precision::Fp16 };
    let tf32 = if architecture >= 80 { Precision::Tf32 } else { Precision::Fp32 };
    for (channels, precision) in [(3, tf32), (8, Precision::Fp32), (8, half)] {
        let builder = Builder::default();
        for (index, value) in all_operations(&builder, channels).into_iter().enumerate() {
            builder.output(Slot::Diff(index), value, Stage::Main);
        }
        let plan = Plan::new(builder.finish()?, &TEST_TARGET.at(precision))?;
        for (index, step) in plan.steps.iter().enumerate() {
            let node = &step.node;
            launches.extend(kernels::launches(&plan, index, card)?);
            // Tensor cores take the shapes that are planned for fp32 too.
            launches.extend(AlgoFamily::ALL.iter().flat_map(|family| family.all_launches(&plan, index, tf32, card)));
            launches.extend((!node.epilogue.is_empty()).then(|| kernels::epilogue(&plan, node)));
            launches.extend(node.op.convolution().and_then(|_| kernels::check_range(&plan, node)));
        }
    }
    let batch =
        Batch { shape: [1; 4], items: &[], means: &[], mean_strides: [0; 3], scales: &[], reverses_channels: false };
    launches.push(kernels::write_images(&batch, 1, kernels::ImageOperands::default()));
    Ok(launches)
}

fn compile_all(architecture: usize) -> Result<(), Failed> {
    let nvrtc = Nvrtc::find()?;
    let mut checks: HashMap<_, BTreeSet<String>> = HashMap::new();
    for Launch { source, entry, params, .. } in all_launches(architecture)? {
        let check = format!("static_assert(size_of_params({entry}) == {}, \"{entry}\");\n", params.size());
        checks.entry(source).or_default().insert(check);
    }
    for (source, checks) in checks {
        let size = "template <class T> __device__ constexpr int size_of_params(void (*)(T)) { return sizeof(T); }\n";
        let cubin = nvrtc.compile(&(source.text() + size + &String::from_iter(checks)), Code::Cubin(architecture))?;
        assert!(cubin.starts_with(b"\x7fELF"));
    }
    Ok(())
}

fn main() {
    let is_skipped = Nvrtc::find().is_err() && std::env::var("CI").as_deref() != Ok("true");
    let trial = |architecture| {
        Trial::test(format!("kernels_compile_for_sm_{architecture}"), move || compile_all(architecture))
            .with_ignored_flag(is_skipped)
    };
    libtest_mimic::run(&Arguments::from_args(), [75, 90].map(trial).into()).exit();
}
