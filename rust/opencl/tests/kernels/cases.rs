//! Graphs of random operands, for each family of kernels.

use std::cell::RefCell;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{
    Axis, Builder, Convolution, Graph, IndexRange, Lrn, PoolMethod, Pooling, Reduction, Regions, Resampling, Slot,
    Stage, Var,
};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_tests::Values;

pub type Outputs = for<'g> fn(&'g Case) -> Vec<Var<'g>>;

pub struct Case {
    builder: Builder,
    rng: RefCell<Rng>,
    sources: RefCell<Values>,
}

impl Case {
    pub fn graph(seed: u64, outputs: Outputs) -> Result<(Graph, Values)> {
        let case = Self { builder: Builder::default(), rng: Rng::new(seed).into(), sources: RefCell::default() };
        for (index, output) in outputs(&case).into_iter().enumerate() {
            case.builder.output(Slot::Diff(index), output, Stage::Main);
        }
        Ok((case.builder.finish()?, case.sources.into_inner()))
    }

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

    /// Each window is a kernel, a stride, a padding and a dilation.
    fn axis(&self, inputs: &[usize], windows: &[[usize; 4]]) -> Axis {
        let (input, [kernel, stride, pad, dilation]) = (self.pick(inputs), self.pick(windows));
        let output = (input + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1;
        Axis { input, output, kernel, stride, pad, dilation }
    }

    fn any_axis(&self, inputs: &[usize]) -> Axis {
        let strided = [[3, 2, 1, 1], [1, 2, 0, 1], [4, 3, 2, 1], [3, 2, 2, 2], [3, 3, 2, 2], [2, 4, 1, 1]];
        self.axis(inputs, &[&[[1, 1, 0, 1], [3, 1, 1, 1], [3, 1, 0, 1], [2, 1, 3, 2]], &strided[..]].concat())
    }

    /// A convolution and both its gradients.
    fn passes(&self, geometry: &Convolution) -> Vec<Var<'_>> {
        let shapes = [geometry.input_shape(), geometry.filter_shape(), geometry.output_shape()];
        let [x, filter, dy] = shapes.map(|shape| self.noise(&shape));
        let passes = [
            x.convolve(filter, self.perhaps(&[geometry.filters]), geometry),
            dy.convolve_input_gradient(filter, self.perhaps(&[geometry.channels]), geometry),
            x.convolve_filter_gradient(dy, geometry),
        ];
        passes.map(|pass| self.with_epilogue(pass)).into()
    }

