//! `Engine`: start-up, the thread's context, messages, and the making of objects.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe::definition::merge_state;
use ferrocaffe_engine::context::{self, Mode};
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Blob, Error, Net, Result, Solver, ensure, error, memory, settings};
use ferrocaffe_proto::limits::MAX_TEXT_BYTES;
use ferrocaffe_proto::schema::{NetParameter, NetState, Phase};
use ferrocaffe_proto::{SchemaMessage, encoding, files, headroom, text, upgrade};

use crate::boundary::silence_panics;
use crate::convert::{DirectBuffer, Stateless};
use crate::engine_class::EngineClass;
use crate::handles::HANDLES;
use crate::options::{NativeOptions, device_code, device_from};
use crate::reclaimer::Reclaimer;

/// Java tells a message that is wrong from a file that cannot be read.
pub(super) fn malformed(error: ferrocaffe_proto::Error) -> Error {
    match error {
        ferrocaffe_proto::Error::Format(cause) => error!(Definition, "{cause}"),
        other => other.into(),
    }
}

pub(super) fn encode(message: &impl SchemaMessage) -> Result<Vec<u8>> {
    Ok(ferrocaffe_proto::serialize(message)?)
}

pub(super) fn decode<M: SchemaMessage>(wire: &[u8]) -> Result<M> {
    ferrocaffe_proto::decode(wire, M::NAME).map_err(malformed)
}

natives! {
    "Engine":

    fn version(_this: Stateless) -> String {
        Ok(env!("CARGO_PKG_VERSION").to_owned())
    }

    fn adoptLibrary(class: EngineClass) -> bool {
        Ok(class.is_installed())
    }

    fn startReclaimer(_this: Stateless, reclaimer: Reclaimer) {
        reclaimer.start()
    }

    fn initialize(_this: Stateless, level: usize) {
        silence_panics();
        if level > 0 {
            crate::logging::install(level);
        }
        ferrocaffe::init();
        Ok(())
    }

    fn settingNames(_this: Stateless) -> Vec<String> {
        Ok(settings::names().into_iter().map(String::from).collect())
    }

    fn configure(_this: Stateless, name: String, value: String) {
        settings::set(&name, &value)
    }

    fn setGpuMode(_this: Stateless, gpu: bool) {
        context::set_mode(if gpu { Mode::Gpu } else { Mode::Cpu })
    }

    fn setDevice(_this: Stateless, index: usize) {
        context::set_device(index)
    }

    fn device(_this: Stateless) -> i32 {
        Ok(device_code(context::device()))
    }

    fn setRandomSeed(_this: Stateless, seed: i64) {
        context::set_random_seed(seed.cast_unsigned());
        Ok(())
    }

    fn describe(_this: Stateless, device: i32) -> String {
        Ok(context::backend(device_from(device)?)?.description())
    }

    fn addressOf(_this: Stateless, buffer: DirectBuffer) -> i64 {
        Ok(buffer.address())
    }

    fn nameOf(_this: Stateless, bytes: Vec<u8>) -> String {
        Ok(encoding::string(&bytes))
    }

    fn bytesOf(_this: Stateless, name: String) -> Vec<u8> {
        Ok(encoding::bytes(&name).into_owned())
    }

    fn parseText(_this: Stateless, name: String, contents: Vec<u8>) -> Vec<u8> {
        text::to_binary(&name, &contents, "text").map_err(malformed)
    }

    fn formatText(_this: Stateless, name: String, wire: Vec<u8>) -> Vec<u8> {
        Ok(text::from_binary(&name, &wire).map_err(malformed)?.into_bytes())
    }

    fn readText(_this: Stateless, name: String, path: String) -> Vec<u8> {
        text::to_binary(&name, &files::read_at_most(Path::new(&path), MAX_TEXT_BYTES)?, &path).map_err(malformed)
    }

    fn readBinary(_this: Stateless, name: String, path: String) -> Vec<u8> {
        let wire = files::read_bytes(Path::new(&path))?;
        ferrocaffe_proto::validate(&name, &wire, &path).map_err(malformed)?;
        Ok(wire)
    }

    fn readSolver(_this: Stateless, path: String) -> Vec<u8> {
        encode(&files::read_solver(Path::new(&path)).map_err(malformed)?)
    }

    fn writeFile(_this: Stateless, path: String, contents: Vec<u8>) {
        Ok(files::write_atomically(Path::new(&path), &contents)?)
    }

    fn upgradeNet(_this: Stateless, wire: Vec<u8>) -> Vec<u8> {
        let mut net = decode(&wire)?;
        let _room = headroom::claim_for_net(&net, 1)?;
        upgrade::net(&mut net).map_err(malformed)?;
        encode(&net)
    }

    fn upgradeSolver(_this: Stateless, wire: Vec<u8>) -> Vec<u8> {
        let mut solver = decode(&wire)?;
        upgrade::solver(&mut solver).map_err(malformed)?;
        encode(&solver)
    }

    fn withState(_this: Stateless, wire: Vec<u8>, phase: i32, level: i32, stages: Vec<String>) -> Vec<u8> {
        ensure!(Phase::try_from(phase).is_ok(), InvalidArgument, "the phase must be TRAIN (0) or TEST (1), not {phase}");
        let mut net: NetParameter = decode(&wire)?;
        merge_state(&mut net.state, NetState { phase: Some(phase), level: Some(level), stage: stages });
        encode(&net)
    }

    fn newBlob(_this: Stateless, shape: Vec<usize>) -> Arc<Blob> {
        Blob::new(&shape).map(Arc::new)
    }

    fn newEmptyBlob(_this: Stateless) -> Arc<Blob> {
        Ok(Arc::default())
    }

    fn newNet(_this: Stateless, wire: Vec<u8>, options: NativeOptions, rank: usize, ranks: usize) -> Arc<Net> {
        Shard::of_rank(rank, ranks)?.net(&decode(&wire)?, options.open()?).map(Arc::new)
    }

    fn newSolver(_this: Stateless, wire: Vec<u8>, options: NativeOptions, rank: usize, ranks: usize) -> Arc<Solver> {
        Solver::sharded(&decode(&wire)?, options.open()?, Shard::of_rank(rank, ranks)?).map(Arc::new)
    }

    fn release(_this: Stateless, id: i64) {
        let object = HANDLES.write().remove(id);
        drop(object);
        Ok(())
    }

    fn liveBytes(_this: Stateless) -> i64 {
        Ok((memory::allocated_host_bytes() + memory::live_device_bytes()) as i64)
    }
}
