//! The native methods, one module for each Java class.

mod blob;
mod blob_ops;
mod cluster_ops;
mod commands;
mod data_ops;
mod definition_ops;
mod device_ops;
mod doctor;
mod engine;
mod evaluations;
mod image_model;
mod java_layer;
mod layer_ops;
mod model;
mod net;
mod net_ops;
mod observer;
mod photo;
mod photo_ops;
mod predictor;
mod preprocessor;
mod server;
mod services;
mod solver;
mod solver_ops;
mod view;
