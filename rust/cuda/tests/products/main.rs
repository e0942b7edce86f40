//! Every variant of our own kernels for products, pooling, statistics and sampling agrees with plain loops, on seeded
//! random shapes. That those shapes reach the kernels, in plans that are right, is checked without a GPU too.

mod cases;
mod harness;

use cases::Case;
use ferrocaffe_cuda::kernels::Card;
use ferrocaffe_cuda::{AlgoFamily, gpu_count};
use ferrocaffe_engine::Precision;
use harness::{Subject, Test};
use libtest_mimic::{Arguments, Trial};

fn main() {
    use AlgoFamily::*;
    use Precision::*;
    use Subject::*;

    let is_skipped = gpu_count().is_err() && std::env::var("FERROCAFFE_REQUIRE_GPU").as_deref() != Ok("1");
    let mut trials = Vec::new();
    let mut add = |name: &str, outputs, subject, precisions: &[Precision], seeds| {
        for &precision in precisions {
            let test = Test { outputs, subject, precision, seeds };
            let on_gpu = Trial::ignorable_test(format!("{name}::gpu_{precision}"), move || test.run_on_gpu());
            trials.push(on_gpu.with_ignored_flag(is_skipped));
            let without_gpu = move || test.check_coverage(&Card::H100).and_then(|()| test.check_plans());
            trials.push(Trial::test(format!("{name}::planned_{precision}"), without_gpu));
        }
    };
    add("implicit_gemm::convolution", Case::convolution, Family(ImplicitGemm), &[Tf32, Bf16, Fp16], 24);
    add("implicit_gemm::product", Case::product, Family(ImplicitGemm), &[Tf32], 8);
    add("pipelined", Case::pipelined, Family(Pipelined), &[Tf32, Bf16, Fp16], 24);
    add("fused_depthwise", Case::fused_depthwise, Entry("fused_depthwise"), &[Fp32, Bf16], 16);
    add("pointwise_depthwise", Case::pointwise_depthwise, Family(PointwiseDepthwise), &[Tf32, Bf16, Fp16], 24);
    add("fused_pooling", Case::fused_pooling, Entry("of_pool_gradient"), &[Fp32, Bf16], 12);
    for family in [Cudnn, CudnnFused, Direct, ImplicitGemm, Pipelined] {
        add(&format!("views::{family:?}"), Case::views, Family(family), &[Tf32, Bf16], 4);
    }
    add("small_gemm", Case::product, Family(SmallGemm), &[Fp32], 12);
    add("depthwise", Case::depthwise, Family(Depthwise), &[Fp32, Bf16, Fp16], 16);
    add("first_layer_conv", Case::first_layer, Entry("first_layer_conv"), &[Tf32], 24);
    add("joined_averages", Case::joined_averages, Entry("pool_by_lanes"), &[Fp32], 16);
    add("large_maxima", Case::large_maxima, Entry("pool_by_lanes"), &[Fp32, Bf16], 16);
    add("long_rows", Case::long_rows, Entry("copy"), &[Fp32], 8);
    add("lines", Case::lines, Entry("softmax"), &[Fp32], 12);
    add("places", Case::places, Entry("place_sums"), &[Fp32], 24);
    add("resampling", Case::resampling, Entry("resample"), &[Fp32], 16);
    add("pooling", Case::pooling, Entry("_patches"), &[Fp32], 24);
    add("lrn_pooling", Case::lrn_pooling, Entry("lrn_pool"), &[Fp32, Bf16], 24);
    add("columns", Case::columns, Entry("_columns"), &[Fp32, Bf16, Fp16], 6);
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
