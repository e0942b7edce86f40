//! Every variant of our own kernels for products, pooling and statistics agrees with plain loops, on seeded random shapes.

use std::collections::HashMap;
use std::sync::Arc;

use ferrocaffe_cuda::{AlgoFamily, backend_preferring, gpu_count};
use ferrocaffe_engine::ir::{Axis, Builder, Convolution, Graph, Lrn, PoolMethod, Pooling, Slot, Stage, Var};
use ferrocaffe_engine::memory::{Buffer, DeviceMemory, Place};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Backend, Bindings, Precision};
use libtest_mimic::{Arguments, Failed, Trial};

/// Each graph is compiled so often, and takes the next variants of its kernels each time.
const COMPILATIONS: usize = 11;

/// Enough to run a plan step by step, capture it, and replay it.
const RUNS: usize = 3;

/// A graph of random operands.
struct Case {
    builder: Builder,
    rng: std::cell::RefCell<Rng>,
    sources: std::cell::RefCell<HashMap<Slot, Vec<f32>>>,
}

impl Case {
    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.rng.borrow_mut().below(choices.len())]
    }

    fn noise(&self, shape: &[usize]) -> Var<'_> {
        let (mut sources, mut rng) = (self.sources.borrow_mut(), self.rng.borrow_mut());
        let slot = Slot::Data(sources.len());
        sources.insert(slot, (0..shape.iter().product()).map(|_| rng.normal()).collect());
        self.builder.source(slot, shape.to_vec(), rng.below(2) == 0)
    }

    fn perhaps(&self, shape: &[usize]) -> Option<Var<'_>> {
        self.pick(&[false, true]).then(|| self.noise(shape))
    }

    fn with_epilogue<'g>(&'g self, mut value: Var<'g>) -> Var<'g> {
        value = self.perhaps(&value.shape()).map_or(value, |addend| value + addend);
        value = if self.pick(&[false, true]) { value.relu() } else { value };
        self.perhaps(&value.shape()).map_or(value, |gate| value.gate(gate))
    }

    fn axis(&self, sizes: &[usize]) -> Axis {
        let (kernel, stride, pad, dilation) = self.pick(&[
            (1, 1, 0, 1),
            (1, 1, 0, 1),
            (3, 1, 1, 1),
            (3, 1, 1, 1),
            (3, 2, 1, 1),
            (2, 1, 3, 2),
            (1, 2, 0, 1),
        ]);
        let input = self.pick(sizes);
        let output = (input + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1;
        Axis { input, output, kernel, stride, pad, dilation }
    }

    /// The convolution twice, once for its moments, and both its gradients.
    fn passes(&self, geometry: &Convolution) -> Vec<Var<'_>> {
        let [x, filter, dy] =
            [geometry.input_shape(), geometry.filter_shape(), geometry.output_shape()].map(|shape| self.noise(&shape));
        let forward = || x.convolve(filter, self.perhaps(&[geometry.filters]), geometry);
        let measured = forward();
        let [mean, variance] = measured.moments();
        vec![
            self.with_epilogue(forward()),
            measured,
            mean + variance.sqrt() * 0.1,
            variance,
            self.with_epilogue(dy.convolve_input_gradient(filter, self.perhaps(&[geometry.channels]), geometry)),
            x.convolve_filter_gradient(dy, geometry),
        ]
    }

    fn convolution(&self) -> Vec<Var<'_>> {
        let groups = self.pick(&[1, 1, 1, 2]);
        let [channels, filters] = [(); 2].map(|()| groups * self.pick(&[8, 24, 40, 72, 136]));
        let axes = vec![self.axis(&[3, 7, 12]), self.axis(&[5, 11])];
        self.passes(&Convolution { batch: self.pick(&[1, 2, 3]), channels, filters, groups, axes })
    }

    /// Mostly with a horizontal stride of 1.
    fn shifting_geometry(&self) -> Convolution {
        let groups = self.pick(&[1, 1, 2]);
        let [channels, filters] = [(); 2].map(|()| groups * self.pick(&[8, 20, 44, 52, 100, 136]));
        let (input, (kernel, pad)) =
            (self.pick(&[5, 14]), self.pick(&[(1, 0), (2, 0), (3, 0), (3, 1), (3, 3), (5, 2)]));
        let columns = Axis { input, output: input + 2 * pad - kernel + 1, kernel, pad, ..Axis::UNIT };
        let axes = vec![self.axis(&[3, 12]), self.pick(&[columns, columns, self.axis(&[11])])];
        Convolution { batch: self.pick(&[1, 4]), channels, filters, groups, axes }
    }

    fn filter_gradient(&self) -> Vec<Var<'_>> {
        let geometry = self.shifting_geometry();
        vec![
            self.noise(&geometry.input_shape())
                .convolve_filter_gradient(self.noise(&geometry.output_shape()), &geometry),
        ]
    }

    /// Large blocks run only where there are enough of them, so some cases have many pixels and few channels.
    fn shifted(&self) -> Vec<Var<'_>> {
        let geometry = self.shifting_geometry();
        let [channels, filters] = [12, 8].map(|count| count * geometry.groups);
        let batch = 20_000 / geometry.axes.iter().map(|axis| axis.output).product::<usize>();
        let is_large = self.pick(&[false, false, true]);
        self.passes(&if is_large { Convolution { batch, channels, filters, ..geometry } } else { geometry })
    }

    fn depthwise(&self) -> Vec<Var<'_>> {
        let channels = self.pick(&[5, 8, 13, 36, 72]);
        let axes = vec![self.axis(&[3, 9, 30]), self.axis(&[5, 17])];
        self.passes(&Convolution { batch: self.pick(&[1, 3]), channels, filters: channels, groups: channels, axes })
    }

    /// Some cases have so many tiles that a block takes several.
    fn first_layer(&self) -> Vec<Var<'_>> {
        let (batch, channels, filters) = self.pick(&[(1, 3, 64), (2, 1, 20), (3, 4, 100), (2, 3, 32), (140, 2, 64)]);
        let axis = |sizes: &[usize]| {
            let (kernel, stride, pad) = self.pick(&[(3, 1, 1), (3, 2, 0), (5, 1, 4), (7, 2, 3), (2, 3, 0)]);
            let input = self.pick(sizes);
            Axis { input, output: (input + 2 * pad - kernel) / stride + 1, kernel, stride, pad, dilation: 1 }
        };
        let axes = vec![axis(if batch > 3 { &[4] } else { &[7, 40] }), axis(&[33, 50])];
        let geometry = Convolution { batch, channels, filters, groups: 1, axes };
        let (x, filter) = (self.noise(&geometry.input_shape()), self.noise(&geometry.filter_shape()));
        vec![self.with_epilogue(x.convolve(filter, self.perhaps(&[filters]), &geometry))]
    }

    /// Averages over large windows, joined along any axis.
    fn joined_averages(&self) -> Vec<Var<'_>> {
        let [rows, columns] = [(); 2].map(|()| {
            let (input, kernel, stride, pad) = self.pick(&[(7, 7, 1, 0), (14, 5, 3, 0), (9, 4, 2, 1), (23, 23, 1, 0)]);
            let output = usize::div_ceil(input + 2 * pad - kernel, stride) + 1;
            Axis { input, output, kernel, stride, pad, dilation: 1 }
        });
        let (axis, sizes) = (self.pick(&[0, 1, 1]), self.pick(&[[4, 8, 20], [3, 4, 5]]));
        let part = |_| {
            let (batch, channels) = if axis == 0 { (self.pick(&[1, 2]), sizes[0]) } else { (2, self.pick(&sizes)) };
            let geometry = Pooling { method: PoolMethod::Average, batch, channels, rows, columns };
            self.noise(&geometry.input_shape()).pool(&geometry, None).0
        };
        vec![self.builder.concat(&(0..self.pick(&[2, 6, 7, 13])).map(part).collect::<Vec<_>>(), axis)]
    }

    fn product(&self) -> Vec<Var<'_>> {
        let [rows, columns, depth] = [(); 3].map(|()| self.pick(&[1, 10, 36, 100, 132, 260]));
        let oriented = |[a, b]: [usize; 2], transposed| self.noise(&if transposed { [b, a] } else { [a, b] });
        let product = |(left, right)| {
            let bias = self.perhaps(&[columns]);
            self.with_epilogue(oriented([rows, depth], left).matmul(
                left,
                oriented([depth, columns], right),
                right,
                bias,
            ))
        };
        [(false, false), (false, true), (true, false), (true, true)].map(product).into()
    }

    fn pooling(&self) -> Vec<Var<'_>> {
        let window = self.pick(&[(3, 1), (3, 1), (2, 1), (3, 2), (2, 2), (1, 2), (2, 3), (5, 3)]);
        let [rows, columns] =
            [window, self.pick(&[window, window, window, (1, 1)])].map(|(kernel, stride): (usize, usize)| {
                let (input, pad) = (self.pick(&[5, 8, 13]), self.pick(&[0, kernel / 2]));
                Axis {
                    input,
                    output: (input + 2 * pad - kernel).div_ceil(stride) + 1,
                    kernel,
                    stride,
                    pad,
                    dilation: 1,
                }
            });
        let (method, channels) =
            (self.pick(&[PoolMethod::Max, PoolMethod::Max, PoolMethod::Average]), self.pick(&[3, 8]));
        let geometry = Pooling { method, batch: 2, channels, rows, columns };
        // Whole numbers tie, which shows whether the first of them wins.
        let (pooled, winners) = self.noise(&geometry.input_shape()).trunc().pool(&geometry, None);
        let gradient = self.noise(&geometry.output_shape()).pool_gradient(&geometry, winners);
        vec![pooled.max(-9.0), self.with_epilogue(gradient)]
    }

    /// The image is a convolution's, so that it may be bf16. Its whole numbers tie or lie far apart, in any precision.
    fn lrn_pooling(&self) -> Vec<Var<'_>> {
        let [rows, columns] = [(); 2].map(|()| {
            let (input, (kernel, pad)) = (self.pick(&[5, 8, 13]), self.pick(&[(3, 0), (3, 1), (2, 0), (1, 0)]));
            let output = usize::div_ceil(input + 2 * pad - kernel, 2) + 1;
            Axis { input, output, kernel, stride: 2, pad, dilation: 1 }
        });
        let channels = self.pick(&[4, 8, 20, 120, 132]);
        let pooling = Pooling { method: PoolMethod::Max, batch: 2, channels, rows, columns };
        let (alpha, k) = self.pick(&[(0.1, 1.0), (0.3, 2.0)]);
        let lrn = Lrn { size: self.pick(&[1, 3, 5, 5]), alpha, beta: self.pick(&[0.75, 0.4]), k };
        let axes = [rows, columns].map(|axis| Axis { input: axis.input, output: axis.input, ..Axis::UNIT }).into();
        let same = Convolution { batch: 2, channels, filters: channels, groups: channels, axes };
        let ones = self.builder.filled(&same.filter_shape(), 1.0);
        let image = self.noise(&same.input_shape()).trunc().convolve(ones, None, &same);
        let (pooled, winners) = image.lrn(lrn).pool(&pooling, None);
        let spread = self.noise(&pooling.output_shape()).pool_gradient(&pooling, winners);
        let gradient = self.pick(&[false, true]).then(|| self.with_epilogue(image.lrn_gradient(spread, lrn)));
        [pooled.max(-9.0)].into_iter().chain(gradient).collect()
    }

    /// Formulas of large images and of numbers for each channel, as in BatchNorm.
    fn columns(&self) -> Vec<Var<'_>> {
        let channels = self.pick(&[4, 20, 64, 300, 1028]);
        let pixels = Axis { input: 300_000 / channels / 21, output: 300_000 / channels / 21, ..Axis::UNIT };
        let axes = vec![pixels, Axis { input: 7, output: 7, ..Axis::UNIT }];
        let geometry = Convolution { batch: 3, channels, filters: channels, groups: channels, axes };
        let image =
            || self.noise(&geometry.input_shape()).convolve(self.noise(&geometry.filter_shape()), None, &geometry);
        let (x, dy, factor) = (image(), image(), self.noise(&[1, channels, 1, 1]));
        let [mean, variance] = (x + 3.0).moments();
        let normalised = ((x - mean) * factor + 0.5).relu();
        let sums = [(dy * normalised).square().sum_per_channel(), dy.square().sum_per_channel()];
        let result = (dy - normalised * variance).convolve(self.noise(&geometry.filter_shape()), None, &geometry);
        [&[mean, variance, result], &sums[..]].concat()
    }
}

