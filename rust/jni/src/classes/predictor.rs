//! `NativePredictor`.

use std::sync::Arc;

use ferrocaffe::Predictor;
use ferrocaffe_engine::{Blob, Shape};
use jni::EnvUnowned;
use jni::objects::JObject;

use super::net::handles;
use crate::convert::FromJava;
use crate::stack::on_engine_stack;
use crate::{boundary, floats};

natives! {
    "NativePredictor":

    fn prepareSizes(predictor: Arc<Predictor>, axes: Vec<usize>, sizes: Vec<usize>) -> i64 {
        let mut sizes = sizes.into_iter();
        predictor.prepare(&Vec::<Shape>::from_iter(axes.into_iter().map(|count| sizes.by_ref().take(count).collect())))?;
        Ok(predictor.uploads()?.iter().take(64).rfold(0, |bits, upload| bits << 1 | i64::from(upload.is_some())))
    }

    fn fetchInputs(predictor: Arc<Predictor>) -> Vec<Arc<Blob>> {
        handles(predictor.inputs()?.iter())
    }

    fn forward(predictor: Arc<Predictor>) {
        predictor.forward()
    }

    fn fetchOutput(predictor: Arc<Predictor>, name: String) -> Arc<Blob> {
        predictor.output(&name).map(Arc::new)
    }
}

/// It reads the caller's memory where it lies, which the body of one of `natives!` cannot.
#[unsafe(export_name = "Java_org_ferrocaffe_internal_NativePredictor_uploadValues")]
extern "system" fn upload_values<'local>(
    env: EnvUnowned<'local>,
    this: JObject<'local>,
    input: i32,
    values: JObject<'local>,
    start: i32,
) -> bool {
    boundary::enter(env, |env| {
        let predictor = Arc::<Predictor>::from_java(env, this)?;
        let (input, start) = (usize::from_java(env, input)?, usize::from_java(env, start)?);
        match on_engine_stack(|| predictor.uploads())?.into_iter().nth(input).flatten() {
            Some(upload) => floats::upload(env, &upload, &values, start),
            None => Ok(false),
        }
    })
}
