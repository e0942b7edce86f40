//! What the test executables share: their surroundings, a harness that reports skips, and tensors to compare.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FERROCAFFE_TEST_DATA` | The `data` folder, on a host with no checkout |
//! | `FERROCAFFE_SHARED` | The folder with `models` and `pretrained` |
//! | `FERROCAFFE_REAL_CAFFE` | The installation prefix of BVLC Caffe |
//! | `FERROCAFFE_ONNX_PYTHON` | A Python that has `onnx` and `onnxruntime` |
//! | `FERROCAFFE_OPEN_NSFW` | The folder with the definition and the weights of Yahoo's open_nsfw |
//! | `CI` | With `true`, a missing shared folder, Caffe or ONNX Runtime fails its tests instead of skipping them |
//! | `FERROCAFFE_REQUIRE_GPU` | With `1`, a missing GPU fails its tests instead of skipping them |
//! | `FERROCAFFE_REQUIRE_OPENCL` | The same for the tests of OpenCL itself |
//! | `FERROCAFFE_GPU_ALONE` | With `1`, the tests called `gpu_alone` run. They fill the card, so select only them |

pub mod environment;
mod harness;
pub mod logs;
pub mod nets;
mod plan_buffers;
mod retargeted;
mod simulated;
mod simulated_images;
mod tensors;

pub use harness::{Executor, Need, Outcome, Suite};
pub use plan_buffers::{PlanBuffers, Values};
pub use retargeted::Retargeted;
pub use tensors::{Tensor, TensorFile, relative_error, values_named};
