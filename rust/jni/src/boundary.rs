//! The one door from Java: every error and panic leaves through it as an exception.

use std::any::Any;
use std::cell::Cell;

use ferrocaffe_engine::{Error, ErrorKind, error};
use jni::errors::ErrorPolicy;
use jni::strings::{JNIStr, JNIString};
use jni::{Env, EnvUnowned, jni_str};

/// Exports the instance methods of a class of `org.ferrocaffe.internal`. The first parameter is Java's `this`.
///
/// Arguments are converted first. The body then runs on the engine's stack, with no access to the JVM, and returns
/// a `Result` of the declared type.
macro_rules! natives {
    ($class:literal: $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[allow(non_snake_case, unused_parens, clippy::too_many_arguments)]
        #[unsafe(export_name = concat!("Java_org_ferrocaffe_internal_", $class, "_", stringify!($name)))]
        extern "system" fn $name<'local>(
            env: jni::EnvUnowned<'local>,
            $($argument: <$type as $crate::convert::FromJava>::Raw<'local>),*
        ) -> <($($result)?) as $crate::convert::IntoJava>::Raw<'local> {
            fn body($($argument: $type),*) -> ferrocaffe_engine::Result<($($result)?)> $body
            $crate::boundary::enter(env, |env| {
                $(let $argument = <$type as $crate::convert::FromJava>::from_java(env, $argument)?;)*
                let work = move || $crate::stack::on_engine_stack(move || body($($argument),*));
                let result = $crate::virtual_threads::with_own_state(env, work)??;
                $crate::convert::IntoJava::into_java(result, env)
            })
        }
    )*};
}

pub enum Failure {
    Engine(Error),
    Jni(jni::errors::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<jni::errors::Error> for Failure {
    fn from(error: jni::errors::Error) -> Self {
        Self::Jni(error)
    }
}

pub fn enter<'local, T: Default>(
    mut env: EnvUnowned<'local>,
    call: impl FnOnce(&mut Env<'local>) -> Result<T, Failure>,
) -> T {
    let _scope = crate::callback::Scope::enter();
    env.with_env(call).resolve::<Throw>()
}

thread_local! {
    static PANIC_PLACE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Keeps panics off stderr; the exception tells instead. The hook belongs to this library's own copy of `std`.
pub fn silence_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let _ = PANIC_PLACE.try_with(|place| place.set(panic.location().map(ToString::to_string)));
    }));
}

fn describe_panic(payload: &(dyn Any + Send)) -> Error {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    let message = owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let place = PANIC_PLACE.take().map(|place| format!(" at {place}")).unwrap_or_default();
    error!(Internal, "a fault in Ferrocaffe{place}: {message}")
}

pub fn exception_class(kind: ErrorKind) -> &'static JNIStr {
    match kind {
        ErrorKind::InvalidArgument => jni_str!("java/lang/IllegalArgumentException"),
        ErrorKind::State => jni_str!("java/lang/IllegalStateException"),
        ErrorKind::Overloaded => jni_str!("java/util/concurrent/RejectedExecutionException"),
        ErrorKind::Definition => jni_str!("org/ferrocaffe/DefinitionException"),
        ErrorKind::Shape => jni_str!("org/ferrocaffe/ShapeException"),
        ErrorKind::File => jni_str!("org/ferrocaffe/FileException"),
        ErrorKind::Device => jni_str!("org/ferrocaffe/DeviceException"),
        ErrorKind::OutOfMemory => jni_str!("org/ferrocaffe/OutOfMemoryException"),
        ErrorKind::Internal => jni_str!("org/ferrocaffe/InternalException"),
    }
}

/// An exception that is already pending, such as the JVM's `OutOfMemoryError`, is the better account.
fn throw(env: &mut Env, error: &Error) {
    crate::callback::rethrow(env, error);
    if !env.exception_check() {
        // This reports even success as an error. Either way an exception is pending.
        let _ = env.throw_new(exception_class(error.kind()), JNIString::from(error.to_string()));
    }
}

struct Throw;

impl<T: Default> ErrorPolicy<T, Failure> for Throw {
    type Captures<'local: 'call, 'call> = ();

    fn on_error<'local: 'call, 'call>(env: &mut Env<'local>, _: &mut (), failure: Failure) -> jni::errors::Result<T> {
        match failure {
            Failure::Engine(error) => throw(env, &error),
            Failure::Jni(cause) => throw(env, &error!(Internal, "a JNI call failed: {cause}")),
        }
        Ok(T::default())
    }

    fn on_panic<'local: 'call, 'call>(
        env: &mut Env<'local>,
        _: &mut (),
        payload: Box<dyn Any + Send>,
    ) -> jni::errors::Result<T> {
        throw(env, &describe_panic(payload.as_ref()));
        Ok(T::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error_with_its_message() {
        let payloads: [Box<dyn Any + Send>; 2] = [Box::new("index 3"), Box::new(format!("index {}", 3))];
        for payload in payloads {
            assert_eq!(describe_panic(payload.as_ref()), error!(Internal, "a fault in Ferrocaffe: index 3"));
        }
    }
}
