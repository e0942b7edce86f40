//! The tests of the whole engine, in one executable. Select them by name, as in `conformance::layers` or `gpu`.

mod after_steps;
mod aliases;
mod bf16_rounding;
mod conformance;
mod data_parallel;
mod detectors;
mod device_images;
mod extremes;
mod faults;
mod feeding;
mod forks;
mod fp16;
mod full_size;
mod fused_formulas;
mod fusion;
mod fuzz;
mod gradients;
mod inputs;
mod layers;
mod limits;
mod meter;
mod mixed_precision;
mod models;
mod parts;
mod passes;
mod photos;
mod plan_cache;
mod plans;
mod pretrained;
mod random;
mod samples;
mod serving;
mod sharing;
mod zoo;

use std::process::ExitCode;

use ferrocaffe_tests::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    if let Some(status) = data_parallel::as_peer() {
        return status;
    }
    after_steps::register(&mut suite);
    aliases::register(&mut suite);
    bf16_rounding::register(&mut suite);
    conformance::register(&mut suite);
    detectors::register(&mut suite);
    device_images::register(&mut suite);
    extremes::register(&mut suite);
    faults::register(&mut suite);
    feeding::register(&mut suite);
    forks::register(&mut suite);
    fp16::register(&mut suite);
    full_size::register(&mut suite);
    fused_formulas::register(&mut suite);
    fusion::register(&mut suite);
    fuzz::register(&mut suite);
    gradients::register(&mut suite);
    inputs::register(&mut suite);
    layers::register(&mut suite);
    limits::register(&mut suite);
    mixed_precision::register(&mut suite);
    models::register(&mut suite);
    parts::register(&mut suite);
    passes::register(&mut suite);
    photos::register(&mut suite);
    plan_cache::register(&mut suite);
    plans::register(&mut suite);
    pretrained::register(&mut suite);
    random::register(&mut suite);
    serving::register(&mut suite);
    sharing::register(&mut suite);
    zoo::register(&mut suite);
    data_parallel::register(&mut suite);
    suite.run()
}
