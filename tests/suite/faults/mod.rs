//! Bad input gets an error that names its cause, and nothing is lost.

mod definitions;
mod training;
mod weights;

use ferrocaffe_tests::Suite;
use ferrocaffe_tests::nets::{input, layer};

pub fn register(suite: &mut Suite) {
    definitions::register(suite);
    training::register(suite);
    weights::register(suite);
}

fn dense(name: &str, bottom: &str, outputs: usize) -> String {
    let settings = format!("inner_product_param {{ num_output: {outputs} weight_filler {{ type: 'xavier' }} }}");
    layer(name, "InnerProduct", bottom, name, &settings)
}

/// Two dense layers from `x` to three `scores`, and an input `label`.
fn classifier() -> String {
    [input("x", &[2, 5]), input("label", &[2]), dense("hidden", "x", 4), dense("scores", "hidden", 3)].concat()
}
