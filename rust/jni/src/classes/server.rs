//! `NativeServer` and `NativeRequest`.

use std::sync::Arc;
use std::time::Duration;

use ferrocaffe::serving::{Histogram, Input, Listener, PhotoOptions, Server, ServerOptions, Statistics, Ticket};
use ferrocaffe::vision::{Photo, Preprocessor};
use ferrocaffe::{Model, Tensor};
use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::{Error, Shape, error, shape};
use jni::objects::{JFloatArray, JIntArray, JLongArray, JObject, JObjectArray, JValue};
use jni::{Env, JavaVM, jni_sig, jni_str};

use super::image_model::{Table, table_of_classes, table_of_objects};
use crate::boundary::Failure;
use crate::callback::{self, JavaObject};
use crate::convert::{FromJava, IntoJava, require};
use crate::floats;
use crate::options::NativeOptions;
use crate::reclaimer::Daemon;
use crate::stack::on_engine_stack;

/// An `Object[]` with the server, and then two elements for each tensor: a `float[]`, and an `int[]` with the index of
/// the first value and the shape. What the server wants on its GPU goes there straight from the array.
struct Inputs(Vec<Input>);

impl FromJava for Inputs {
    type Raw<'local> = JObjectArray<'local>;

    fn from_java<'local>(env: &mut Env<'local>, raw: JObjectArray<'local>) -> Result<Self, Failure> {
        require(&raw, "the inputs")?;
        let server = raw.get_element(env, 0)?;
        let server = Arc::<Server>::from_java(env, server)?;
        let input = |env: &mut Env, index: usize| {
            let (array, layout) = (raw.get_element(env, 2 * index + 1)?, raw.get_element(env, 2 * index + 2)?);
            let (array, layout) = (env.cast_local::<JFloatArray>(array)?, env.cast_local::<JIntArray>(layout)?);
            let layout = Shape::from_java(env, layout)?;
            let (&start, shape) = layout.split_first().ok_or_else(|| error!(Internal, "a tensor has no start"))?;
            if let Some(upload) = on_engine_stack(|| Ok(server.upload_for(shape)))?
                && floats::upload(env, &upload, &array, start)?
            {
                return Ok(Input::Device(upload));
            }
            if let Some(mut staged) = on_engine_stack(|| Ok(server.staging_for(shape)))? {
                array.get_region(env, start as i32, staged.values_mut())?;
                return Ok(Input::Pinned(staged));
            }
            let mut values = try_zeros(shape::count(shape))?;
            array.get_region(env, start as i32, &mut values)?;
            Ok(Input::Host(Tensor { shape: shape.to_vec(), values }))
        };
        let inputs = (0..raw.len(env)? / 2).map(|index| env.with_local_frame(8, |env| input(env, index)));
        inputs.collect::<Result<_, Failure>>().map(Self)
    }
}

/// An `Object[]` with two elements for each tensor: a `float[]`, and an `int[]` of its shape.
struct Tensors(Vec<Tensor>);

impl IntoJava for Tensors {
    type Raw<'local> = JObjectArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Result<JObjectArray<'local>, Failure> {
        let array = JObjectArray::<JObject>::new(env, 2 * self.0.len(), JObject::null())?;
        for (index, Tensor { shape, values }) in self.0.into_iter().enumerate() {
            let (values, shape) = (values.into_java(env)?, shape.into_java(env)?);
            array.set_element(env, 2 * index, &values)?;
            array.set_element(env, 2 * index + 1, &shape)?;
            env.delete_local_ref(values);
            env.delete_local_ref(shape);
        }
        Ok(array)
    }
}

/// What a request of any kind gives.
enum Answer {
    Tensors(Tensors),
    Photo(Table),
}

impl IntoJava for Answer {
    type Raw<'local> = JObjectArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Result<JObjectArray<'local>, Failure> {
        match self {
            Self::Tensors(tensors) => tensors.into_java(env),
            Self::Photo(table) => table.into_java(env),
        }
    }
}

