//! The library that the JVM loads. It has no logic of its own.
//!
//! Each module in `classes` implements the native methods of one class of `org.ferrocaffe.internal`, as plain Rust
//! functions inside `natives!`. That macro sends every call through the one `boundary`.

#[macro_use]
mod boundary;
mod callback;
mod classes;
mod convert;
mod engine_class;
mod floats;
mod handles;
mod logging;
mod options;
#[cfg(not(target_os = "linux"))]
mod platform;
mod reclaimer;
mod stack;
#[cfg(all(target_os = "linux", not(test)))]
mod unloading;
mod virtual_threads;
