//! Places rows of boxes on the page. A long net is folded into columns, at places where few arrows pass.

use std::ops::Range;

use super::rows::{self, Rows, Vertex, mean};

pub const ROW_GAP: f64 = 26.0;
/// Between arrows that run side by side.
pub const LANE: f64 = 10.0;
const BOX_GAP: f64 = 14.0;
const COLUMN_GAP: f64 = 22.0;

/// A net is not folded where the arrows of more boxes than this pass.
const MAX_LANES: usize = 16;
/// Nor into columns lower than this, unless the user asks for it.
const MIN_COLUMN_HEIGHT: f64 = 560.0;
const MAX_COLUMNS: usize = 24;
/// The width over the height that suits a screen.
const ASPECT: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Frame {
    pub centre: f64,
    pub top: f64,
    pub width: f64,
    pub height: f64,
    /// Where its row ends.
    pub floor: f64,
}

/// An arrow's way from the foot of one column to the head of the next: out to `x`, up, and in again.
pub struct Fold {
    pub from: usize,
    pub to: usize,
    pub foot: f64,
    pub x: f64,
    pub head: f64,
}

pub struct Layout {
    pub vertices: Vec<Vertex>,
    pub frames: Vec<Frame>,
    pub folds: Vec<Fold>,
    pub width: f64,
    pub height: f64,
}

impl Layout {
    /// `sources` lists the earlier boxes that each box reads, and `sizes` gives its width and height.
    pub fn new(sources: &[&[usize]], sizes: &[[f64; 2]], columns: Option<usize>) -> Layout {
        let ranks = rows::ranks(sources);
        let rows = Rows::new(sources, &ranks);
        let leads_down = |vertex: &&usize| !rows.vertices[**vertex].below.is_empty();
        let lanes: Vec<usize> = rows.rows.iter().map(|row| row.iter().filter(leads_down).count()).collect();
        let plain = Self::place(rows, sizes, &[]);
        let folded = |columns: usize| {
            let cuts = plain.cuts(&ranks, &lanes, columns);
            // Each cut adds two rows of waypoints: the foot of one column, and the head of the next.
            let ranks: Vec<usize> =
                ranks.iter().map(|&rank| rank + 2 * cuts.partition_point(|&cut| cut < rank)).collect();
            let heads: Vec<usize> = cuts.iter().enumerate().map(|(index, cut)| cut + 2 * index + 2).collect();
            Self::place(Rows::new(sources, &ranks), sizes, &heads)
        };
        if let Some(columns) = columns {
            return folded(columns);
        }
        // How far it must shrink to fit a screen.
        let misfit = |layout: &Layout| (layout.width / ASPECT).max(layout.height);
        let most = ((plain.height / MIN_COLUMN_HEIGHT) as usize).min(MAX_COLUMNS);
        let best = (2..=most).map(folded).min_by(|a, b| misfit(a).total_cmp(&misfit(b)));
        best.filter(|best| misfit(best) < misfit(&plain)).unwrap_or(plain)
    }

    /// The rows after which to cut this single column, so that the parts are about equally high.
    fn cuts(&self, ranks: &[usize], lanes: &[usize], columns: usize) -> Vec<usize> {
        let mut floors = vec![0.0; lanes.len()];
        ranks.iter().zip(&self.frames).for_each(|(&rank, frame)| floors[rank] = frame.floor);
        let (mut cuts, mut start) = (Vec::<usize>::new(), 0.0);
        for left in (2..=columns.min(lanes.len())).rev() {
            let share = (self.height - start) / left as f64;
            // A cut between a net's blocks is worth some unevenness.
            let cost = |&row: &usize| {
                (floors[row] - start - share).abs() + 0.3 * share * (lanes[row].max(1) as f64).ln().min(1.0)
            };
            let later = cuts.last().map_or(0, |last| last + 1)..lanes.len() - 1;
            let possible = later.filter(|&row| lanes[row] <= MAX_LANES);
            let Some(cut) = possible.min_by(|a, b| cost(a).total_cmp(&cost(b))) else { break };
            cuts.push(cut);
            start = floors[cut];
        }
        cuts
    }

