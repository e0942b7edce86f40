//! Calls from the engine into a Java object.
//!
//! An exception cannot stay pending while the engine unwinds, since log records call Java too. So it is set aside,
//! an error travels in its place, and the boundary throws the exception itself.

use std::cell::Cell;

use ferrocaffe_engine::{Error, Result, error};
use jni::objects::{JObject, JThrowable};
use jni::refs::{Global, Weak};
use jni::{Env, JavaVM};

use crate::boundary::Failure;
use crate::convert::{FromJava, require};
use crate::stack::on_thread_stack;

/// The end of the message of an error that stands for an exception.
const THROWN: &str = "the Java code threw an exception";

thread_local! {
    static SET_ASIDE: Cell<Option<Global<JThrowable<'static>>>> = const { Cell::new(None) };
}

/// One call from Java. An exception that it leaves set aside would keep its class loader alive, and is dropped.
pub struct Scope(Option<Global<JThrowable<'static>>>);

impl Scope {
    pub fn enter() -> Self {
        Self(SET_ASIDE.take())
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        SET_ASIDE.set(self.0.take());
    }
}

/// The exception that an error of this thread stands for, if any.
pub fn take_exception(error: &Error) -> Option<Global<JThrowable<'static>>> {
    error.to_string().ends_with(THROWN).then(|| SET_ASIDE.take()).flatten()
}

/// Throws that exception.
pub fn rethrow(env: &mut Env, error: &Error) {
    if let Some(exception) = take_exception(error) {
        // This reports even success as an error.
        let _ = env.throw(&exception);
    }
}

/// A Java object that the engine may keep, call and drop, on any stack.
pub struct JavaObject {
    vm: JavaVM,
    object: Option<Reference>,
}

enum Reference {
    Strong(Global<JObject<'static>>),
    Weak(Weak<JObject<'static>>),
}

impl JavaObject {
    /// For an object that Java keeps in a static field. A strong reference would keep its class loader alive.
    pub fn kept_by_java(env: &mut Env, object: &JObject) -> Result<Self, Failure> {
        require(object, "a callback")?;
        Ok(Self { vm: env.get_java_vm()?, object: Some(Reference::Weak(env.new_weak_ref(object)?)) })
    }

    pub fn call<T>(&self, call: impl FnOnce(&mut Env, &JObject) -> Result<T, Failure> + Send) -> Result<T> {
        let guarded = |env: &mut Env| {
            let object = match &self.object {
                Some(Reference::Strong(object)) => Some(env.new_local_ref(object)?),
                Some(Reference::Weak(object)) => object.upgrade_local(env)?,
                None => None,
            };
            let outcome = call(env, &object.ok_or_else(|| error!(State, "the callback's class loader is gone"))?);
            let Some(exception) = env.exception_occurred() else { return outcome };
            env.exception_clear();
            SET_ASIDE.set(Some(env.new_global_ref(exception)?));
            Err(error!(State, "{THROWN}").into())
        };
        on_thread_stack(|| self.vm.attach_current_thread_for_scope(guarded)).map_err(|failure| match failure {
            Failure::Engine(error) => error,
            Failure::Jni(cause) => error!(Internal, "a call into Java failed: {cause}"),
        })
    }
}

impl Drop for JavaObject {
    fn drop(&mut self) {
        let object = self.object.take();
        on_thread_stack(move || drop(object));
    }
}

impl FromJava for JavaObject {
    type Raw<'local> = JObject<'local>;

    fn from_java(env: &mut Env, raw: JObject) -> Result<Self, Failure> {
        require(&raw, "a callback")?;
        Ok(Self { vm: env.get_java_vm()?, object: Some(Reference::Strong(env.new_global_ref(raw)?)) })
    }
}

/// An argument that becomes [`JavaObject::kept_by_java`].
pub struct KeptByJava(pub JavaObject);

impl FromJava for KeptByJava {
    type Raw<'local> = JObject<'local>;

    fn from_java(env: &mut Env, raw: JObject) -> Result<Self, Failure> {
        JavaObject::kept_by_java(env, &raw).map(Self)
    }
}
