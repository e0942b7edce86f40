//! Sorts boxes into rows, so that every arrow points down, and orders each row so that few arrows cross.
//!
//! An arrow that passes a row has a waypoint in it. Arrows from one box share their waypoints.

/// How often the rows are sorted, downwards and upwards in turn.
const SWEEPS: usize = 8;

#[derive(Default)]
pub struct Vertex {
    pub is_waypoint: bool,
    pub above: Vec<usize>,
    pub below: Vec<usize>,
}

pub struct Rows {
    /// The boxes come first, under their own indices.
    pub vertices: Vec<Vertex>,
    pub rows: Vec<Vec<usize>>,
}

/// The row of each box: just below its lowest source, or, if it has none, just above its highest reader.
pub fn ranks(sources: &[&[usize]]) -> Vec<usize> {
    let (mut ranks, mut first_read) = (Vec::<usize>::new(), vec![None; sources.len()]);
    for own in sources {
        let rank = own.iter().map(|&source| ranks[source] + 1).max().unwrap_or(0);
        own.iter().for_each(|&source| first_read[source] = Some(rank.min(first_read[source].unwrap_or(rank))));
        ranks.push(rank);
    }
    for (index, first_read) in first_read.into_iter().enumerate().filter(|(index, _)| sources[*index].is_empty()) {
        ranks[index] = first_read.map_or(0, |rank| rank - 1);
    }
    ranks
}

impl Rows {
    pub fn new(sources: &[&[usize]], ranks: &[usize]) -> Rows {
        let vertices = sources.iter().map(|_| Vertex::default()).collect();
        let mut all = Rows { vertices, rows: vec![Vec::new(); ranks.iter().max().map_or(0, |last| last + 1)] };
        // For each box, itself and then its waypoints.
        let mut trails: Vec<Vec<usize>> = (0..sources.len()).map(|index| vec![index]).collect();
        for (index, own) in sources.iter().enumerate() {
            all.rows[ranks[index]].push(index);
            for &source in *own {
                let (trail, length) = (&mut trails[source], ranks[index] - ranks[source]);
                for step in trail.len()..length {
                    trail.push(all.vertices.len());
                    all.vertices.push(Vertex { is_waypoint: true, ..Vertex::default() });
                    all.rows[ranks[source] + step].push(trail[step]);
                    all.link(trail[step - 1], trail[step]);
                }
                all.link(trail[length - 1], index);
            }
        }
        all.untangle();
        all
    }

    fn link(&mut self, upper: usize, lower: usize) {
        self.vertices[upper].below.push(lower);
        self.vertices[lower].above.push(upper);
    }

    /// Sorts each row by where its vertices' neighbours are, and keeps the best of the orders.
    fn untangle(&mut self) {
        let mut places = vec![0.0; self.vertices.len()];
        let note = |row: &[usize], places: &mut [f64]| {
            row.iter()
                .enumerate()
                .for_each(|(place, &vertex)| places[vertex] = (place as f64 + 0.5) / row.len() as f64);
        };
        self.rows.iter().for_each(|row| note(row, &mut places));
        let mut best: Option<(usize, Vec<Vec<usize>>)> = None;
        for goes_down in (0..SWEEPS).map(|sweep| sweep % 2 == 0) {
            for step in 0..self.rows.len() {
                let index = if goes_down { step } else { self.rows.len() - 1 - step };
                let pull = |&vertex: &usize| {
                    let Vertex { above, below, .. } = &self.vertices[vertex];
                    mean(if goes_down { above } else { below }, &places).unwrap_or(places[vertex])
                };
                self.rows[index].sort_by(|a, b| pull(a).total_cmp(&pull(b)));
                note(&self.rows[index], &mut places);
            }
            let crossings = self.crossings(&places);
            if best.as_ref().is_none_or(|(fewest, _)| crossings < *fewest) {
                best = Some((crossings, self.rows.clone()));
            }
        }
        self.rows = best.map(|(_, rows)| rows).unwrap_or_default();
    }

    fn crossings(&self, places: &[f64]) -> usize {
        let mut count = 0;
        for row in &self.rows {
            // The sorted places at which the arrows from further left end.
            let mut ends: Vec<f64> = Vec::new();
            for &vertex in row {
                let own = || self.vertices[vertex].below.iter().map(|&lower| places[lower]);
                count += own().map(|end| ends.len() - ends.partition_point(|&other| other <= end)).sum::<usize>();
                own().for_each(|end| ends.insert(ends.partition_point(|&other| other <= end), end));
            }
        }
        count
    }
}

pub fn mean(vertices: &[usize], places: &[f64]) -> Option<f64> {
    (!vertices.is_empty()).then(|| vertices.iter().map(|&vertex| places[vertex]).sum::<f64>() / vertices.len() as f64)
}
