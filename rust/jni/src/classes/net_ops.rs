//! `NetOps`: the finer points of a net's structure.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe_engine::{HookPoint, Net, error};
use jni::objects::JValue;
use jni::{jni_sig, jni_str};

use crate::callback::KeptByJava;
use crate::convert::{IntoJava, Stateless};

natives! {
    "NetOps":

    fn saveHdf5(_this: Stateless, net: Arc<Net>, path: String, with_diff: bool) {
        net.save_hdf5(Path::new(&path), with_diff)
    }

    fn forwardRepeatedly(_this: Stateless, net: Arc<Net>, passes: usize) {
        (0..passes).try_for_each(|_| net.forward().map(drop))
    }

    fn setDebugInfo(_this: Stateless, net: Arc<Net>, enabled: bool) {
        net.set_debug_info(enabled);
        Ok(())
    }

    fn setLayerHook(_this: Stateless, net: Arc<Net>, hook: KeptByJava) {
        net.set_layer_hook(Arc::new(move |point: HookPoint, layer: usize| {
            hook.0.call(|env, this| {
                let arguments = [JValue::Int(point as i32), JValue::Int(layer.into_java(env)?)];
                Ok(env.call_method(this, jni_str!("reach"), jni_sig!("(II)V"), &arguments).map(drop)?)
            })
        }));
        Ok(())
    }

    fn lossWeight(_this: Stateless, net: Arc<Net>, blob: usize) -> f32 {
        Ok(net.blobs().get(blob).ok_or_else(|| error!(InvalidArgument, "the net has no blob {blob}"))?.loss_weight)
    }

    fn learnableIndices(_this: Stateless, net: Arc<Net>) -> Vec<usize> {
        let before = |layer: usize| net.layers()[..layer].iter().map(|layer| layer.params().len()).sum::<usize>();
        Ok(net.params().iter().map(|param| before(param.layer) + param.position).collect())
    }

    fn multiplier(_this: Stateless, net: Arc<Net>, index: usize, decay: bool) -> f32 {
        let param = net.params().get(index).ok_or_else(|| error!(InvalidArgument, "the net has no parameter {index}"))?;
        Ok(if decay { param.decay_mult } else { param.lr_mult })
    }
}
