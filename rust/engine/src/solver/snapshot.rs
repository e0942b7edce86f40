//! Saving a solver's weights and state, and resuming from them.

use std::path::{Path, PathBuf};

use ferrocaffe_proto::schema::solver_parameter::SnapshotFormat;
use ferrocaffe_proto::schema::{BlobProto, SolverState};
use ferrocaffe_proto::weights::StoredBlob;
use ferrocaffe_proto::{files, headroom, snapshot};

use super::Solver;
use super::report::Meter;
use super::schedule::Plateau;
use crate::{Result, ensure, error};

/// The two files of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotFiles {
    pub weights: PathBuf,
    pub state: PathBuf,
}

impl Solver {
    fn snapshot_files(&self) -> SnapshotFiles {
        let param = self.param();
        let suffix = if param.snapshot_format() == SnapshotFormat::Hdf5 { ".h5" } else { "" };
        let path = |kind| format!("{}_iter_{}.{kind}{suffix}", param.snapshot_prefix(), self.iteration()).into();
        SnapshotFiles { weights: path("caffemodel"), state: path("solverstate") }
    }

    /// Fails now if a snapshot would fail later.
    pub fn check_snapshot_path(&self) -> Result<()> {
        files::check_writable(&self.snapshot_files().weights)
            .map_err(|cause| error!(File, "snapshots cannot be written: {cause}"))
    }

    /// Writes the weights and then the state, each atomically, so that a state always has its weights.
    pub fn snapshot(&self) -> Result<SnapshotFiles> {
        let _guard = self.0.call_lock.lock();
        let param = self.param();
        let paths = self.snapshot_files();
        let whole =
            |number: usize| i32::try_from(number).map_err(|_| error!(State, "a snapshot cannot count to {number}"));
        let plateau = Plateau::is_policy_of(&param).then(|| self.0.state.lock().plateau);
        let counters = SolverState {
            iter: Some(whole(self.iteration())?),
            learned_net: Some(paths.weights.display().to_string()),
            history: Vec::new(),
            current_step: Some(whole(self.0.state.lock().current_step)?),
            minimum_loss: plateau.map(|plateau| plateau.least_loss),
            iter_last_event: plateau.map(|plateau| whole(plateau.last_event)).transpose()?,
        };
        // The history is copied only when the copy of the weights is gone.
        let state = || {
            let mut history = headroom::try_with_capacity(self.history().len())?;
            for blob in self.history() {
                history.push(blob.to_stored(false)?.into_proto());
            }
            Result::<_>::Ok(SolverState { history, ..counters })
        };
        let (weights_file, state_file) = (paths.weights.display(), paths.state.display());
        if param.snapshot_format() == SnapshotFormat::Hdf5 {
            log::info!("Snapshotting to HDF5 file {weights_file}");
            self.net().save_hdf5(&paths.weights, param.snapshot_diff())?;
            log::info!("Snapshotting solver state to HDF5 file {state_file}");
            snapshot::write_state_hdf5(&state()?, &paths.state)?;
        } else {
            log::info!("Snapshotting to binary proto file {weights_file}");
            files::write_binary(&self.net().to_proto(param.snapshot_diff())?, &paths.weights)?;
            log::info!("Snapshotting solver state to binary proto file {state_file}");
            files::write_binary(&state()?, &paths.state)?;
        }
        Ok(paths)
    }

    /// Resumes from a `.solverstate` of either format. After an error the solver is as it was.
    pub fn restore(&self, path: &Path) -> Result<()> {
        let _guard = self.0.call_lock.lock();
        let mut state = snapshot::read_state(path)?;
        let history =
            self.checked_history(std::mem::take(&mut state.history)).map_err(|error| error.within(path.display()))?;
        let count = |name: &str, number: i32| {
            usize::try_from(number).map_err(|_| error!(File, "{}: its {name} is {number}", path.display()))
        };
        let (iteration, current_step) = (count("iter", state.iter())?, count("current_step", state.current_step())?);
        let plateau = Plateau {
            least_loss: state.minimum_loss.unwrap_or(Plateau::START.least_loss),
            last_event: count("iter_last_event", state.iter_last_event())?,
        };
        self.history().iter().try_for_each(|blob| blob.data().reserve())?;
        if let Some(weights) = &state.learned_net {
            self.net().load_weights(&locate(Path::new(weights), path))?;
        }
        self.history().iter().zip(&history).try_for_each(|(blob, stored)| blob.load(stored, false))?;
        let mut own = self.0.state.lock();
        (own.iteration, own.current_step, own.meter) = (iteration, current_step, Meter::new(iteration));
        own.plateau = plateau;
        Ok(())
    }

    fn checked_history(&self, history: Vec<BlobProto>) -> Result<Vec<StoredBlob>> {
        let given = history.len();
        let needed = self.history().len();
        let name = self.algorithm();
        ensure!(given == needed, Shape, "it has {given} blobs of history, but {name} on this net has {needed}");
        let checked = |(index, (proto, blob)): (usize, (_, &crate::Blob))| {
            let stored = StoredBlob::from_proto(&proto)?;
            blob.check_fits(&stored).map_err(|error| error.within(format_args!("history {index}")))?;
            Ok(stored)
        };
        let _room = headroom::claim(2 * given * size_of::<StoredBlob>(), given)?;
        history.into_iter().zip(self.history()).enumerate().map(checked).collect()
    }
}

/// The weights that a state names: where it says, or else beside it, in case both were moved.
fn locate(weights: &Path, state: &Path) -> PathBuf {
    let beside = weights.file_name().map(|name| state.with_file_name(name));
    beside.filter(|beside| !weights.exists() && beside.exists()).unwrap_or_else(|| weights.to_owned())
}
