//! How much memory a pass holds at each of its steps.

/// Some memory, and the steps that touch it first and last.
#[derive(Clone, Copy)]
pub(super) struct LiveRange {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

pub(super) fn live_bytes(steps: usize, ranges: impl Iterator<Item = LiveRange>) -> Vec<usize> {
    let (mut born, mut dead) = (vec![0; steps], vec![0; steps + 1]);
    for LiveRange { bytes, first, last } in ranges {
        born[first] += bytes;
        dead[last + 1] += bytes;
    }
    let sums = born.into_iter().zip(dead).scan(0, |live, (born, dead)| {
        *live = *live + born - dead;
        Some(*live)
    });
    sums.collect()
}
