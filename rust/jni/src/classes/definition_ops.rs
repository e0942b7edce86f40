//! `DefinitionOps`: rewrites of definitions, for nets whose samples come from the caller.

use ferrocaffe::definition::{self, ImageLayer};
use ferrocaffe_engine::{Device, Net, Phase, Result, context, error};
use ferrocaffe_inspect::dry_run::DryRun;
use ferrocaffe_proto::schema::{NetParameter, SolverParameter};
use ferrocaffe_proto::{text, upgrade};
use jni::objects::{JDoubleArray, JObject, JValue};
use jni::{Env, jni_sig, jni_str};
use prost::Name;

use super::engine::{decode, encode, malformed};
use crate::boundary::Failure;
use crate::convert::{IntoJava, Stateless};

fn in_phase(net: &[u8], solver: &[u8], test: bool) -> Result<NetParameter> {
    definition::in_phase(decode(net)?, &decode(solver)?, if test { Phase::Test } else { Phase::Train })
}

/// The double that prints as the definition wrote it: 0.017, not 0.017000000923871994.
fn as_written(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

/// An `ImageLayer`, or null.
impl IntoJava for Option<ImageLayer> {
    type Raw<'local> = JObject<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Result<JObject<'local>, Failure> {
        let Some(layer) = self else { return Ok(JObject::null()) };
        let has_transform = layer.transform.is_some();
        let transform = layer.transform.unwrap_or_default();
        let means: Vec<f64> = transform.mean_value.iter().copied().map(as_written).collect();
        let mean_values = JDoubleArray::new(env, means.len())?;
        mean_values.set_region(env, 0, &means)?;
        let (top, mean_file) = (env.new_string(layer.top)?, env.new_string(transform.mean_file())?);
        let sample_shape = layer.sample_shape.to_vec().into_java(env)?;
        let arguments = [
            JValue::Object(&top),
            JValue::Object(&sample_shape),
            JValue::Bool(has_transform),
            JValue::Double(as_written(transform.scale())),
            JValue::Bool(transform.mirror()),
            JValue::Object(&mean_file),
            JValue::Object(&mean_values),
        ];
        let signature = jni_sig!("(Ljava/lang/String;[IZDZLjava/lang/String;[D)V");
        Ok(env.new_object(jni_str!("org/ferrocaffe/internal/ImageLayer"), signature, &arguments)?)
    }
}

natives! {
    "DefinitionOps":

    fn parseSolver(_this: Stateless, contents: Vec<u8>, source: String) -> Vec<u8> {
        let wire = text::to_binary(SolverParameter::NAME, &contents, &source);
        let mut solver: SolverParameter = decode(&wire.map_err(malformed)?)?;
        upgrade::solver(&mut solver).map_err(|cause| error!(Definition, "{source}: {cause}"))?;
        encode(&solver)
    }

    fn setting(_this: Stateless, wire: Vec<u8>, name: String) -> String {
        let solver: SolverParameter = decode(&wire)?;
        Ok(match name.as_str() {
            "display" => solver.display().to_string(),
            "lr_policy" => solver.lr_policy().to_owned(),
            "max_iter" => solver.max_iter().to_string(),
            "iter_size" => solver.iter_size().to_string(),
            "random_seed" => solver.random_seed().to_string(),
            "snapshot" => solver.snapshot().to_string(),
            "snapshot_after_train" => solver.snapshot_after_train().to_string(),
            "snapshot_prefix" => solver.snapshot_prefix().to_owned(),
            "test_initialization" => solver.test_initialization().to_string(),
            "test_interval" => solver.test_interval().to_string(),
            "train_net" => solver.train_net.or(solver.net).unwrap_or_default(),
            "test_net" => solver.test_net.into_iter().next().unwrap_or_default(),
            "weights" => solver.weights.join(","),
            _ => return Err(error!(InvalidArgument, "the setting '{name}' cannot be read")),
        })
    }

    fn inlineNet(_this: Stateless, wire: Vec<u8>, test: bool) -> Vec<u8> {
        let solver: SolverParameter = decode(&wire)?;
        let net = if test { solver.test_net_param.into_iter().next() } else { solver.train_net_param.or(solver.net_param) };
        encode(&net.unwrap_or_default())
    }

    fn fedNet(_this: Stateless, net: Vec<u8>, solver: Vec<u8>, test: bool, sample: Vec<usize>) -> Vec<u8> {
        let mut net = in_phase(&net, &solver, test)?;
        definition::feed_from_caller(&mut net.layer, sample.try_into().ok())?;
        encode(&net)
    }

    fn withBatchSize(_this: Stateless, wire: Vec<u8>, batch: usize) -> Vec<u8> {
        let mut net: NetParameter = decode(&wire)?;
        definition::set_batch_size(&mut net.layer, batch);
        encode(&net)
    }

    fn withImageSize(_this: Stateless, wire: Vec<u8>, height: usize, width: usize) -> Vec<u8> {
        let mut net: NetParameter = decode(&wire)?;
        definition::set_image_size(&mut net.layer, height, width)?;
        encode(&net)
    }

    fn workingBytes(_this: Stateless, wire: Vec<u8>) -> i64 {
        let net = definition::for_inspection(&decode(&wire)?)?;
        Ok(DryRun::on(context::backend(Device::Cpu)?, |options| Net::new(&net, options))?.working_bytes() as i64)
    }

    fn imageLayer(_this: Stateless, net: Vec<u8>, solver: Vec<u8>, test: bool) -> Option<ImageLayer> {
        Ok(ImageLayer::only_one_in(&in_phase(&net, &solver, test)?.layer))
    }

    fn workerSolver(_this: Stateless, solver: Vec<u8>, net: Vec<u8>, snapshot_prefix: String) -> Vec<u8> {
        encode(&definition::worker_solver(&decode(&solver)?, decode(&net)?, snapshot_prefix))
    }

    fn predictions(_this: Stateless, net: Vec<u8>) -> Vec<String> {
        Ok(definition::predictions(&decode::<NetParameter>(&net)?.layer))
    }

    fn prune(_this: Stateless, net: Vec<u8>, blobs: Vec<String>) -> Vec<u8> {
        encode(&definition::prune(decode(&net)?, &blobs)?)
    }
}
