//! Takes photos through a net from one int8 layer to the next: for the ranges of their inputs, and for their errors.

use std::collections::BTreeMap;
use std::ops::Range;

use ferrocaffe_data::preprocess::Prepared;
use ferrocaffe_engine::ir::Calibration;
use ferrocaffe_engine::{Blob, Net, NetLayer, Result, ensure};

use super::LayerError;
use super::agreement::Squares;
use super::biases::Shifts;
use super::ranges::{Extremes, Histogram};
use crate::vision::ImageModel;

type Tick<'a> = &'a mut dyn FnMut() -> Result<()>;

pub(super) struct Stepper<'a> {
    net: Net,
    model: &'a ImageModel,
    photos: &'a [Prepared],
    /// Each layer that can run in int8, with those after it that only scale and shift its channels.
    spans: Vec<Range<usize>>,
}

impl<'a> Stepper<'a> {
    pub fn new(net: Net, model: &'a ImageModel, photos: &'a [Prepared]) -> Self {
        let layers = net.layers();
        let follows = |pair: &&[NetLayer]| {
            matches!(pair[1].type_name(), "BatchNorm" | "BN" | "Scale" | "Bias") && pair[1].bottoms == pair[0].tops
        };
        let span =
            |index: usize| index..index + 1 + layers[index..].windows(2).take_while(|pair| follows(pair)).count();
        let spans = (0..layers.len()).filter(|&index| layers[index].int8_axis().is_some()).map(span).collect();
        Self { net, model, photos, spans }
    }

    /// Runs each photo. `visit` is to run each span, once its inputs are there.
    fn run(&self, tick: Tick<'_>, mut visit: impl FnMut(&NetLayer, Range<usize>) -> Result<()>) -> Result<()> {
        for photo in self.photos {
            for (input, tensor) in self.net.inputs().zip(self.model.inputs_for(photo)?) {
                input.blob.reshape(&tensor.shape)?;
                input.blob.data().set(&tensor.values)?;
            }
            let mut next = 0;
            for span in &self.spans {
                self.net.forward_range(next..span.start)?;
                visit(&self.net.layers()[span.start], span.clone())?;
                next = span.end;
            }
            tick()?;
        }
        Ok(())
    }

    /// Shows `visit` each input of each int8 layer.
    fn inputs(&self, tick: Tick<'_>, mut visit: impl FnMut(&str, &[f32]) -> Result<()>) -> Result<()> {
        self.run(tick, |layer, span| {
            layer
                .io
                .bottoms
                .iter()
                .try_for_each(|bottom| bottom.data().read(|values| visit(layer.name(), values))?)?;
            self.net.forward_range(span).map(drop)
        })
    }

    /// It takes two rounds.
    pub fn calibrate(&self, tick: Tick<'_>) -> Result<Calibration> {
        let mut extremes: BTreeMap<String, Extremes> = BTreeMap::new();
        self.inputs(tick, |name, values| {
            let are_finite = extremes.entry(name.to_owned()).or_default().add(values);
            ensure!(
                are_finite,
                InvalidArgument,
                "the input of layer '{name}' is not finite; is the preprocessing right?"
            );
            Ok(())
        })?;
        let mut histograms: BTreeMap<_, _> =
            extremes.into_iter().map(|(name, extremes)| (name, Histogram::new(extremes))).collect();
        self.inputs(tick, |name, values| {
            histograms.get_mut(name).into_iter().for_each(|histogram| histogram.add(values));
            Ok(())
        })?;
        Ok(histograms.into_iter().map(|(name, histogram)| (name, histogram.quantization())).collect())
    }

    /// `twin` is a replica in int8, whose layers get the inputs of this net's. The shifts are by the int8 layer's name.
    pub fn errors(
        &self,
        twin: Net,
        calibration: &Calibration,
        tick: Tick<'_>,
    ) -> Result<(Vec<LayerError>, BTreeMap<String, Shifts>)> {
        super::apply(calibration, &twin)?;
        let mut squares: BTreeMap<String, Squares> = BTreeMap::new();
        let of_span = |span: &Range<usize>| {
            Some((self.net.layers()[span.start].name().to_owned(), Shifts::new(&self.net, span.end - 1)?))
        };
        let mut shifts: BTreeMap<String, Shifts> = self.spans.iter().filter_map(of_span).collect();
        // Layers of one name share their weights, but perhaps not what follows them.
        shifts.retain(|name, _| {
            self.spans.iter().filter(|span| self.net.layers()[span.start].name() == name).count() == 1
        });
        self.run(tick, |layer, span| {
            // The top of a Split shares its root's memory.
            for index in layer.bottoms.iter().flat_map(|&bottom| [self.net.blobs()[bottom].root, bottom]) {
                twin.blobs()[index].blob.copy_from(&self.net.blobs()[index].blob, false, true)?;
            }
            let tops = |net: &Net| -> Result<Vec<Blob>> {
                let tops = &net.layers()[span.end - 1].io.tops;
                tops.iter().for_each(|top| top.data().keep());
                net.forward_range(span.clone()).map(|_| tops.clone())
            };
            for (exact, rough) in tops(&self.net)?.iter().zip(tops(&twin)?) {
                let (shape, exact, rough) = (exact.shape(), exact.data().to_vec()?, rough.data().to_vec()?);
                squares.entry(layer.name().to_owned()).or_default().add(&exact, &rough);
                shifts.get_mut(layer.name()).into_iter().for_each(|shifts| shifts.add(&shape, &exact, &rough));
            }
            Ok(())
        })?;
        let report = |span: &Range<usize>| {
            let layer = &self.net.layers()[span.start];
            let error = squares.remove(layer.name())?.relative_error();
            Some(LayerError {
                name: layer.name().to_owned(),
                type_name: layer.type_name().to_owned(),
                error,
                int8: true,
            })
        };
        Ok((self.spans.iter().filter_map(report).collect(), shifts))
    }
}
