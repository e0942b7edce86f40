//! Definitions that make no sense.

use ferrocaffe_tests::nets::{self, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite};

use super::dense;

pub fn register(suite: &mut Suite) {
    suite.add("faults::bad_settings_name_the_layer_and_the_values", bad_settings);
    suite.add("faults::bad_graphs_name_their_layers", bad_graphs);
    suite.add("faults::bad_solvers_name_the_setting", bad_solvers);
    suite.add_on(&Executor::DEVICES, "faults::a_net_survives_a_bad_reshape", bad_reshape);
}

fn on_image(layers: &str, facts: &[&str]) -> Outcome {
    refused(nets::net(&(input("x", &[2, 6, 5, 5]) + layers), Executor::Cpu), facts)
}

fn bad_settings() -> Outcome {
    for (kind, settings, fact) in [
        ("Convolution", "convolution_param { num_output: 2 kernel_size: 1 stride: 0 }", "stride is 0x0"),
        ("Convolution", "convolution_param { num_output: 2 kernel_size: 7 }", "spans 7, more than the 5"),
        (
            "Convolution",
            "convolution_param { num_output: 4 kernel_size: 1 group: 4 }",
            "group 4 must divide both the 6",
        ),
        ("Deconvolution", "convolution_param { num_output: 2 kernel_size: 1 pad: 3 }", "padding 3"),
        ("Pooling", "pooling_param { kernel_size: 2 stride: 0 }", "stride is 0x0"),
        ("Pooling", "pooling_param { kernel_size: 9 }", "kernel 9x9 does not fit the input 2x6x5x5"),
        ("InnerProduct", "inner_product_param { num_output: 1 weight_filler { type: 'xaiver' } }", "'xaiver'"),
        ("InnerProduct", "inner_product_param { num_output: 1 weight_filler { type: 'bilinear' } }", "1x150"),
        ("Dropout", "phase: TRAIN dropout_param { dropout_ratio: 1 }", "dropout_ratio is 1"),
        ("LRN", "lrn_param { local_size: 4 }", "local_size is 4"),
        ("Log", "log_param { base: 1 }", "base 1"),
        ("Reshape", "reshape_param { shape { dim: 7 dim: -1 } }", "parts of 7"),
        ("Scale", "scale_param { num_axes: 4 }", "no 4 axes"),
        ("Softmax", "softmax_param { axis: 4 }", "axis 4"),
        ("SPP", "spp_param { pyramid_height: 4000000000 }", "5x5 is too small for 4x4 bins"),
        ("ArgMax", "argmax_param { top_k: 7 axis: 1 }", "top 7 of 6"),
        ("Eltwise", "", "number of bottoms is 1"),
    ] {
        on_image(&layer("culprit", kind, "x", "y", settings), &["'culprit'", kind, fact])?;
    }
    Ok(())
}

fn bad_graphs() -> Outcome {
    let unknown = layer("first", "Convolutoin", "x", "y", "") + &layer("second", "SoftMax", "y", "z", "");
    on_image(&unknown, &["'first'", "'Convolutoin'", "'Convolution'", "'second'", "'SoftMax'", "'Softmax'"])?;
    let forks = layer("a", "DeformablePSROIPooling", "x", "y", "") + &layer("b", "SELU", "y", "z", "") + &unknown;
    on_image(&forks, &["type 'DeformablePSROIPooling'; ", "type 'SELU'; "])?;
    let python = layer("rpn", "Python", "x", "y", "python_param { module: 'rpn.proposal' layer: 'Proposal' }");
    on_image(&python, &["'rpn'", "'rpn.proposal'", "'Proposal'"])?;
    on_image(&layer("reader", "ReLU", "absent", "y", ""), &["'reader'", "'absent'"])?;
    let twins = dense("twin", "x", 2) + &dense("twin", "x", 2).replace("top: 'twin'", "top: 'other'");
    on_image(&twins, &["'twin'", "another layer with weights"])?;
    on_image("layers { name: 'old' type: RELU bottom: 'x' top: 'y' }", &["layer", "layers"])?;
    on_image(&(dense("a", "x", 2) + &layer("sum", "Eltwise", "x a", "y", "")), &["'sum'", "2x6x5x5", "2x2"])
}

fn bad_solvers() -> Outcome {
    for (settings, fact) in [
        ("type: 'Adamm'", "'Adamm'"),
        ("iter_size: 0", "iter_size is 0"),
        ("type: 'AdaGrad' momentum: 0.9", "momentum"),
        ("weight_decay: 1 regularization_type: 'L3'", "'L3'"),
        ("test_iter: 1", "test_interval"),
    ] {
        refused(nets::solver(settings, &super::classifier(), Executor::Cpu), &[fact])?;
    }
    Ok(())
}

fn bad_reshape(executor: Executor) -> Outcome {
    let net = nets::net(&super::classifier(), executor)?;
    let scores_of_ones = || {
        nets::blob(&net, "x")?.data().fill(1.0)?;
        net.forward()?;
        nets::data(&net, "scores")
    };
    let expected = scores_of_ones()?;
    nets::blob(&net, "x")?.reshape(&[2, 6])?;
    refused(net.forward(), &["'hidden'", "6 inputs", "take 5"])?;
    nets::blob(&net, "x")?.reshape(&[2, 5])?;
    assert_eq!(scores_of_ones()?, expected);
    Ok(())
}
