//! A server's predictors, and how a batch runs on one.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use ferrocaffe_engine::memory::{DeviceView, Paging};
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Access, Blob, NetOptions, Result, error};
use parking_lot::Mutex;

use super::Input;
use super::queue::{Batch, Queue, Request, Signature};
use super::staging::Staging;
use crate::per_item::{Division, joined};
use crate::{Model, Predictor, Tensor, Upload};

/// With more signatures than this, what is known of them is forgotten.
const MAX_SIGNATURES: usize = 1024;

/// A GPU tunes a plan in its second pass, and replays it from the third on.
const WARM_UP_PASSES: usize = 3;

/// Batches that share a device all end late and together, and it then idles until their callers are back. So they take
/// turns. A pass that is slower than this, as one that tunes or runs a host layer, holds up no other.
const LONGEST_TURN: Duration = Duration::from_millis(20);

type Divisions = Option<Arc<[Division]>>;

pub(super) struct Pool {
    model: Arc<Model>,
    options: NetOptions,
    /// One for each worker, built when it is first needed.
    predictors: Vec<Mutex<Option<Predictor>>>,
    max_batch: usize,
    /// Whether batches are padded to a few sizes. On a device a new size costs far more than some idle items.
    pads: bool,
    /// For a device.
    pub staging: Option<Arc<Staging>>,
    turn: Option<Mutex<()>>,
    divisions: Mutex<HashMap<Signature, Divisions>>,
}

impl Pool {
    pub fn new(model: Arc<Model>, options: NetOptions, workers: usize, max_batch: usize) -> Self {
        let staging = options.backend.as_ref().and_then(|backend| backend.memory()).map(Staging::new);
        let predictors = (0..workers).map(|_| Mutex::new(None)).collect();
        let (pads, divisions) = (staging.is_some(), Mutex::default());
        Self { model, options, predictors, max_batch, pads, staging, turn: pads.then(Mutex::default), divisions }
    }

    pub fn new_predictor(&self) -> Result<Predictor> {
        Predictor::new(self.model.clone(), self.options.clone())
    }

    /// Room on the device for an input that is large, and too large to be joined with another.
    pub fn upload_for(&self, shape: &[usize]) -> Option<Upload> {
        let backend =
            self.options.backend.clone().filter(|_| self.pads && 2 * shape.first().unwrap_or(&0) > self.max_batch)?;
        let device = backend.memory()?;
        let upload = Upload::to(&Blob::new(shape).ok()?, || Ok(backend)).ok()??;
        DeviceView::new(&upload.blob.data(), &device, Access::Write).is_ok().then_some(upload)
    }

    /// How many such requests may share a pass, as far as is known.
    pub fn limit(&self, signature: &Signature) -> usize {
        let items = signature.shapes.first().and_then(|shape| shape.first()).copied();
        match items.and_then(|items| self.max_batch.checked_div(items)) {
            Some(limit @ 2..) if !matches!(self.divisions.lock().get(signature), Some(None)) => limit,
            _ => 1,
        }
    }

    /// Runs batches until the queue is closed and empty.
    pub fn serve(&self, worker: usize, queue: &Queue) {
        while let Some(batch) = queue.next(worker) {
            let together = (batch.requests.len() > 1).then(|| self.run_together(worker, &batch, queue));
            let Batch { signature, requests, .. } = batch;
            if let Some(Ok(Some(results))) = together {
                requests.into_iter().zip(results).for_each(|(request, outputs)| queue.finish(request, Ok(outputs)));
                continue;
            }
            // Also after a batch has failed, so that only the request that is to blame does.
            for request in requests {
                queue.count_pass();
                let result = self.with_predictor(worker, |predictor| run_alone(predictor, &signature, &request.inputs));
                queue.finish(request, result);
            }
        }
    }

    /// Each request's outputs, or `None` if they must run alone.
    fn run_together(&self, worker: usize, batch: &Batch, queue: &Queue) -> Result<Option<Vec<Vec<Tensor>>>> {
        let Batch { signature, requests, limit } = batch;
        self.with_predictor(worker, |predictor| {
            let Some(divisions) = self.divisions(predictor, signature) else { return Ok(None) };
            queue.count_pass();
            let inputs: Vec<_> = requests.iter().map(|Request { inputs, .. }| &inputs[..]).collect();
            let size = self.padded(inputs.len(), *limit);
            run_joined(predictor, signature, &divisions, &inputs, size, self.turn.as_ref()).map(Some)
        })
    }

    fn padded(&self, requests: usize, limit: usize) -> usize {
        if self.pads { batch_sizes(limit).find(|&size| size >= requests).unwrap_or(limit) } else { requests }
    }

