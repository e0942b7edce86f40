//! The evaluation of a detector, by the rules of PASCAL VOC since 2010.

use std::collections::BTreeMap;

use ferrocaffe_data::image::{ColorMode, Image, Mark};
use ferrocaffe_data::voc::{AnnotatedImage, Object};
use ferrocaffe_engine::boxes::{self, AveragePrecision, Verdict};
use ferrocaffe_engine::{Result, error};
use ferrocaffe_proto::headroom;

use super::{ClassScores, Evaluation, Mistake, Worst, class_named, label_of, picture, share};
use crate::vision::{Detection, Detector, Photo};

/// The least intersection over union of a detection and its object.
const LEAST_OVERLAP: f32 = 0.5;
/// Precision, recall and mistakes count the detections that `detect` reports by default.
const CONFIDENT: f32 = 0.5;
const PICTURE_SIDE: usize = 480;

/// Classes of [`Mark`], which choose its colour.
const ORANGE: usize = 0;
const RED: usize = 6;

#[derive(Default)]
struct Tally {
    objects: usize,
    verdicts: Vec<Verdict>,
}

impl Evaluation {
    /// A photo that cannot be read is named among the failures. `on_progress` hears how many are done.
    pub fn of_detector(
        detector: &Detector,
        images: &[AnnotatedImage],
        on_progress: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        let (labels, mut classes) = (detector.labels(), BTreeMap::new());
        for (image, Object { name, .. }) in
            images.iter().flat_map(|image| image.objects.iter().map(move |o| (image, o)))
        {
            if !classes.contains_key(name.as_str()) {
                let (file, hint) =
                    (image.annotation.display(), if labels.is_empty() { "; give their names" } else { "" });
                let unknown = || error!(File, "{file}: \"{name}\" is not one of the model's classes{hint}");
                classes.insert(name.as_str(), class_named(name, labels).ok_or_else(unknown)?);
            }
        }
        let (mut evaluation, mut tallies, mut worst) = (Self::default(), BTreeMap::new(), Worst(Vec::new()));
        let photos = images.iter().map(|image| Ok(Photo::File(image.image.clone())));
        detector.detect(photos, f32::MIN_POSITIVE, |found| {
            let image = &images[evaluation.images + evaluation.failures.len()];
            match found {
                Ok(found) => {
                    evaluation.images += 1;
                    let marks = judge(&image.objects, &classes, found.results, &mut tallies)?;
                    if !marks.is_empty() {
                        worst.add(marks.len() as f32, (image, marks));
                    }
                }
                Err(error) => evaluation.fail(image.image.display().to_string(), error.to_string()),
            }
            on_progress(evaluation.images + evaluation.failures.len())
        })?;
        evaluation.check_not_empty()?;

        let classes: Vec<_> = tallies.into_iter().map(|(class, tally)| tally.scores(class, labels)).collect();
        let precisions = || classes.iter().filter_map(|class| class.average_precision);
        let mean_average_precision = Some(precisions().sum::<f64>() / precisions().count().max(1) as f64);
        let mistakes = worst.into_items().map(|(AnnotatedImage { image, objects, .. }, marks)| {
            let count = |colour| marks.iter().filter(|mark| mark.class == colour).count();
            let photo = Image::read(image, ColorMode::Color).map_err(Into::into);
            Mistake {
                image: image.display().to_string(),
                expected: format!("{} to find", objects.iter().filter(|object| !object.is_difficult).count()),
                found: format!("{} missed, {} false", count(ORANGE), count(RED)),
                picture: photo.and_then(|photo| picture(photo, PICTURE_SIDE, marks)).ok(),
            }
        });
        Ok(Self { mean_average_precision, classes, mistakes: mistakes.collect(), ..evaluation })
    }
}