    /// `heads` are the rows with which the columns after the first begin.
    fn place(Rows { vertices, rows }: Rows, sizes: &[[f64; 2]], heads: &[usize]) -> Layout {
        let frame = |index: usize| {
            let [width, height] = sizes.get(index).copied().unwrap_or_default();
            Frame { width, height, ..Frame::default() }
        };
        let frames = (0..vertices.len()).map(frame).collect();
        let mut layout = Layout { vertices, frames, folds: Vec::new(), width: 0.0, height: 0.0 };
        let headroom = heads.iter().map(|&head| LANE * rows[head].len() as f64).fold(0.0, f64::max);
        let bounds: Vec<usize> = [0].iter().chain(heads).chain([&rows.len()]).copied().collect();
        for Range { start, end } in bounds.windows(2).map(|pair| pair[0]..pair[1]) {
            let top = if start == 0 && !heads.is_empty() { headroom + ROW_GAP / 2.0 } else { headroom };
            let bottom = layout.stack(&rows[start..end], top, start > 0, end < rows.len());
            layout.spread(&rows[start..end]);
            let feet = if end < rows.len() { &rows[end - 1][..] } else { &[] };
            layout.height = layout.height.max(bottom + LANE * feet.len() as f64);
            // The rightmost arrow turns innermost at the foot, and outermost at the head.
            for (lane, &from) in feet.iter().rev().enumerate() {
                let (to, x) = (layout.vertices[from].below[0], layout.width + COLUMN_GAP + LANE * lane as f64);
                let (foot, head) = (bottom + LANE * (lane + 1) as f64, headroom - LANE * (feet.len() - lane) as f64);
                layout.folds.push(Fold { from, to, foot, x, head });
            }
            if end < rows.len() {
                layout.width += 2.0 * COLUMN_GAP + LANE * (feet.len().max(1) - 1) as f64;
            }
        }
        layout
    }

    /// Gives a column's rows their heights, and returns where it ends. A head or a foot needs less room than a row.
    fn stack(&mut self, rows: &[Vec<usize>], top: f64, has_head: bool, has_foot: bool) -> f64 {
        let mut floor = top;
        for (index, row) in rows.iter().enumerate() {
            let is_short = (has_head && index == 1) || (has_foot && index + 1 == rows.len());
            let arrows = row.iter().map(|&vertex| self.vertices[vertex].above.len()).sum::<usize>();
            let gap = if is_short { ROW_GAP * 0.8 } else { ROW_GAP + 3.0 * arrows.clamp(1, 12) as f64 - 3.0 };
            let top = if index == 0 { floor } else { floor + gap };
            floor = top + row.iter().map(|&vertex| self.frames[vertex].height).fold(0.0, f64::max);
            row.iter().for_each(|&vertex| self.frames[vertex] = Frame { top, floor, ..self.frames[vertex] });
        }
        floor
    }

    fn separation(&self, left: usize, right: usize) -> f64 {
        let are_lanes = self.vertices[left].is_waypoint && self.vertices[right].is_waypoint;
        (self.frames[left].width + self.frames[right].width) / 2.0 + if are_lanes { LANE } else { BOX_GAP }
    }

    /// Gives a column's vertices their centres, to the right of all that is there.
    fn spread(&mut self, rows: &[Vec<usize>]) {
        let mut centres = vec![0.0; self.vertices.len()];
        // Where the arrows through each vertex set out. A box goes below those places, so a bypass does not shift it.
        let mut origins = centres.clone();
        for (index, row) in rows.iter().enumerate() {
            let wish = |&vertex: &usize| match &self.vertices[vertex] {
                _ if index == 0 => Some(0.0),
                Vertex { is_waypoint: true, above, .. } => mean(above, &centres),
                Vertex { above, .. } => mean(above, &origins),
            };
            let wishes: Vec<Option<f64>> = row.iter().map(wish).collect();
            for (&vertex, centre) in row.iter().zip(self.nearest_free(row, &wishes)) {
                let Vertex { is_waypoint, above, .. } = &self.vertices[vertex];
                (centres[vertex], origins[vertex]) = (centre, if *is_waypoint { origins[above[0]] } else { centre });
            }
        }
        // An arrow that was pushed aside further down goes there at once, and so runs straight.
        for (index, row) in rows.iter().enumerate().rev().skip(1) {
            for place in (0..row.len()).chain((0..row.len()).rev()) {
                let (vertex, Vertex { is_waypoint, below, .. }) = (row[place], &self.vertices[row[place]]);
                let (onward, readers): (Vec<usize>, Vec<usize>) =
                    below.iter().partition(|&&lower| self.vertices[lower].is_waypoint);
                let wish = match index == 0 || self.vertices[vertex].above.is_empty() {
                    true => mean(&readers, &centres).or(mean(&onward, &centres)),
                    false => mean(&onward, &centres).filter(|_| *is_waypoint),
                };
                let least = place.checked_sub(1).map(|left| centres[row[left]] + self.separation(row[left], vertex));
                let most = row.get(place + 1).map(|&right| centres[right] - self.separation(vertex, right));
                centres[vertex] =
                    wish.unwrap_or(centres[vertex]).max(least.unwrap_or(f64::MIN)).min(most.unwrap_or(f64::MAX));
            }
        }
        let all = || rows.iter().flatten().copied();
        let shift =
            self.width - all().map(|vertex| centres[vertex] - self.frames[vertex].width / 2.0).fold(f64::MAX, f64::min);
        for vertex in all() {
            let frame = &mut self.frames[vertex];
            frame.centre = centres[vertex] + shift;
            self.width = self.width.max(frame.centre + frame.width / 2.0);
        }
    }