    /// Runs a request on every predictor, alone and in batches of each padded size, the largest first.
    pub fn warm_up(&self, signature: &Signature, inputs: &[Input]) -> Result<()> {
        let warm_up = |predictor: &Predictor| {
            let limit = self.limit(signature);
            if let Some(divisions) = (limit > 1).then(|| self.divisions(predictor, signature)).flatten() {
                for size in batch_sizes(limit).collect::<Vec<_>>().into_iter().rev() {
                    let run = |_| run_joined(predictor, signature, &divisions, &[inputs], size, None).map(drop);
                    (0..WARM_UP_PASSES).try_for_each(run)?;
                }
            }
            (0..WARM_UP_PASSES).try_for_each(|_| run_alone(predictor, signature, inputs).map(drop))
        };
        (0..self.predictors.len()).try_for_each(|worker| self.with_predictor(worker, warm_up))
    }

    fn divisions(&self, predictor: &Predictor, signature: &Signature) -> Divisions {
        if let Some(known) = self.divisions.lock().get(signature) {
            return known.clone();
        }
        let divisions: Divisions = Division::of(predictor, &signature.shapes, &signature.outputs).map(Arc::from);
        if divisions.is_none() {
            let shapes = Vec::from_iter(signature.shapes.iter().map(|shape| describe(shape))).join(" and ");
            log::debug!("Requests of shape {shapes} run alone: {:?} are not per item", signature.outputs);
        }
        let mut known = self.divisions.lock();
        if known.len() >= MAX_SIGNATURES {
            known.clear();
        }
        known.insert(signature.clone(), divisions.clone());
        divisions
    }

    /// A panic becomes an error, and costs the worker only its predictor.
    fn with_predictor<T>(&self, worker: usize, work: impl FnOnce(&Predictor) -> Result<T>) -> Result<T> {
        let mut slot = self.predictors[worker].lock();
        let attempt = || {
            let predictor = slot.take().map_or_else(|| self.new_predictor(), Ok)?;
            let result = work(&predictor);
            *slot = Some(predictor);
            result
        };
        panic::catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
            Err(error!(Internal, "a fault in Ferrocaffe: {}", text.unwrap_or("no message")))
        })
    }

    /// Frees a worker's memory.
    pub fn release(&self, worker: usize) {
        *self.predictors[worker].lock() = None;
    }
}

/// The sizes that batches of two or more are padded to: the powers of two, from 16 on also those halfway between them,
/// and the limit.
fn batch_sizes(limit: usize) -> impl Iterator<Item = usize> {
    let next = |&size: &usize| size.checked_add(if size < 16 { size } else { 1 << (size.ilog2() - 1) });
    std::iter::successors(Some(2), next).take_while(move |&size| size < limit).chain([limit])
}

fn run_alone(predictor: &Predictor, signature: &Signature, inputs: &[Input]) -> Result<Vec<Tensor>> {
    let outputs = Vec::from_iter(signature.outputs.iter().map(String::as_str));
    predictor.predict_with(&signature.shapes, &outputs, |index, blob| write(predictor, blob, &[&inputs[index]]))
}

/// Gives a predictor's input the values of the parts, end to end.
fn write<'a>(predictor: &Predictor, blob: &Blob, parts: &[&'a Input]) -> Result<()> {
    if let [Input::Device(upload)] = parts {
        return blob.copy_from(&upload.blob, false, false);
    }
    let values_of = |part: &&'a Input| match *part {
        Input::Host(tensor) => Ok(&tensor.values[..]),
        Input::Pinned(staged) => Ok(staged.values()),
        Input::Device(_) => Err(error!(State, "a request that is on the device runs alone")),
    };
    let values = parts.iter().map(values_of).collect::<Result<Vec<_>>>()?;
    match parts {
        [Input::Pinned(first), rest @ ..] if rest.iter().all(|part| matches!(part, Input::Pinned(_))) => {
            blob.data().upload(first.device(), &values, Paging::Pinned)
        }
        _ => predictor.write(blob, &values),
    }
}

/// Runs the requests in a batch with room for `size` of them. The rest repeats them, so that its values are valid.
fn run_joined(
    predictor: &Predictor,
    signature: &Signature,
    divisions: &[Division],
    requests: &[&[Input]],
    size: usize,
    turn: Option<&Mutex<()>>,
) -> Result<Vec<Vec<Tensor>>> {
    predictor.net_for(&signature.shapes)?;
    predictor.prepare(&joined(&signature.shapes, size))?;
    let outputs = signature.outputs.iter().map(|name| predictor.output(name)).collect::<Result<Vec<_>>>()?;
    for (index, input) in predictor.inputs()?.iter().enumerate() {
        write(predictor, input, &Vec::from_iter(requests.iter().cycle().take(size).map(|request| &request[index])))?;
    }
    let turn = turn.and_then(|turn| turn.try_lock_for(LONGEST_TURN));
    predictor.forward()?;
    drop(turn);
    let mut results = vec![Vec::new(); requests.len()];
    for (output, division) in outputs.iter().zip(divisions) {
        let shape = output.shape();
        output.data().read(|values| {
            let mut each = results.iter_mut().enumerate();
            each.try_for_each(|(request, own)| division.part(&shape, values, request, size).map(|part| own.push(part)))
        })??;
    }
    Ok(results)
}
