//! Batches that are large enough to be sent to a device ahead of their pass arrive whole and in order.

use ferrocaffe_data::db::{Backend, Record, Writer};
use ferrocaffe_proto::schema::Datum;
use ferrocaffe_tests::nets::{self, layer};
use ferrocaffe_tests::{Executor, Outcome, Suite};
use prost::Message;

const RECORDS: usize = 23;
const BATCH: usize = 4;
const SIDE: usize = 256;

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::OPTIMISED, "feeding::large_batches_arrive_in_order", large_batches);
}

fn large_batches(executor: Executor) -> Outcome {
    let folder = tempfile::tempdir()?;
    let (path, side) = (folder.path().join("lmdb"), Some(SIDE as i32));
    let record = |index: usize| {
        let data = Some(vec![index as u8; SIDE * SIDE]);
        let datum = Datum { channels: Some(1), height: side, width: side, data, ..Datum::default() };
        Record { key: format!("{index:02}").into(), value: datum.encode_to_vec() }
    };
    Writer::create(&path, Backend::Lmdb)?.commit(&Vec::from_iter((0..RECORDS).map(record)))?;
    let source = format!("data_param {{ source: {path:?} backend: LMDB batch_size: {BATCH} }}");
    let definition = layer("data", "Data", "", "data", &source)
        + &layer("doubled", "Power", "data", "doubled", "power_param { scale: 2 }")
        + &layer("means", "Reduction", "doubled", "means", "reduction_param { operation: MEAN axis: 1 }");
    let net = nets::net(&definition, executor)?;
    for pass in 0..30 {
        net.forward()?;
        let expected: Vec<f32> = (pass * BATCH..).take(BATCH).map(|index| 2.0 * (index % RECORDS) as f32).collect();
        assert_eq!(nets::data(&net, "means")?, expected, "pass {pass}");
        // The plan does not store this blob, so it comes from the batch again.
        if pass == 20 {
            assert_eq!(Vec::from_iter(nets::data(&net, "doubled")?.into_iter().step_by(SIDE * SIDE)), expected);
        }
    }
    Ok(())
}