    /// The centres nearest to the wishes that keep a row's order and its gaps. Vertices that would collide move as
    /// one group, to the mean of their wishes.
    fn nearest_free(&self, row: &[usize], wishes: &[Option<f64>]) -> Vec<f64> {
        struct Group {
            start: usize,
            sum: f64,
            weight: f64,
        }
        let mut offsets = vec![0.0];
        row.windows(2).for_each(|pair| offsets.push(offsets[offsets.len() - 1] + self.separation(pair[0], pair[1])));
        let mut groups: Vec<Group> = Vec::new();
        for (place, wish) in wishes.iter().enumerate() {
            // Boxes hold their line, arrows give way, and a box without a source keeps beside its neighbour.
            let weight = match wish {
                None => 1e-6,
                Some(_) if self.vertices[row[place]].is_waypoint => 1e-3,
                Some(_) => 1.0,
            };
            let nearest = || wishes[..place].iter().rev().chain(&wishes[place..]).flatten().next().copied();
            let wish = wish.or_else(nearest).unwrap_or(0.0);
            let mut group = Group { start: place, sum: weight * (wish - offsets[place]), weight };
            while let Some(left) = groups.pop_if(|left| left.sum / left.weight > group.sum / group.weight) {
                group = Group { start: left.start, sum: left.sum + group.sum, weight: left.weight + group.weight };
            }
            groups.push(group);
        }
        let centre = |(place, offset): (usize, &f64)| {
            let group = &groups[groups.partition_point(|group| group.start <= place) - 1];
            group.sum / group.weight + offset
        };
        offsets.iter().take(row.len()).enumerate().map(centre).collect()
    }
}

#[cfg(test)]
mod tests {
    use ferrocaffe_engine::random::Rng;

    use super::*;

    /// The boxes whose arrows lead to a vertex.
    fn arrows_into(layout: &Layout, vertex: usize) -> Vec<usize> {
        let start =
            |&upper: &usize| if layout.vertices[upper].is_waypoint { arrows_into(layout, upper) } else { vec![upper] };
        let mut boxes: Vec<usize> = layout.vertices[vertex].above.iter().flat_map(start).collect();
        boxes.sort_unstable();
        boxes
    }

    #[test]
    fn in_any_net_boxes_keep_apart_and_arrows_keep_their_ends() {
        let mut rng = Rng::new(9);
        for _ in 0..300 {
            let (count, reach) = (1 + rng.below(60), 1 + rng.below(12));
            let mut reads =
                |index: usize| (index.saturating_sub(reach)..index).filter(|_| rng.below(reach + 1) < 2).collect();
            let sources: Vec<Vec<usize>> = (0..count).map(&mut reads).collect();
            let sizes: Vec<[f64; 2]> =
                (0..count).map(|_| [60 + rng.below(200), 30 + rng.below(50)].map(|size| size as f64)).collect();
            let columns = Some(rng.below(9)).filter(|&columns| columns > 0);
            let layout = Layout::new(&sources.iter().map(Vec::as_slice).collect::<Vec<_>>(), &sizes, columns);
            for (index, a) in layout.frames[..count].iter().enumerate() {
                assert_eq!(arrows_into(&layout, index), sources[index]);
                assert!(a.centre - a.width / 2.0 > -1e-6 && a.centre + a.width / 2.0 < layout.width + 1e-6);
                assert!(a.top >= 0.0 && a.top + a.height <= layout.height);
                for b in &layout.frames[index + 1..] {
                    let are_beside = (a.centre - b.centre).abs() >= (a.width + b.width) / 2.0 + BOX_GAP - 1e-6;
                    assert!(are_beside || a.floor < b.top || b.floor < a.top, "{a:?} {b:?}");
                }
            }
        }
    }
}
