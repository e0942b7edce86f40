//! Weights that do not suit the net.

use std::fs;

use ferrocaffe_engine::Net;
use ferrocaffe_tests::nets::{self, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, logs};
use log::Level;

use super::{classifier, dense};

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::DEVICES, "faults::a_failed_load_leaves_the_weights", failed_loads);
    suite.add_on(&Executor::DEVICES, "faults::a_partial_load_names_the_rest", partial_load);
}

/// The weights of a net whose first layer suits the classifier, as binary and as HDF5.
fn files_of(last_layer: &str) -> Outcome<(Net, [Vec<u8>; 2])> {
    let net = nets::net(&[&input("x", &[2, 5]), &dense("hidden", "x", 4), last_layer].concat(), Executor::Cpu)?;
    let folder = tempfile::tempdir()?;
    let [binary, hdf5] = ["weights.caffemodel", "weights.h5"].map(|name| folder.path().join(name));
    net.save(&binary)?;
    net.save_hdf5(&hdf5, false)?;
    Ok((net, [fs::read(binary)?, fs::read(hdf5)?]))
}

fn failed_loads(executor: Executor) -> Outcome {
    let net = nets::net(&classifier(), executor)?;
    net.forward()?;
    let before = nets::weights(&net)?;
    let refuse = |bytes: &[u8], facts: &[&str]| {
        refused(net.load_weights_from(bytes, "given.caffemodel"), &[facts, &["given.caffemodel"]].concat())?;
        assert_eq!(nets::weights(&net)?, before);
        Outcome::Ok(())
    };
    let unbiased =
        layer("scores", "InnerProduct", "hidden", "y", "inner_product_param { num_output: 3 bias_term: false }");
    for (last_layer, facts) in
        [(dense("scores", "hidden", 7), ["'scores'", "7x4", "3x4"]), (unbiased, ["'scores'", "1 blobs", "2 param"])]
    {
        files_of(&last_layer)?.1.iter().try_for_each(|bytes| refuse(bytes, &facts))?;
    }
    for bytes in files_of(&dense("scores", "hidden", 3))?.1 {
        refuse(&bytes[..bytes.len() * 3 / 4], &[])?;
    }
    refuse(b"", &["empty"])?;
    refuse(b"<!DOCTYPE html><html><body>Not found</body></html>", &["HTML"])?;
    refuse(classifier().as_bytes(), &["text"])?;

    let stranger = nets::net(&(input("x", &[2, 5]) + &dense("other", "x", 4)), executor)?;
    refused(stranger.load_weights_from(&files_of("")?.1[0], "given.caffemodel"), &["no layer", "other", "hidden"])
}

fn partial_load(executor: Executor) -> Outcome {
    let (source, files) = files_of(&dense("renamed", "hidden", 3))?;
    for bytes in files {
        let net = nets::net(&classifier(), executor)?;
        net.forward()?;
        let before = nets::weights(&net)?;
        let (untouched, warnings) = logs::capture(Level::Warn, || net.load_weights_from(&bytes, "given"));
        assert_eq!(untouched?, ["scores"]);
        assert!(matches!(&warnings[..], [warning] if warning.contains("scores")), "{warnings:?}");
        assert_eq!(nets::weights(&net)?, [&nets::weights(&source)?[..2], &before[2..]].concat());
    }
    Ok(())
}
