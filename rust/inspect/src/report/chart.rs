//! One chart, as SVG. It shows the values under the pointer without a script.

use super::history::{Curve, Measure, Point};
use super::scale::Scale;
use crate::markup::escaped;
use crate::units::{grouped, rounded};

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 250.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 26.0;

/// As in the style sheet.
const COLOURS: usize = 8;
/// The number of places that answer the pointer.
const PROBES: usize = 50;
/// A curve with no more points than this shows each as a dot.
const MAX_DOTS: usize = 60;

impl Measure {
    fn title(self) -> &'static str {
        match self {
            Self::Loss => "Loss",
            Self::Accuracy => "Accuracy",
            Self::LearningRate => "Learning rate",
            Self::SecondsPerSample => "Samples per second",
            Self::Other => "Other outputs",
        }
    }

    fn plotted(self, value: f64) -> f64 {
        if self == Self::SecondsPerSample { value.max(1e-15).recip() } else { value }
    }

    fn label(self, plotted: f64) -> String {
        if self == Self::Accuracy { format!("{}%", rounded(100.0 * plotted)) } else { rounded(plotted) }
    }

    pub fn describe(self, value: f64) -> String {
        self.label(self.plotted(value))
    }
}

struct Chart {
    measure: Measure,
    lines: Vec<Vec<Point>>,
    /// Even for training and odd for tests, in every chart.
    colours: Vec<usize>,
    across: Scale,
    up: Scale,
}

/// A figure of curves of one measure, between two iterations.
pub fn figure(measure: Measure, curves: &[&Curve], [start, end]: [f64; 2]) -> String {
    let lines: Vec<Vec<Point>> = curves.iter().map(|curve| curve.settled()).collect();
    let values = || lines.iter().flatten().map(|point| measure.plotted(point.mean));
    let (low, high) = (values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max));
    let up = match measure {
        Measure::SecondsPerSample => Scale::linear(0.0, high),
        Measure::Accuracy => Scale::linear(low, high),
        _ => Scale::suited(low, high),
    };
    let colour = |(index, curve): (usize, &&Curve)| {
        let earlier = curves[..index].iter().filter(|other| other.is_test == curve.is_test).count();
        (2 * earlier + usize::from(curve.is_test)) % COLOURS
    };
    let colours = curves.iter().enumerate().map(colour).collect();
    let chart = Chart { measure, across: Scale::exact(start, end), up, lines, colours };

    let key = |(index, (curve, line)): (usize, (&&Curve, &Vec<Point>))| {
        let latest = line.last().map(|point| measure.describe(point.mean)).unwrap_or_default();
        format!("<li class='c{}'>{} <b>{latest}</b></li>", chart.colours[index], escaped(&curve.name))
    };
    let legend: String = curves.iter().zip(&chart.lines).enumerate().map(key).collect();
    let (title, note) = (measure.title(), if chart.up.is_logarithmic { " <small>log scale</small>" } else { "" });
    let drawn: String = chart.lines.iter().enumerate().map(|(index, line)| chart.line(index, line)).collect();
    format!(
        "<figure><figcaption><h2>{title}{note}</h2><ul>{legend}</ul></figcaption>\n\
         <svg viewBox='0 0 {WIDTH} {HEIGHT}' role='img' aria-label='{title} by iteration'>\n{}{drawn}{}</svg></figure>\n",
        chart.grid(),
        chart.probes()
    )
}

impl Chart {
    fn x(&self, iteration: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * self.across.fraction(iteration)
    }

    fn y(&self, plotted: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * self.up.fraction(plotted)
    }

    fn place(&self, point: &Point, value: f64) -> String {
        format!("{:.1},{:.1} ", self.x(point.iteration), self.y(self.measure.plotted(value)))
    }

    fn grid(&self) -> String {
        let row = |&tick: &f64| {
            let (y, label) = (self.y(tick), self.measure.label(tick));
            format!("<path d='M{LEFT} {y:.1}H{RIGHT}'/><text x='{}' y='{y:.1}' class='up'>{label}</text>", LEFT - 8.0)
        };
        let column = |&tick: &f64| {
            let (x, label) = (self.x(tick), grouped(tick as u64));
            format!("<path d='M{x:.1} {BOTTOM}v5'/><text x='{x:.1}' y='{}'>{label}</text>", BOTTOM + 19.0)
        };
        let marks: String = self.up.ticks.iter().map(row).chain(self.across.ticks.iter().map(column)).collect();
        format!("<g class='grid'><path d='M{LEFT} {BOTTOM}H{RIGHT}'/>{marks}</g>\n")
    }

    fn line(&self, index: usize, points: &[Point]) -> String {
        let mut svg = format!("<g class='c{}'>", self.colours[index]);
        if self.measure != Measure::SecondsPerSample && points.iter().any(|point| point.count > 1.0) {
            let upper = points.iter().map(|point| self.place(point, point.greatest));
            let lower = points.iter().rev().map(|point| self.place(point, point.least));
            svg += &format!("<polygon points='{}'/>", upper.chain(lower).collect::<String>());
        }
        let means = points.iter().map(|point| self.place(point, point.mean));
        svg += &format!("<polyline points='{}'/>", means.collect::<String>());
        for point in points.iter().filter(|_| points.len() <= MAX_DOTS) {
            let (x, y) = (self.x(point.iteration), self.y(self.measure.plotted(point.mean)));
            svg += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='2.6'/>");
        }
        svg + "</g>\n"
    }

    fn probes(&self) -> String {
        let width = (RIGHT - LEFT) / PROBES as f64;
        let probe = |index: usize| {
            let middle = LEFT + width * index as f64;
            let distance = |point: &&Point| (self.x(point.iteration) - middle).abs();
            let (x, anchor) = if 2 * index < PROBES { (middle + 8.0, "start") } else { (middle - 8.0, "end") };
            let reading = |(row, line): (usize, &Vec<Point>)| {
                let point = line.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))?;
                let (value, iteration) = (self.measure.describe(point.mean), grouped(point.iteration as u64));
                let (y, colour) = (TOP + 15.0 * (row + 1) as f64, self.colours[row]);
                Some(format!("<text class='c{colour}' x='{x:.0}' y='{y}'>{value} at {iteration}</text>"))
            };
            format!(
                "<g class='probe' text-anchor='{anchor}'><rect x='{:.1}' width='{width:.1}' height='{BOTTOM}'/>\
                 <path d='M{middle:.1} {TOP}V{BOTTOM}'/>{}</g>\n",
                middle - width / 2.0,
                self.lines.iter().take(COLOURS).enumerate().filter_map(reading).collect::<String>()
            )
        };
        (0..=PROBES).map(probe).collect()
    }
}
