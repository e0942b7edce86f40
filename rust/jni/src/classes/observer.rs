//! The methods of `NativeSolver` that report to a `SolverObserver`.

use std::sync::Arc;

use ferrocaffe_engine::solver::{Action, Observer, Progress, TestResult};
use ferrocaffe_engine::{Error, Result, Solver};
use ferrocaffe_inspect::report::Report;
use ferrocaffe_proto::headroom;
use jni::objects::{JFloatArray, JValue};
use jni::strings::JNIStr;
use jni::{jni_sig, jni_str};

use crate::callback::JavaObject;
use crate::convert::{FromJava, IntoJava};

struct JavaObserver {
    observer: JavaObject,
    intercepts_update: bool,
    /// `requested_action` cannot fail, so it stops the run and leaves its error here.
    failure: Option<Error>,
}

/// Runs under the observer, and in its report if it has one. A failure ends that report, and so does `is_last`.
pub(super) fn observed<T>(
    observer: JavaObject,
    is_last: bool,
    run: impl FnOnce(&mut dyn Observer) -> Result<T>,
) -> Result<T> {
    let (intercepts_update, report) = observer.call(|env, this| {
        let intercepts = env.call_method(this, jni_str!("interceptsUpdate"), jni_sig!("()Z"), &[])?.z()?;
        let report =
            env.call_method(this, jni_str!("report"), jni_sig!("()Lorg/ferrocaffe/internal/Resource;"), &[])?.l()?;
        Ok((intercepts, (!report.is_null()).then(|| Arc::<Report>::from_java(env, report)).transpose()?))
    })?;
    let mut observer = JavaObserver { observer, intercepts_update, failure: None };
    let outcome = match &report {
        Some(report) => run(&mut report.beside(&mut observer)),
        None => run(&mut observer),
    };
    let outcome = observer.failure.map_or(outcome, Err);
    if let Some(report) = report.filter(|_| is_last || outcome.is_err()) {
        report.finish(outcome.as_ref().err());
    }
    outcome
}

impl JavaObserver {
    fn notify(&self, method: &JNIStr) -> Result<()> {
        self.observer.call(|env, this| Ok(env.call_method(this, method, jni_sig!("()V"), &[]).map(drop)?))
    }
}

impl Observer for JavaObserver {
    fn on_start(&mut self) -> Result<()> {
        self.notify(jni_str!("onStart"))
    }

    fn on_next_pass(&mut self) -> Result<()> {
        self.notify(jni_str!("onNextPass"))
    }

    fn intercepts_update(&self) -> bool {
        self.intercepts_update
    }

    fn on_gradients_ready(&mut self, _: &Solver) -> Result<()> {
        self.notify(jni_str!("onGradientsReady"))
    }

    fn on_iteration(&mut self, progress: &Progress) -> Result<()> {
        self.observer.call(|env, this| {
            let iteration = JValue::Int(progress.iteration.into_java(env)?);
            let [loss, smoothed, rate] =
                [progress.loss, progress.smoothed_loss, progress.learning_rate].map(JValue::Float);
            env.call_method(this, jni_str!("onIteration"), jni_sig!("(IFFF)V"), &[iteration, loss, smoothed, rate])?;
            Ok(())
        })
    }

    fn on_test(&mut self, result: &TestResult) -> Result<()> {
        let names: Vec<String> = result.scores.iter().map(|score| score.name.clone()).collect();
        let counts: Vec<usize> = result.scores.iter().map(|score| score.values.len()).collect();
        let mut values: Vec<f32> = headroom::try_with_capacity(counts.iter().sum())?;
        values.extend(result.scores.iter().flat_map(|score| &score.values));
        self.observer.call(|env, this| {
            let (names, counts) = (names.into_java(env)?, counts.into_java(env)?);
            values.len().into_java(env)?;
            let array = JFloatArray::new(env, values.len())?;
            array.set_region(env, 0, &values)?;
            let arguments = [
                JValue::Int(result.iteration.into_java(env)?),
                JValue::Int(result.net.into_java(env)?),
                JValue::Float(result.loss),
                JValue::Object(&names),
                JValue::Object(&counts),
                JValue::Object(&array),
            ];
            env.call_method(this, jni_str!("onTest"), jni_sig!("(IIF[Ljava/lang/String;[I[F)V"), &arguments)?;
            Ok(())
        })
    }

    fn requested_action(&mut self) -> Action {
        let code = self
            .observer
            .call(|env, this| Ok(env.call_method(this, jni_str!("requestedAction"), jni_sig!("()I"), &[])?.i()?));
        match code {
            Ok(1) => Action::Snapshot,
            Ok(2) => Action::Stop,
            Ok(_) => Action::Continue,
            Err(error) => {
                self.failure = Some(error);
                Action::Stop
            }
        }
    }
}

natives! {
    "NativeSolver":

    fn stepWith(solver: Arc<Solver>, iterations: usize, observer: JavaObject) -> f32 {
        observed(observer, false, |observer| Ok(solver.step_with(iterations, observer)?.loss))
    }

    fn solveWith(solver: Arc<Solver>, observer: JavaObject) {
        observed(observer, true, |observer| solver.solve(observer))
    }

    fn testWith(solver: Arc<Solver>, index: usize, observer: JavaObject) {
        observed(observer, false, |observer| solver.test(index, observer)?.map_or(Ok(()), |result| observer.on_test(&result)))
    }
}
