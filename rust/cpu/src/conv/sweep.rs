//! Which taps of the filter and which pixels of the source make each pixel of the result.
//!
//! The forward pass and dgrad are the same loop under this description. Positions are grouped by the
//! taps that reach the source, so no time is spent on padding, nor on the gaps that a stride leaves in a gradient.

use std::ops::Range;

use ferrocaffe_engine::ir::Axis;

use super::Geometry;

/// Evenly spaced positions along an axis of the result, which all use the same taps.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub first: usize,
    pub count: usize,
    /// The source position under the first tap at the first position.
    pub source: usize,
    pub first_tap: usize,
    /// It may be 0.
    pub taps: usize,
}

/// One axis. For dgrad, taps are numbered from the end, so that the source position always grows with the tap.
#[derive(Clone, Debug)]
pub struct AxisSweep {
    pub source_size: usize,
    pub result_size: usize,
    /// The distance between the positions of a span, in the result and in the source.
    pub result_step: usize,
    pub source_step: usize,
    /// The distance between the taps of a span, in the filter and in the source.
    pub tap_step: usize,
    pub source_tap_step: usize,
    pub spans: Vec<Span>,
}

impl AxisSweep {
    fn forward(axis: Axis) -> Self {
        let mut line = Self {
            source_size: axis.input,
            result_size: axis.output,
            result_step: 1,
            source_step: axis.stride,
            tap_step: 1,
            source_tap_step: axis.dilation,
            spans: Vec::new(),
        };
        line.add_phase(0, -(axis.pad as i64), 0, axis.kernel);
        line
    }

    fn dgrad(axis: Axis) -> Self {
        let common = greatest_common_divisor(axis.stride, axis.dilation);
        let mut line = Self {
            source_size: axis.output,
            result_size: axis.input,
            result_step: axis.stride,
            source_step: 1,
            tap_step: axis.stride / common,
            source_tap_step: axis.dilation / common,
            spans: Vec::new(),
        };
        let stride = axis.stride as i64;
        for phase in 0..axis.stride.min(axis.input) {
            let reach = |tap: usize| (phase + axis.pad) as i64 - ((axis.kernel - 1 - tap) * axis.dilation) as i64;
            match (0..axis.kernel.min(line.tap_step)).find(|&tap| reach(tap) % stride == 0) {
                Some(tap) => {
                    line.add_phase(phase, reach(tap) / stride, tap, (axis.kernel - tap).div_ceil(line.tap_step))
                }
                None => line.add_phase(phase, 0, 0, 0),
            }
        }
        line
    }

    /// Adds the positions from `first` on, and cuts them where a tap enters or leaves the source.
    fn add_phase(&mut self, first: usize, source: i64, first_tap: usize, taps: usize) {
        let mut previous = None;
        for (index, position) in (first..self.result_size).step_by(self.result_step).enumerate() {
            let source = source + (index * self.source_step) as i64;
            let taps_before = |limit: i64| ((limit - source).max(0) as usize).div_ceil(self.source_tap_step).min(taps);
            let inside = taps_before(0)..taps_before(self.source_size as i64);
            match self.spans.last_mut() {
                Some(span) if previous.as_ref() == Some(&inside) => span.count += 1,
                _ => self.spans.push(Span {
                    first: position,
                    count: 1,
                    source: (source + (inside.start * self.source_tap_step) as i64).max(0) as usize,
                    first_tap: first_tap + inside.start * self.tap_step,
                    taps: inside.len(),
                }),
            }
            previous = Some(inside);
        }
    }

    /// The indices of a span's positions that lie in a range.
    #[inline(always)]
    pub fn within(&self, span: &Span, positions: Range<usize>) -> Range<usize> {
        let before = |limit: usize| limit.saturating_sub(span.first).div_ceil(self.result_step).min(span.count);
        before(positions.start)..before(positions.end)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[derive(Clone, Debug)]
pub struct Sweep {
    pub is_dgrad: bool,
    pub rows: AxisSweep,
    pub columns: AxisSweep,
}

impl Sweep {
    pub fn forward(geometry: &Geometry) -> Self {
        Self { is_dgrad: false, rows: AxisSweep::forward(geometry.rows), columns: AxisSweep::forward(geometry.columns) }
    }

    pub fn dgrad(geometry: &Geometry) -> Self {
        Self { is_dgrad: true, rows: AxisSweep::dgrad(geometry.rows), columns: AxisSweep::dgrad(geometry.columns) }
    }

    /// For rows of the result that are counted through the batch, the source row and the result row of each that
    /// belongs to the span, counted in the same way.
    #[inline(always)]
    pub fn rows_of(&self, span: Span, rows: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let line = &self.rows;
        (rows.start / line.result_size..rows.end.div_ceil(line.result_size)).flat_map(move |image| {
            let top = image * line.result_size;
            line.within(&span, rows.start.saturating_sub(top)..rows.end - top).map(move |index| {
                let source = image * line.source_size + span.source + index * line.source_step;
                (source, top + span.first + index * line.result_step)
            })
        })
    }
}
