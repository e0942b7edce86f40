use ferrocaffe_engine::{Device, Result, context, settings};

use super::options::{self, Gpus};
use super::{Command, Work};
use crate::flags::{Arguments, Flag};

const GPU: Flag =
    Flag { value: Some("IDS"), help: "The GPUs to describe: 0, a list such as 0,1, or all.", ..options::GPU };

pub const COMMAND: Command = Command {
    name: "device_query",
    synopsis: "[-gpu IDS]",
    summary: "Describe the GPUs, or say why none is usable.",
    details: "With -gpu it fails unless each of them is usable. Without, it describes the CPU and whatever GPUs there are.",
    flags: &[GPU],
    examples: &[("What is there?", ""), ("Check the first GPU", "-gpu 0")],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [] = arguments.exactly()?;
    let gpus = Gpus::from_flag(arguments)?;
    Ok(Box::new(move |_| {
        if let Some(named) = arguments.optional(&GPU) {
            log::info!("Querying GPUs {named}");
            return gpus.ordinals().into_iter().try_for_each(describe_gpu);
        }
        log::info!("{}", context::backend(Device::Cpu)?.description());
        if let Err(cause) = context::gpu_count().and_then(|count| (0..count).try_for_each(describe_gpu)) {
            log::warn!("{cause}");
        }
        Ok(())
    }))
}

fn describe_gpu(ordinal: usize) -> Result<()> {
    let backend = context::backend(Device::Gpu(ordinal))?;
    let precision = ("Precision", backend.precision(settings::precision()?).to_string());
    for (label, value) in
        [("Device id", ordinal.to_string())].into_iter().chain(backend.properties()?.listing).chain([precision])
    {
        log::info!("{:31}{value}", format!("{label}:"));
    }
    Ok(())
}
