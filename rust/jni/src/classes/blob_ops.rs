//! `BlobOps`: a blob's arithmetic, sharing and message form.

use std::sync::Arc;

use ferrocaffe_engine::{Blob, context, filler};
use ferrocaffe_proto::weights::StoredBlob;

use super::engine::{decode, encode};
use crate::convert::Stateless;

natives! {
    "BlobOps":

    fn sum(_this: Stateless, blob: Arc<Blob>, diff: bool, squares: bool) -> f32 {
        if squares { blob.sumsq(diff) } else { blob.asum(diff) }
    }

    fn scale(_this: Stateless, blob: Arc<Blob>, diff: bool, factor: f32) {
        blob.scale(diff, factor)
    }

    fn update(_this: Stateless, blob: Arc<Blob>) {
        blob.update()
    }

    fn share(_this: Stateless, blob: Arc<Blob>, owner: Arc<Blob>, diff: bool) {
        if diff { blob.share_diff(&owner) } else { blob.share_data(&owner) }
    }

    fn fill(_this: Stateless, blob: Arc<Blob>, param: Vec<u8>) {
        filler::fill(&blob, &decode(&param)?)
    }

    fn randomBits(_this: Stateless) -> i64 {
        Ok(context::fork_rng().next_u64().cast_signed())
    }

    fn toProto(_this: Stateless, blob: Arc<Blob>, with_diff: bool) -> Vec<u8> {
        encode(&blob.to_stored(with_diff)?.into_proto())
    }

    fn fromProto(_this: Stateless, blob: Arc<Blob>, wire: Vec<u8>, reshape: bool) {
        blob.load(&StoredBlob::from_proto(&decode(&wire)?)?, reshape)
    }
}
