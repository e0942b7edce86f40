//! Makes a classifier or an SSD of one's own classes from a trained one and folders of photos.

mod nets;
mod photos;
mod rates;
mod ssd;

use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_data::voc;
use ferrocaffe_engine::{Net, NetOptions, Result, Solver, context, ensure};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, SolverParameter};
use ferrocaffe_proto::{Error, files};
use nets::{Feed, Nets};
use photos::Split;

use crate::definition::deploy;
use crate::evaluation::{Evaluation, Samples};
use crate::vision::{self, Classifier, Detector, Photo, Preprocessor};
use crate::{Model, WeightsFile};

const DEFINITION: &str = "deploy.prototxt";
const WEIGHTS: &str = "weights.caffemodel";
const LABELS: &str = "labels.txt";
const TRAINING_LIST: &str = "train.txt";
const VALIDATION_LIST: &str = "validation.txt";

/// How long to train by default.
struct Length {
    epochs: usize,
    /// Those epochs of a few photos would be too few steps.
    least_iterations: usize,
}

const FOR_CLASSIFIERS: Length = Length { epochs: 10, least_iterations: 100 };
const FOR_DETECTORS: Length = Length { epochs: 30, least_iterations: 1000 };
const TESTS: usize = 10;
/// The photos whose features set the head's rate.
const PROBES: usize = 8;

#[derive(Clone, Debug)]
pub struct Settings {
    /// By default ten, or as many as make 100 iterations. For a detector, 30 and 1000.
    pub epochs: Option<usize>,
    pub batch_size: usize,
    /// Multiplies the learning rates that are chosen.
    pub rate_factor: f32,
    /// Of each class's photos, or of all of a detector's.
    pub validation_share: f64,
    pub mirror: bool,
    /// Trains only the new head.
    pub freeze: bool,
    /// Of the split, the order and the crops.
    pub seed: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            epochs: None,
            batch_size: 16,
            rate_factor: 1.0,
            validation_share: 0.2,
            mirror: false,
            freeze: false,
            seed: 0,
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        let Self { epochs, batch_size, rate_factor: factor, validation_share: share, .. } = *self;
        ensure!(epochs != Some(0), InvalidArgument, "there must be at least one epoch");
        ensure!(batch_size > 0, InvalidArgument, "the batch size must be at least 1");
        ensure!(factor.is_finite() && factor > 0.0, InvalidArgument, "the rates' factor is {factor}, not above 0");
        ensure!(
            (0.0..1.0).contains(&share),
            InvalidArgument,
            "the share for validation is {share}, not from 0 to below 1"
        );
        Ok(())
    }
}

/// The trained model. Fine-tuning changes the weights of its net.
pub struct Base {
    /// For prediction.
    pub definition: NetParameter,
    pub net: Net,
    /// Its size, mean, scale and order of channels count.
    pub preprocessor: Preprocessor,
    /// The blob of its scores or detections, if a [`Classifier`] or a [`Detector`] needs to be told.
    pub output: Option<String>,
}

impl Base {
    /// The definition may be one for training.
    pub fn open(
        definition: &Path,
        weights: &Path,
        preprocessor: Preprocessor,
        output: Option<String>,
        options: NetOptions,
    ) -> Result<Self> {
        let source = definition.display().to_string();
        let deployed =
            deploy(files::read_net(definition)?, output.as_deref()).map_err(|error| error.within(&source))?;
        let model = Model::new(&deployed.net, Some(&source), [WeightsFile::read(weights)], options)?;
        check_one_input(model.inputs().len())?;
        model.fit_to(&[[&[1], &preprocessor.shape()[..]].concat()])?;
        Ok(Self { definition: deployed.net, net: model.net()?, preprocessor, output })
    }
}

fn check_one_input(count: usize) -> Result<()> {
    ensure!(count == 1, Definition, "only a classifier or an SSD can be fine-tuned, and this net has {count} inputs");
    Ok(())
}

/// A solver that is ready to run, and the folder for what it learns.
pub struct FineTuning {
    solver: Solver,
    deploy: NetParameter,
    labels: Vec<String>,
    is_detector: bool,
    shape: [usize; 3],
    options: NetOptions,
    folder: Folder,
}

/// Without a model in it, it loses its lists again.
struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        if !self.0.join(WEIGHTS).exists() {
            [TRAINING_LIST, VALIDATION_LIST, LABELS].iter().for_each(|list| _ = fs::remove_file(self.0.join(list)));
        }
    }
}

type Splitter = fn(&Path, &Preprocessor, f64, u64) -> Result<Split>;

