//! Prepares the library for unloading, and links its release against the glibc in `FERROCAFFE_SYSROOT`, if set.
//!
//! Only the last link changes, so every compiled crate is shared with ordinary builds.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // `src/unloading.rs` says why. The last one gets no wrapper, so `std` finds it absent.
        for function in ["pthread_create", "pthread_key_create", "pthread_key_delete", "__cxa_thread_atexit_impl"] {
            println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap={function}");
        }
    }
    if std::env::var("PROFILE").is_ok_and(|profile| profile != "release") {
        return;
    }
    println!("cargo::rerun-if-env-changed=FERROCAFFE_SYSROOT");
    let Some(root) = std::env::var("FERROCAFFE_SYSROOT").ok().filter(|root| !root.is_empty()) else { return };
    let arguments = [
        format!("--sysroot={root}"),
        // Debian's compiler would find its own start files and libraries first.
        format!("-B{root}/usr/lib64"),
        format!("-L{root}/usr/lib64"),
        // A function that this glibc lacks fails the link. What the build machine's libgcc_s needs does not matter.
        "-Wl,-z,defs,--allow-shlib-undefined".to_owned(),
    ];
    for argument in arguments {
        println!("cargo::rustc-link-arg={argument}");
    }
}
