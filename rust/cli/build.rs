//! Prepares the command for old systems.

mod old_glibc;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    old_glibc::link_against_it("rustc-link-arg-bins");
}
