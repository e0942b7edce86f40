//! An evaluation as text and as a page.

mod page;

use ferrocaffe::evaluation::Evaluation;
use itertools::Itertools;
pub use page::page;

use crate::markup::printable;
use crate::table::aligned;
use crate::units::grouped;

/// A wider confusion matrix does not fit a terminal.
const MOST_PRINTED_CLASSES: usize = 20;

pub fn text(evaluation: &Evaluation) -> String {
    let mut rows = class_rows(evaluation);
    rows.iter_mut().for_each(|row| row[0] = printable(&row[0]));
    let totals = totals(evaluation).into_iter().map(|(title, value)| vec![title, value]).collect_vec();
    let mut parts = vec![aligned(&totals, 1..2).concat(), aligned(&rows, 1..usize::MAX).concat()];
    if let Some(confusion) = evaluation.confusion.as_ref().filter(|rows| rows.len() <= MOST_PRINTED_CLASSES) {
        let numbers = evaluation.classes.iter().map(|class| class.index.to_string());
        let mut rows = vec![std::iter::once("True \\ predicted".to_owned()).chain(numbers).collect_vec()];
        for (class, counts) in evaluation.classes.iter().zip(confusion) {
            let title = format!("{} {}", class.index, printable(&class.label));
            rows.push(std::iter::once(title).chain(counts.iter().map(usize::to_string)).collect());
        }
        parts.push(aligned(&rows, 1..usize::MAX).concat());
    }
    parts.join("\n")
}

fn decimal(share: Option<f64>) -> String {
    share.map_or("-".to_owned(), |share| format!("{share:.4}"))
}

/// The title and the value of each.
fn totals(evaluation: &Evaluation) -> Vec<(String, String)> {
    let mut totals = vec![("Images".to_owned(), grouped(evaluation.images as u64))];
    if let Some(accuracy) = evaluation.accuracy {
        totals.push(("Accuracy".to_owned(), decimal(Some(accuracy.top_1))));
        if accuracy.top_k > 1 {
            totals.push((format!("Top-{} accuracy", accuracy.top_k), decimal(Some(accuracy.top_k_accuracy))));
        }
    }
    totals.extend(evaluation.mean_average_precision.map(|mean| ("Mean average precision".into(), decimal(Some(mean)))));
    if !evaluation.failures.is_empty() {
        totals.push(("Images that failed".to_owned(), grouped(evaluation.failures.len() as u64)));
    }
    totals
}

/// A header, and a row for each class.
fn class_rows(evaluation: &Evaluation) -> Vec<Vec<String>> {
    let header = match evaluation.accuracy {
        Some(_) => &["Class", "Images", "Precision", "Recall"][..],
        None => &["Class", "Objects", "Precision", "Recall", "Average precision"],
    };
    let rows = evaluation.classes.iter().map(|class| {
        let shares = [class.precision, class.recall, class.average_precision].map(decimal);
        [class.label.clone(), grouped(class.count as u64)].into_iter().chain(shares).take(header.len()).collect()
    });
    std::iter::once(header.iter().map(|&title| title.to_owned()).collect()).chain(rows).collect()
}
