//! The thread that frees what Java has collected, and in the end everything else.
//!
//! It waits inside `ReferenceQueue.remove`, with no class of ours on its stack, so it keeps no class loader alive.
//! `JNI_OnUnload` would not do for the end: Java 8 calls it while finalizers may still use the library.

use std::ffi::CStr;
use std::sync::mpsc;
use std::time::Duration;
use std::{mem, ptr, thread};

use ferrocaffe_engine::{Result, context, error};
use jni::objects::{JObject, JObjectArray};
use jni::refs::Global;
use jni::{Env, JavaVM, jni_sig, jni_str, sys};

use crate::boundary::Failure;
use crate::convert::FromJava;
use crate::handles::{HANDLES, Table};
use crate::stack;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(10);

/// What `Reclaimer.queueAndEnd` returns.
pub struct Reclaimer {
    vm: JavaVM,
    queue: Global<JObject<'static>>,
    /// It arrives in the queue when the class loader is gone.
    end: Global<JObject<'static>>,
}

impl FromJava for Reclaimer {
    type Raw<'local> = JObjectArray<'local>;

    fn from_java<'local>(env: &mut Env<'local>, raw: JObjectArray<'local>) -> Result<Self, Failure> {
        let (queue, end) = (raw.get_element(env, 0)?, raw.get_element(env, 1)?);
        Ok(Self { vm: env.get_java_vm()?, queue: env.new_global_ref(queue)?, end: env.new_global_ref(end)? })
    }
}

impl Reclaimer {
    pub fn start(self) -> Result<()> {
        let (report, attached) = mpsc::channel();
        let builder = thread::Builder::new().name("ferrocaffe-reclaimer".into());
        let serve = move || {
            if let Some(_attachment) = Daemon::attach(&self.vm, c"ferrocaffe-reclaimer") {
                let _ = report.send(());
                self.serve();
            }
        };
        // If the thread cannot start, its references are dropped here.
        let started = stack::on_thread_stack(|| builder.spawn(serve));
        started.map_err(|cause| error!(OutOfMemory, "cannot start the reclaimer's thread: {cause}"))?;
        attached.recv().map_err(|_| error!(OutOfMemory, "the JVM cannot take on the reclaimer's thread"))
    }

    fn serve(self) {
        loop {
            let has_ended = self.vm.attach_current_thread_for_scope(|env| {
                let outcome = self.run_next(env);
                env.exception_clear();
                outcome
            });
            match has_ended {
                Ok(true) => return free_everything(),
                Ok(false) => {}
                Err(_) => thread::sleep(PAUSE_AFTER_FAILURE),
            }
        }
    }

    /// Waits for a claim and runs it. Returns whether the end came instead.
    fn run_next(&self, env: &mut Env) -> jni::errors::Result<bool> {
        let next =
            env.call_method(&self.queue, jni_str!("remove"), jni_sig!("()Ljava/lang/ref/Reference;"), &[])?.l()?;
        if env.is_same_object(&next, &self.end)? {
            return Ok(true);
        }
        env.call_method(&next, jni_str!("run"), jni_sig!("()V"), &[]).map(|_| false)
    }
}

fn free_everything() {
    let freed = stack::on_engine_stack(|| {
        let objects = mem::replace(&mut *HANDLES.write(), Table::new());
        drop(objects);
        context::release_backends();
        Ok(())
    });
    if freed.is_ok() {
        stack::free_spare_stacks();
        #[cfg(all(target_os = "linux", not(test)))]
        crate::unloading::after_last_thread();
    }
}

/// This thread's attachment to the JVM. The jni crate makes only such as hold up the JVM's exit.
pub struct Daemon(*mut sys::JavaVM);

impl Daemon {
    pub fn attach(vm: &JavaVM, name: &CStr) -> Option<Self> {
        let (vm, name) = (vm.get_raw(), name.as_ptr().cast_mut());
        let mut arguments = sys::JavaVMAttachArgs { version: sys::JNI_VERSION_1_6, name, group: ptr::null_mut() };
        let mut env = ptr::null_mut();
        // SAFETY: the pointers are the JVM's own, and to live values of the right types.
        let status =
            unsafe { ((**vm).v1_4.AttachCurrentThreadAsDaemon)(vm, &raw mut env, (&raw mut arguments).cast()) };
        (status == sys::JNI_OK).then(|| Self(vm))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // SAFETY: this thread is attached, and runs no Java code.
        unsafe { ((**self.0).v1_1.DetachCurrentThread)(self.0) };
    }
}
