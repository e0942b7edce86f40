//! The page that `train -report` keeps up to date. A thread of its own writes it, so training never waits for the disk.

mod chart;
mod history;
mod page;
mod scale;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ferrocaffe_engine::solver::{Action, Observer, Progress, TestResult};
use ferrocaffe_engine::{Error, Net, Result, Solver, error, six_digits};
use ferrocaffe_proto::files;
use history::{History, Measure};
use parking_lot::Mutex;

const WRITE_INTERVAL: Duration = Duration::from_secs(2);

/// No report is as large.
const MAX_PAGE_BYTES: u64 = 1 << 26;

#[derive(Clone)]
enum Ending {
    Finished,
    Stopped,
    Failed(String),
}

/// All that the page shows.
#[derive(Clone)]
struct Run {
    name: String,
    device: String,
    settings: Vec<(&'static str, String)>,
    started: Instant,
    /// The iterations done before this run, by now, and in the end.
    first: usize,
    done: usize,
    total: usize,
    history: History,
    diverged_at: Option<usize>,
    ending: Option<Ending>,
}

/// The page of a solver. The last one is written by [`Report::finish`], or when this is dropped.
pub struct Report {
    solver: Solver,
    run: Arc<Mutex<Run>>,
    samples_per_iteration: usize,
    /// Dropping the sender tells the writer to finish.
    writer: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
}

/// Records a run in a report, and leaves the rest to another observer.
struct Recorder<'a> {
    report: &'a Report,
    other: &'a mut dyn Observer,
    iteration_start: Instant,
}

