//! A net as SVG.

mod boxes;
mod layout;
mod rows;

use std::collections::HashMap;

use boxes::{Family, LayerBox, shortened};
use ferrocaffe_engine::Net;
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, NetState};
use layout::{Fold, Frame, LANE, Layout};
use unicode_width::UnicodeWidthChar;

use super::markup::escaped;
use super::units::abbreviated;

const MARGIN: f64 = 24.0;
const HEADING_HEIGHT: f64 = 52.0;
const NAME_SIZE: f64 = 12.0;
const TEXT_SIZE: f64 = 11.0;
const LINE_HEIGHT: f64 = 14.0;
const PADDING: f64 = 6.0;
const MIN_WIDTH: f64 = 112.0;
const ARROW_HEAD: f64 = 6.0;

const INK: &str = "#1c2430";
const FAINT: &str = "#566170";
const ARROW: &str = "#7b8696";

impl Family {
    /// The fill and the outline.
    fn colours(self) -> [&'static str; 2] {
        match self {
            Self::Data => ["#ffffff", "#566170"],
            Self::Convolution => ["#e3eeff", "#6b9be8"],
            Self::Product => ["#efe6fd", "#a07fe0"],
            Self::Pooling => ["#def5e7", "#54b382"],
            Self::Movement => ["#eef0f3", "#9aa4b2"],
            Self::Outcome => ["#fde5e7", "#e57884"],
            Self::Arithmetic => ["#fff2d6", "#dfa836"],
        }
    }
}

/// A generous guess, since the viewer chooses the font.
fn text_width(text: &str, size: f64) -> f64 {
    let ems = |character: char| match character {
        'i' | 'l' | 'j' | 't' | 'f' | 'r' | '/' | ' ' | '.' | ',' => 0.38,
        'm' | 'w' | 'M' | 'W' | '…' => 0.95,
        'A'..='Z' => 0.74,
        _ => 0.6 * character.width().unwrap_or(1) as f64,
    };
    size * text.chars().map(ems).sum::<f64>()
}

impl LayerBox {
    /// The lines below the name, and their colours.
    fn lines(&self) -> impl Iterator<Item = (&String, &'static str)> {
        let kinds = [&self.kind, &self.followers].into_iter().filter(|line| !line.is_empty());
        kinds.map(|line| (line, INK)).chain(self.tops.iter().map(|line| (line, FAINT)))
    }

    fn size(&self) -> [f64; 2] {
        let widths = self.lines().map(|(line, _)| text_width(line, TEXT_SIZE));
        let width = widths.fold(1.04 * text_width(&self.name, NAME_SIZE), f64::max) + 2.0 * PADDING;
        [width.max(MIN_WIDTH).ceil(), LINE_HEIGHT * (1 + self.lines().count()) as f64 + 2.0 * PADDING]
    }

    fn svg(&self, &Frame { centre, top, width, height, .. }: &Frame) -> String {
        let ([fill, outline], left) = (self.family.colours(), -width / 2.0);
        let baseline = |line: usize| PADDING + LINE_HEIGHT * (line + 1) as f64 - 3.0;
        let line = |(index, (text, colour)): (usize, (&String, &str))| {
            format!("<text y='{}' fill='{colour}'>{}</text>", baseline(index + 1), escaped(text))
        };
        format!(
            "<g transform='translate({centre:.1} {top:.1})'><title>{}</title>\n\
             <rect x='{left}' width='{width}' height='{height}' rx='6' fill='{fill}' stroke='{outline}'/>\
             <text y='{}' font-size='{NAME_SIZE}' font-weight='bold'>{}</text>{}</g>\n",
            self.details.iter().map(|line| escaped(line)).collect::<Vec<_>>().join("\n"),
            baseline(0),
            escaped(&self.name),
            self.lines().enumerate().map(line).collect::<String>()
        )
    }
}

/// [`render`] for a net whose definition is not at hand.
pub fn render_net(net: &Net) -> String {
    let (mut layers, mut sources) = (Vec::new(), HashMap::new());
    for layer in net.layers().iter().map(|layer| &*layer.definition) {
        let source = |name| sources.get(name).copied().unwrap_or(name);
        let bottoms: Vec<&String> = layer.bottom.iter().map(source).collect();
        let is_inserted = layer.r#type() == "Split" && layer.name().ends_with("_split");
        if is_inserted {
            sources.extend(layer.top.iter().map(|top| (top, bottoms[0])));
        } else {
            layers.push(LayerParameter { bottom: bottoms.into_iter().cloned().collect(), ..layer.clone() });
        }
    }
    let state = Some(NetState { phase: Some(net.phase().into()), ..NetState::default() });
    let name = Some(net.name().to_owned());
    render(&NetParameter { name, state, layer: layers, ..NetParameter::default() }, Some(net), None)
}

