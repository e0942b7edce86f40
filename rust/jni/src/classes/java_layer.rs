//! `JavaLayer`: layer types whose work is done in Java.

use std::iter;
use std::sync::Arc;

use ferrocaffe_engine::layers::{HostIo, HostLayer, Logic, Setup, registry};
use ferrocaffe_engine::{Blob, Result, Shape};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::FillerParameter;
use ferrocaffe_proto::text;
use jni::objects::{JIntArray, JString, JValue};
use jni::{jni_sig, jni_str};

use super::engine::malformed;
use crate::callback::{JavaObject, KeptByJava};
use crate::convert::{FromJava, IntoJava, Stateless};

/// In the order of `JavaLayer.Pass`.
#[derive(Clone, Copy)]
enum Pass {
    Reshape,
    Forward,
    Backward,
}

struct JavaLayer {
    layer: JavaObject,
    /// A layer's blobs stay the same for life, so they cross once.
    has_blobs: bool,
}

fn create(factory: &JavaObject, setup: &mut Setup<'_>) -> Result<Logic> {
    let definition = setup.definition;
    let _room = headroom::claim_for_layers([definition], 4)?;
    let argument = definition.python_param.as_ref().map_or("", |param| param.param_str());
    let texts = vec![definition.name().to_owned(), argument.to_owned(), text::print(definition)];
    let shapes: Vec<usize> =
        setup.bottoms.iter().flat_map(|shape| iter::once(shape.len()).chain(shape.iter().copied())).collect();
    let (phase, tops) = (i32::from(setup.phase()), setup.top_count());
    let layer = factory.call(|env, this| {
        let (texts, shapes, tops) = (texts.into_java(env)?, shapes.into_java(env)?, tops.into_java(env)?);
        let arguments = [JValue::Object(&texts), JValue::Int(phase), JValue::Object(&shapes), JValue::Int(tops)];
        let signature = jni_sig!("([Ljava/lang/String;I[II)Lorg/ferrocaffe/internal/JavaLayer;");
        let layer = env.call_method(this, jni_str!("create"), signature, &arguments)?.l()?;
        env.call_method(&layer, jni_str!("keep"), jni_sig!("()V"), &[])?;
        JavaObject::kept_by_java(env, &layer)
    })?;
    let layer = JavaLayer { layer, has_blobs: false };
    layer.declare(setup)?;
    Logic::host(layer)
}

impl JavaLayer {
    /// Passes on what the layer's constructor asked for.
    fn declare(&self, setup: &mut Setup<'_>) -> Result<()> {
        let (is_loss, count) = self.layer.call(|env, this| {
            let is_loss = env.call_method(this, jni_str!("isLoss"), jni_sig!("()Z"), &[])?.z()?;
            Ok((is_loss, env.call_method(this, jni_str!("parameterCount"), jni_sig!("()I"), &[])?.i()?))
        })?;
        if is_loss {
            setup.mark_as_loss();
        }
        for index in 0..count {
            let (shape, filler) = self.parameter(index)?;
            let filler: FillerParameter =
                text::parse(filler.as_bytes(), &format!("the filler of parameter {index}")).map_err(malformed)?;
            setup.add_param(shape, Some(&filler));
        }
        Ok(())
    }

    fn parameter(&self, index: i32) -> Result<(Shape, String)> {
        self.layer.call(|env, this| {
            let index = [JValue::Int(index)];
            let shape = env.call_method(this, jni_str!("parameterShape"), jni_sig!("(I)[I"), &index)?.l()?;
            let filler =
                env.call_method(this, jni_str!("parameterFiller"), jni_sig!("(I)Ljava/lang/String;"), &index)?.l()?;
            let (shape, filler) = (env.cast_local::<JIntArray>(shape)?, env.cast_local::<JString>(filler)?);
            Ok((Shape::from_java(env, shape)?, String::from_java(env, filler)?))
        })
    }

    fn hand_over_blobs(&self, io: &HostIo) -> Result<()> {
        let blobs: Vec<Arc<Blob>> =
            io.bottoms.iter().chain(&io.tops).chain(&io.params).cloned().map(Arc::new).collect();
        self.layer.call(|env, this| {
            let (bottoms, tops) = (io.bottoms.len().into_java(env)?, io.tops.len().into_java(env)?);
            let ids = blobs.into_java(env)?;
            let arguments = [JValue::Object(&ids), JValue::Int(bottoms), JValue::Int(tops)];
            Ok(env.call_method(this, jni_str!("bind"), jni_sig!("([JII)V"), &arguments).map(drop)?)
        })
    }

    fn run(&mut self, pass: Pass, io: &HostIo) -> Result<()> {
        if !self.has_blobs {
            self.hand_over_blobs(io)?;
            self.has_blobs = true;
        }
        let needs_diff = io.bottom_needs_diff.iter().chain(&io.param_needs_diff);
        let needs_diff: Vec<usize> = needs_diff.map(|&needed| needed.into()).collect();
        self.layer.call(|env, this| {
            let needs_diff = needs_diff.into_java(env)?;
            let arguments = [JValue::Int(pass as i32), JValue::Object(&needs_diff)];
            Ok(env.call_method(this, jni_str!("dispatch"), jni_sig!("(I[I)V"), &arguments).map(drop)?)
        })
    }
}

impl HostLayer for JavaLayer {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        self.run(Pass::Reshape, io)
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        self.run(Pass::Forward, io)
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        self.run(Pass::Backward, io)
    }
}

impl Drop for JavaLayer {
    fn drop(&mut self) {
        // It fails if the class loader is gone, and the layer with it.
        let _ = self
            .layer
            .call(|env, this| Ok(env.call_method(this, jni_str!("unbind"), jni_sig!("()V"), &[]).map(drop)?));
    }
}

natives! {
    "Services":

    fn addLayerType(_this: Stateless, name: String, factory: KeptByJava) {
        registry::register(&name, Arc::new(move |setup| create(&factory.0, setup)))
    }
}
