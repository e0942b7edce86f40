//! Matching, mining and suppression of boxes.

use ferrocaffe_proto::headroom;

use super::Array;
use crate::Result;
use crate::boxes::{self, Corners, Suppression};
use crate::ir::{Matching, Selection};

fn corners(planes: &Array, index: usize) -> Corners {
    std::array::from_fn(|at| planes.values[at * (planes.values.len() / 4) + index])
}

/// An object that has no box yet, and the best one that is free.
struct Suitor {
    object: usize,
    best: usize,
    overlap: f32,
}

pub(super) fn match_boxes(matching: Matching, inputs: &[Array], outputs: &mut [Array]) -> Result<()> {
    let (planes, owners, objects) = (&inputs[0], &inputs[1].values, &inputs[2]);
    let ([_, sets, count], (matches, overlaps)) = ([0, 1, 2].map(|axis| planes.shape[axis]), outputs.split_at_mut(1));
    let _room = headroom::claim(4 * owners.len() * size_of::<Suitor>(), 2)?;
    let rows = matches[0].values.chunks_exact_mut(count).zip(overlaps[0].values.chunks_exact_mut(count));
    for (image, (matches, overlaps)) in rows.enumerate() {
        let own: Vec<usize> = (0..owners.len()).filter(|&object| owners[object].trunc() == image as f32).collect();
        let box_at = |index: usize| corners(planes, image % sets * count + index);
        let suitor = |object: usize, matches: &[f32]| {
            let free = (0..count).filter(|&index| matches[index] < 0.0).map(|index| (index, box_at(index)));
            let (best, overlap) = boxes::closest(&corners(objects, object), free, 0.0)?;
            (overlap > Matching::LEAST_OVERLAP).then_some(Suitor { object, best, overlap })
        };
        matches.fill(-1.0);
        let mut suitors: Vec<Suitor> = own.iter().filter_map(|&object| suitor(object, matches)).collect();
        let order = |a: &&Suitor, b: &&Suitor| b.overlap.total_cmp(&a.overlap).then(a.best.cmp(&b.best));
        while let Some(&Suitor { object, best, .. }) = suitors.iter().min_by(order) {
            matches[best] = object as f32;
            let others = suitors.into_iter().filter(|other| other.object != object);
            let renewed = |other: Suitor| if other.best == best { suitor(other.object, matches) } else { Some(other) };
            suitors = others.filter_map(renewed).collect();
        }
        for (index, (matched, greatest)) in matches.iter_mut().zip(overlaps).enumerate() {
            let closest = boxes::closest(&box_at(index), own.iter().map(|&at| (at, corners(objects, at))), 0.0);
            if let Some((object, overlap)) = closest.filter(|&(_, overlap)| overlap > Matching::LEAST_OVERLAP) {
                *greatest = overlap;
                if *matched < 0.0 && overlap >= matching.threshold {
                    *matched = object as f32;
                }
            }
        }
    }
    Ok(())
}

pub(super) fn mark_greatest(matrix: &Array, counts: &Array, marks: &mut Array) -> Result<()> {
    let length = matrix.shape[1];
    let mut order: Vec<usize> = headroom::try_with_capacity(length)?;
    let rows = matrix.values.chunks_exact(length).zip(marks.values.chunks_exact_mut(length));
    for ((values, marks), &count) in rows.zip(&counts.values) {
        order.clear();
        order.extend((0..length).filter(|&index| values[index] >= 0.0));
        let count = count as usize;
        if count < order.len() {
            order.select_nth_unstable_by(count, |&a, &b| values[b].abs().total_cmp(&values[a].abs()).then(a.cmp(&b)));
        }
        order.iter().take(count).for_each(|&index| marks[index] = 1.0);
    }
    Ok(())
}

pub(super) fn suppress_boxes(selection: Selection, planes: &Array, scores: &Array, output: &mut Array) {
    let ([_, count, classes], sets) = ([0, 1, 2].map(|axis| scores.shape[axis]), planes.shape[3]);
    let suppression = Suppression { threshold: selection.threshold, eta: 1.0, border: selection.border };
    let most = output.shape[1];
    for (image, rows) in output.values.chunks_exact_mut(most * Selection::ROW).enumerate() {
        let mut found = Vec::new();
        for class in (0..classes).filter(|&class| Some(class) != selection.background) {
            let score = |index: usize| scores.values[index * classes + class];
            let own = image * count..(image + 1) * count;
            let mut order: Vec<usize> = own.filter(|&index| score(index) > selection.least_score).collect();
            order.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
            let entering = order.into_iter().take(selection.entering);
            let candidates = entering.map(|index| (score(index), corners(planes, index * sets + class % sets)));
            let row = |(score, [left, top, right, bottom]): (f32, Corners)| {
                [(class + 1) as f32, score, left, top, right, bottom]
            };
            found.extend(suppression.apply(candidates).take(most).map(row));
        }
        found.sort_by(|a, b| b[1].total_cmp(&a[1]));
        rows.chunks_exact_mut(Selection::ROW).zip(found).for_each(|(row, values)| row.copy_from_slice(&values));
    }
}
