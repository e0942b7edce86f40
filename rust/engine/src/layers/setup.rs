//! What a layer's constructor is given, and what it declares to the net.

use std::ops::{Bound, RangeBounds};

use ferrocaffe_proto::schema::{FillerParameter, LayerParameter, Phase};

use crate::shape::Shape;
use crate::{Blob, Result, ensure};

/// A layer's definition and first shapes, while the net is being built.
pub struct Setup<'a> {
    pub definition: &'a LayerParameter,
    /// The shapes of the bottoms.
    pub bottoms: Vec<Shape>,
    pub(crate) params: Vec<(Shape, FillerParameter)>,
    pub(crate) constants: Vec<(&'static str, Blob)>,
    pub(crate) top_shapes: Vec<(usize, Shape)>,
    pub(crate) unforced_bottoms: Vec<usize>,
    pub(crate) is_loss: bool,
    pub(crate) params_are_statistics: bool,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(definition: &'a LayerParameter, bottoms: Vec<Shape>) -> Self {
        Self {
            definition,
            bottoms,
            params: Vec::new(),
            constants: Vec::new(),
            top_shapes: Vec::new(),
            unforced_bottoms: Vec::new(),
            is_loss: false,
            params_are_statistics: false,
        }
    }

    pub fn phase(&self) -> Phase {
        self.definition.phase()
    }

    pub fn top_count(&self) -> usize {
        self.definition.top.len().max(usize::from(self.is_loss))
    }

    /// Fails unless the numbers of bottoms and tops are in these ranges.
    pub fn expect(&self, bottoms: impl RangeBounds<usize>, tops: impl RangeBounds<usize>) -> Result<()> {
        expect_count("bottoms", self.bottoms.len(), bottoms)?;
        expect_count("tops", self.top_count(), tops)
    }

    /// Declares the next parameter. Without a filler it starts as zeros.
    pub fn add_param(&mut self, shape: Shape, filler: Option<&FillerParameter>) {
        self.params.push((shape, filler.cloned().unwrap_or_default()));
    }

    /// Declares values that are neither learned nor saved, for [`super::LayerIo::constant`].
    pub fn add_constant(&mut self, name: &'static str, values: Blob) {
        self.constants.push((name, values));
    }

    /// Gives a top that the layer does not compute its first shape.
    pub fn shape_top(&mut self, index: usize, shape: Shape) {
        self.top_shapes.push((index, shape));
    }

    /// Makes this a loss layer: its first top need not be named and weighs 1 by default, and `force_backward` does not
    /// reach its second bottom. Call it before [`Setup::expect`].
    pub fn mark_as_loss(&mut self) {
        self.is_loss = true;
        self.set_forced_backward(1, false);
    }

    /// Says whether `force_backward` reaches a bottom. By default it does.
    pub fn set_forced_backward(&mut self, bottom: usize, allowed: bool) {
        self.unforced_bottoms.retain(|&other| other != bottom);
        self.unforced_bottoms.extend((!allowed).then_some(bottom));
    }

    /// Says that the layer updates its parameters itself, so that no solver may.
    pub fn mark_params_as_statistics(&mut self) {
        self.params_are_statistics = true;
    }
}

fn expect_count(noun: &str, count: usize, range: impl RangeBounds<usize>) -> Result<()> {
    let least = if let Bound::Included(&least) = range.start_bound() { least } else { 0 };
    let wanted = match range.end_bound() {
        Bound::Included(&most) if most == least => least.to_string(),
        Bound::Included(most) => format!("{least} to {most}"),
        Bound::Excluded(end) => format!("{least} to {}", end - 1),
        Bound::Unbounded => format!("at least {least}"),
    };
    ensure!(range.contains(&count), Definition, "the number of {noun} is {count}, but must be {wanted}");
    Ok(())
}
