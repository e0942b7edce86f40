//! Passes `log` records to `Engine.log`, which hands them to `java.util.logging`.

use std::cell::Cell;

use jni::objects::{JClass, JObject, JValue};
use jni::refs::Global;
use jni::{Env, JavaVM, jni_sig, jni_str};
use log::{LevelFilter, Log, Metadata, Record};
use once_cell::sync::OnceCell;

use crate::boundary::Failure;
use crate::convert::FromJava;
use crate::stack::on_thread_stack;

/// The way to `Engine`, which a worker thread's class loader could not find by name.
///
/// Its global reference also keeps the library from being unloaded under the engine's worker threads.
pub struct JavaLog {
    vm: JavaVM,
    class: Global<JClass<'static>>,
}

impl FromJava for JavaLog {
    type Raw<'local> = JObject<'local>;

    fn from_java(env: &mut Env, engine: JObject) -> Result<Self, Failure> {
        let class = env.get_object_class(engine)?;
        Ok(Self { vm: env.get_java_vm()?, class: env.new_global_ref(class)? })
    }
}

impl JavaLog {
    /// `level` counts as `LevelFilter` does. Later calls change only the level.
    pub fn install(self, level: usize) {
        static INSTALLED: OnceCell<JavaLog> = OnceCell::new();
        // It fails only if this logger is there already.
        let _ = log::set_logger(INSTALLED.get_or_init(|| self));
        log::set_max_level(LevelFilter::iter().nth(level).unwrap_or(LevelFilter::Trace));
    }

    /// A worker is attached for this call only: one left attached would hold up the JVM's exit.
    fn send(&self, level: i32, source: &str, message: &str) -> jni::errors::Result<()> {
        self.vm.attach_current_thread_for_scope(|env| {
            let (source, message) = (env.new_string(source)?, env.new_string(message)?);
            let arguments = [JValue::Int(level), JValue::Object(&source), JValue::Object(&message)];
            let signature = jni_sig!("(ILjava/lang/String;Ljava/lang/String;)V");
            let sent = env.call_static_method(&self.class, jni_str!("log"), signature, &arguments).map(drop);
            // A handler that throws must not fail the job.
            env.exception_clear();
            sent
        })
    }
}

impl Log for JavaLog {
    /// The jni crate's own records arise in the middle of JNI calls, where no other call may be made.
    fn enabled(&self, metadata: &Metadata) -> bool {
        !metadata.target().starts_with("jni")
    }

    fn log(&self, record: &Record) {
        thread_local! {
            static SENDING: Cell<bool> = const { Cell::new(false) };
        }
        // A handler that calls the engine must not start an endless chain of records.
        if !self.enabled(record.metadata()) || SENDING.replace(true) {
            return;
        }
        let (level, source, message) = (record.level() as i32, record.target(), record.args().to_string());
        // There is nowhere to report that a record was lost.
        let _ = on_thread_stack(|| self.send(level, source, &message));
        SENDING.set(false);
    }

    fn flush(&self) {}
}
