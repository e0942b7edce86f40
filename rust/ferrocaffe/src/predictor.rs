//! Runs a model on inputs whose shapes may change from call to call.

use std::sync::Arc;

use ferrocaffe_engine::{Blob, Net, NetOptions, Result, Shape, ensure};
use parking_lot::Mutex;

use crate::model::blob_index;
use crate::upload::write_on_host;
use crate::{Model, Upload};

/// Floats with a shape, in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub shape: Shape,
    pub values: Vec<f32>,
}

/// A net of its own over a [`Model`]'s weights. Calls of [`predict`](Self::predict) from several threads take turns.
///
/// A caller that moves the values itself calls [`prepare`](Self::prepare), writes the [`inputs`](Self::inputs), calls
/// [`forward`](Self::forward) and reads each [`output`](Self::output), and keeps other threads out meanwhile.
pub struct Predictor(Mutex<State>);

enum State {
    /// The net is still to be built, which may need the shapes of the first inputs.
    Waiting {
        model: Arc<Model>,
        options: NetOptions,
    },
    Ready(Net),
}

/// For a net that has its weights, such as [`Model::net`] if there is to be one predictor only.
impl From<Net> for Predictor {
    fn from(net: Net) -> Self {
        Self(Mutex::new(State::Ready(net)))
    }
}

impl Predictor {
    pub fn new(model: Arc<Model>, options: NetOptions) -> Result<Self> {
        if model.needs_shapes() {
            return Ok(Self(Mutex::new(State::Waiting { model, options })));
        }
        model.new_net(options).map(Self::from)
    }

    /// Runs the net. `values` and `shapes` have an entry for each input, in the model's order, and the result has one
    /// for each name in `outputs`, which may be inner blobs.
    pub fn predict(&self, values: &[&[f32]], shapes: &[Shape], outputs: &[&str]) -> Result<Vec<Tensor>> {
        let (arrays, inputs) = (values.len(), shapes.len());
        ensure!(arrays == inputs, InvalidArgument, "{arrays} arrays were given for {inputs} shapes");
        self.predict_with(shapes, outputs, |index, input| self.write(input, &[values[index]]))
    }

    /// As [`predict`](Self::predict), with a function that gives the input at each index its values.
    pub(crate) fn predict_with(
        &self,
        shapes: &[Shape],
        outputs: &[&str],
        write: impl Fn(usize, &Blob) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let net = self.net_for(shapes)?;
        let outputs = outputs.iter().map(|name| self.output(name)).collect::<Result<Vec<_>>>()?;
        net.exclusively(|| {
            self.prepare(shapes)?;
            net.inputs().enumerate().try_for_each(|(index, input)| write(index, &input.blob))?;
            net.forward()?;
            outputs.iter().map(|blob| Ok(Tensor { shape: blob.shape(), values: blob.data().to_vec()? })).collect()
        })
    }

    /// Gives the inputs their shapes for the next pass.
    pub fn prepare(&self, shapes: &[Shape]) -> Result<()> {
        let net = self.net_for(shapes)?;
        let (given, needed) = (shapes.len(), net.inputs().len());
        ensure!(given == needed, InvalidArgument, "{given} shapes were given, but the model has {needed} inputs");
        // Or the inputs would be copied before they change, for the sake of the latest pass's inner blobs.
        net.forget_pass()?;
        net.inputs().zip(shapes).try_for_each(|(input, shape)| input.blob.reshape(shape))
    }

    /// In the model's order.
    pub fn inputs(&self) -> Result<Vec<Blob>> {
        Ok(self.net()?.inputs().map(|input| input.blob.clone()).collect())
    }

    /// For each input, as it is shaped now, a faster way than writing its blob, if there is one.
    pub fn uploads(&self) -> Result<Vec<Option<Upload>>> {
        let net = self.net()?;
        net.inputs().map(|input| Upload::to(&input.blob, || net.backend())).collect()
    }

    /// Gives an input the parts' values, end to end.
    pub(crate) fn write(&self, input: &Blob, parts: &[&[f32]]) -> Result<()> {
        match Upload::to(input, || self.net()?.backend())? {
            Some(upload) => upload.write(parts),
            None => write_on_host(input, parts, <[f32]>::copy_from_slice),
        }
    }

    pub fn forward(&self) -> Result<()> {
        self.net()?.forward().map(drop)
    }

    /// Fails unless the blob exists and has the weights that it depends on. Passes store it from now on.
    pub fn output(&self, name: &str) -> Result<Blob> {
        let net = self.net()?;
        let index = blob_index(&net, name)?;
        net.require_weights_for(&[index])?;
        let blob = net.blobs()[index].blob.clone();
        // A blob that shares another's memory may be given that anew in the next pass.
        net.blobs()[net.blobs()[index].root].blob.data().keep();
        Ok(blob)
    }

    pub(crate) fn input_names(&self) -> Vec<String> {
        match &*self.0.lock() {
            State::Waiting { model, .. } => model.inputs().iter().map(|input| input.name.clone()).collect(),
            State::Ready(net) => net.inputs().map(|input| input.name.clone()).collect(),
        }
    }

    /// The net, which is built for these shapes if the definition leaves them open and none came before.
    pub(crate) fn net_for(&self, shapes: &[Shape]) -> Result<Net> {
        if let State::Waiting { model, .. } = &*self.0.lock() {
            model.fit_to(shapes)?;
        }
        self.net()
    }

    fn net(&self) -> Result<Net> {
        let state = &mut *self.0.lock();
        let net = match state {
            State::Ready(net) => return Ok(net.clone()),
            State::Waiting { model, options } => model.new_net(options.clone())?,
        };
        *state = State::Ready(net.clone());
        Ok(net)
    }
}