/// `net` adds shapes and parameters, if the definition could be built.
pub fn render(definition: &NetParameter, net: Option<&Net>, columns: Option<usize>) -> String {
    let boxes = boxes::boxes(definition, net);
    let sources: Vec<&[usize]> = boxes.iter().map(|layer| &layer.sources[..]).collect();
    let layout = Layout::new(&sources, &boxes.iter().map(LayerBox::size).collect::<Vec<_>>(), columns);

    let name = shortened(if definition.name().is_empty() { "Unnamed net" } else { definition.name() });
    let phase = definition.state.clone().unwrap_or_default().phase().as_str_name();
    let mut facts = format!("{phase} phase, {} layers", definition.layer.len());
    if let Some(count) = net.map(|net| net.params().iter().map(|param| param.blob.count() as u64).sum()) {
        facts += &format!(", {} parameters", abbreviated(count));
    }
    let width = (layout.width.max(text_width(&name, 21.0)).max(text_width(&facts, NAME_SIZE)) + 2.0 * MARGIN).ceil();
    let height = (layout.height + HEADING_HEIGHT + 2.0 * MARGIN).ceil();
    format!(
        "<?xml version='1.0' encoding='UTF-8'?>\n\
         <svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         font-family='Helvetica, Arial, Liberation Sans, sans-serif' font-size='{TEXT_SIZE}' fill='{INK}'>\n\
         <title>{name}</title>\n<rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='{MARGIN}' y='{}' font-size='20' font-weight='bold'>{name}</text>\n\
         <text x='{MARGIN}' y='{}' font-size='{NAME_SIZE}' fill='{FAINT}'>{facts}</text>\n\
         <g transform='translate({:.0} {})' text-anchor='middle'>\n{}{}</g>\n</svg>\n",
        MARGIN + 16.0,
        MARGIN + 34.0,
        (width - layout.width) / 2.0,
        MARGIN + HEADING_HEIGHT,
        arrows(&layout),
        boxes.iter().zip(&layout.frames).map(|(layer, frame)| layer.svg(frame)).collect::<String>(),
        name = escaped(&name),
    )
}

fn arrows(layout: &Layout) -> String {
    let (mut lines, mut heads) = (String::new(), String::new());
    for (index, (vertex, frame)) in layout.vertices.iter().zip(&layout.frames).enumerate() {
        if let Some(fold) = layout.folds.iter().find(|fold| fold.to == index) {
            lines += &folded(fold, &layout.frames[fold.from], frame);
            continue;
        }
        let mut uppers: Vec<(bool, &Frame)> =
            vertex.above.iter().map(|&upper| (layout.vertices[upper].is_waypoint, &layout.frames[upper])).collect();
        uppers.sort_by(|a, b| a.1.centre.total_cmp(&b.1.centre));
        let pitch = (frame.width * 0.7 / uppers.len() as f64).min(2.0 * LANE);
        for (port, (is_waypoint, upper)) in uppers.iter().enumerate() {
            let x = frame.centre + pitch * (port as f64 - (uppers.len() - 1) as f64 / 2.0);
            let end = if vertex.is_waypoint { frame.top } else { frame.top - ARROW_HEAD };
            let start = if *is_waypoint { upper.floor } else { upper.top + upper.height };
            let (from, floor, middle) = (upper.centre, upper.floor, (upper.floor + end) / 2.0);
            lines +=
                &format!("M{from:.1} {start:.1}V{floor:.1}C{from:.1} {middle:.1} {x:.1} {middle:.1} {x:.1} {end:.1}");
            if vertex.is_waypoint {
                lines += &format!("V{:.1}", frame.floor);
            } else {
                heads += &format!("M{:.1} {end:.1}h7l-3.5 {ARROW_HEAD}z", x - 3.5);
            }
            lines.push('\n');
        }
    }
    format!("<path fill='none' stroke='{ARROW}' stroke-width='1.2' d='{lines}'/>\n<path fill='{ARROW}' d='{heads}'/>\n")
}

/// With corners as round as a lane is wide.
fn folded(&Fold { foot, x, head, .. }: &Fold, from: &Frame, to: &Frame) -> String {
    let r = LANE;
    format!(
        "M{:.1} {:.1}V{:.1}q0 {r} {r} {r}H{:.1}q{r} 0 {r} -{r}V{:.1}q0 -{r} {r} -{r}H{:.1}q{r} 0 {r} {r}V{:.1}\n",
        from.centre,
        from.floor,
        foot - r,
        x - r,
        head + r,
        to.centre - r,
        to.floor
    )
}