impl FineTuning {
    /// `photos` has a subfolder for each class, or for a detector VOC's annotations. `folder` must be new or empty.
    pub fn new(base: Base, photos: &Path, folder: &Path, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let is_free = !folder.exists() || fs::read_dir(folder).map_err(Error::io(folder))?.next().is_none();
        ensure!(is_free, File, "{} is not empty; name a new folder for the model", folder.display());
        let Base { definition, net, preprocessor, output } = base;
        check_one_input(net.inputs().len())?;
        let is_detector = vision::is_detector(&net);
        let (output, split, length) = match is_detector {
            true => (vision::detections_output(&net, output.as_deref())?, Split::of_objects as Splitter, FOR_DETECTORS),
            false => (output.map_or_else(|| vision::scores_output(&net), Ok)?, Split::of_classes as _, FOR_CLASSIFIERS),
        };
        let split = split(photos, &preprocessor, settings.validation_share, settings.seed.into())?;
        let (shape, steps) = (preprocessor.shape(), preprocessor.channel_steps());
        let nets = Nets::new(definition, &output, is_detector, shape, &steps, split.labels.len())?;
        let probes = split.training.iter().step_by(split.training.len().div_ceil(PROBES));
        let probes: Vec<_> = probes.map(|entry| Photo::File(entry.photo.clone())).collect();
        let head_rates = rates::of_heads(&net, &nets.heads, &preprocessor, &probes)?;
        let head_rate = head_rates[0];
        let (trained, validated) = (split.training.len(), split.validation.len());
        log::info!("{} classes, with {trained} images for training and {validated} for validation", split.labels.len());
        nets.heads.iter().for_each(|head| log::info!("Replacing layer '{}' by '{}'", head.old, head.new));

        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        let folder = Folder(folder.to_owned());
        let training_list = photos::write_list(&split.training, folder.0.join(TRAINING_LIST))?;
        let validation_list = photos::write_list(&split.validation, folder.0.join(VALIDATION_LIST))?;
        let labels = &folder.0.join(LABELS);
        files::write_atomically(labels, (split.labels.join("\n") + "\n").as_bytes())?;
        let batch_size = settings.batch_size.min(trained);
        // A test sees each photo exactly once.
        let test_batch = (1..=batch_size).rev().find(|&size| validated > 0 && validated.is_multiple_of(size));
        let training = Feed { list: &training_list, labels, batch_size, mirror: settings.mirror };
        let validation =
            test_batch.map(|batch_size| Feed { list: &validation_list, labels, batch_size, mirror: false });
        let multipliers = |layer: &LayerParameter| {
            if let Some(head) = nets.heads.iter().position(|head| head.new == layer.name()) {
                // Its weights and its bias.
                return Ok(vec![head_rates[head] / head_rate; 2]);
            }
            let factor = if settings.freeze { 0.0 } else { head_rate.recip() };
            Ok(rates::of_body(&net, layer)?.into_iter().map(|rate| rate * factor).collect())
        };
        let iterations_of = |epochs: usize| epochs.saturating_mul(trained).div_ceil(batch_size).min(i32::MAX as usize);
        let iterations =
            settings.epochs.map_or(iterations_of(length.epochs).max(length.least_iterations), iterations_of);
        let test_interval = iterations.div_ceil(TESTS);
        let param = SolverParameter {
            net_param: Some(nets.training(training, validation, multipliers)?),
            r#type: Some("Adam".to_owned()),
            base_lr: Some(head_rate * settings.rate_factor),
            momentum: Some(0.9),
            lr_policy: Some("poly".to_owned()),
            power: Some(1.0),
            max_iter: Some(iterations.next_multiple_of(test_interval).min(i32::MAX as usize) as i32),
            test_iter: test_batch.map(|size| (validated / size) as i32).into_iter().collect(),
            test_interval: Some(test_interval as i32),
            test_initialization: Some(false),
            display: Some(test_interval.min(100) as i32),
            average_loss: Some(test_interval.min(100) as i32),
            snapshot_after_train: Some(false),
            ap_version: is_detector.then(|| "MaxIntegral".to_owned()),
            random_seed: Some(settings.seed.into()),
            ..SolverParameter::default()
        };
        let options = NetOptions { backend: Some(net.backend()?), precision: Some(net.precision()?), device: None };
        // The seed is this run's, not the calling thread's.
        let caller = context::thread_state();
        let solver = Solver::new(&param, options.clone());
        context::set_thread_state(caller);
        let solver = solver?;
        solver.net().share_weights_with(&net)?;
        nets.set_normalization(solver.net(), &steps)?;
        Ok(Self { solver, deploy: nets.deploy()?, labels: split.labels, is_detector, shape, options, folder })
    }

    pub fn solver(&self) -> &Solver {
        &self.solver
    }

    pub fn folder(&self) -> &Path {
        &self.folder.0
    }

    /// Writes the model as it is now. Then it evaluates those files on the photos for validation, if there are any.
    pub fn finish(self) -> Result<Option<Evaluation>> {
        let Self { solver, deploy, labels, is_detector, shape, options, folder } = self;
        let (path, validates) = (|name: &str| folder.0.join(name), !solver.test_nets().is_empty());
        for param in solver.net().params() {
            ensure!(param.blob.asum(false)?.is_finite(), State, "training diverged; try a lower learning rate");
        }
        let net = Net::new(&deploy, options.clone())?;
        net.share_weights_with(solver.net())?;
        net.save(&path(WEIGHTS))?;
        files::write_text(&deploy, &path(DEFINITION))?;
        drop((net, solver));
        if !validates {
            return Ok(None);
        }
        let model = Model::new(&deploy, None, [WeightsFile::read(&path(WEIGHTS))], options)?;
        if is_detector {
            let detector = Detector::new(model.net()?.into(), Preprocessor::new(shape)?, labels, None)?;
            let images = voc::read_list(&path(VALIDATION_LIST), "")?;
            return Evaluation::of_detector(&detector, &images, &mut |_| Ok(())).map(Some);
        }
        let classifier = Classifier::new(model.net()?.into(), Preprocessor::new(shape)?, labels, None)?;
        let samples = Samples::open(&path(VALIDATION_LIST), "")?;
        Evaluation::of_classifier(&classifier, samples, Evaluation::TOP_K, &mut |_| Ok(())).map(Some)
    }
}
