//! A layer's view of the net while it is being exported.

use std::cell::RefCell;

use ferrocaffe_engine::{NetLayer, Result, shape};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::LayerParameter;

use crate::graph::{Graph, Value};
use crate::sizes::Size;

pub struct Io<'a, 'g> {
    pub graph: &'g Graph,
    pub layer: &'a NetLayer,
    /// Its bottoms are then rounded already.
    pub is_int8: bool,
    /// A Scale that follows a BatchNorm and is exported with it.
    pub absorbed: Option<&'a NetLayer>,
    pub bottoms: Vec<Value<'g>>,
    pub bottom_shapes: Vec<Vec<Size>>,
    pub top_shapes: Vec<Vec<Size>>,
    /// The size 1.
    pub unit: Size,
    /// The sizes that the layer has taken as numbers.
    pub pinned: RefCell<Vec<Size>>,
}

impl<'g> Io<'_, 'g> {
    pub fn definition(&self) -> &LayerParameter {
        &self.layer.definition
    }

    /// The first bottom.
    pub fn x(&self) -> Value<'g> {
        self.bottoms[0]
    }

    /// The first bottom's shape.
    pub fn shape(&self) -> &[Size] {
        &self.bottom_shapes[0]
    }

    /// An axis of the first bottom, which may count from the end.
    pub fn axis(&self, axis: i32) -> Result<usize> {
        shape::axis_index(&self.layer.io.bottoms[0].shape(), axis)
    }

    /// A size as a number. The export then leaves nothing free that would change it.
    pub fn pin(&self, size: &Size) -> usize {
        self.pinned.borrow_mut().push(size.clone());
        size.defined()
    }

    pub fn param_values(&self, index: usize) -> Result<Vec<f32>> {
        self.layer.params()[index].data().to_vec()
    }

    pub fn param_shaped(&self, index: usize, role: &str, shape: &[usize]) -> Result<Value<'g>> {
        self.layer.params()[index].data().read(|values| {
            let _room = headroom::claim(size_of_val(values), 1)?;
            Ok(self.graph.floats(role, shape, values))
        })?
    }

    pub fn param(&self, index: usize, role: &str) -> Result<Value<'g>> {
        self.param_shaped(index, role, &self.layer.params()[index].shape())
    }

    /// The weights, and the bias if there is one.
    pub fn weights_and_bias(&self, weights_shape: &[usize]) -> Result<Vec<Value<'g>>> {
        let bias = (self.layer.params().len() > 1).then(|| self.param(1, "bias"));
        let weights = match self.layer.int8_axis().filter(|_| self.is_int8) {
            Some(axis) => crate::int8::weights(self, weights_shape, axis),
            None => self.param_shaped(0, "weights", weights_shape),
        };
        [weights].into_iter().chain(bias).collect()
    }

    /// A parameter that matches the first bottom from `axis` on. ONNX aligns shapes at their ends instead.
    pub fn aligned_param(&self, index: usize, role: &str, axis: i32) -> Result<Value<'g>> {
        let mut shape = self.layer.params()[index].shape();
        if !shape.is_empty() {
            shape.resize(self.shape().len() - self.axis(axis)?, 1);
        }
        self.param_shaped(index, role, &shape)
    }

    /// The same for a bottom.
    pub fn aligned_bottom(&self, index: usize, axis: i32) -> Result<Value<'g>> {
        let axes = self.bottom_shapes[index].len();
        let needed = if axes == 0 { 0 } else { self.shape().len() - self.axis(axis)? };
        let bottom = self.bottoms[index];
        Ok(if needed == axes { bottom } else { bottom.with("Unsqueeze", self.graph.integers(axes..needed)) })
    }

    /// A size at run time, if a bottom has it.
    fn measured(&self, size: &Size) -> Option<Value<'g>> {
        let mut bottoms = self.bottoms.iter().zip(&self.bottom_shapes);
        bottoms.find_map(|(bottom, shape)| Some(bottom.sizes([shape.iter().position(|own| own == size)?])))
    }

    /// Sizes as integers along one axis. A free one must be a bottom's, or it is pinned.
    pub fn integers(&self, sizes: &[Size]) -> Value<'g> {
        if let Some(fixed) = sizes.iter().map(Size::fixed).collect::<Option<Vec<_>>>() {
            return self.graph.integers(fixed);
        }
        let integer = |size: &Size| {
            let measured = if size.fixed().is_none() { self.measured(size) } else { None };
            measured.unwrap_or_else(|| self.graph.integers([self.pin(size)]))
        };
        self.graph.concat(&sizes.iter().map(integer).collect::<Vec<_>>(), 0)
    }

    /// Gives a value of the shape `from` the shape `to`, with constants alone wherever that is possible.
    pub fn reshape(&self, value: Value<'g>, from: &[Size], to: &[Size]) -> Value<'g> {
        if from == to {
            return value;
        }
        if to.len() == 2 && to.first() == from.first() {
            return value.flatten(1);
        }
        let code = |(axis, size): (usize, &Size)| size.fixed().or((from.get(axis) == Some(size)).then_some(0));
        let codes: Vec<Option<usize>> = to.iter().enumerate().map(code).collect();
        if codes.iter().filter(|code| code.is_none()).count() <= 1 {
            return value.reshape(&codes.iter().map(|code| code.map_or(-1, |code| code as i64)).collect::<Vec<_>>());
        }
        // One size that no bottom has can be left to the element count.
        let mut rest = Some(-1);
        let integer = |(code, size): (&Option<usize>, &Size)| {
            let known = code.map(|code| self.graph.integers([code])).or_else(|| self.measured(size));
            known.unwrap_or_else(|| self.graph.signed(&[rest.take().unwrap_or_else(|| self.pin(size) as i64)]))
        };
        value.with("Reshape", self.graph.concat(&codes.iter().zip(to).map(integer).collect::<Vec<_>>(), 0))
    }

    /// [`Io::reshape`] to the first top's shape.
    pub fn as_top(&self, value: Value<'g>, from: &[Size]) -> Value<'g> {
        self.reshape(value, from, &self.top_shapes[0])
    }

    /// A fixed size.
    pub fn size(&self, size: usize) -> Size {
        self.unit.constant(size)
    }

    pub fn product(&self, sizes: &[Size]) -> Size {
        self.unit.times(sizes)
    }
}
