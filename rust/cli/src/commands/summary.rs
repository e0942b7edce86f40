use ferrocaffe_engine::{Device, Result, context, ensure};
use ferrocaffe_inspect::dry_run::DryRun;
use ferrocaffe_inspect::summary;
use ferrocaffe_proto::headroom;

use super::blueprint::{Blueprint, SHAPE};
use super::options::{self, LEVEL, MODEL, PHASE, STAGE};
use super::{Command, Work};
use crate::console;
use crate::flags::{Arguments, Flag};

const PLAN: Flag = Flag::switch("plan", "Also show the steps that the layers become, and which layers are fused.");
const GPU: Flag = Flag { help: "Show the plan for this GPU. Without it, the CPU's.", ..options::GPU };

pub const COMMAND: Command = Command {
    name: "summary",
    synopsis: "-model FILE [FLAGS]",
    summary: "List a net's shapes, parameters, arithmetic and memory.",
    details: "Arithmetic is that of one forward pass of the whole batch. Nothing is computed, and no weights are needed.",
    flags: &[MODEL, PLAN, PHASE, SHAPE, GPU, LEVEL, STAGE],
    examples: &[
        ("A deployed net", "-model deploy.prototxt"),
        (
            "What training fuses, without opening the database",
            "-model train_val.prototxt -phase TRAIN -shape 32x3x224x224 -plan",
        ),
    ],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [] = arguments.exactly()?;
    let blueprint = Blueprint::from_flags(arguments, options::phase(arguments, &PHASE)?)?;
    let gpu = arguments.is_on(&GPU).then(|| arguments.number(&GPU)).transpose()?;
    ensure!(gpu.is_none() || arguments.is_on(&PLAN), InvalidArgument, "-gpu chooses a plan, so it needs -plan");
    Ok(Box::new(move |_| {
        let definition = summary::with_distinct_names(blueprint.read()?);
        let build = |options| blueprint.build(&definition, options);
        let device = gpu.map_or(Device::Cpu, Device::Gpu);
        let backend = arguments.is_on(&PLAN).then(|| context::backend_or_fallback(device)).transpose()?;
        let planned = backend.map(|backend| DryRun::on(backend, build)).transpose()?;
        let unfused = DryRun::unfused(build)?;
        let _room = headroom::claim_for_net(&definition, 1)?;
        console::print_output(&summary::render(&definition, &unfused, planned.as_ref()));
        Ok(())
    }))
}
