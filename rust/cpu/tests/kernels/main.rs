//! Every operation against the reference, with random shapes and epilogues, on each instruction set.

mod chains;
mod elementwise;
mod harness;
mod mixed;
mod products;
mod runtime;
mod windows;

use std::process::ExitCode;

use ferrocaffe_cpu::{Extension, InstructionSet};
use ferrocaffe_engine::Precision;
use harness::Bench;
use libtest_mimic::{Arguments, Trial};

type Test = fn(&mut Bench);

macro_rules! named {
    ($($module:ident::$test:ident),* $(,)?) => {
        [$((stringify!($test), $module::$test as Test)),*]
    };
}

fn main() -> ExitCode {
    let tests = named![
        products::matrix_products,
        products::large_matrix_products,
        products::convolutions,
        products::depthwise_convolutions,
        products::sliding_depthwise_convolutions,
        products::small_groups,
        products::pointwise_convolutions_after_a_relu,
        products::large_filters_after_a_relu,
        products::few_tiles,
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
    let in_int8 = named![
        mixed::convolutions,
        mixed::deconvolutions,
        mixed::large_convolutions,
        mixed::dense_small_windows,
        mixed::small_groups,
        mixed::depthwise_convolutions,
        mixed::matrix_products,
        mixed::saturation,
        mixed::rounding_of_operands,
        mixed::steps_between_products,
        mixed::images_stay_narrow,
    ];
    let in_bf16 = [&in_int8[..], &named![mixed::gradients, mixed::many_tiles]].concat();
    let mut trials = Vec::new();
    let mut add = |prefix: String, set, extension: Extension, precision, tests: &[(&str, Test)]| {
        for &(name, test) in tests {
            let trial = Trial::test(format!("{prefix}::{name}").to_lowercase(), move || {
                test(&mut Bench::new(set, extension, precision));
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!extension.is_available(set)));
        }
    };
    for set in InstructionSet::ALL {
        add(format!("{set:?}"), set, Extension::None, Precision::Fp32, &tests);
        for extension in Extension::ALL.into_iter().filter(|extension| extension.extends(set)) {
            let name = if extension == Extension::None { format!("{set:?}") } else { format!("{set:?}_{extension:?}") };
            add(format!("{name}::int8"), set, extension, Precision::Int8, &in_int8);
            // No other processor grants bf16. Portable code lets any test all but the microkernels.
            if extension.has_bf16() || set == InstructionSet::Portable {
                add(format!("{name}::bf16"), set, extension, Precision::Bf16, &in_bf16);
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
