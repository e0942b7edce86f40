//! The links of a large group in the format of HDF5 1.8: link messages in a fractal heap, found through a B-tree.

use hdf5_core::jenkins_lookup3;

use super::container::{Container, Fields, Parsed, without_checksum};
use super::object::{self, Links, Visited};

/// A record of the tree: the hash of a link's name, and the link's place in the heap.
const RECORD: u64 = 4 + 7;
/// A node's signature, version and type, before its records.
const NODE_HEAD: u64 = 6;
const CHECKSUM: u64 = 4;

pub fn add_links(file: &Container, tree: u64, heap: u64, links: &mut Links) -> Parsed<()> {
    let heap = Heap::read(file, heap)?;
    for_each_record(file, tree, |mut record| {
        let hash = record.number(4)?;
        let body = heap.object(file, record)?;
        let is_intact = u64::from(jenkins_lookup3(object::add_link(file, &body, links)?)) == hash;
        if is_intact { Ok(()) } else { Err("a link's name does not match its hash".into()) }
    })
}

struct Node {
    address: u64,
    records: u64,
    depth: usize,
}

fn for_each_record(file: &Container, tree: u64, mut visit: impl FnMut(Fields) -> Parsed<()>) -> Parsed<()> {
    let head = file.read_signed("BTHD", tree, 14 + file.address_size)?;
    let mut fields = Fields(&head);
    let room = fields.skip(2)?.number(4)?.saturating_sub(NODE_HEAD + CHECKSUM);
    let depth = fields.skip(2)?.number(2)? as usize;
    let root = Node { address: fields.skip(2)?.number(file.address_size)?, records: fields.number(2)?, depth };

    // A pointer to a child is its address, its number of records, and that of its subtree unless it is a leaf. Each
    // number is as wide as its greatest possible value needs.
    let width = |most: u64| u64::from(most.max(1).ilog2() / 8 + 1);
    let (count_size, mut most_in_subtree) = (width(room / RECORD), room / RECORD);
    let mut pointer_sizes = vec![0];
    for level in 1..=depth {
        let pointer = file.address_size + count_size + if level > 1 { width(most_in_subtree) } else { 0 };
        let most = room.saturating_sub(pointer) / (RECORD + pointer);
        most_in_subtree = most_in_subtree.saturating_mul(most + 1).saturating_add(most);
        pointer_sizes.push(pointer);
    }

    let (mut pending, mut visited) =
        (Vec::from_iter(file.is_defined(root.address).then_some(root)), Visited::default());
    while let Some(Node { address, records, depth }) = pending.pop() {
        visited.add(address)?;
        let pointer = pointer_sizes[depth];
        let block = file.read(address, NODE_HEAD + records * RECORD + (records + 1) * pointer + CHECKSUM)?;
        let mut fields = Fields(&without_checksum(&block)?[NODE_HEAD as usize..]);
        (0..records).try_for_each(|_| visit(Fields(fields.take(RECORD)?)))?;
        while !fields.0.is_empty() {
            let mut child = Fields(fields.take(pointer)?);
            let address = child.number(file.address_size)?;
            pending.push(Node { address, records: child.number(count_size)?, depth: depth - 1 });
        }
    }
    Ok(())
}

/// Rows of blocks whose size doubles from the third row on. A block above the largest direct one is such a table too.
struct Heap {
    columns: u64,
    first_block: u64,
    largest_direct_block: u64,
    offset_size: u64,
    root: u64,
    root_is_direct: bool,
}

impl Heap {
    fn read(file: &Container, address: u64) -> Parsed<Heap> {
        let (address_size, length_size) = (file.address_size, file.length_size);
        let head = file.read(address, 22 + 12 * length_size + 3 * address_size + CHECKSUM)?;
        let mut fields = Fields(&head);
        if fields.skip(7)?.number(2)? != 0 {
            return Err("a group whose links are compressed".into());
        }
        without_checksum(&head)?;
        let heap = Heap {
            columns: fields.skip(5 + 10 * length_size + 2 * address_size)?.number(2)?,
            first_block: fields.number(length_size)?,
            largest_direct_block: fields.number(length_size)?,
            offset_size: fields.number(2)?.div_ceil(8),
            root: fields.skip(2)?.number(address_size)?,
            root_is_direct: fields.number(2)? == 0,
        };
        let is_sound = heap.columns > 0 && (1..=heap.largest_direct_block).contains(&heap.first_block);
        if is_sound { Ok(heap) } else { Err("a heap without blocks".into()) }
    }

    fn object(&self, file: &Container, mut id: Fields) -> Parsed<Vec<u8>> {
        if id.number(1)? != 0 {
            return Err("a link of over 4 KiB".into());
        }
        let mut offset = id.number(self.offset_size)?;
        let length = id.number(id.0.len() as u64)?;
        let (mut block, mut is_direct) = (self.root, self.root_is_direct);
        while !is_direct {
            let (mut row, mut size) = (0, self.first_block);
            while offset / size >= self.columns {
                offset -= size * self.columns;
                size *= if row == 0 { 1 } else { 2 };
                row += 1;
            }
            let entry = 5 + self.offset_size + file.address_size * (1 + row * self.columns + offset / size);
            block = Fields(&file.read(block.saturating_add(entry), file.address_size)?).number(file.address_size)?;
            offset %= size;
            is_direct = size <= self.largest_direct_block;
        }
        file.read(block.saturating_add(offset), length)
    }
}
