//! DummyData: tops that fillers set. Constant ones are set once, so callers may use them as inputs.

use ferrocaffe_proto::schema::{DummyDataParameter, FillerParameter};

use super::{HostIo, HostLayer, Logic, Setup};
use crate::shape::{self, Shape};
use crate::{Result, ensure, filler};

struct DummyData {
    /// One for each top.
    fillers: Vec<FillerParameter>,
    constants_are_set: bool,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(0..=0, 1..)?;
    let (mut param, tops) = (setup.definition.dummy_data_param.clone().unwrap_or_default(), setup.top_count());
    if param.data_filler.is_empty() {
        param.data_filler.push(filler::constant(0.0));
    }
    let mut fillers = Vec::new();
    for top in 0..tops {
        let (shape, filler) = (shape_of(&param, top, tops)?, for_top("data_filler", &param.data_filler, top, tops)?);
        filler::check(filler, &shape)?;
        setup.shape_top(top, shape);
        fillers.push(filler.clone());
    }
    Logic::host(DummyData { fillers, constants_are_set: false })
}

/// A setting that is given once, or once for each top.
fn for_top<'a, T>(name: &str, list: &'a [T], top: usize, tops: usize) -> Result<&'a T> {
    let given = list.len();
    ensure!(given == 1 || given == tops, Definition, "{name} is given {given} times for {tops} tops");
    Ok(list.get(top).unwrap_or(&list[0]))
}

fn shape_of(param: &DummyDataParameter, top: usize, tops: usize) -> Result<Shape> {
    let old = [("num", &param.num), ("channels", &param.channels), ("height", &param.height), ("width", &param.width)];
    if old.iter().all(|(_, sizes)| sizes.is_empty()) {
        return shape::from_signed(&for_top("shape", &param.shape, top, tops)?.dim);
    }
    ensure!(param.shape.is_empty(), Definition, "give either shape, or num, channels, height and width");
    old.into_iter().map(|(name, sizes)| Ok(*for_top(name, sizes, top, tops)? as usize)).collect()
}

impl DummyData {
    fn fill(&self, io: &HostIo, constants: bool) -> Result<()> {
        let mut due =
            io.tops.iter().zip(&self.fillers).filter(|(_, filler)| (filler.r#type() == "constant") == constants);
        due.try_for_each(|(top, filler)| filler::fill(top, filler))
    }
}

impl HostLayer for DummyData {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        if std::mem::replace(&mut self.constants_are_set, true) { Ok(()) } else { self.fill(io, true) }
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        self.fill(io, false)
    }
}
