//! For the build scripts of the command and of the libraries: the glibc in `FERROCAFFE_SYSROOT`, if that is set.
//!
//! Only the last link of a release changes, so every compiled crate is shared with ordinary builds.

/// Cargo's `instruction` says which of the package's targets are meant.
pub fn link_against_it(instruction: &str) {
    if is("PROFILE", "release") {
        link_in_any_profile(instruction);
    }
}

fn is(variable: &str, value: &str) -> bool {
    std::env::var(variable).is_ok_and(|given| given == value)
}

pub fn link_in_any_profile(instruction: &str) {
    if !is("TARGET", "x86_64-unknown-linux-gnu") {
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
        println!("cargo::{instruction}={argument}");
    }
}
