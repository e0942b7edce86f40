//! The way to the class `Engine`, which a worker thread's class loader could not find by name.

use jni::objects::{JClass, JObject, JStaticMethodID};
use jni::refs::Weak;
use jni::signature::ReturnType;
use jni::{Env, jni_sig, jni_str};
use once_cell::sync::OnceCell;

use crate::boundary::Failure;
use crate::convert::FromJava;

static INSTALLED: OnceCell<Members> = OnceCell::new();

struct Members {
    /// A strong reference would keep the class loader alive.
    class: Weak<JClass<'static>>,
    virtual_thread_state: JStaticMethodID,
}

/// The class of the `this` of a method of `Engine`.
pub struct EngineClass {
    is_installed: bool,
}

impl FromJava for EngineClass {
    type Raw<'local> = JObject<'local>;

    fn from_java(env: &mut Env, engine: JObject) -> Result<Self, Failure> {
        let class = env.get_object_class(engine)?;
        let installed = INSTALLED.get_or_try_init(|| {
            let virtual_thread_state =
                env.get_static_method_id(&class, jni_str!("virtualThreadState"), jni_sig!("()[J"))?;
            jni::errors::Result::Ok(Members { class: env.new_weak_ref(&class)?, virtual_thread_state })
        })?;
        Ok(Self { is_installed: env.is_same_object(&installed.class, &class)? })
    }
}

impl EngineClass {
    /// Whether it is the first class that asked, and so the one that the library calls.
    pub fn is_installed(&self) -> bool {
        self.is_installed
    }
}

/// `None` before the class has started the library, and after it was unloaded.
pub fn get<'local>(env: &mut Env<'local>) -> jni::errors::Result<Option<JClass<'local>>> {
    INSTALLED.get().map_or(Ok(None), |installed| installed.class.upgrade_local(env))
}

/// Calls `Engine.virtualThreadState`.
pub fn virtual_thread_state<'local>(env: &mut Env<'local>) -> jni::errors::Result<JObject<'local>> {
    let (Some(installed), Some(class)) = (INSTALLED.get(), get(env)?) else { return Ok(JObject::null()) };
    // SAFETY: the method is of this class, takes nothing and returns an array.
    unsafe { env.call_static_method_unchecked(&class, installed.virtual_thread_state, ReturnType::Array, &[]) }?.l()
}