/// The graph's outputs, by their slots.
fn run(
    graph: &Graph,
    sources: &HashMap<Slot, Vec<f32>>,
    backend: &dyn Backend,
    precision: Precision,
) -> Result<HashMap<Slot, Vec<f32>>, Failed> {
    let plan = Arc::new(Plan::new(graph.clone(), &backend.target().at(precision))?);
    let device: Option<Arc<dyn DeviceMemory>> = backend.memory();
    // What no step writes stays NaN.
    let filled = |values: &[f32]| -> Result<Buffer, Failed> {
        let buffer = Buffer::new(Place::of(device.as_ref()), values.len())?;
        // SAFETY: the buffer is new, and has room for the values.
        unsafe {
            match &device {
                Some(device) => device.upload(buffer.handle().at(0), values.as_ptr().cast(), size_of_val(values))?,
                None => buffer.host_ptr().copy_from(values.as_ptr(), values.len()),
            }
        }
        device.iter().try_for_each(|device| device.finish())?;
        Ok(buffer)
    };
    let poisoned = |count: usize| filled(&vec![f32::NAN; count]);
    let slots = plan
        .slots
        .iter()
        .map(|used| sources.get(&used.slot).map_or_else(|| poisoned(used.count), |values| filled(values)));
    let slots: Vec<Buffer> = slots.collect::<Result<_, _>>()?;
    let (arena, constants) = (poisoned(plan.arena_bytes / 4)?, poisoned(plan.constants_bytes / 4)?);
    let bindings = Bindings {
        slots: slots.iter().map(Buffer::handle).collect(),
        arena: arena.handle(),
        constants: constants.handle(),
    };
    let mut session = backend.open(precision)?;
    let mut program = session.compile(plan.clone())?;
    for stage in [Stage::Setup].into_iter().chain([Stage::Main; RUNS]).take(if device.is_some() { 1 + RUNS } else { 2 })
    {
        // SAFETY: every buffer has its planned size in the backend's memory.
        unsafe { program.run(stage, &bindings)? };
    }
    let outputs = plan.slots.iter().zip(&slots).filter(|(used, _)| used.written.is_some());
    let read = |(used, buffer): (&ferrocaffe_engine::plan::SlotUse, &Buffer)| {
        let mut values = vec![0.0_f32; used.count];
        // SAFETY: both have that many elements.
        unsafe {
            match &device {
                Some(device) => device.download(values.as_mut_ptr().cast(), buffer.handle().at(0), buffer.bytes())?,
                None => buffer.host_ptr().copy_to(values.as_mut_ptr(), used.count),
            }
        }
        Ok((used.slot, values))
    };
    outputs.map(read).collect()
}

