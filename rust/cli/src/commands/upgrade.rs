//! The three commands that rewrite old files in today's schema. Every other command reads old files as they are.

use std::path::Path;

use ferrocaffe_engine::{Error, Result};
use ferrocaffe_proto::schema::NetParameter;
use ferrocaffe_proto::{self as proto, SchemaMessage, files, upgrade, weights};

use super::{Command, Work};
use crate::flags::Arguments;

pub const NET_TEXT: Command = Command {
    name: "upgrade_net_proto_text",
    synopsis: "OLD_PROTOTXT NEW_PROTOTXT",
    summary: "Rewrite an old net definition.",
    details: "V0 and V1 `layers` become `layer`, and top-level inputs become an Input layer. Comments are not kept.",
    flags: &[],
    examples: &[("Upgrade a definition", "old.prototxt new.prototxt")],
    prepare: |arguments| prepare(arguments, files::read_text, upgrade::net, files::write_text),
};

pub const NET_BINARY: Command = Command {
    name: "upgrade_net_proto_binary",
    synopsis: "OLD_CAFFEMODEL NEW_CAFFEMODEL",
    summary: "Rewrite an old weights file.",
    details: "V0 and V1 `layers` become `layer`. The weights do not change.",
    flags: &[],
    examples: &[("Upgrade weights", "old.caffemodel new.caffemodel")],
    prepare: |arguments| prepare(arguments, read_model, upgrade::net, files::write_binary),
};

pub const SOLVER_TEXT: Command = Command {
    name: "upgrade_solver_proto_text",
    synopsis: "OLD_PROTOTXT NEW_PROTOTXT",
    summary: "Rewrite an old solver definition.",
    details: "`solver_type: ADAM` becomes `type: \"Adam\"`. Comments are not kept.",
    flags: &[],
    examples: &[("Upgrade a solver", "old_solver.prototxt new_solver.prototxt")],
    prepare: |arguments| prepare(arguments, files::read_text, upgrade::solver, files::write_text),
};

fn prepare<M: SchemaMessage + 'static>(
    arguments: &Arguments,
    read: fn(&Path) -> proto::Result<M>,
    upgrade: fn(&mut M) -> proto::Result<bool>,
    write: fn(&M, &Path) -> proto::Result<()>,
) -> Result<Work<'_>> {
    let [old, new] = arguments.exactly()?;
    Ok(Box::new(move |_| {
        let mut message = read(Path::new(old))?;
        if !upgrade(&mut message).map_err(|cause| Error::from(cause).within(old))? {
            log::info!("File already in latest proto format: {old}");
        }
        write(&message, Path::new(new))?;
        log::info!("Wrote upgraded {} to {new}", M::NAME);
        Ok(())
    }))
}

/// Reads a weights file whole. Values in a fork's raw fields, which the schema lacks, move to Caffe's own.
fn read_model(path: &Path) -> proto::Result<NetParameter> {
    let (bytes, source) = (files::read_bytes(path)?, path.to_string_lossy());
    let stored = weights::decode(&bytes, &source)?;
    let mut net: NetParameter = proto::decode(&bytes, &source)?;
    let old_layers =
        net.layers.iter_mut().map(|layer| layer.layer.as_mut().map_or(&mut layer.blobs, |v0| &mut v0.blobs));
    let blobs = old_layers.chain(net.layer.iter_mut().map(|layer| &mut layer.blobs)).flatten();
    for (blob, stored) in blobs.zip(stored.into_iter().flat_map(|layer| layer.blobs).flatten()) {
        if blob.data.is_empty() && blob.double_data.is_empty() {
            (blob.data, blob.diff) = (stored.data, stored.diff);
        }
    }
    Ok(net)
}