/// Adds one image to the tallies, and marks its false detections and missed objects.
fn judge(
    objects: &[Object],
    classes: &BTreeMap<&str, usize>,
    mut detections: Vec<Detection>,
    tallies: &mut BTreeMap<usize, Tally>,
) -> Result<Vec<Mark>> {
    let mark =
        |corners: [f32; 4], class, caption| Mark { corners: corners.map(|place| place as usize), class, caption };
    let class_of = |object: usize| classes[objects[object].name.as_str()];
    // For each object, the score of the detection that has taken it.
    let (mut taken, mut marks) = (vec![None; objects.len()], Vec::new());
    detections.sort_by(|a, b| b.class.score.total_cmp(&a.class.score));
    for Detection { class, corners } in detections {
        let (Ok(index), score) = (usize::try_from(class.index), class.score) else { continue };
        let candidates = (0..objects.len()).filter(|&object| class_of(object) == index);
        let closest = boxes::closest(&corners, candidates.map(|object| (object, objects[object].corners)), 0.0);
        let is_right = match closest.filter(|&(_, overlap)| overlap >= LEAST_OVERLAP) {
            Some((object, _)) if objects[object].is_difficult => continue,
            Some((object, _)) if taken[object].is_none() => taken[object].replace(score).is_none(),
            _ => false,
        };
        let verdicts = &mut tallies.entry(index).or_default().verdicts;
        headroom::try_reserve(verdicts, 1)?;
        verdicts.push(Verdict { score, is_right });
        if !is_right && score >= CONFIDENT {
            marks.push(mark(corners, RED, format!("false: {} {score:.2}", class.label)));
        }
    }
    for (index, object) in objects.iter().enumerate().filter(|(_, object)| !object.is_difficult) {
        tallies.entry(class_of(index)).or_default().objects += 1;
        if taken[index].is_none_or(|score| score < CONFIDENT) {
            marks.push(mark(object.corners, ORANGE, format!("missed: {}", object.name)));
        }
    }
    Ok(marks)
}

impl Tally {
    fn scores(mut self, index: usize, labels: &[String]) -> ClassScores {
        self.verdicts.sort_by(|a, b| b.score.total_cmp(&a.score));
        let count_right = |verdicts: &[Verdict]| verdicts.iter().filter(|verdict| verdict.is_right).count();
        let confident = &self.verdicts[..self.verdicts.partition_point(|verdict| verdict.score >= CONFIDENT)];
        ClassScores {
            index,
            label: label_of(index, labels),
            count: self.objects,
            precision: share(count_right(confident), confident.len()),
            recall: share(count_right(confident), self.objects),
            average_precision: (self.objects > 0)
                .then(|| AveragePrecision::MaxIntegral.of(&self.verdicts, self.objects)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vision::Classification;

    #[test]
    fn duplicates_are_false_and_difficult_objects_do_not_count() {
        let square = |left: f32| [left, 0.0, left + 10.0, 10.0];
        let object = |left, is_difficult| Object { name: "cat".into(), corners: square(left), is_difficult };
        let objects = [object(0.0, false), object(20.0, false), object(40.0, true), object(60.0, false)];
        let detection = |(left, score)| Detection {
            class: Classification { index: 1, label: "cat".into(), score },
            corners: square(left),
        };
        // By score: right, a duplicate, difficult, an overlap of 6/14, right.
        let detections = [(21.0, 0.3), (0.0, 0.9), (1.0, 0.8), (40.0, 0.7), (64.0, 0.6)].map(detection);
        let mut tallies = BTreeMap::new();
        let marks = judge(&objects, &[("cat", 1)].into(), detections.into(), &mut tallies).unwrap();
        let captions: Vec<_> = marks.iter().map(|mark| &*mark.caption).collect();
        assert_eq!(captions, ["false: cat 0.80", "false: cat 0.60", "missed: cat", "missed: cat"]);
        let scores = tallies.remove(&1).unwrap().scores(1, &[]);
        assert_eq!((scores.count, scores.precision, scores.recall), (3, Some(1.0 / 3.0), Some(1.0 / 3.0)));
        assert_eq!(scores.average_precision, Some((1.0 + 2.0 / 4.0) / 3.0));
    }

    #[test]
    fn precision_is_interpolated() {
        let verdicts = [false, true, true].into_iter().map(|is_right| Verdict { score: 0.4, is_right }).collect();
        let scores = Tally { objects: 2, verdicts }.scores(0, &[]);
        assert_eq!((scores.average_precision, scores.precision), (Some(2.0 / 3.0), None));
    }
}