type Family = for<'g> fn(&'g Case) -> Vec<Var<'g>>;

fn check(family: Family, seed: u64, backend: &dyn Backend, precision: Precision) -> Result<(), Failed> {
    let case = Case { builder: Builder::default(), rng: Rng::new(seed).into(), sources: Default::default() };
    for (index, value) in family(&case).into_iter().enumerate() {
        case.builder.output(Slot::Diff(index), value, Stage::Main);
    }
    let (graph, sources) = (case.builder.finish()?, case.sources.take());
    let expected = run(&graph, &sources, &Reference::default(), Precision::Fp32)?;
    let tolerance = match precision {
        Precision::Fp32 => 1e-4,
        Precision::Tf32 => 2e-3,
        Precision::Bf16 => 2e-2,
    };
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    for compilation in 0..COMPILATIONS {
        for (slot, actual) in run(&graph, &sources, backend, precision)? {
            let error = norm(&mut actual.iter().zip(&expected[&slot]).map(|(a, b)| a - b));
            let size = norm(&mut expected[&slot].iter().copied()).max(1.0);
            if error.is_nan() || error > tolerance * size {
                let plan = Plan::new(graph.clone(), &backend.target().at(precision))?;
                return Err(
                    format!("compilation {compilation}: {slot:?} is off by {:.1e} in {plan}", error / size).into()
                );
            }
        }
    }
    Ok(())
}

