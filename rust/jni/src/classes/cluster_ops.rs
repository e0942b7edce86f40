//! `ClusterOps`: solvers that are one worker among many.

use std::sync::Arc;
use std::time::Duration;

use ferrocaffe_engine::provider::ProcessGroup;
use ferrocaffe_engine::solver::{Barrier, HostAllReduce};
use ferrocaffe_engine::{Solver, context, error};
use jni::objects::JValue;
use jni::{jni_sig, jni_str};

use crate::callback::JavaObject;
use crate::convert::{DirectBuffer, IntoJava, Stateless};

natives! {
    "ClusterOps":

    fn seek(_this: Stateless, solver: Arc<Solver>, iteration: usize, seed: i64) {
        solver.seek(iteration, seed.cast_unsigned())
    }

    fn gpusUseNccl(_this: Stateless) -> bool {
        Ok(context::gpu_provider()?.components().iter().any(|component| component.name == "NCCL"))
    }

    fn newGroupId(_this: Stateless) -> Vec<u8> {
        context::gpu_provider()?.new_group_id()
    }

    fn newBarrier(_this: Stateless, size: usize) -> Arc<Barrier> {
        Ok(Barrier::new(size))
    }

    fn abort(_this: Stateless, barrier: Arc<Barrier>, cause: String) {
        barrier.abort(error!(State, "{cause}"));
        Ok(())
    }

    fn join(_this: Stateless, solver: Arc<Solver>, id: Vec<u8>, rank: usize, size: usize, seconds: usize,
        barrier: Arc<Barrier>)
    {
        let group = ProcessGroup { id: &id, size, timeout: Duration::from_secs(seconds as u64) };
        let all_reduce = context::gpu_provider()?.join(group, rank, &*solver.net().backend()?, barrier)?;
        solver.set_all_reduce(Some(all_reduce));
        Ok(())
    }

    fn joinOnHost(_this: Stateless, solver: Arc<Solver>, averager: JavaObject) {
        solver.set_all_reduce(Some(Box::new(HostAllReduce(move |values: &mut [f32]| {
            averager.call(|env, this| {
                // SAFETY: an averager does not keep the buffer beyond the call.
                let buffer = unsafe { DirectBuffer::over(values.as_mut_ptr(), values.len()) }.into_java(env)?;
                env.call_method(this, jni_str!("average"), jni_sig!("(Ljava/nio/ByteBuffer;)V"), &[JValue::Object(&buffer)])?;
                Ok(())
            })
        }))));
        Ok(())
    }

    fn leave(_this: Stateless, solver: Arc<Solver>) {
        solver.set_all_reduce(None);
        Ok(())
    }
}
