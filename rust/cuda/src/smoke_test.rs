//! The first use of a card: a kernel of ours must compile, load and run, and each library must start.

use std::sync::Arc;

use ferrocaffe_engine::{Precision, Result, ensure};
use parking_lot::Mutex;

use crate::compiler::on_compiler_threads;
use crate::driver::Grid;
use crate::gpu::Gpu;
use crate::libraries::{Part, cudnn_family};
use crate::resources::Resources;

const ANSWER: f32 = 42.0;

const SOURCE: &str = r#"
struct Params { float* answer; float given; };
extern "C" __global__ void smoke_test(const __grid_constant__ Params p) { *p.answer = p.given; }
"#;

/// Returns the resources that it used, whose handles then serve the first net.
pub(crate) fn run(gpu: &Arc<Gpu>) -> Result<Resources> {
    let resources = Mutex::new(Resources::new(gpu.clone(), Precision::Fp32)?);
    // cuDNN's first handle can start the driver's own compiler, which overruns a small stack.
    on_compiler_threads(1, || {
        let module = gpu.module(SOURCE)?;
        let kernel = module.function("smoke_test")?;
        let resources = &mut *resources.lock();
        let mut params =
            [&resources.mailbox.loss_buffer().raw().to_ne_bytes()[..], &ANSWER.to_ne_bytes(), &[0; 4]].concat();
        let stream = resources.main_stream();
        // SAFETY: those are the kernel's parameters, and it ends before the mailbox does.
        unsafe { stream.launch(kernel, Grid::ONE_THREAD, &mut params) }.and_then(|()| stream.synchronise())?;
        let answer = resources.mailbox.take().loss;
        ensure!(answer == ANSWER, Device, "a trial kernel gave {answer} instead of {ANSWER}");
        resources.cudnn(0)?;
        resources.cublas()?;
        cudnn_family::check_unmixed(&Part::Cudnn.inspect()?.path)
    })?;
    Ok(resources.into_inner())
}
