//! What a layer's constructor is given, and what it declares to the net.

use std::ops::{Bound, RangeBounds};

use ferrocaffe_proto::schema::{FillerParameter, LayerParameter, Phase};

use crate::shape::Shape;
use crate::{Blob, Result, ensure, filler};

/// A parameter as its layer declares it.
pub(crate) struct DeclaredParam {
    pub shape: Shape,
    pub filler: FillerParameter,
    /// The filler only gives training a start, so a prediction needs stored values.
    pub needs_weights: bool,
    /// The layer updates it itself, so no solver may.
    pub is_statistic: bool,
    /// The blob that the layer made and filled itself, in place of a new one and the filler.
    pub own: Option<Blob>,
    /// No solver changes it, whatever its `param` entry says.
    pub is_frozen: bool,
    /// Its first values, where no filler can make them.
    pub values: Option<Vec<f32>>,
}

impl DeclaredParam {
    fn new(shape: Shape, filler: FillerParameter, needs_weights: bool) -> Self {
        Self { shape, filler, needs_weights, is_statistic: false, is_frozen: false, values: None, own: None }
    }
}

/// What a parameter is if the definition gives it no filler.
#[derive(Clone, Copy)]
pub(crate) struct Unfilled {
    pub value: f32,
    pub needs_weights: bool,
}

impl Unfilled {
    pub fn starts_as(value: f32) -> Self {
        Self { value, needs_weights: true }
    }
}

/// A layer's definition and first shapes, while the net is being built.
pub struct Setup<'a> {
    pub definition: &'a LayerParameter,
    /// The shapes of the bottoms.
    pub bottoms: Vec<Shape>,
    /// The blobs that a [`super::HostLayer`] will get, for one that needs them sooner.
    pub bottom_blobs: Vec<Blob>,
    pub top_blobs: Vec<Blob>,
    pub(crate) params: Vec<DeclaredParam>,
    pub(crate) constants: Vec<(&'static str, Blob)>,
    pub(crate) top_shapes: Vec<(usize, Shape)>,
    pub(crate) unforced_bottoms: Vec<usize>,
    pub(crate) is_loss: bool,
    pub(crate) backward_reads_bottoms: bool,
    pub(crate) backward_reads_tops: bool,
    /// Its forward pass has operations that only a target that matches boxes takes.
    pub(crate) matches_boxes: bool,
    pub(crate) offload: Option<Box<dyn super::Offload>>,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(definition: &'a LayerParameter, bottom_blobs: Vec<Blob>) -> Self {
        let top_blob = |(position, name): (usize, _)| match definition.bottom.get(position) == Some(name) {
            true => bottom_blobs[position].clone(),
            false => Blob::empty(),
        };
        Self {
            definition,
            bottoms: bottom_blobs.iter().map(Blob::shape).collect(),
            top_blobs: definition.top.iter().enumerate().map(top_blob).collect(),
            bottom_blobs,
            params: Vec::new(),
            constants: Vec::new(),
            top_shapes: Vec::new(),
            unforced_bottoms: Vec::new(),
            is_loss: false,
            backward_reads_bottoms: true,
            backward_reads_tops: false,
            matches_boxes: false,
            offload: None,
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
        // A bias without a filler is as good as the weights before it.
        let needs_weights = self.params.last().is_none_or(|previous| previous.needs_weights);
        self.add_param_or(shape, filler, Unfilled { value: 0.0, needs_weights });
    }

    /// [`Setup::add_param`] with another meaning of a missing filler.
    pub(crate) fn add_param_or(&mut self, shape: Shape, filler: Option<&FillerParameter>, unfilled: Unfilled) {
        let is_stated = |filler: &&FillerParameter| filler.r#type.is_some() || filler.value.is_some();
        let needs_weights = filler.filter(is_stated).map_or(unfilled.needs_weights, |f| !filler::is_deterministic(f));
        let filler = filler.cloned().unwrap_or_else(|| filler::constant(unfilled.value));
        self.params.push(DeclaredParam::new(shape, filler, needs_weights));
    }

    /// Declares the next parameter, which is this very blob, with the values that it has.
    pub fn add_own_param(&mut self, blob: Blob) {
        let zeros = DeclaredParam::new(blob.shape(), filler::constant(0.0), false);
        self.params.push(DeclaredParam { own: Some(blob), ..zeros });
    }

    /// Declares a parameter that starts as zeros, and that the layer updates itself.
    pub(crate) fn add_statistic(&mut self, shape: Shape, needs_weights: bool) {
        let zeros = DeclaredParam::new(shape, filler::constant(0.0), needs_weights);
        self.params.push(DeclaredParam { is_statistic: true, ..zeros });
    }

    /// Declares a parameter that starts with these values.
    pub(crate) fn add_param_from(&mut self, shape: Shape, values: Vec<f32>, needs_weights: bool) {
        let zeros = DeclaredParam::new(shape, filler::constant(0.0), needs_weights);
        self.params.push(DeclaredParam { values: Some(values), ..zeros });
    }

    /// Keeps solvers from changing the parameters that are declared so far, from this index on.
    pub(crate) fn freeze_params(&mut self, first: usize) {
        self.params[first..].iter_mut().for_each(|param| param.is_frozen = true);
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

    /// Says that the backward pass needs only the bottoms' shapes, so that no copy is kept of one that is overwritten.
    pub fn backward_ignores_bottoms(&mut self) {
        self.backward_reads_bottoms = false;
    }

    /// Allows the backward pass to call [`super::LayerIo::top`].
    pub fn backward_needs_tops(&mut self) {
        self.backward_reads_tops = true;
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
