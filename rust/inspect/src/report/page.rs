//! The report as HTML. It runs no script and loads nothing.

use jiff::Zoned;
use strum::IntoEnumIterator;

use super::history::{Curve, History, Measure};
use super::{Ending, Run, WRITE_INTERVAL, chart};
use crate::markup::{STYLE, embedded, escaped};
use crate::units::{duration, grouped};

const HISTORY_TAG: &str = "<script type='application/json' id='history'>";

pub fn render(run: &Run) -> String {
    let (tone, status) = match run.ending {
        None => ("busy", "Training"),
        Some(Ending::Failed(_)) => ("bad", "Failed"),
        Some(_) if run.diverged_at.is_some() => ("bad", "Diverged"),
        Some(Ending::Finished) => ("good", "Finished"),
        Some(Ending::Stopped) => ("busy", "Stopped"),
    };
    let refresh = match run.ending {
        None => format!("<meta http-equiv='refresh' content='{}'>\n", 2 * WRITE_INTERVAL.as_secs()),
        Some(_) => String::new(),
    };
    let firsts = run.history.curves.iter().map(|curve| curve.points[0]);
    let start = firsts.map(|point| point.iteration - point.count).fold(run.first as f64, f64::min).max(0.0);
    let figure = |measure| {
        let curves: Vec<&Curve> = run.history.of(measure).collect();
        (!curves.is_empty()).then(|| chart::figure(measure, &curves, [start, run.done as f64]))
    };
    let setting = |(name, value): &(&str, String)| format!("<div><dt>{name}</dt> <dd>{}</dd></div>", escaped(value));
    let now = Zoned::now().strftime("%Y-%m-%d at %H:%M:%S");
    format!(
        "<!DOCTYPE html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
         <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         {refresh}<title>{name}: {status}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n\
         <header><h1>{name}</h1><span class='status {tone}'>{status}</span><p>{device}</p></header>\n\
         <div class='bar {tone}'><div style='width: {percent:.1}%'></div></div>\n{notices}\
         <dl class='tiles'>\n{tiles}</dl>\n<main>\n{figures}</main>\n\
         <footer><dl>{settings}</dl>Written by Ferrocaffe {version} on {now}. \
         Curves run over iterations; a band is the range of the values \
         that a line averages.</footer>\n{HISTORY_TAG}{history}</script>\n</body>\n</html>\n",
        name = escaped(&run.name),
        device = escaped(&run.device),
        percent = (100.0 * run.done as f64 / run.total.max(1) as f64).min(100.0),
        notices = notices(run),
        tiles = tiles(run),
        figures = Measure::iter().filter_map(figure).collect::<String>(),
        settings = run.settings.iter().map(setting).collect::<String>(),
        version = env!("CARGO_PKG_VERSION"),
        history = embedded(&run.history.to_json()),
    )
}

/// The curves of a page that [`render`] made.
pub fn history_in(page: &str) -> Option<History> {
    let (json, _) = page.split_once(HISTORY_TAG)?.1.split_once("</script>")?;
    History::from_json(&serde_json::from_str(json).ok()?)
}

fn notices(run: &Run) -> String {
    let divergence = run.diverged_at.map(|iteration| {
        format!(
            "The loss was not a finite number at iteration {}. A lower base_lr may help.",
            grouped(iteration as u64)
        )
    });
    let failure = if let Some(Ending::Failed(cause)) = &run.ending { Some(escaped(cause)) } else { None };
    divergence.into_iter().chain(failure).map(|text| format!("<p class='notice bad'>{text}</p>\n")).collect()
}

fn tiles(run: &Run) -> String {
    let tile = |title: &str, value: String, note: &str| {
        format!("<div><dt>{title}</dt><dd>{value}<small>{}</small></dd></div>\n", escaped(note))
    };
    let latest = |curve: &Curve| curve.settled().last().map(|point| curve.measure.describe(point.mean));
    let mut tiles = tile("Iteration", grouped(run.done as u64), &format!("of {}", grouped(run.total as u64)));
    if let Some(curve) = run.history.of(Measure::Loss).find(|curve| !curve.is_test) {
        let note = if run.diverged_at.is_some() { "the last finite values" } else { "of the latest batches" };
        tiles += &tile("Training loss", latest(curve).unwrap_or_default(), note);
    }
    if let Some(curve) = run.history.of(Measure::Accuracy).find(|curve| curve.is_test)
        && let Some(best) = curve.points.iter().rev().max_by(|a, b| a.greatest.total_cmp(&b.greatest))
    {
        let note = format!("best {} at {}", curve.measure.describe(best.greatest), grouped(best.iteration as u64));
        tiles += &tile("Test accuracy", latest(curve).unwrap_or_default(), &note);
    }
    if let Some(pace) = run.history.of(Measure::SecondsPerSample).next().and_then(latest) {
        tiles += &tile("Throughput", pace, "samples per second");
    }
    let elapsed = run.started.elapsed().as_secs_f64();
    let note = if run.ending.is_none() && run.done > run.first {
        let left = elapsed * run.total.saturating_sub(run.done) as f64 / (run.done - run.first) as f64;
        format!("{} left", duration(left))
    } else if run.first > 0 {
        format!("since iteration {}", grouped(run.first as u64))
    } else {
        "with tests and snapshots".to_owned()
    };
    tiles + &tile("Time", duration(elapsed), &note)
}
