//! What a run has measured, in bounded memory however long it is.

use serde_json::{Value, json};
use strum::{Display, EnumIter, EnumString};

/// A curve keeps between half this many points and this many.
const MAX_POINTS: usize = 400;

/// Of the JSON in the page.
const VERSION: u64 = 1;

/// What a curve measures. Each has its own chart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Measure {
    Loss,
    Accuracy,
    LearningRate,
    SecondsPerSample,
    Other,
}

/// Neighbouring values, the last of which came at `iteration`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub iteration: f64,
    pub count: f64,
    pub mean: f64,
    pub least: f64,
    pub greatest: f64,
}

impl Point {
    fn joined(self, later: Point) -> Point {
        let count = self.count + later.count;
        Point {
            iteration: later.iteration,
            count,
            mean: self.mean + (later.mean - self.mean) * later.count / count,
            least: self.least.min(later.least),
            greatest: self.greatest.max(later.greatest),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Curve {
    pub measure: Measure,
    pub name: String,
    pub is_test: bool,
    pub points: Vec<Point>,
    /// How many values make a point.
    span: f64,
}

impl Curve {
    fn add(&mut self, point: Point) {
        if self.points.len() >= MAX_POINTS && self.points.last().is_some_and(|last| last.count >= self.span) {
            let pairs = self.points.chunks(2);
            self.points = pairs.filter_map(|pair| pair.iter().copied().reduce(Point::joined)).collect();
            self.span *= 2.0;
        }
        match self.points.last_mut() {
            Some(last) if last.count < self.span => *last = last.joined(point),
            _ => self.points.push(point),
        }
    }

    /// The points, with an unfinished last one joined to its neighbour, so that the curve does not end in noise.
    pub fn settled(&self) -> Vec<Point> {
        match &self.points[..] {
            [earlier @ .., before, last] if last.count < self.span => [earlier, &[before.joined(*last)]].concat(),
            points => points.to_vec(),
        }
    }

    fn to_json(&self) -> Value {
        let numbers = |point: &Point| [point.iteration, point.count, point.mean, point.least, point.greatest];
        let points: Vec<_> = self.points.iter().map(numbers).collect();
        json!({ "measure": self.measure.to_string(), "name": self.name, "test": self.is_test, "points": points })
    }

    fn from_json(json: &Value) -> Option<Curve> {
        let point = |numbers: &Value| {
            let [iteration, count, mean, least, greatest] = serde_json::from_value(numbers.clone()).ok()?;
            (count >= 1.0 && iteration >= 0.0).then_some(Point { iteration, count, mean, least, greatest })
        };
        let points: Vec<Point> = json["points"].as_array()?.iter().map(point).collect::<Option<_>>()?;
        Some(Curve {
            measure: json["measure"].as_str()?.parse().ok()?,
            name: json["name"].as_str()?.to_owned(),
            is_test: json["test"].as_bool()?,
            span: points.first()?.count,
            points,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// None is empty.
    pub curves: Vec<Curve>,
}

impl History {
    /// A value that is not finite is left out.
    pub fn record(&mut self, measure: Measure, name: &str, is_test: bool, iteration: usize, value: f64) {
        if !value.is_finite() {
            return;
        }
        let point = Point { iteration: iteration as f64, count: 1.0, mean: value, least: value, greatest: value };
        match self.curves.iter_mut().find(|curve| curve.measure == measure && curve.name == name) {
            Some(curve) => curve.add(point),
            None => self.curves.push(Curve { measure, name: name.into(), is_test, points: vec![point], span: 1.0 }),
        }
    }

    pub fn of(&self, measure: Measure) -> impl Iterator<Item = &Curve> {
        self.curves.iter().filter(move |curve| curve.measure == measure)
    }

    /// Forgets what a run that resumes after this many iterations will measure again.
    pub fn rewind(&mut self, done: usize) {
        for Curve { points, is_test, .. } in &mut self.curves {
            points.retain(|point| point.iteration + f64::from(u8::from(*is_test)) <= done as f64);
        }
        self.curves.retain(|curve| !curve.points.is_empty());
    }

    pub fn to_json(&self) -> Value {
        json!({ "version": VERSION, "curves": self.curves.iter().map(Curve::to_json).collect::<Vec<_>>() })
    }

    pub fn from_json(json: &Value) -> Option<History> {
        let curves = json["curves"].as_array().filter(|_| json["version"] == VERSION)?;
        Some(History { curves: curves.iter().map(Curve::from_json).collect::<Option<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_mean_and_its_extremes_in_few_points() {
        for length in [1, 2, MAX_POINTS, MAX_POINTS + 1, 100_003] {
            let mut history = History::default();
            (1..=length).for_each(|iteration| history.record(Measure::Loss, "a", false, iteration, iteration as f64));
            history.record(Measure::Loss, "a", false, length + 1, f64::NAN);
            let points = history.curves[0].settled();
            assert!((length.min(MAX_POINTS / 2)..=MAX_POINTS).contains(&points.len()), "{length}");
            let (all, end) = (points.into_iter().reduce(Point::joined).unwrap(), length as f64);
            assert_eq!((all.iteration, all.count, all.least, all.greatest), (end, end, 1.0, end));
            assert!((all.mean - (end + 1.0) / 2.0).abs() < 1e-6);
            assert_eq!(History::from_json(&history.to_json()), Some(history));
        }
    }
}
