//! An evaluation as HTML. It runs no script and loads nothing.

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrocaffe::evaluation::{Evaluation, Mistake};
use itertools::Itertools;

use super::{class_rows, totals};
use crate::markup::{STYLE, escaped};

/// A larger confusion matrix cannot be read.
const MOST_SHOWN_CLASSES: usize = 60;
const MOST_SHOWN_FAILURES: usize = 20;

/// `title` names the model and the data.
pub fn page(evaluation: &Evaluation, title: &str) -> String {
    let tile = |(title, value)| format!("<div><dt>{title}</dt><dd>{value}</dd></div>\n");
    let failures = evaluation.failures.iter().take(MOST_SHOWN_FAILURES);
    let mistakes = match &evaluation.mistakes[..] {
        [] => "<p>There is none.</p>".to_owned(),
        some => format!("<ol>\n{}</ol>", some.iter().map(mistake).join("")),
    };
    format!(
        "<!DOCTYPE html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
         <meta http-equiv='Content-Security-Policy' \
         content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n\
         <title>Evaluation: {title}</title>\n<style>\n{STYLE}{style}</style>\n</head>\n<body>\n\
         <header><h1>Evaluation</h1><p>{title}</p></header>\n{failures}<dl class='tiles'>\n{tiles}</dl>\n\
         <main>\n{classes}{confusion}</main>\n\
         <figure class='mistakes {kind}'><h2>The worst mistakes <small>the truth, and under it the answer</small></h2>\
         \n{mistakes}</figure>\n\
         <footer>Written by Ferrocaffe {version}.</footer>\n</body>\n</html>\n",
        title = escaped(title),
        style = include_str!("page.css"),
        failures = failures.map(|failure| format!("<p class='notice bad'>{}</p>\n", escaped(&failure.error))).join(""),
        tiles = totals(evaluation).into_iter().map(tile).join(""),
        classes = classes(evaluation),
        confusion = confusion(evaluation).unwrap_or_default(),
        kind = if evaluation.accuracy.is_some() { "classes" } else { "boxes" },
        version = env!("CARGO_PKG_VERSION"),
    )
}

fn classes(evaluation: &Evaluation) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!("<tr>{}</tr>\n", cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escaped(cell))).join(""))
    };
    let rows = class_rows(evaluation).iter().enumerate().map(row).join("");
    format!("<figure><h2>Classes</h2><div class='scroll'><table>\n{rows}</table></div></figure>\n")
}

fn confusion(evaluation: &Evaluation) -> Option<String> {
    let counts = evaluation.confusion.as_ref().filter(|rows| rows.len() <= MOST_SHOWN_CLASSES)?;
    let names = evaluation.classes.iter().map(|class| escaped(&class.label)).collect_vec();
    let row = |(actual, counts): (usize, &Vec<usize>)| {
        let cell = |(predicted, &count): (usize, &usize)| {
            let tone = if predicted == actual { "good" } else { "bad" };
            let strength = 10 + 50 * count / evaluation.classes[actual].count.max(1);
            match count {
                0 => "<td></td>".to_owned(),
                _ => format!("<td style='--tone: var(--{tone}); --strength: {strength}%'>{count}</td>"),
            }
        };
        format!("<tr><th>{}</th>{}</tr>\n", names[actual], counts.iter().enumerate().map(cell).join(""))
    };
    Some(format!(
        "<figure><h2>Confusion <small>true classes in rows, predicted ones in columns</small></h2>\
         <div class='scroll'><table class='confusion'>\n<tr><td></td>{}</tr>\n{}</table></div></figure>\n",
        names.iter().map(|name| format!("<th class='upright'><span>{name}</span></th>")).join(""),
        counts.iter().enumerate().map(row).join(""),
    ))
}

fn mistake(Mistake { image, expected, found, picture }: &Mistake) -> String {
    let file = escaped(image.rsplit(std::path::is_separator).next().unwrap_or(image));
    let [image, expected, found] = [image, expected, found].map(|text| escaped(text));
    let picture = picture.as_ref().map(|jpeg| BASE64_STANDARD.encode(jpeg));
    let picture = picture.map(|jpeg| format!("<img alt='' src='data:image/jpeg;base64,{jpeg}'>")).unwrap_or_default();
    format!("<li title='{image}'>{picture}<b class='good'>{expected}</b><b class='bad'>{found}</b>{file}</li>\n")
}
