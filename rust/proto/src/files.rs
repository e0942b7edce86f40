//! Reads files within the limits, and writes them atomically.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use crate::draft::Draft;
use crate::limits::{MAX_BINARY_BYTES, MAX_TEXT_BYTES};
use crate::platform::{self, is_stream};
use crate::schema::{NetParameter, SolverParameter};
use crate::{Error, Result, SchemaMessage, binary, headroom, sniff, text, upgrade};

/// Reads a whole file of at most [`MAX_BINARY_BYTES`].
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_BINARY_BYTES)
}

/// Reads a whole file of at most `limit` bytes.
pub fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let file = platform::open_file(path).map_err(Error::io(path))?;
    let file = file.ok_or_else(|| Error::format(path.display(), "is a device, not a file"))?;
    let metadata = file.metadata().map_err(Error::io(path))?;
    let too_large = |size: &str| Error::format(path.display(), format!("{size} is beyond the limit of {limit} bytes"));
    if metadata.len() > limit {
        let mut head = Vec::new();
        file.take(sniff::HEAD_BYTES as u64).read_to_end(&mut head).map_err(Error::io(path))?;
        let kind = sniff::identify(&head).filter(|&kind| kind != sniff::TEXT);
        let kind = kind.map(|kind| format!("this is {kind}; ")).unwrap_or_default();
        return Err(too_large(&format!("{kind}its size of {} bytes", metadata.len())));
    }
    let mut bytes = headroom::try_with_capacity(metadata.len() as usize)?;
    // A pipe tells its size only by ending.
    file.take(limit.saturating_add(1)).read_to_end(&mut bytes).map_err(Error::io(path))?;
    if bytes.len() as u64 > limit { Err(too_large("its size")) } else { Ok(bytes) }
}

/// Reads a prototxt, without upgrading it.
pub fn read_text<M: SchemaMessage>(path: &Path) -> Result<M> {
    text::parse(&read_at_most(path, MAX_TEXT_BYTES)?, &path.to_string_lossy())
}

/// Reads a binary message, without upgrading it.
pub fn read_binary<M: SchemaMessage>(path: &Path) -> Result<M> {
    crate::decode(&read_bytes(path)?, &path.to_string_lossy())
}

/// Reads a net's prototxt and upgrades it.
pub fn read_net(path: &Path) -> Result<NetParameter> {
    upgraded(read_text(path)?, path)
}

/// [`read_net`] for a caller that replaces the data layers, whose unknown settings are passed over.
pub fn read_net_with_any_sources(path: &Path) -> Result<NetParameter> {
    upgraded(text::parse_with_any_sources(&read_at_most(path, MAX_TEXT_BYTES)?, &path.to_string_lossy())?, path)
}

fn upgraded(mut net: NetParameter, path: &Path) -> Result<NetParameter> {
    let _room = (!net.layers.is_empty()).then(|| headroom::claim_for_net(&net, 1)).transpose()?;
    upgrade::net(&mut net).map_err(|cause| Error::format(path.display(), cause))?;
    Ok(net)
}

/// Reads a solver's prototxt and upgrades it. As in Caffe, a `snapshot_prefix` that is missing or names a directory is
/// completed with the name of the solver's file.
pub fn read_solver(path: &Path) -> Result<SolverParameter> {
    let mut solver: SolverParameter = read_text(path)?;
    upgrade::solver(&mut solver).map_err(|cause| Error::format(path.display(), cause))?;
    let completed = match solver.snapshot_prefix.as_deref().map(Path::new) {
        None => path.with_extension(""),
        Some(directory) if directory.is_dir() => directory.join(path.file_stem().unwrap_or_default()),
        Some(_) => return Ok(solver),
    };
    solver.snapshot_prefix = Some(completed.to_string_lossy().into_owned());
    Ok(solver)
}

pub fn write_text<M: SchemaMessage>(message: &M, path: &Path) -> Result<()> {
    write_atomically(path, text::from_binary(M::NAME, &binary::encode(message)?)?.as_bytes())
}

pub fn write_binary<M: SchemaMessage>(message: &M, path: &Path) -> Result<()> {
    let size = message.encoded_len();
    if size as u64 > MAX_BINARY_BYTES {
        let cause = format!("{size} bytes is beyond protobuf's limit of {MAX_BINARY_BYTES} bytes; use HDF5");
        return Err(Error::format(path.display(), cause));
    }
    write_atomically(path, &binary::serialize(message)?)
}

/// Replaces `path` with `bytes`. Whenever the process or the machine stops, `path` holds all of the old or all of the
/// new content.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    write_atomically_with(path, |out| out.write_all(bytes))
}

/// [`write_atomically`] for content that `write` produces piece by piece.
pub fn write_atomically_with(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let replace = || {
        // Pipes and devices are written to, never replaced.
        if is_stream(path) {
            return write(&mut File::options().write(true).open(path)?);
        }
        let draft = Draft::beside(path)?;
        let mut out = BufWriter::new(&draft.file);
        write(&mut out)?;
        out.into_inner()?;
        draft.publish()
    };
    replace().map_err(Error::io(path))
}

/// Checks that [`write_atomically`] could create or replace `path`, and changes nothing.
pub fn check_writable(path: &Path) -> Result<()> {
    if is_stream(path) { Ok(()) } else { Draft::beside(path).map(drop).map_err(Error::io(path)) }
}
