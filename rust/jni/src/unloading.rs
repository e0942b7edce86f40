//! Unmaps the library once its class loader is gone and no thread can run its code.
//!
//! The JVM would unmap it under running threads, so the library holds a reference to itself, which the last thread
//! that it started gives up. Java's threads live on, and must not call thread-local destructors here when they end.
//! glibc can withdraw those of keys, but keeps a library for the sake of the others; so `build.rs` hides the others
//! from `std`, and routes the library's calls for threads and keys through this module.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ferrocaffe_proto::headroom;
use libc::{pthread_attr_t, pthread_key_t, pthread_t};

/// Nothing tells when a thread that is ending has left the few instructions of a destructor.
const GRACE: Duration = Duration::from_millis(250);

static OWN_HANDLE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static THREADS: AtomicUsize = AtomicUsize::new(0);
static IS_ABANDONED: AtomicBool = AtomicBool::new(false);

type Routine = extern "C" fn(*mut c_void) -> *mut c_void;
type Destructor = Option<unsafe extern "C" fn(*mut c_void)>;

unsafe extern "C" {
    fn __real_pthread_create(id: *mut pthread_t, how: *const pthread_attr_t, run: Routine, on: *mut c_void) -> c_int;
    fn __real_pthread_key_create(key: *mut pthread_key_t, destructor: Destructor) -> c_int;
    fn __real_pthread_key_delete(key: pthread_key_t) -> c_int;
}

/// The lock is `std`'s, since `parking_lot`'s may itself need a key.
fn keys() -> MutexGuard<'static, Vec<pthread_key_t>> {
    static KEYS: Mutex<Vec<pthread_key_t>> = Mutex::new(Vec::new());
    KEYS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Called by one of the library's threads, when Java can make no more calls.
pub fn after_last_thread() {
    IS_ABANDONED.store(true, SeqCst);
}

#[unsafe(no_mangle)]
extern "system" fn JNI_OnLoad(_: *mut jni::sys::JavaVM, _: *mut c_void) -> jni::sys::jint {
    let mut own = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills in the record if it succeeds, and `dlopen` then only counts a reference.
    unsafe {
        if libc::dladdr(JNI_OnLoad as *const c_void, own.as_mut_ptr()) != 0 {
            OWN_HANDLE.store(libc::dlopen(own.assume_init().dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD), SeqCst);
        }
    }
    jni::sys::JNI_VERSION_1_6
}

struct Start {
    routine: Routine,
    argument: *mut c_void,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_pthread_create(
    id: *mut pthread_t,
    attributes: *const pthread_attr_t,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    // A thread that finds no memory for its thread-local values ends the process.
    let mut stack_bytes = 0;
    if !attributes.is_null() {
        // SAFETY: the caller vouches for the attributes.
        unsafe { libc::pthread_attr_getstacksize(attributes, &raw mut stack_bytes) };
    }
    let Ok(_room) = headroom::claim_for_thread(stack_bytes) else { return libc::ENOMEM };
    let start = Box::into_raw(Box::new(Start { routine, argument }));
    THREADS.fetch_add(1, SeqCst);
    // SAFETY: the caller's duties are the same, and the box goes to the new thread if there is one.
    unsafe {
        let status = __real_pthread_create(id, attributes, thread_entry, start.cast());
        if status != 0 {
            THREADS.fetch_sub(1, SeqCst);
            drop(Box::from_raw(start));
        }
        status
    }
}

/// Calls `run_counted`, and leaves by a jump to `dlclose` if that asks for it: there would be no code to return to.
// SAFETY: it keeps the C calling convention, in which `Exit` comes back in two registers.
#[unsafe(naked)]
extern "C" fn thread_entry(start: *mut c_void) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rax",
        "call {run}",
        "pop rcx",
        "mov rdi, rdx",
        "test rdi, rdi",
        "jz 2f",
        "jmp qword ptr [rip + {dlclose}@GOTPCREL]",
        "2: ret",
        run = sym run_counted,
        dlclose = sym libc::dlclose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x29, x30, [sp, -16]!",
        "bl {run}",
        "ldp x29, x30, [sp], 16",
        "cbz x1, 2f",
        "mov x0, x1",
        "b {dlclose}",
        "2: ret",
        run = sym run_counted,
        dlclose = sym libc::dlclose,
    );
}

#[repr(C)]
struct Exit {
    result: *mut c_void,
    /// The library to close, or null.
    handle: *mut c_void,
}

extern "C" fn run_counted(start: *mut c_void) -> Exit {
    // SAFETY: it is the box that was made for this thread.
    let Start { routine, argument } = *unsafe { Box::from_raw(start.cast()) };
    let result = routine(argument);
    let is_last = THREADS.fetch_sub(1, SeqCst) == 1 && IS_ABANDONED.load(SeqCst);
    if !is_last {
        return Exit { result, handle: ptr::null_mut() };
    }
    std::thread::sleep(GRACE);
    for key in mem::take(&mut *keys()) {
        // SAFETY: no thread is left to use it.
        unsafe { __real_pthread_key_delete(key) };
    }
    // glibc keeps the pages of freed memory, in whichever arenas this deployment's threads happened to get.
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
    std::thread::sleep(GRACE);
    Exit { result, handle: OWN_HANDLE.load(SeqCst) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_pthread_key_create(key: *mut pthread_key_t, destructor: Destructor) -> c_int {
    // SAFETY: the caller's duties are the same, and after success the key is set.
    unsafe {
        let status = __real_pthread_key_create(key, destructor);
        keys().extend((status == 0).then(|| *key));
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_pthread_key_delete(key: pthread_key_t) -> c_int {
    keys().retain(|&known| known != key);
    // SAFETY: the caller's duties are the same.
    unsafe { __real_pthread_key_delete(key) }
}