fn main() {
    let is_skipped = gpu_count().is_err() && std::env::var("FERROCAFFE_REQUIRE_GPU").as_deref() != Ok("1");
    let families: [(&str, Family, AlgoFamily, &[Precision], u64); 11] = [
        ("convolution", Case::convolution, AlgoFamily::ImplicitGemm, &[Precision::Tf32, Precision::Bf16], 24),
        ("filter_gradient", Case::filter_gradient, AlgoFamily::WgradWgmma, &[Precision::Tf32], 40),
        ("shifted", Case::shifted, AlgoFamily::ConvWgmma, &[Precision::Tf32], 30),
        ("product", Case::product, AlgoFamily::ImplicitGemm, &[Precision::Tf32], 8),
        ("product", Case::product, AlgoFamily::SmallGemm, &[Precision::Fp32], 12),
        ("depthwise", Case::depthwise, AlgoFamily::Depthwise, &[Precision::Fp32, Precision::Bf16], 8),
        ("first_layer", Case::first_layer, AlgoFamily::Depthwise, &[Precision::Tf32], 24),
        ("joined_averages", Case::joined_averages, AlgoFamily::Depthwise, &[Precision::Fp32], 16),
        ("pooling", Case::pooling, AlgoFamily::Depthwise, &[Precision::Fp32], 24),
        ("lrn_pooling", Case::lrn_pooling, AlgoFamily::Depthwise, &[Precision::Fp32, Precision::Bf16], 24),
        ("columns", Case::columns, AlgoFamily::Depthwise, &[Precision::Fp32, Precision::Bf16], 6),
    ];
    // A sanitizer is a hundred times slower.
    let most_seeds =
        std::env::var("FERROCAFFE_TEST_SEEDS").ok().and_then(|seeds| seeds.parse().ok()).unwrap_or(u64::MAX);
    let trials = families.into_iter().flat_map(|(name, family, kind, precisions, seeds)| {
        precisions.iter().map(move |&precision| {
            let test = move || {
                let backend = backend_preferring(0, Some(kind))?;
                let blamed =
                    |seed| move |failure: Failed| format!("seed {seed}, {}", failure.message().unwrap_or_default());
                Ok((0..seeds.min(most_seeds))
                    .try_for_each(|seed| check(family, seed, &*backend, precision).map_err(blamed(seed)))?)
            };
            Trial::test(format!("{name}::gpu_{precision}_{kind:?}"), test).with_ignored_flag(is_skipped)
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
