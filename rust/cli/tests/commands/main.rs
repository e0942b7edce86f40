//! The `ferrocaffe` binary as a user runs it, alone and beside real Caffe.

// Some helpers serve only tests that need Linux.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

#[cfg(target_os = "linux")]
mod cache_states;
mod databases;
mod doctor;
mod evaluate;
mod export;
mod finetune;
mod fixtures;
mod formats;
#[cfg(target_os = "linux")]
mod gpu_host;
mod images;
mod inspection;
mod interrupts;
#[cfg(target_os = "linux")]
mod memory_limits;
mod models;
mod onnx_runtime;
#[cfg(target_os = "linux")]
mod opencl;
mod paths;
mod photos;
mod predictions;
mod project;
mod quantize;
mod quotas;
mod ranks;
mod real_caffe;
mod released;
mod report;
mod ssd;
#[cfg(target_os = "linux")]
mod stand_ins;
mod tools;
mod usage;

use std::process::ExitCode;

use ferrocaffe_tests::{Need, Suite};

/// Tests that fail by panicking, with their names.
type Tests = &'static [(&'static str, fn())];

#[macro_export]
macro_rules! tests {
    ($($(#[$system:meta])* $name:ident),* $(,)?) => { &[$($(#[$system])* (stringify!($name), $name)),*] };
}

fn main() -> ExitCode {
    let groups: &[(&str, &[Need], Tests)] = &[
        ("usage", &[], usage::TESTS),
        ("models", &[], models::TESTS),
        ("models", &[Need::Gpu], models::GPU_TESTS),
        ("doctor", &[], doctor::TESTS),
        ("doctor", &[Need::Checkout], doctor::CHECKOUT_TESTS),
        #[cfg(target_os = "linux")]
        ("stand_ins", &[Need::Checkout], stand_ins::TESTS),
        #[cfg(target_os = "linux")]
        ("stand_ins", &[Need::Checkout, Need::NoGpu], stand_ins::TESTS_WITHOUT_CUDA),
        #[cfg(target_os = "linux")]
        ("gpu_host", &[Need::Cuda], gpu_host::TESTS),
        #[cfg(target_os = "linux")]
        ("gpu_alone", &[Need::GpuAlone], gpu_host::TESTS_ALONE),
        #[cfg(target_os = "linux")]
        ("opencl", &[Need::Checkout, Need::OpenCl], opencl::TESTS),
        #[cfg(target_os = "linux")]
        ("opencl", &[Need::Checkout, Need::OpenCl, Need::NoCuda], opencl::TESTS_WITHOUT_CUDA),
        ("interrupts", &[], interrupts::TESTS),
        #[cfg(target_os = "linux")]
        ("memory_limits", &[], memory_limits::TESTS),
        ("quotas", &[Need::PrivateMounts], quotas::TESTS),
        ("export", &[], export::TESTS),
        ("export", &[Need::OnnxRuntime], export::RUNTIME_TESTS),
        ("export", &[Need::OnnxRuntime, Need::Shared], export::RUNTIME_TESTS_WITH_MODELS),
        ("photos", &[], photos::TESTS),
        ("photos", &[Need::Shared], photos::TESTS_WITH_MODELS),
        ("photos", &[Need::Shared, Need::Gpu], photos::GPU_TESTS),
        ("evaluate", &[], evaluate::TESTS),
        ("quantize", &[], quantize::TESTS),
        ("quantize", &[Need::Shared], quantize::TESTS_WITH_MODELS),
        ("quantize", &[Need::OnnxRuntime], quantize::RUNTIME_TESTS),
        ("finetune", &[], finetune::TESTS),
        ("finetune", &[Need::Gpu], finetune::GPU_TESTS),
        ("finetune", &[Need::RealCaffe], finetune::TESTS_WITH_CAFFE),
        ("ssd", &[], ssd::TESTS),
        ("ssd", &[Need::Gpu], ssd::GPU_TESTS),
        ("predictions", &[], predictions::TESTS),
        ("images", &[], images::TESTS),
        ("inspection", &[], inspection::TESTS),
        ("inspection", &[Need::Shared], inspection::TESTS_WITH_MODELS),
        ("inspection", &[Need::Gpu], inspection::GPU_TESTS),
        ("report", &[], report::TESTS),
        ("ranks", &[], ranks::TESTS),
        ("ranks", &[Need::Gpu], ranks::GPU_TESTS),
        ("formats", &[], formats::TESTS),
        ("formats", &[Need::RealCaffe], formats::TESTS_WITH_CAFFE),
        ("tools", &[], tools::TESTS),
        ("databases", &[], databases::TESTS),
        ("databases", &[Need::RealCaffe], databases::TESTS_WITH_CAFFE),
        ("paths", &[], paths::TESTS),
        ("released", &[], released::TESTS),
        ("real_caffe", &[Need::RealCaffe], real_caffe::TESTS),
        ("real_caffe", &[Need::RealCaffe, Need::Shared], real_caffe::TESTS_WITH_MODELS),
    ];
    let mut suite = Suite::default();
    for &(group, needs, tests) in groups {
        for &(name, test) in tests {
            suite.add_needing(needs, &format!("{group}::{name}"), move || {
                test();
                Ok(())
            });
        }
    }
    suite.run()
}
