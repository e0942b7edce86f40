//! Every operation against the reference, with random shapes and epilogues, on each instruction set.

mod chains;
mod elementwise;
mod harness;
mod products;
mod runtime;
mod windows;

use std::process::ExitCode;

use ferrocaffe_cpu::InstructionSet;
use harness::Bench;
use libtest_mimic::{Arguments, Trial};

macro_rules! named {
    ($($module:ident::$test:ident),* $(,)?) => {
        [$((stringify!($test), $module::$test as fn(&mut Bench))),*]
    };
}

fn main() -> ExitCode {
    let tests = named![
        products::matrix_products,
        products::large_matrix_products,
        products::convolutions,
        products::depthwise_convolutions,
        products::sliding_depthwise_convolutions,
        products::pointwise_convolutions_after_a_relu,
        products::large_convolutions,
        products::filters_of_a_large_net,
        products::large_filters_with_factors,
        products::dense_small_windows,
        products::rounding_of_small_windows,
        products::more_axes_and_unfolding,
        chains::random_chains,
        chains::large_images_form_chains,
        windows::gathering_and_scattering,
        windows::ranking,
        windows::pooling,
        windows::pooling_gradients_with_any_argmax,
        windows::normalisation,
        windows::softmax,
        windows::copies,
        windows::concatenation,
        elementwise::formulas,
        elementwise::updates_in_place,
        elementwise::reductions,
        elementwise::long_sums_are_accurate,
        elementwise::functions_are_accurate,
        elementwise::random_numbers,
        runtime::a_bad_label_is_an_error,
        runtime::a_stable_filter_is_packed_again_when_it_changes,
        runtime::a_warm_run_allocates_nothing,
    ];
    let mut trials = Vec::new();
    for set in InstructionSet::ALL {
        for (name, test) in tests {
            let trial = Trial::test(format!("{set:?}::{name}").to_lowercase(), move || {
                test(&mut Bench::new(set));
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!set.is_available()));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