/// A `long[]`, in the order in which the constructors of `ServerStatistics` and `Latencies` read it.
impl IntoJava for Statistics {
    type Raw<'local> = JLongArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Result<JLongArray<'local>, Failure> {
        let nanos = |duration: Duration| u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        let of_histogram = |histogram: &Histogram| {
            let times = [histogram.total(), histogram.quantile(0.5), histogram.quantile(0.99), histogram.quantile(1.0)];
            let counts = [histogram.count(), histogram.buckets().count() as u64];
            let buckets = histogram.buckets().flat_map(|(bound, count)| [nanos(bound), count]);
            Vec::from_iter(times.map(nanos).into_iter().chain(counts).chain(buckets))
        };
        let Self { accepted, rejected, succeeded, failed, cancelled, queued, running, passes, queue_time, latency } =
            self;
        let counters = vec![accepted, rejected, succeeded, failed, cancelled, queued, running, passes];
        let numbers = [counters, of_histogram(&queue_time), of_histogram(&latency)].concat();
        let numbers = Vec::from_iter(numbers.into_iter().map(|number| i64::try_from(number).unwrap_or(i64::MAX)));
        let array = JLongArray::new(env, numbers.len())?;
        array.set_region(env, 0, &numbers)?;
        Ok(array)
    }
}

/// Keeps a worker attached, since attaching for each request would take longer than a small net. It waits with no
/// Java frame on its stack, and so keeps no class loader alive.
fn attached(serve: &dyn Fn()) {
    let _attachment = JavaVM::singleton().ok().and_then(|vm| Daemon::attach(&vm, c"ferrocaffe-server"));
    let _scope = callback::Scope::enter();
    serve();
}

/// Completes a `CompletableFuture` with what a Java layer threw, or else with null.
fn completing(future: JavaObject) -> Option<Listener> {
    Some(Box::new(move |failure: Option<&Error>| {
        let thrown = failure.and_then(callback::take_exception);
        // An exception of `complete` must not stay with the worker.
        let _scope = callback::Scope::enter();
        let completed = future.call(move |env, this| {
            let value = thrown.map(|thrown| env.new_local_ref(&thrown)).transpose()?.unwrap_or_default();
            let signature = jni_sig!("(Ljava/lang/Object;)Z");
            Ok(env.call_method(this, jni_str!("complete"), signature, &[JValue::Object(&value)]).map(drop)?)
        });
        if let Err(cause) = completed {
            log::error!("a caller cannot be told that its request has ended: {cause}");
        }
    }))
}

natives! {
    "NativeModel":

    fn buildServer(
        model: Arc<Model>, options: NativeOptions, workers: usize, max_batch: usize, max_delay_nanos: i64,
        queue_capacity: usize, steps: Vec<Arc<Preprocessor>>, labels: Vec<String>, output: Option<String>
    ) -> Arc<Server> {
        let preprocessor = steps.into_iter().next().map(Arc::unwrap_or_clone);
        let settings = ServerOptions {
            workers: (workers > 0).then_some(workers),
            max_batch,
            max_delay: Duration::from_nanos(max_delay_nanos.cast_unsigned()),
            queue_capacity,
            photos: preprocessor.map(|preprocessor| PhotoOptions { preprocessor, labels, output }),
            thread_wrapper: Some(Arc::new(attached)),
        };
        Server::new(model, options.open()?, settings).map(Arc::new)
    }
}

natives! {
    "NativeServer":

    fn submitTensors(server: Arc<Server>, inputs: Inputs, outputs: Vec<String>, ended: JavaObject)
        -> Arc<Ticket<Answer>>
    {
        let ticket = server.submit(inputs.0, outputs, completing(ended))?;
        Ok(Arc::new(ticket.map(|outputs| Ok(Answer::Tensors(Tensors(outputs))))))
    }

    fn submitToClassify(server: Arc<Server>, photo: Photo, count: usize, ended: JavaObject) -> Arc<Ticket<Answer>> {
        let ticket = server.classify(&photo, count, completing(ended))?;
        Ok(Arc::new(ticket.map(|found| table_of_classes(found).map(Answer::Photo))))
    }

    fn submitToDetect(server: Arc<Server>, photo: Photo, threshold: f32, ended: JavaObject) -> Arc<Ticket<Answer>> {
        let ticket = server.detect(&photo, threshold, completing(ended))?;
        Ok(Arc::new(ticket.map(|found| table_of_objects(found).map(Answer::Photo))))
    }

    fn warmUpWithTensors(server: Arc<Server>, inputs: Inputs, outputs: Vec<String>) {
        server.warm_up(inputs.0, outputs)
    }

    fn statistics(server: Arc<Server>) -> Statistics {
        Ok(server.statistics())
    }

    fn stop(server: Arc<Server>) {
        server.close();
        Ok(())
    }
}

natives! {
    "NativeRequest":

    fn answer(ticket: Arc<Ticket<Answer>>) -> Answer {
        ticket.wait()
    }

    fn cancel(ticket: Arc<Ticket<Answer>>) -> bool {
        Ok(ticket.cancel())
    }
}
