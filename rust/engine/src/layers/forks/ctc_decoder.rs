//! CTCGreedyDecoder: the likeliest class of each time step, without blanks and repetitions.
//!
//! From scores of the shape time x items x classes it makes items x time x 1 x 1 labels, padded with -1.

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::CtcDecoderParameter;

use crate::layers::{HostIo, HostLayer, Logic, Setup};
use crate::shape::describe;
use crate::{Result, ensure, error};

struct Decoder(CtcDecoderParameter);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    super::refuse_in_place(setup)?;
    setup.set_forced_backward(0, false);
    Logic::host(Decoder(setup.definition.ctc_decoder_param.unwrap_or_default()))
}

impl Decoder {
    /// The numbers of time steps, items and classes, and the blank class.
    fn sizes(&self, io: &HostIo) -> Result<[usize; 4]> {
        let shape = io.bottoms[0].shape();
        let [steps, items, classes @ (1..)] = shape[..] else {
            return Err(error!(Shape, "shape {} is not time steps x items x classes", describe(&shape)));
        };
        let blank = usize::try_from(self.0.blank_index()).unwrap_or(classes - 1);
        ensure!(blank < classes, Shape, "blank_index is {blank}, but there are {classes} classes");
        Ok([steps, items, classes, blank])
    }
}

impl HostLayer for Decoder {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        let [steps, items, ..] = self.sizes(io)?;
        io.tops[0].reshape(&[items, steps, 1, 1])
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let [steps, items, classes, blank] = self.sizes(io)?;
        let mut labels = headroom::try_with_capacity(items * steps)?;
        io.bottoms[0].data().read(|scores| {
            for item in 0..items {
                let mut previous = None;
                for step in 0..steps {
                    let scores = &scores[(step * items + item) * classes..][..classes];
                    let best =
                        (1..classes).fold(0, |best, class| if scores[class] > scores[best] { class } else { best });
                    let is_repeated = previous.replace(best) == Some(best) && self.0.ctc_merge_repeated();
                    labels.extend((best != blank && !is_repeated).then_some(best as f32));
                }
                labels.resize((item + 1) * steps, -1.0);
            }
        })?;
        io.tops[0].data().set(&labels)
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        super::pass_no_gradient(io)
    }
}
