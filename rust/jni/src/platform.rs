//! Keeps the library loaded for good, where there is no `unloading`.
//!
//! The JVM would unmap it with its class loader, under its running threads and the destructors of Java's.

use std::ffi::c_void;

use jni::sys::{JNI_VERSION_1_6, JavaVM, jint};

#[unsafe(no_mangle)]
extern "system" fn JNI_OnLoad(_: *mut JavaVM, _: *mut c_void) -> jint {
    pin_library_at(pin_library_at as *const c_void);
    JNI_VERSION_1_6
}

#[cfg(unix)]
fn pin_library_at(address: *const c_void) {
    let mut library = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills in the record if it succeeds, and `dlopen` then only counts a reference.
    unsafe {
        if libc::dladdr(address, library.as_mut_ptr()) != 0 {
            libc::dlopen(library.assume_init().dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        }
    }
}

#[cfg(windows)]
fn pin_library_at(address: *const c_void) {
    use windows_sys::Win32::System::LibraryLoader::{
        GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
    };
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: the address is only looked up, and the last pointer is to a temporary.
    unsafe { GetModuleHandleExW(flags, address.cast(), &mut std::ptr::null_mut()) };
}
