//! The evaluation of a classifier.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::{Result, ensure, error};

use super::{Accuracy, ClassScores, Evaluation, Mistake, Samples, Worst, label_of, picture, share};
use crate::vision::Classifier;

/// The matrix of more classes would take over 32 MiB.
const MOST_CONFUSED_CLASSES: usize = 2048;
const PICTURE_SIDE: usize = 224;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cell {
    actual: usize,
    predicted: usize,
}

#[derive(Default)]
struct Counts {
    actual: usize,
    predicted: usize,
    correct: usize,
}

impl Evaluation {
    /// A photo that cannot be read is named among the failures. `on_progress` hears how many are done.
    pub fn of_classifier(
        classifier: &Classifier,
        mut samples: Samples,
        top_k: usize,
        on_progress: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        ensure!(top_k > 0, InvalidArgument, "top_k must be at least 1");
        let classes = classifier.class_count()?;
        let labels = samples.match_classes(classifier.labels(), classes)?;
        let (mut evaluation, mut cells, mut within_top) = (Self::default(), BTreeMap::new(), 0);
        let (waiting, mut worst) = (RefCell::new(VecDeque::new()), Worst(Vec::new()));
        let photos = samples.read().map(|sample| {
            let sample = sample?;
            let is_known = usize::try_from(sample.label).is_ok_and(|label| label < classes);
            ensure!(is_known, File, "{} has label {}, but the model has {classes} classes", sample.name, sample.label);
            sample.photo().inspect(|_| waiting.borrow_mut().push_back(sample))
        });
        classifier.classify(photos, top_k, |found| {
            let sample = waiting.borrow_mut().pop_front().ok_or_else(|| error!(Internal, "a result has no photo"))?;
            match found.as_ref().map(|found| &found.results[..]) {
                Ok(ranked @ [best, ..]) if !best.score.is_nan() => {
                    let cell = Cell { actual: sample.label as usize, predicted: best.index as usize };
                    *cells.entry(cell).or_insert(0) += 1;
                    within_top += usize::from(ranked.iter().any(|class| class.index == sample.label));
                    evaluation.images += 1;
                    if cell.actual != cell.predicted {
                        worst.add(best.score, (sample, best.clone()));
                    }
                }
                Ok(_) => evaluation.fail(sample.name.clone(), format!("{}: its scores are not numbers", sample.name)),
                Err(error) => evaluation.fail(sample.name, error.to_string()),
            }
            on_progress(evaluation.images + evaluation.failures.len())
        })?;
        evaluation.check_not_empty()?;

        let mut counts: BTreeMap<usize, Counts> = BTreeMap::new();
        for (cell, count) in &cells {
            counts.entry(cell.actual).or_default().actual += count;
            let predicted = counts.entry(cell.predicted).or_default();
            predicted.predicted += count;
            predicted.correct += if cell.actual == cell.predicted { *count } else { 0 };
        }
        let scores = |(&index, counts): (&usize, &Counts)| ClassScores {
            index,
            label: label_of(index, &labels),
            count: counts.actual,
            precision: share(counts.correct, counts.predicted),
            recall: share(counts.correct, counts.actual),
            average_precision: None,
        };
        let of_all = |count: usize| count as f64 / evaluation.images as f64;
        let top_1 = of_all(counts.values().map(|counts| counts.correct).sum());
        let mistakes = worst.into_items().map(|(sample, best)| Mistake {
            expected: label_of(sample.label as usize, &labels),
            found: format!("{} {:.2}", label_of(best.index as usize, &labels), best.score),
            picture: sample.image().and_then(|image| picture(image, PICTURE_SIDE, Vec::new())).ok(),
            image: sample.name,
        });
        Ok(Self {
            accuracy: Some(Accuracy { top_1, top_k, top_k_accuracy: of_all(within_top) }),
            classes: counts.iter().map(scores).collect(),
            confusion: confusion(&cells, &counts.keys().copied().collect::<Vec<_>>())?,
            mistakes: mistakes.collect(),
            ..evaluation
        })
    }
}

/// `classes` is sorted.
fn confusion(cells: &BTreeMap<Cell, usize>, classes: &[usize]) -> Result<Option<Vec<Vec<usize>>>> {
    if classes.len() > MOST_CONFUSED_CLASSES {
        return Ok(None);
    }
    let mut rows = classes.iter().map(|_| try_zeros(classes.len())).collect::<Result<Vec<Vec<usize>>>>()?;
    let position = |class: usize| classes.partition_point(|&other| other < class);
    cells.iter().for_each(|(cell, &count)| rows[position(cell.actual)][position(cell.predicted)] = count);
    Ok(Some(rows))
}
