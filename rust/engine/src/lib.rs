//! Blobs, nets and solvers with Caffe's meaning, compiled to plans that a backend executes.
//!
//! `docs/architecture.md` explains how the parts fit together.

mod backend;
mod blob;
pub mod boxes;
pub mod context;
mod digits;
mod error;
mod exclusive;
pub mod filler;
pub mod fork;
pub mod images;
pub mod ir;
pub mod layers;
pub mod memory;
mod net;
mod param;
mod passes;
pub mod plan;
mod platform;
pub mod provider;
pub mod random;
pub mod reference;
mod runtime;
pub mod settings;
pub mod shape;
pub mod solver;
mod update_rule;

pub use backend::{Backend, Bindings, Device, Precision, Program, Properties, Session};
pub use blob::Blob;
pub use digits::six_digits;
pub use error::{Error, ErrorKind, Result};
pub use ferrocaffe_proto::schema::Phase;
pub use memory::{Access, Address, BufferHandle, BufferOffset, HostView, Storage};
pub use net::{
    HookPoint, LayerHook, Net, NetBlob, NetLayer, NetOptions, layers_in_state, layers_needed_for, output_names,
};
pub use param::Param;
pub use shape::Shape;
pub use solver::Solver;
