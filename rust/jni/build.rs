//! Prepares the library for unloading, and for old systems.

#[path = "../cli/old_glibc.rs"]
mod old_glibc;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // `src/unloading.rs` says why. The last one gets no wrapper, so `std` finds it absent.
        for function in ["pthread_create", "pthread_key_create", "pthread_key_delete", "__cxa_thread_atexit_impl"] {
            println!("cargo::rustc-cdylib-link-arg=-Wl,-wrap,{function}");
        }
    }
    old_glibc::link_against_it("rustc-link-arg");
}
