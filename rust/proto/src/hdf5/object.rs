//! Reads an object's header, and a group's links. The structures are those of the HDF5 File Format Specification.

use std::collections::{BTreeMap, HashSet};

use super::container::{Container, Fields, Parsed, without_checksum};
use super::{dense, message};
use crate::encoding;

pub enum Object {
    Group(Links),
    Dataset,
    /// A named datatype.
    Other,
}

pub type Links = BTreeMap<String, Link>;

pub enum Link {
    Hard { address: u64 },
    Soft { path: String },
    External { file: Vec<u8>, path: String },
}

struct Message {
    kind: u64,
    body: Vec<u8>,
}

/// The blocks of one object that have been read. None is reached twice, unless the file is damaged.
#[derive(Default)]
pub struct Visited(HashSet<u64>);

impl Visited {
    pub fn add(&mut self, address: u64) -> Parsed<()> {
        if self.0.insert(address) { Ok(()) } else { Err(format!("the block at address {address} is used twice")) }
    }
}

pub fn read(file: &Container, address: u64) -> Parsed<Object> {
    let (mut links, mut is_group) = (Links::new(), false);
    for Message { kind, body } in messages(file, address)? {
        let mut fields = Fields(&body);
        match u8::try_from(kind) {
            Ok(message::LAYOUT) => return Ok(Object::Dataset),
            Ok(message::LINK) => add_link(file, &body, &mut links).map(drop)?,
            Ok(message::SYMBOL_TABLE) => {
                let (tree, heap) = (fields.number(file.address_size)?, fields.number(file.address_size)?);
                add_symbol_table(file, tree, heap, &mut links)?;
            }
            Ok(message::LINK_INFO) => {
                let tracks_order = fields.skip(1)?.number(1)? & 1;
                let heap = fields.skip(8 * tracks_order)?.number(file.address_size)?;
                if file.is_defined(heap) {
                    dense::add_links(file, fields.number(file.address_size)?, heap, &mut links)?;
                }
            }
            _ => continue,
        }
        is_group = true;
    }
    Ok(if is_group { Object::Group(links) } else { Object::Other })
}

/// The messages of a header of version 1 or 2, and of its continuations.
fn messages(file: &Container, address: u64) -> Parsed<Vec<Message>> {
    let head = file.read(address, 6)?;
    let (is_old, flags) = (head[0] == 1, u64::from(head[5]));
    let first = if is_old {
        let size = Fields(&file.read(address, 12)?).skip(8)?.number(4)?;
        file.read(address + 16, size)?
    } else if head.starts_with(b"OHDR\x02") {
        // Times and limits on attributes may precede the size.
        let (start, width) = (6 + 16 * (flags >> 5 & 1) + 4 * (flags >> 4 & 1), 1 << (flags & 3));
        let size = Fields(&file.read(address + start, width)?).number(width)?;
        let block = file.read(address, size.saturating_add(start + width + 4))?;
        without_checksum(&block)?[(start + width) as usize..].to_vec()
    } else {
        return Err(format!("there is no object at address {address}"));
    };
    // After a message's type and size come its flags, and then padding or its place in the order of creation.
    let (kind_size, rest) = if is_old { (2, 4) } else { (1, 1 + 2 * (flags >> 2 & 1)) };
    let (mut messages, mut pending, mut visited) = (Vec::new(), vec![first], Visited::default());
    while let Some(block) = pending.pop() {
        let mut fields = Fields(&block);
        while fields.0.len() as u64 >= kind_size + 2 + rest {
            let (kind, size) = (fields.number(kind_size)?, fields.number(2)?);
            let mut body = Fields(fields.skip(rest)?.take(size)?);
            if kind != message::CONTINUATION.into() {
                messages.push(Message { kind, body: body.0.to_vec() });
                continue;
            }
            let next = body.number(file.address_size)?;
            visited.add(next)?;
            let block = file.read(next, body.number(file.length_size)?)?;
            pending.push(if is_old { block } else { Fields(without_checksum(&block)?).skip(4)?.0.to_vec() });
        }
    }
    Ok(messages)
}

/// Adds the link that a link message describes, and returns its name.
pub fn add_link<'a>(file: &Container, body: &'a [u8], links: &mut Links) -> Parsed<&'a [u8]> {
    let mut fields = Fields(body);
    let flags = fields.skip(1)?.number(1)?;
    let kind = fields.number(flags >> 3 & 1)?;
    // The order of creation and the character set.
    let length = fields.skip(8 * (flags >> 2 & 1) + (flags >> 4 & 1))?.number(1 << (flags & 3))?;
    let name = fields.take(length)?;
    let link = if kind == 0 {
        Link::Hard { address: fields.number(file.address_size)? }
    } else {
        let length = fields.number(2)?;
        let mut value = Fields(fields.take(length)?);
        match kind {
            1 => Link::Soft { path: encoding::string(value.0) },
            64 => Link::External {
                file: value.skip(1)?.terminated()?.to_vec(),
                path: encoding::string(value.terminated()?),
            },
            _ => return Err(format!("a link of the user-defined type {kind}")),
        }
    };
    links.insert(encoding::string(name), link);
    Ok(name)
}

/// A group as Caffe and h5py write it by default: a B-tree of entries, whose names lie in a local heap.
fn add_symbol_table(file: &Container, tree: u64, heap: u64, links: &mut Links) -> Parsed<()> {
    const SOFT_LINK: u64 = 2;
    let (address_size, length_size) = (file.address_size, file.length_size);
    let head = file.read_signed("HEAP", heap, 4 + 2 * length_size + address_size)?;
    let mut fields = Fields(&head);
    let size = fields.skip(4)?.number(length_size)?;
    let names = file.read(fields.skip(length_size)?.number(address_size)?, size)?;
    let mut unused = names.len();
    let mut name_at = |offset: u64| -> Parsed<String> {
        let name = Fields(&names).skip(offset)?.terminated()?;
        unused = unused.checked_sub(name.len()).ok_or("the names of a group overlap")?;
        Ok(encoding::string(name))
    };
    let (mut nodes, mut leaves, mut visited) = (vec![tree], Vec::new(), Visited::default());
    while let Some(node) = nodes.pop() {
        let head = file.read_signed("TREE", node, 4)?;
        let (level, count) = (head[1], Fields(&head[2..]).number(2)?);
        let entries = file.read(node + 8 + 2 * address_size, count * (length_size + address_size))?;
        let mut fields = Fields(&entries);
        for _ in 0..count {
            let child = fields.skip(length_size)?.number(address_size)?;
            visited.add(child)?;
            if level == 0 { leaves.push(child) } else { nodes.push(child) }
        }
    }
    for leaf in leaves {
        let count = Fields(&file.read_signed("SNOD", leaf, 4)?).skip(2)?.number(2)?;
        let entries = file.read(leaf + 8, count * (length_size + address_size + 24))?;
        let mut fields = Fields(&entries);
        for _ in 0..count {
            let (name, address) = (name_at(fields.number(length_size)?)?, fields.number(address_size)?);
            let (cache_type, mut cached) = (fields.number(4)?, Fields(fields.skip(4)?.take(16)?));
            let link = match cache_type {
                SOFT_LINK => Link::Soft { path: name_at(cached.number(4)?)? },
                _ => Link::Hard { address },
            };
            links.insert(name, link);
        }
    }
    Ok(())
}