    fn matrix_product(&self, sizes: &[usize], [left, right]: [bool; 2]) -> Var<'_> {
        let [rows, columns, depth] = [(); 3].map(|()| self.pick(sizes));
        let oriented = |[a, b]: [usize; 2], is_transposed| self.noise(&if is_transposed { [b, a] } else { [a, b] });
        let (first, second) = (oriented([rows, depth], left), oriented([depth, columns], right));
        self.with_epilogue(first.matmul(left, second, right, self.perhaps(&[columns])))
    }

    fn products(&self, sizes: &[usize]) -> Vec<Var<'_>> {
        let groups = self.pick(&[1, 1, 2]);
        let [channels, filters] = [(); 2].map(|()| groups * self.pick(sizes));
        let axes = vec![self.any_axis(&[4, 7]), self.any_axis(&[5, 11])];
        let mut outputs = self.passes(&Convolution { batch: self.pick(&[1, 3]), channels, filters, groups, axes });
        outputs.push(self.matrix_product(sizes, [(); 2].map(|()| self.pick(&[false, true]))));
        outputs
    }

    pub fn packed_products(&self) -> Vec<Var<'_>> {
        self.products(&[8, 12, 36, 132])
    }

    pub fn unaligned_products(&self) -> Vec<Var<'_>> {
        self.products(&[5, 7, 34, 131])
    }

    pub fn matrix_products(&self) -> Vec<Var<'_>> {
        let orientations = [[false, false], [false, true], [true, false], [true, true]];
        orientations.map(|transposed| self.matrix_product(&[1, 3, 8, 10, 36, 132], transposed)).into()
    }

    pub fn volumes(&self) -> Vec<Var<'_>> {
        let (groups, axes) = (self.pick(&[1, 2]), (0..3).map(|_| self.any_axis(&[4, 5])).collect());
        self.passes(&Convolution { batch: 2, channels: 3 * groups, filters: 2 * groups, groups, axes })
    }

    /// Each size of window is a program of its own, so most cases have the usual one.
    pub fn depthwise(&self) -> Vec<Var<'_>> {
        let channels = self.pick(&[5, 8, 8, 36, 72]);
        let axes = match self.pick(&[0, 0, 0, 0, 1, 2]) {
            0 => [[3, 9, 16], [5, 6, 17]].map(|inputs| self.axis(&inputs, &[[3, 1, 1, 1], [3, 1, 3, 1], [3, 2, 1, 1]])),
            1 => [self.axis(&[9], &[[2, 1, 3, 2]]), self.axis(&[7], &[[5, 1, 2, 1]])],
            _ => [(); 2].map(|()| self.axis(&[12], &[[8, 4, 2, 1], [7, 1, 3, 1]])),
        };
        let batch = self.pick(&[1, 3]);
        self.passes(&Convolution { batch, channels, filters: channels, groups: channels, axes: axes.into() })
    }

    pub fn first_layer(&self) -> Vec<Var<'_>> {
        let axis = || self.axis(&[11, 20], &[[3, 1, 1, 1], [3, 2, 0, 1], [7, 2, 3, 1], [11, 4, 0, 1], [2, 3, 0, 1]]);
        let (channels, filters) = (self.pick(&[1, 3, 4]), self.pick(&[8, 10]));
        self.passes(&Convolution { batch: 2, channels, filters, groups: 1, axes: vec![axis(), axis()] })
    }

    /// Convolutions with the other operations on images between them, which then see the images' dtype.
    pub fn image_chain(&self) -> Vec<Var<'_>> {
        let (channels, filters) = (self.pick(&[3, 6, 8]), self.pick(&[6, 8]));
        let axes = vec![self.any_axis(&[9]), self.any_axis(&[12])];
        let first = Convolution { batch: 2, channels, filters, groups: 1, axes };
        let filter = self.noise(&first.filter_shape());
        let x = self.noise(&first.input_shape()).convolve(filter, self.perhaps(&[filters]), &first).relu();
        let lrn = Lrn { size: 3, alpha: 0.3, beta: 0.75, k: 1.0 };
        let joined = self.builder.concat(&[x.lrn(lrn), x.tanh() + x], 1);
        let [rows, columns] = [2, 3].map(|axis| self.axis(&[joined.shape()[axis]], &[[3, 1, 1, 1]]));
        let method = self.pick(&[PoolMethod::Max, PoolMethod::Average]);
        let (pooled, _) = joined.pool(&Pooling { method, batch: 2, channels: 2 * filters, rows, columns }, None);
        let (channels, axes) = (2 * filters, vec![rows, columns]);
        let last = Convolution { batch: 2, channels, filters: channels, groups: channels, axes };
        vec![
            pooled.convolve(self.noise(&last.filter_shape()), None, &last),
            x.convolve_input_gradient(filter, None, &first),
            pooled.square().sum_per_channel(),
            x.moments()[1],
        ]
    }

    pub fn pooling(&self) -> Vec<Var<'_>> {
        let [kernel, stride]: [usize; 2] = self.pick(&[[3, 1], [3, 2], [2, 2], [2, 3], [5, 3]]);
        let [rows, columns] = [(); 2].map(|()| {
            let (input, pad) = (self.pick(&[5, 8, 13]), self.pick(&[0, kernel / 2]));
            Axis { input, output: (input + 2 * pad - kernel).div_ceil(stride) + 1, kernel, stride, pad, dilation: 1 }
        });
        let method = self.pick(&[PoolMethod::Max, PoolMethod::Max, PoolMethod::Average, PoolMethod::Stochastic]);
        let geometry = Pooling { method, batch: 2, channels: self.pick(&[3, 8]), rows, columns };
        let fractions = (method == PoolMethod::Stochastic).then(|| self.noise(&geometry.output_shape()).abs().min(1.0));
        // Whole numbers tie, which shows whether the first of them wins.
        let (pooled, argmax) = self.noise(&geometry.input_shape()).abs().trunc().pool(&geometry, fractions);
        let gradient = self.noise(&geometry.output_shape()).pool_gradient(&geometry, argmax);
        // An argmax that is kept stays in floats.
        let kept = argmax.filter(|_| self.pick(&[false, true]));
        [pooled.max(-9.0), self.with_epilogue(gradient)].into_iter().chain(kept).collect()
    }

    pub fn lrn(&self) -> Vec<Var<'_>> {
        let shape = [2, self.pick(&[3, 4, 20]), 3, 5];
        let lrn = Lrn {
            size: self.pick(&[1, 3, 5, 7]),
            alpha: 0.3,
            beta: self.pick(&[0.75, 0.4]),
            k: self.pick(&[1.0, 2.0]),
        };
        let x = self.noise(&shape);
        vec![self.with_epilogue(x.lrn(lrn)), self.with_epilogue(x.lrn_gradient(self.noise(&shape), lrn))]
    }

    pub fn lines(&self) -> Vec<Var<'_>> {
        let shape = self.pick(&[[3, 1000, 1], [70, 3, 1], [2, 300, 2], [2, 21, 40]]);
        let (values, positions) = (self.noise(&shape) * 3.0).trunc().top_k(1, 3);
        vec![self.noise(&shape).softmax(1), values, positions]
    }

    /// Some indices lie outside their range.
    pub fn indices(&self) -> Vec<Var<'_>> {
        let [rows, columns] = [self.pick(&[1, 5]), self.pick(&[3, 300])];
        let indices = |shape: &[usize], limit: usize| self.noise(shape) * (limit as f32);
        let (matrix, positions) = (self.noise(&[rows, columns]), indices(&[rows, 40], columns));
        let regions = Regions { rows: self.pick(&[2, 7]), columns: 3, scale: 0.5 };
        let corners = self.builder.concat(&[indices(&[6, 1], 2), indices(&[6, 4], 14).trunc()], 1);
        let (pooled, pixels) = self.noise(&[2, 9, 11, 3]).pool_regions(corners, regions);
        vec![
            matrix.gather(indices(&[9], rows)),
            self.noise(&[9, columns]).scatter(indices(&[9], rows), rows),
            matrix.pick(positions),
            self.noise(&[rows, 40]).place(positions, columns, self.pick(&[false, true])),
            matrix.resample(Resampling::aligned(1, columns, 17), 17),
            self.builder.concat(&Vec::from_iter((0..6).map(|_| self.noise(&[rows, self.pick(&[4, 8, rows])]))), 1),
            self.noise(&[2, 3, 2, 4, 3, 2]).permute(&[5, 0, 3, 1, 4, 2]),
            pooled,
            pixels,
        ]
    }

    pub fn copies(&self) -> Vec<Var<'_>> {
        let axes = vec![self.any_axis(&[4, 7]), self.any_axis(&[5])];
        let geometry = Convolution { batch: 2, channels: 3, filters: 1, groups: 1, axes };
        let (offsets, width) = ([0, 1, -1, self.pick(&[0, -4, 3])], self.pick(&[5, 8]));
        self.noise(&[70]).abs().min(4.0).check_indices(IndexRange { noun: "label", limit: 5, ignored: None });
        vec![
            self.noise(&geometry.input_shape()).unfold(&geometry),
            self.noise(&geometry.columns_shape()).fold(&geometry),
            self.with_epilogue(self.noise(&[2, 3, 4, width]).window(&offsets, &[2, 3, 6, 12])),
            self.noise(&[2]).random(3, &[300]),
        ]
    }

    pub fn moments(&self) -> Vec<Var<'_>> {
        let shape = self.pick(&[[2, 3, 1, 1], [3, 4, 50, 41], [2, 70, 19, 9], [4, 132, 9, 9]]);
        (self.noise(&shape) + 3.0).moments().into()
    }

    /// Every function, over operands that are broadcast at random.
    pub fn formulas(&self) -> Vec<Var<'_>> {
        let shape = self.pick(&[[2, 3, 5, 7], [3, 8, 2, 4], [300, 2, 4, 8], [1, 4, 1, 2100]]);
        let part = || shape.map(|size| self.pick(&[1, size]));
        let [x, y, z] = [self.noise(&shape), self.noise(&part()), self.noise(&part())];
        let smooth = (x.tanh() - y.exp().min(z)) / (z.abs() + 1.0).sqrt() + (x.abs() + 1.0).ln().pow(y.abs() + 0.5);
        let stepped = x.greater(y) + x.greater_or_equal(z).select(x.trunc().equal(y.trunc()), y.relu().gate(z).max(x));
        let counted = stepped + self.builder.coordinate(&shape, self.pick(&[0, 1, 2, 3]));
        let kept = part();
        vec![
            smooth,
            counted,
            (x * y).square().sum_to(&kept),
            x.square().sum_to(&kept),
            (x + z).reduce_to(Reduction::Max, &part()),
        ]
    }
}
