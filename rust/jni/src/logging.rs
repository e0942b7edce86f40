//! Passes `log` records to `Engine.log`, which hands them to `java.util.logging`.

use std::cell::Cell;

use jni::objects::JValue;
use jni::{JavaVM, jni_sig, jni_str};
use log::{LevelFilter, Log, Metadata, Record};

use crate::engine_class;
use crate::stack::on_thread_stack;

struct JavaLog;

/// `level` counts as `LevelFilter` does. Later calls change only the level.
pub fn install(level: usize) {
    // It fails only if this logger is there already.
    let _ = log::set_logger(&JavaLog);
    log::set_max_level(LevelFilter::iter().nth(level).unwrap_or(LevelFilter::Trace));
}

impl JavaLog {
    /// A worker is attached for this call only: one left attached would hold up the JVM's exit.
    fn send(&self, level: i32, source: &str, message: &str) -> jni::errors::Result<()> {
        JavaVM::singleton()?.attach_current_thread_for_scope(|env| {
            let Some(class) = engine_class::get(env)? else { return Ok(()) };
            let (source, message) = (env.new_string(source)?, env.new_string(message)?);
            let arguments = [JValue::Int(level), JValue::Object(&source), JValue::Object(&message)];
            let signature = jni_sig!("(ILjava/lang/String;Ljava/lang/String;)V");
            let sent = env.call_static_method(&class, jni_str!("log"), signature, &arguments).map(drop);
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
