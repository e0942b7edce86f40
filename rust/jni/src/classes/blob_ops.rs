//! `BlobOps`: a blob's arithmetic, sharing and message form.

use std::sync::Arc;

use ferrocaffe_engine::{Blob, Storage, ensure};
use ferrocaffe_proto::weights::StoredBlob;

use super::engine::{decode, encode};
use crate::convert::Stateless;

pub(super) fn part(blob: &Blob, diff: bool) -> Storage {
    if diff { blob.diff() } else { blob.data() }
}

natives! {
    "BlobOps":

    fn sum(_this: Stateless, blob: Arc<Blob>, diff: bool, squares: bool) -> f32 {
        let term = |&value: &f32| if squares { f64::from(value).powi(2) } else { f64::from(value).abs() };
        part(&blob, diff).read(|values| values.iter().map(term).fold(0.0, |sum, term| sum + term) as f32)
    }

    fn scale(_this: Stateless, blob: Arc<Blob>, diff: bool, factor: f32) {
        part(&blob, diff).write(|values| values.iter_mut().for_each(|value| *value *= factor))
    }

    fn update(_this: Stateless, blob: Arc<Blob>) {
        let (data, diff) = (blob.data(), blob.diff().to_vec()?);
        ensure!(data.len() == diff.len(), State, "the blob was reshaped during its update");
        data.write(|values| values.iter_mut().zip(diff).for_each(|(value, step)| *value -= step))
    }

    fn share(_this: Stateless, blob: Arc<Blob>, owner: Arc<Blob>, diff: bool) {
        if diff { blob.share_diff(&owner) } else { blob.share_data(&owner) }
    }

    fn toProto(_this: Stateless, blob: Arc<Blob>, with_diff: bool) -> Vec<u8> {
        encode(&blob.to_stored(with_diff)?.into_proto())
    }

    fn fromProto(_this: Stateless, blob: Arc<Blob>, wire: Vec<u8>, reshape: bool) {
        blob.load(&StoredBlob::from_proto(&decode(&wire)?)?, reshape)
    }
}
