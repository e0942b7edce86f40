//! `SolverOps`: a solver's settings and history.

use std::sync::Arc;

use ferrocaffe_engine::solver::Algorithm;
use ferrocaffe_engine::{Blob, Solver};

use super::engine::{decode, encode};
use super::net::handles;
use crate::convert::Stateless;

natives! {
    "SolverOps":

    fn types(_this: Stateless) -> Vec<String> {
        Ok(Algorithm::NAMES.iter().map(|&name| name.to_owned()).collect())
    }

    fn algorithm(_this: Stateless, solver: Arc<Solver>) -> String {
        Ok(solver.algorithm().to_string())
    }

    fn param(_this: Stateless, solver: Arc<Solver>) -> Vec<u8> {
        encode(&*solver.param())
    }

    fn setParam(_this: Stateless, solver: Arc<Solver>, wire: Vec<u8>) {
        solver.set_param(decode(&wire)?)
    }

    fn checkSnapshotPath(_this: Stateless, solver: Arc<Solver>) {
        solver.check_snapshot_path()
    }

    fn passesOf(_this: Stateless, solver: Arc<Solver>, net: usize, iterations: usize) -> i64 {
        let (param, start) = (solver.param(), solver.iteration());
        let (passes, times) = match (net.checked_sub(1), usize::try_from(param.test_interval())) {
            (None, _) => (param.iter_size(), iterations),
            (Some(test), Ok(interval @ 1..)) => {
                let tests = (start + iterations).div_ceil(interval) - start.div_ceil(interval);
                (param.test_iter.get(test).copied().unwrap_or(0), tests)
            }
            _ => (0, 0),
        };
        Ok(i64::from(passes.max(0)) * times as i64)
    }

    fn fetchHistory(_this: Stateless, solver: Arc<Solver>) -> Vec<Arc<Blob>> {
        handles(solver.history().iter())
    }
}
