//! `Services`: what `org.ferrocaffe` needs beyond nets, blobs and solvers.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe::definition::strip_weights;
use ferrocaffe_data::mean;
use ferrocaffe_engine::{Blob, Net, Solver, memory};
use ferrocaffe_proto::schema::NetParameter;
use ferrocaffe_proto::{text, upgrade};
use prost::Name;

use super::engine::{decode, encode, malformed};
use crate::convert::Stateless;

natives! {
    "Services":

    fn liveHostBytes(_this: Stateless) -> i64 {
        Ok(memory::live_host_bytes() as i64)
    }

    fn liveDeviceBytes(_this: Stateless) -> i64 {
        Ok(memory::live_device_bytes() as i64)
    }

    fn withoutFillers(_this: Stateless, wire: Vec<u8>) -> Vec<u8> {
        let mut net: NetParameter = decode(&wire)?;
        upgrade::net(&mut net)?;
        strip_weights(&mut net);
        encode(&net)
    }

    fn parseNet(_this: Stateless, contents: Vec<u8>, source: String) -> Vec<u8> {
        text::to_binary(NetParameter::NAME, &contents, &source).map_err(malformed)
    }

    fn loadWeights(_this: Stateless, net: Arc<Net>, path: String) -> Vec<String> {
        net.load_weights(Path::new(&path))
    }

    fn loadWeightsFrom(_this: Stateless, net: Arc<Net>, caffemodel: Vec<u8>, source: String) -> Vec<String> {
        net.load_weights_from(&caffemodel, &source)
    }

    fn snapshot(_this: Stateless, solver: Arc<Solver>) -> String {
        Ok(solver.snapshot()?.state.display().to_string())
    }

    fn readBlobFile(_this: Stateless, path: String) -> Arc<Blob> {
        let blob = Blob::default();
        blob.load(&mean::read(Path::new(&path))?, true)?;
        Ok(Arc::new(blob))
    }
}
