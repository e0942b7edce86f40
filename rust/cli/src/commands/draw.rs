use ferrocaffe_engine::{Device, Result, ensure};
use ferrocaffe_inspect::drawing;
use ferrocaffe_proto::{files, headroom};

use super::blueprint::{Blueprint, SHAPE};
use super::options::{self, LEVEL, MODEL, PHASE, STAGE};
use super::{Command, Work};
use crate::flags::{Arguments, Flag, output_path};

const COLUMNS: Flag =
    Flag::new("columns", "N", "", "Fold the net into this many columns. Without it, as suits a screen.");

pub const COMMAND: Command = Command {
    name: "draw",
    synopsis: "-model FILE [FLAGS] SVG_FILE",
    summary: "Draw a net as SVG.",
    details: "Activations and normalisations share the box of the layer before them. In a browser, a box shows its\n\
              layers' settings under the pointer. A net that cannot be built is drawn without shapes.",
    flags: &[MODEL, PHASE, SHAPE, COLUMNS, LEVEL, STAGE],
    examples: &[
        ("A deployed net", "-model deploy.prototxt net.svg"),
        (
            "The training net, in one column",
            "-model train_val.prototxt -phase TRAIN -shape 32x3x224x224 -columns 1 net.svg",
        ),
    ],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [path] = arguments.exactly()?;
    let path = output_path(path, "svg")?;
    let blueprint = Blueprint::from_flags(arguments, options::phase(arguments, &PHASE)?)?;
    let columns = arguments.is_on(&COLUMNS).then(|| arguments.number(&COLUMNS)).transpose()?;
    ensure!(columns != Some(0), InvalidArgument, "-columns must be at least 1");
    Ok(Box::new(move |_| {
        let definition = blueprint.read()?;
        let net = blueprint.build(&definition, options::usable(Device::Cpu)?);
        let net = net.inspect_err(|cause| log::warn!("The drawing has no shapes: {cause}")).ok();
        let _room = headroom::claim_for_net(&definition, 2)?;
        files::write_atomically(path, drawing::render(&definition, net.as_ref(), columns).as_bytes())?;
        log::info!("Wrote {}", path.display());
        Ok(())
    }))
}
