//! Sets how the module is linked.

#[path = "../cli/old_glibc.rs"]
#[expect(dead_code, reason = "a wheel of any profile can be for old systems")]
mod old_glibc;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    old_glibc::link_in_any_profile("rustc-link-arg");
    // The interpreter's functions are found when it loads the module.
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => println!("cargo::rustc-link-arg=-Wl,-z,undefs"),
        Ok("macos") => println!("cargo::rustc-link-arg=-Wl,-undefined,dynamic_lookup"),
        _ => {}
    }
}
