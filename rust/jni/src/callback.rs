//! Calls from the engine into a Java object.
//!
//! An exception cannot stay pending while the engine unwinds, since log records call Java too. So it is set aside,
//! an error travels in its place, and the boundary throws the exception itself.

use std::cell::Cell;

use ferrocaffe_engine::{Error, Result, error};
use jni::objects::{JObject, JThrowable};
use jni::refs::Global;
use jni::{Env, JavaVM};

use crate::boundary::Failure;
use crate::convert::FromJava;
use crate::stack::on_thread_stack;

/// The end of the message of an error that stands for an exception.
const THROWN: &str = "the Java code threw an exception";

thread_local! {
    static SET_ASIDE: Cell<Option<Global<JThrowable<'static>>>> = const { Cell::new(None) };
}

/// Throws the exception that this error stands for, if any.
pub fn rethrow(env: &mut Env, error: &Error) {
    if error.to_string().ends_with(THROWN)
        && let Some(exception) = SET_ASIDE.take()
    {
        // This reports even success as an error.
        let _ = env.throw(&exception);
    }
}

/// A Java object that the engine may keep, call and drop, on any stack.
pub struct JavaObject {
    vm: JavaVM,
    object: Global<JObject<'static>>,
}

impl JavaObject {
    pub fn new(env: &mut Env, object: &JObject) -> Result<Self, Failure> {
        if object.is_null() {
            return Err(error!(InvalidArgument, "null was given for a callback").into());
        }
        Ok(Self { vm: env.get_java_vm()?, object: env.new_global_ref(object)? })
    }

    pub fn call<T>(&self, call: impl FnOnce(&mut Env, &JObject) -> Result<T, Failure> + Send) -> Result<T> {
        let guarded = |env: &mut Env| {
            let outcome = call(env, &self.object);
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
        let object = std::mem::replace(&mut self.object, Global::null());
        on_thread_stack(move || drop(object));
    }
}

impl FromJava for JavaObject {
    type Raw<'local> = JObject<'local>;

    fn from_java(env: &mut Env, raw: JObject) -> Result<Self, Failure> {
        Self::new(env, &raw)
    }
}
