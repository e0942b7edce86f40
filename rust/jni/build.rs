//! Keeps the library loaded, and links its release against the glibc in `FERROCAFFE_SYSROOT`, if set.
//!
//! Only the last link changes, so every compiled crate is shared with ordinary builds.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The JVM unloads a library with its class loader, but our pool's threads go on running its code.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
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
