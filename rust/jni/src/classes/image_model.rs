//! `NativeImageModel`.

use std::sync::Arc;

use ferrocaffe::vision::{Classification, Classifier, Detection, Detector, Found, Photo};
use ferrocaffe_engine::Result;
use ferrocaffe_proto::headroom::{try_reserve, try_with_capacity};
use jni::objects::{JObject, JObjectArray, JValue};
use jni::{Env, jni_sig, jni_str};

use crate::boundary::{Failure, exception_class};
use crate::callback::JavaObject;
use crate::convert::{FromJava, IntoJava};

/// A photo's height and width and then the numbers of all its results, and their labels.
pub(super) type Table = (Vec<f64>, Vec<String>);

fn table<T, const N: usize>(found: Found<T>, row: impl Fn(T) -> ([f64; N], String)) -> Result<Table> {
    let Found { results, height, width } = found;
    let (mut numbers, mut labels) = (try_with_capacity(2 + N * results.len())?, try_with_capacity(results.len())?);
    numbers.extend([height as f64, width as f64]);
    for (own, label) in results.into_iter().map(row) {
        numbers.extend(own);
        labels.push(label);
    }
    Ok((numbers, labels))
}

pub(super) fn table_of_classes(found: Found<Classification>) -> Result<Table> {
    table(found, |class| ([class.index.into(), class.score.into()], class.label))
}

pub(super) fn table_of_objects(found: Found<Detection>) -> Result<Table> {
    table(found, |Detection { class, corners }| {
        let [left, top, right, bottom] = corners.map(f64::from);
        ([class.index.into(), class.score.into(), left, top, right, bottom], class.label)
    })
}

/// For each photo, its table or an exception.
#[derive(Default)]
struct Outcomes(Vec<Result<Table>>);

impl Outcomes {
    fn add(&mut self, outcome: Result<Table>) -> Result<()> {
        try_reserve(&mut self.0, 1)?;
        self.0.push(outcome);
        Ok(())
    }
}

impl IntoJava for Outcomes {
    type Raw<'local> = JObjectArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Result<JObjectArray<'local>, Failure> {
        let array = JObjectArray::<JObject>::new(env, self.0.len(), JObject::null())?;
        for (index, outcome) in self.0.into_iter().enumerate() {
            env.with_local_frame(8, |env| -> Result<(), Failure> {
                let element: JObject = match outcome {
                    Ok(table) => table.into_java(env)?.into(),
                    Err(error) => {
                        let message = env.new_string(error.to_string())?;
                        let constructor = jni_sig!("(Ljava/lang/String;)V");
                        env.new_object(exception_class(error.kind()), constructor, &[JValue::Object(&message)])?
                    }
                };
                Ok(array.set_element(env, index, &element)?)
            })?;
        }
        Ok(array)
    }
}

/// Asks a `Supplier` for photos as there is room for them, until it gives null.
fn photos_of(supplier: &JavaObject) -> impl Iterator<Item = Result<Photo>> {
    let next = |env: &mut Env, supplier: &JObject| {
        let photo = env.call_method(supplier, jni_str!("get"), jni_sig!("()Ljava/lang/Object;"), &[])?.l()?;
        (!photo.is_null()).then(|| Photo::from_java(env, photo)).transpose()
    };
    std::iter::from_fn(move || supplier.call(next).transpose())
}

natives! {
    "NativeImageModel":

    fn classify(classifier: Arc<Classifier>, photos: JavaObject, count: usize) -> Outcomes {
        let mut outcomes = Outcomes::default();
        classifier.classify(photos_of(&photos), count, |found| outcomes.add(found.and_then(table_of_classes)))?;
        Ok(outcomes)
    }

    fn detect(detector: Arc<Detector>, photos: JavaObject, threshold: f32) -> Outcomes {
        let mut outcomes = Outcomes::default();
        detector.detect(photos_of(&photos), threshold, |found| outcomes.add(found.and_then(table_of_objects)))?;
        Ok(outcomes)
    }
}
