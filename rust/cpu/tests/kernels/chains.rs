//! Steps that run together, a strip of rows at a time.

use std::sync::Arc;

use ferrocaffe_engine::Backend;
use ferrocaffe_engine::ir::{Axis, Convolution, PoolMethod, Pooling, Var};
use ferrocaffe_engine::plan::{DepthFirst, Target};
use ferrocaffe_tests::Retargeted;

use crate::harness::{Bench, Case, Loaded};
use crate::products::square;

/// The backend, chaining steps however small their images are.
fn eager(backend: Arc<dyn Backend>) -> Arc<dyn Backend> {
    let target = backend.target();
    let depth_first = target.depth_first.map(|model| DepthFirst { least_bytes: 0, ..model });
    // SAFETY: it is the backend's own target but for the size of chains.
    Arc::new(unsafe { Retargeted::new(backend, Target { depth_first, ..target }) })
}

/// A random convolution or pooling of an image, with a random epilogue.
fn further<'g>(case: &'g Case, image: Var<'g>, is_residual: bool) -> Var<'g> {
    let [batch, channels, height, width] = image.shape()[..] else { unreachable!() };
    let windows = [(1, 1, 0, 1), (1, 1, 0, 1), (3, 1, 1, 1), (3, 2, 1, 1), (3, 1, 2, 2), (1, 2, 0, 1), (2, 3, 3, 1)];
    let (kernel, stride, pad, dilation): (usize, usize, usize, usize) = case.choose(&windows);
    let axis = |input: usize| {
        let output = (input + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1;
        Axis { input, output, kernel, stride, pad, dilation }
    };
    let [rows, columns] = [height, width].map(axis);
    let mut result = if pad < kernel && dilation == 1 && case.size(0, 3) == 0 {
        let method = case.choose(&[PoolMethod::Max, PoolMethod::Average]);
        image.pool(&Pooling { method, batch, channels, rows, columns }, None).0
    } else {
        let is_depthwise = kernel > 1 && channels > 4;
        let groups = if channels == 64 { case.choose(&[8, 64]) } else { channels };
        let (filters, groups) = if is_depthwise { (channels, groups) } else { (case.choose(&[4, 20, 36, 64, 64]), 1) };
        let geometry = Convolution { batch, channels, filters, groups, axes: vec![rows, columns] };
        image.convolve(case.stable(&geometry.filter_shape()), case.flip().then(|| case.stable(&[filters])), &geometry)
    };
    if is_residual && image.shape() == result.shape() {
        result = result + image;
    }
    if case.flip() { result.relu() } else { result }
}

/// The larger images take several strips.
pub fn random_chains(bench: &mut Bench) {
    bench.backends = bench.backends.drain(..).map(eager).collect();
    bench.compare(60, 1e-5, |case| {
        let [height, width] = case.choose(&[[3, 5], [17, 9], [40, 33], [70, 120]]);
        let image = case.source(&[case.size(1, 2), case.choose(&[3, 20, 64]), height, width]);
        case.output((0..case.size(2, 6)).fold(image, |image, _| further(case, image, case.size(0, 3) == 0)));
    });
}

pub fn large_images_form_chains(bench: &mut Bench) {
    let chains = |side: usize| {
        let case = Case::new(0);
        let geometries = [square(1, [3, 32, 1], [side, 3, 1, 1]), square(1, [32; 3], [side, 3, 2, 1])];
        let image = case.source(&geometries[0].input_shape());
        case.output(geometries.iter().fold(image, |image, geometry| {
            image.convolve(case.stable(&geometry.filter_shape()), None, geometry).relu()
        }));
        let plan = Loaded::new(&*bench.backends[0], &case.finish().0).plan;
        plan.chains.iter().map(|chain| chain.len()).collect::<Vec<_>>()
    };
    assert_eq!((chains(16), chains(100)), (vec![], vec![2]));
}
