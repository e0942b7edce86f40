//! `NativeSolver`.

use std::iter;
use std::path::Path;
use std::sync::Arc;

use ferrocaffe_engine::{Net, Solver};

natives! {
    "NativeSolver":

    fn step(solver: Arc<Solver>, iterations: usize) -> f32 {
        solver.step(iterations)
    }

    fn applyUpdate(solver: Arc<Solver>) {
        solver.apply_update()
    }

    fn iteration(solver: Arc<Solver>) -> usize {
        Ok(solver.iteration())
    }

    fn solve(solver: Arc<Solver>) {
        solver.solve(&mut ())
    }

    fn snapshot(solver: Arc<Solver>) {
        solver.snapshot().map(drop)
    }

    fn restore(solver: Arc<Solver>, path: String) {
        solver.restore(Path::new(&path))
    }

    fn fetchNets(solver: Arc<Solver>) -> Vec<Arc<Net>> {
        Ok(iter::once(solver.net()).chain(solver.test_nets()).cloned().map(Arc::new).collect())
    }
}
