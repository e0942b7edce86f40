//! The flags that several commands share, and the device and net that they choose.

use std::path::Path;

use ferrocaffe::definition::merge_state;
use ferrocaffe::{Model, WeightsFile};
use ferrocaffe_engine::{Device, Net, NetOptions, Phase, Result, context, ensure, error};
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::{NetParameter, NetState};

use crate::flags::{Arguments, Flag, comma_separated, whole_number};

pub const GPU: Flag = Flag::new("gpu", "ID", "", "Run on this GPU, counting from 0. Without it, the CPU.");
pub const MODEL: Flag = Flag::new("model", "FILE", "", "The net's definition (.prototxt).");
pub const WEIGHTS: Flag = Flag::new("weights", "FILES", "", "Trained weights (.caffemodel); commas separate several.");
pub const ITERATIONS: Flag = Flag::new("iterations", "N", "50", "The number of batches to run.");
pub const PHASE: Flag = Flag::new("phase", "PHASE", "TEST", "TRAIN or TEST.");
pub const LEVEL: Flag = Flag::new("level", "N", "", "The level that `include` and `exclude` rules see.");
pub const STAGE: Flag = Flag::new("stage", "NAMES", "", "The stages that those rules see, separated by commas.");

/// The GPUs that `-gpu` names.
pub enum Gpus {
    All,
    Listed(Vec<usize>),
}

impl Gpus {
    pub fn from_flag(arguments: &Arguments) -> Result<Gpus> {
        match arguments.optional(&GPU).unwrap_or_default() {
            "all" => Ok(Gpus::All),
            list => {
                comma_separated(list).iter().map(|id| whole_number(id, "-gpu")).collect::<Result<_>>().map(Gpus::Listed)
            }
        }
    }

    /// Where none is usable, `all` means the first, so that choosing it tells why, or falls back if that is allowed.
    pub fn ordinals(self) -> Vec<usize> {
        match self {
            Gpus::All => (0..context::gpu_count().unwrap_or(1)).collect(),
            Gpus::Listed(ordinals) => ordinals,
        }
    }

    /// The first GPU, or the CPU if none is named.
    pub fn first(self) -> Result<NetOptions> {
        let device = self.ordinals().first().map_or(Device::Cpu, |&ordinal| Device::Gpu(ordinal));
        match device {
            Device::Cpu => log::info!("Use CPU."),
            Device::Gpu(ordinal) => log::info!("Use GPU with device ID {ordinal}"),
        }
        usable(device)
    }
}

/// The options of a net on `device`. The device is started now, so that its faults are not blamed on a definition.
pub fn usable(device: Device) -> Result<NetOptions> {
    Ok(NetOptions { backend: Some(context::backend_or_fallback(device)?), ..NetOptions::default() })
}

pub fn phase(arguments: &Arguments, flag: &Flag) -> Result<Phase> {
    let name = arguments.optional(flag).unwrap_or(flag.default);
    Phase::from_str_name(name).ok_or_else(|| error!(InvalidArgument, "-phase takes TRAIN or TEST, not \"{name}\""))
}

/// The state that `-level` and `-stage` give.
pub fn state_from_flags(arguments: &Arguments, phase: Option<Phase>) -> Result<NetState> {
    let level = arguments.is_on(&LEVEL).then(|| arguments.number(&LEVEL)).transpose()?;
    Ok(NetState { phase: phase.map(Into::into), level, stage: arguments.list(&STAGE) })
}

pub fn iterations(arguments: &Arguments) -> Result<u32> {
    let count = arguments.number(&ITERATIONS)?;
    ensure!(count > 0, InvalidArgument, "-iterations must be at least 1");
    Ok(count)
}

/// `model` names the definition in messages.
pub fn open_model(model: &str, definition: &NetParameter, weights: &[String], options: NetOptions) -> Result<Model> {
    let files = weights.iter().map(|path| WeightsFile::read(Path::new(path)));
    Model::new(definition, Some(model), files, options)
}

pub fn open_net(model: &str, state: NetState, weights: &[String], options: NetOptions) -> Result<Net> {
    let mut definition = files::read_net(Path::new(model))?;
    merge_state(&mut definition.state, state);
    let net = Net::new(&definition, options).map_err(|error| error.within(model))?;
    ensure!(!net.layers().is_empty(), Definition, "{model}: the net has no layers in this phase, level and stages");
    for path in weights {
        net.load_weights(Path::new(path))?;
    }
    Ok(net)
}
