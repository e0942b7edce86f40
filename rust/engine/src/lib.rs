//! Blobs, nets and solvers with Caffe's meaning, compiled to plans that a backend executes.
//!
//! `docs/architecture.md` explains how the parts fit together.

mod backend;
mod blob;
pub mod context;
mod error;
pub mod ir;
pub mod memory;
pub mod plan;
pub mod random;
pub mod reference;
pub mod settings;
pub mod shape;

pub use backend::{Address, Backend, Bindings, Device, Precision, Program, Session};
pub use blob::Blob;
pub use error::{Error, ErrorKind, Result};
pub use memory::{Access, HostView, Storage};
pub use shape::Shape;
