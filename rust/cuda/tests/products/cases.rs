//! Graphs of seeded random shapes, each of which reaches some of our kernels.

use ferrocaffe_engine::ir::{Axis, Builder, Convolution, Lrn, PoolMethod, Pooling, Resampling, Slot, Var};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_tests::Values;

/// A graph of random operands.
pub struct Case {
    pub builder: Builder,
    pub rng: std::cell::RefCell<Rng>,
    pub sources: std::cell::RefCell<Values>,
}

impl Case {
    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.rng.borrow_mut().below(choices.len())]
    }

    fn source(&self, shape: &[usize], is_stable: bool) -> Var<'_> {
        let (mut sources, mut rng) = (self.sources.borrow_mut(), self.rng.borrow_mut());
        let slot = Slot::Data(sources.len());
        sources.insert(slot, (0..shape.iter().product()).map(|_| rng.normal()).collect());
        self.builder.source(slot, shape.to_vec(), is_stable)
    }

    fn noise(&self, shape: &[usize]) -> Var<'_> {
        self.source(shape, self.pick(&[true, false]))
    }

    /// A number for each channel, which is not folded into a filter.
    fn statistic(&self, channels: usize) -> Var<'_> {
        self.source(&[1, channels, 1, 1], false)
    }

    fn perhaps(&self, shape: &[usize]) -> Option<Var<'_>> {
        self.pick(&[false, true]).then(|| self.noise(shape))
    }

    /// In bf16, one that a formula computes stays f32.
    fn bias(&self, channels: usize) -> Option<Var<'_>> {
        self.perhaps(&[channels]).map(|bias| if self.pick(&[false, true]) { bias * 0.75 } else { bias })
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
        let forward = || x.convolve(filter, self.bias(geometry.filters), geometry);
        let measured = forward();
        let [mean, variance] = measured.moments();
        vec![
            self.with_epilogue(forward()),
            measured,
            mean + variance.sqrt() * 0.1,
            variance,
            self.with_epilogue(dy.convolve_input_gradient(filter, self.bias(geometry.channels), geometry)),
            x.convolve_filter_gradient(dy, geometry),
        ]
    }

    pub fn convolution(&self) -> Vec<Var<'_>> {
        let groups = self.pick(&[1, 1, 1, 2]);
        let [channels, filters] = [(); 2].map(|()| groups * self.pick(&[8, 24, 40, 72, 136]));
        let axes = vec![self.axis(&[3, 7, 12]), self.axis(&[5, 11])];
        self.passes(&Convolution { batch: self.pick(&[1, 2, 3]), channels, filters, groups, axes })
    }

    pub fn depthwise(&self) -> Vec<Var<'_>> {
        if self.pick(&[false, true]) {
            return self.passes(&self.depthwise_3x3());
        }
        let channels = self.pick(&[5, 8, 13, 36, 72]);
        let axes = vec![self.axis(&[3, 9, 30]), self.axis(&[5, 17])];
        self.passes(&Convolution { batch: self.pick(&[1, 3]), channels, filters: channels, groups: channels, axes })
    }

    /// An image as a convolution leaves it. Its whole numbers are exact in any precision, so gates agree.
    fn image(&self, shape: &[usize]) -> Var<'_> {
        let axes = shape[2..].iter().map(|&size| Axis { input: size, output: size, ..Axis::UNIT }).collect();
        let same = Convolution { batch: shape[0], channels: shape[1], filters: shape[1], groups: shape[1], axes };
        self.source(shape, false).trunc().convolve(self.builder.filled(&same.filter_shape(), 1.0), None, &same)
    }

    /// As BatchNorm and Scale do it.
    fn normalised<'g>(&'g self, image: Var<'g>) -> Var<'g> {
        let number = || self.statistic(image.shape()[1]);
        (image - number()) * number() + 0.25
    }

    /// The sums that BatchNorm's gradient takes of this one.
    fn sums<'g>(&'g self, gradient: Var<'g>, image: Var<'g>) -> [Var<'g>; 2] {
        [gradient.sum_per_channel(), (gradient * self.normalised(image)).sum_per_channel()]
    }

    /// A convolution and its gradients, between the formulas of BatchNorm or with a plain epilogue.
    fn fused_passes(&self, geometry: &Convolution) -> Vec<Var<'_>> {
        let (input, output) = (geometry.input_shape(), geometry.output_shape());
        if self.pick(&[false, false, true]) {
            return self.passes(geometry);
        }
        let filter = self.noise(&geometry.filter_shape());
        let [image, addend, gate] = [(); 3].map(|()| self.image(&input));
        let x = self.normalised(image).relu();
        let y = x.convolve(filter, self.bias(geometry.filters), geometry);
        let [mean, variance] = y.moments();
        let dy = self.image(&output).gate(self.normalised(self.image(&output))) * self.noise(&[1]);
        let dx = dy.convolve_input_gradient(filter, None, geometry);
        let dx = if self.pick(&[false, true]) { dx } else { (dx + addend).gate(gate) };
        let others = [y, mean + variance.sqrt() * 0.1, variance, dx, x.convolve_filter_gradient(dy, geometry)];
        [&others[..], &self.sums(dx, image)].concat()
    }

    /// Some cases have several strips.
    fn pipelined_geometry(&self, channels: usize, filters: usize, groups: usize) -> Convolution {
        let stride = self.pick(&[1, 1, 2]);
        let axis = |input: usize| {
            let (kernel, pad, dilation) =
                self.pick(&[(3, 1, 1), (3, 1, 1), (3, 1, 1), (3, 0, 1), (4, 1, 1), (3, 3, 3)]);
            Axis {
                input,
                output: (input + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1,
                kernel,
                stride,
                pad,
                dilation,
            }
        };
        let is_thin = channels * filters / groups <= 1024;
        let (batch, rows, columns) =
            self.pick(&[(9, 7, 7), (3, 14, 10), if is_thin { (2, 22, 150) } else { (1, 8, 46) }]);
        let pointwise = |input| Axis { input, output: input, ..Axis::UNIT };
        let axes =
            if self.pick(&[false, false, true]) { [rows, columns].map(pointwise) } else { [rows, columns].map(axis) };
        Convolution { batch, channels, filters, groups, axes: axes.into() }
    }

    pub fn pipelined(&self) -> Vec<Var<'_>> {
        let (channels, filters, groups) = self.pick(&[
            (16, 24, 1),
            (24, 40, 1),
            (72, 136, 1),
            (136, 64, 1),
            (64, 264, 1),
            (48, 48, 12),
            (80, 80, 5),
            (48, 80, 2),
        ]);
        self.fused_passes(&self.pipelined_geometry(channels, filters, groups))
    }

    fn depthwise_3x3(&self) -> Convolution {
        let (channels, stride) = (self.pick(&[8, 32, 72, 200]), self.pick(&[1, 2]));
        let axis =
            |input: usize| Axis { input, output: input.div_ceil(stride), kernel: 3, stride, pad: 1, dilation: 1 };
        let axes = vec![axis(self.pick(&[2, 7, 20])), axis(self.pick(&[3, 14, 150]))];
        Convolution { batch: self.pick(&[1, 3]), channels, filters: channels, groups: channels, axes }
    }

    pub fn fused_depthwise(&self) -> Vec<Var<'_>> {
        self.fused_passes(&self.depthwise_3x3())
    }

    /// A 1x1 convolution and a depthwise one. The image may be a view, and an activation need not keep zeros.
    pub fn pointwise_depthwise(&self) -> Vec<Var<'_>> {
        let (batch, channels, stride) = (self.pick(&[1, 3, 9]), self.pick(&[8, 24, 40, 128]), self.pick(&[1, 2]));
        let (filters, sizes) = (self.pick(&[8, 16, 72, 264]), [self.pick(&[1, 2, 7, 12]), self.pick(&[2, 7, 14, 61])]);
        let axes = sizes.map(|input| Axis { input, output: input, ..Axis::UNIT }).into();
        let pointwise = Convolution { batch, channels, filters, groups: 1, axes };
        let axis =
            |input| Axis { input, output: usize::div_ceil(input, stride), kernel: 3, stride, pad: 1, dilation: 1 };
        let depthwise =
            Convolution { batch, channels: filters, filters, groups: filters, axes: sizes.map(axis).into() };
        let spare = self.pick(&[0, 0, 8]);
        let image = self.image(&[batch, spare + channels, sizes[0], sizes[1]]).slice(1, spare, channels);
        let unit = |image, geometry: &Convolution| {
            let x = Var::convolve(image, self.noise(&geometry.filter_shape()), self.bias(filters), geometry);
            match self.pick(&["none", "relu", "relu", "clip", "prelu"]) {
                "relu" => x.relu(),
                "clip" => x.relu().max(0.5).min(6.0),
                "prelu" => x.relu() + x.min(0.0) * self.statistic(filters),
                _ => x,
            }
        };
        vec![unit(unit(image, &pointwise), &depthwise)]
    }

    /// Pooling between the formulas of BatchNorm.
    pub fn fused_pooling(&self) -> Vec<Var<'_>> {
        let [rows, columns] = [(); 2].map(|()| {
            let (input, (kernel, pad)) = (self.pick(&[5, 8, 37]), self.pick(&[(3, 0), (3, 1), (2, 0), (1, 0)]));
            Axis {
                input,
                output: usize::div_ceil(input + 2 * pad - kernel, 2) + 1,
                kernel,
                stride: 2,
                pad,
                dilation: 1,
            }
        });
        let (method, channels) = (self.pick(&[PoolMethod::Max, PoolMethod::Average]), self.pick(&[8, 24, 136]));
        let pooling = Pooling { method, batch: 3, channels, rows, columns };
        let image = || self.image(&pooling.input_shape());
        let (pooled, argmax) = (image() * self.statistic(channels)).relu().pool(&pooling, None);
        let [x, addend, gate] = [(); 3].map(|()| image());
        let spread = self.image(&pooling.output_shape()).pool_gradient(&pooling, argmax);
        let spread = if self.pick(&[false, false, true]) { (spread + addend).gate(gate) } else { spread };
        let [shift, slope] = self.sums(spread, x);
        let axes = [rows, columns].map(|axis| Axis { input: axis.input, output: axis.input, ..Axis::UNIT }).into();
        let same = Convolution { batch: 3, channels, filters: channels, groups: channels, axes };
        let gradient = (spread - x * self.statistic(channels)).convolve_filter_gradient(image(), &same);
        vec![pooled.max(-9.0), shift, slope, gradient]
    }

    /// Results that are written into Concat's, and operands that are ranges of another value's channels.
    pub fn views(&self) -> Vec<Var<'_>> {
        let (batch, size) = self.pick(&[(2, 5), (3, 48)]);
        let convolution = |channels, filters| {
            let kernel = self.pick(&[1, 3]);
            let axes = vec![Axis { input: size, output: size, kernel, pad: kernel / 2, ..Axis::UNIT }; 2];
            let geometry = Convolution { batch, channels, filters, groups: 1, axes };
            (self.noise(&geometry.filter_shape()), geometry)
        };
        let convolved = |image, filters| {
            let (filter, geometry) = convolution(Var::shape(&image)[1], filters);
            Var::convolve(image, filter, self.bias(filters), &geometry)
        };
        let image = |channels| self.image(&[batch, channels, size, size]);
        let (first, second) = (convolved(image(8), 40).relu(), self.normalised(image(16)).relu());
        let inner = self.builder.concat(&[first, second], 1);
        let third = convolved(inner, 24);
        let whole = self.builder.concat(&[inner, third], 1);
        let halved = Axis { input: size, output: size / 2, kernel: 2, stride: 2, ..Axis::UNIT };
        let pooling = Pooling { method: PoolMethod::Max, batch, channels: 16, rows: halved, columns: halved };

        let gradient = image(64);
        let [dy, addend, gate] = [(8, 24), (32, 16), (48, 16)].map(|(first, count)| gradient.slice(1, first, count));
        let (filter, geometry) = convolution(16, 24);
        vec![
            convolved(whole, 8),
            inner.moments()[1],
            whole.moments()[1],
            second.pool(&pooling, None).0,
            (dy.convolve_input_gradient(filter, None, &geometry) + addend).gate(gate),
            second.convolve_filter_gradient(dy, &geometry),
            (dy * third).square().sum_per_channel(),
        ]
    }

    /// Some cases have so many tiles that a block takes several.
    pub fn first_layer(&self) -> Vec<Var<'_>> {
        let (batch, channels, filters) = self.pick(&[(1, 3, 64), (2, 1, 20), (3, 4, 100), (2, 3, 32), (140, 2, 64)]);
        let axis = |sizes: &[usize]| {
            let (kernel, stride, pad) = self.pick(&[(3, 1, 1), (3, 2, 0), (5, 1, 4), (7, 2, 3), (2, 3, 0)]);
            let input = self.pick(sizes);
            Axis { input, output: (input + 2 * pad - kernel) / stride + 1, kernel, stride, pad, dilation: 1 }
        };
        let axes = vec![axis(if batch > 3 { &[4] } else { &[7, 40] }), axis(&[33, 50])];
        let geometry = Convolution { batch, channels, filters, groups: 1, axes };
        let (x, filter) = (self.noise(&geometry.input_shape()), self.noise(&geometry.filter_shape()));
        vec![self.with_epilogue(x.convolve(filter, self.bias(filters), &geometry))]
    }

    fn large_window(&self) -> Axis {
        let windows = [(7, 7, 1, 0), (14, 5, 3, 0), (9, 4, 2, 1), (23, 23, 1, 0), (90, 61, 40, 9)];
        let (input, kernel, stride, pad) = self.pick(&windows);
        let output = usize::div_ceil(input + 2 * pad - kernel, stride) + 1;
        Axis { input, output, kernel, stride, pad, dilation: 1 }
    }

    /// Whole numbers tie, and the gradient shows whether the first of them wins. All are below a lane's unloaded zeros.
    pub fn large_maxima(&self) -> Vec<Var<'_>> {
        let [rows, columns] = [(); 2].map(|()| self.large_window());
        let (batch, channels) = (self.pick(&[1, 3]), self.pick(&[3, 8, 40]));
        let geometry = Pooling { method: PoolMethod::Max, batch, channels, rows, columns };
        let (pooled, argmax) = (self.image(&geometry.input_shape()) - 8.0).pool(&geometry, None);
        let gradient = self.noise(&geometry.output_shape()).pool_gradient(&geometry, argmax);
        [pooled.max(-20.0)].into_iter().chain(self.pick(&[true, true, false]).then_some(gradient)).collect()
    }

    /// Averages over large windows, joined along any axis.
    pub fn joined_averages(&self) -> Vec<Var<'_>> {
        let [rows, columns] = [(); 2].map(|()| self.large_window());
        let (axis, sizes) = (self.pick(&[0, 1, 1]), self.pick(&[[4, 8, 20], [3, 4, 5]]));
        let part = |_| {
            let (batch, channels) = if axis == 0 { (self.pick(&[1, 2]), sizes[0]) } else { (2, self.pick(&sizes)) };
            let geometry = Pooling { method: PoolMethod::Average, batch, channels, rows, columns };
            self.noise(&geometry.input_shape()).pool(&geometry, None).0
        };
        vec![self.builder.concat(&(0..self.pick(&[2, 6, 7, 13])).map(part).collect::<Vec<_>>(), axis)]
    }

    /// Permutations whose long rows are cut into runs, and a sum across rows with enough outputs to fill the card.
    pub fn long_rows(&self) -> Vec<Var<'_>> {
        let (rows, channels) = (self.pick(&[32, 34, 35, 401]), self.pick(&[3, 7]));
        let image = self.noise(&[if rows > 100 { 8 } else { 2 }, rows, self.pick(&[100, 101]), channels]);
        let permuted = image.permute(&[0, 3, 1, 2]);
        let sums = [permuted.square().sum_along(&[1]), self.noise(&[rows * 100, 49]).sum_along(&[1])];
        [permuted.slice(1, 1, channels - 1)].into_iter().chain(sums).collect()
    }

    /// Softmax and top-k, of few or many lines that are short or long. Whole numbers tie.
    pub fn lines(&self) -> Vec<Var<'_>> {
        let shapes = [[700, 2, 1], [5, 21, 1], [2, 9001, 1], [1, 84, 20], [2, 12, 1100], [300, 8, 3], [3, 300, 1]];
        let of_shape = |_| {
            let values = self.noise(&self.pick(&shapes)) * 3.0;
            let (best, positions) = values.trunc().top_k(1, self.pick(&[1, 2]));
            [values.softmax(1) * 1e3, best, positions]
        };
        (0..3).flat_map(of_shape).collect()
    }

    /// Values meet at few positions or spread over many, and some are out of range.
    pub fn places(&self) -> Vec<Var<'_>> {
        let (shape, length) = ([self.pick(&[1, 3]), self.pick(&[7, 300, 5000])], self.pick(&[1, 5, 400, 2500]));
        let positions = (self.noise(&shape) * (length as f32 * self.pick(&[0.01, 0.4]))).trunc() + (length / 2) as f32;
        [true, false].map(|sums| self.noise(&shape).place(positions, length, sums)).into()
    }

    pub fn resampling(&self) -> Vec<Var<'_>> {
        let [inputs, outputs, inner] =
            [&[1, 6, 40][..], &[1, 9, 33], &[1, 3, 4, 19, 130]].map(|sizes| self.pick(sizes));
        let resampling = Resampling::aligned(1, inputs, outputs);
        let gradient = self.noise(&[2, outputs, inner]).resample(resampling.transposed(), inputs);
        vec![self.noise(&[2, inputs, inner]).resample(resampling, outputs), gradient]
    }

    pub fn product(&self) -> Vec<Var<'_>> {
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

    pub fn pooling(&self) -> Vec<Var<'_>> {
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
        let (pooled, argmax) = self.noise(&geometry.input_shape()).trunc().pool(&geometry, None);
        let gradient = self.noise(&geometry.output_shape()).pool_gradient(&geometry, argmax);
        vec![pooled.max(-9.0), self.with_epilogue(gradient)]
    }

    /// The image is a convolution's, so that it may be bf16. Its whole numbers tie or lie far apart, in any precision.
    pub fn lrn_pooling(&self) -> Vec<Var<'_>> {
        let [rows, columns] = [(); 2].map(|()| {
            let (input, (kernel, pad)) = (self.pick(&[5, 8, 13]), self.pick(&[(3, 0), (3, 1), (2, 0), (1, 0)]));
            let output = usize::div_ceil(input + 2 * pad - kernel, 2) + 1;
            Axis { input, output, kernel, stride: 2, pad, dilation: 1 }
        });
        let channels = self.pick(&[4, 8, 20, 120, 132]);
        let pooling = Pooling { method: PoolMethod::Max, batch: 2, channels, rows, columns };
        let (alpha, k) = self.pick(&[(0.1, 1.0), (0.3, 2.0)]);
        let lrn = Lrn { size: self.pick(&[1, 3, 5, 5]), alpha, beta: self.pick(&[0.75, 0.4]), k };
        let image = self.image(&pooling.input_shape());
        let (pooled, argmax) = image.lrn(lrn).pool(&pooling, None);
        let spread = self.noise(&pooling.output_shape()).pool_gradient(&pooling, argmax);
        let gradient = self.pick(&[false, true]).then(|| self.with_epilogue(image.lrn_gradient(spread, lrn)));
        [pooled.max(-9.0)].into_iter().chain(gradient).collect()
    }

    /// Formulas of large images and of numbers for each channel, as in BatchNorm.
    pub fn columns(&self) -> Vec<Var<'_>> {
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