impl Report {
    /// Writes the first page. If the solver has resumed, the curves of an earlier page at `path` are continued.
    ///
    /// `replicas` is the number of solvers that take each step together.
    pub fn start(path: &Path, solver: &Solver, replicas: usize) -> Result<Report> {
        let (net, param, first) = (solver.net(), solver.param(), solver.iteration());
        let batch = net.blobs().first().and_then(|data| data.blob.shape().first().copied()).unwrap_or(1);
        let samples_per_iteration = (batch * param.iter_size() as usize * replicas).max(1);
        let run = Run {
            name: if net.name().is_empty() { "Unnamed net" } else { net.name() }.to_owned(),
            device: format!("{}, {}", net.backend()?.description(), net.precision()?),
            settings: vec![
                ("type", param.r#type().to_owned()),
                ("base_lr", six_digits(param.base_lr())),
                ("lr_policy", param.lr_policy().to_owned()),
                ("momentum", six_digits(param.momentum())),
                ("weight_decay", six_digits(param.weight_decay())),
                ("samples per iteration", samples_per_iteration.to_string()),
            ],
            started: Instant::now(),
            first,
            done: first,
            total: param.max_iter().max(0) as usize,
            history: earlier_history(path, first).unwrap_or_default(),
            diverged_at: None,
            ending: None,
        };
        files::write_atomically(path, page::render(&run).as_bytes())?;
        let (run, (sender, receiver)) = (Arc::new(Mutex::new(run)), channel());
        let (shared, path) = (run.clone(), path.to_owned());
        let thread = std::thread::Builder::new().name("report".into());
        let writer = thread
            .spawn(move || keep_writing(path, &shared, &receiver))
            .map_err(|cause| error!(State, "cannot start the thread that writes the report: {cause}"))?;
        Ok(Report { solver: solver.clone(), run, samples_per_iteration, writer: Mutex::new(Some((sender, writer))) })
    }

    /// The observer for a run that the page is to show.
    pub fn beside<'a>(&'a self, other: &'a mut dyn Observer) -> impl Observer + 'a {
        Recorder { report: self, other, iteration_start: Instant::now() }
    }

    /// Writes the last page, which says how training ended. Later calls do nothing.
    pub fn finish(&self, failure: Option<&Error>) {
        let Some((sender, writer)) = self.writer.lock().take() else { return };
        let mut run = self.run.lock();
        run.ending = Some(match failure {
            Some(cause) => Ending::Failed(cause.to_string()),
            None if run.done < run.total => Ending::Stopped,
            None => Ending::Finished,
        });
        drop((run, sender));
        let _ = writer.join();
    }

    fn record_iteration(&self, progress: &Progress, time: Duration) -> Result<()> {
        let &Progress { iteration, loss, learning_rate, .. } = progress;
        let seconds = time.as_secs_f64() / self.samples_per_iteration as f64;
        let run = &mut *self.run.lock();
        run.done = iteration;
        if !loss.is_finite() {
            run.diverged_at.get_or_insert(iteration);
        }
        let measures = [Measure::Loss, Measure::LearningRate, Measure::SecondsPerSample];
        for (measure, value) in measures.into_iter().zip([loss.into(), learning_rate.into(), seconds]) {
            run.history.record(measure, "training", false, iteration, value);
        }
        // The outputs are on the host only when the solver has logged them.
        let (net, display) = (self.solver.net(), self.solver.param().display());
        if display > 0 && (iteration - 1).is_multiple_of(display as usize) {
            for output in net.outputs().filter(|output| output.blob.count() == 1) {
                if let Some(measure) = measure_of(net, &output.name) {
                    let (name, value) = (format!("training {}", output.name), output.blob.data().to_vec()?[0]);
                    run.history.record(measure, &name, false, iteration, value.into());
                }
            }
        }
        Ok(())
    }

    fn record_test(&self, result: &TestResult) {
        let (nets, history) = (self.solver.test_nets(), &mut self.run.lock().history);
        let test = if nets.len() == 1 { "test".to_owned() } else { format!("test #{}", result.net) };
        if result.scores.iter().any(|score| score.loss_weight != 0.0) {
            history.record(Measure::Loss, &test, true, result.iteration, result.loss.into());
        }
        for score in &result.scores {
            if let (&[value], Some(measure)) = (&score.values[..], measure_of(&nets[result.net], &score.name)) {
                history.record(measure, &format!("{test} {}", score.name), true, result.iteration, value.into());
            }
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.finish(std::thread::panicking().then(|| error!(Internal, "Training stopped on a fault.")).as_ref());
    }
}

impl Observer for Recorder<'_> {
    fn on_start(&mut self) -> Result<()> {
        self.iteration_start = Instant::now();
        self.other.on_start()
    }

    fn on_next_pass(&mut self) -> Result<()> {
        self.other.on_next_pass()
    }

    fn intercepts_update(&self) -> bool {
        self.other.intercepts_update()
    }

    fn on_gradients_ready(&mut self, solver: &Solver) -> Result<()> {
        self.other.on_gradients_ready(solver)
    }

    fn on_iteration(&mut self, progress: &Progress) -> Result<()> {
        self.report.record_iteration(progress, self.iteration_start.elapsed())?;
        self.other.on_iteration(progress)
    }

    fn on_test(&mut self, result: &TestResult) -> Result<()> {
        self.report.record_test(result);
        self.other.on_test(result)
    }

    fn requested_action(&mut self) -> Action {
        self.other.requested_action()
    }
}

/// The chart of an output. A net's only loss is there already.
fn measure_of(net: &Net, output: &str) -> Option<Measure> {
    let index = net.blob_index(output)?;
    let is_accuracy = net.layers().iter().any(|layer| layer.type_name() == "Accuracy" && layer.tops.contains(&index));
    let losses = net.blobs().iter().filter(|blob| blob.loss_weight != 0.0).count();
    let is_only_loss = losses == 1 && net.blobs()[index].loss_weight != 0.0;
    (!is_only_loss).then_some(if is_accuracy { Measure::Accuracy } else { Measure::Other })
}

fn earlier_history(path: &Path, done: usize) -> Option<History> {
    if done == 0 || !path.is_file() {
        return None;
    }
    let mut history = page::history_in(str::from_utf8(&files::read_at_most(path, MAX_PAGE_BYTES).ok()?).ok()?)?;
    history.rewind(done);
    Some(history)
}

/// A page that cannot be written is no reason to lose the training, so that is only a warning.
fn keep_writing(path: PathBuf, run: &Mutex<Run>, end: &Receiver<()>) {
    let mut was_written = true;
    loop {
        let is_last = end.recv_timeout(WRITE_INTERVAL) != Err(RecvTimeoutError::Timeout);
        let run = run.lock().clone();
        let outcome = files::write_atomically(&path, page::render(&run).as_bytes());
        if let Err(cause) = &outcome
            && (was_written || is_last)
        {
            log::warn!("The report is not up to date: {cause}");
        }
        was_written = outcome.is_ok();
        if is_last {
            return;
        }
    }
}
