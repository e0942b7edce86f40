//! A fine-tuning with its two pages.

use std::path::Path;

use ferrocaffe::evaluation::Evaluation;
use ferrocaffe::finetune::FineTuning;
use ferrocaffe_engine::Result;
use ferrocaffe_engine::solver::Observer;
use ferrocaffe_proto::files;

use crate::evaluation::page;
use crate::report::Report;

/// Trains, and writes the model, `report.html` and `evaluation.html`. A run that the observer stops writes them too.
pub fn run(tuning: FineTuning, observer: &mut dyn Observer) -> Result<Option<Evaluation>> {
    let folder = tuning.folder().to_owned();
    let curves = folder.join("report.html");
    let evaluation = train(&tuning, &curves, observer).and_then(|()| tuning.finish());
    // The error tells what the page would, and the folder can be used again.
    let evaluation = evaluation.inspect_err(|_| _ = std::fs::remove_file(&curves))?;
    if let Some(evaluation) = &evaluation {
        let title = format!("{} on its images for validation", folder.display());
        files::write_atomically(&folder.join("evaluation.html"), page(evaluation, &title).as_bytes())?;
    }
    Ok(evaluation)
}

fn train(tuning: &FineTuning, curves: &Path, observer: &mut dyn Observer) -> Result<()> {
    let report = Report::start(curves, tuning.solver(), 1)?;
    tuning.solver().solve(&mut report.beside(observer))
}
