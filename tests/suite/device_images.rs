//! A device that makes its own inputs of bytes and of JPEG files gives the host's values.

use std::fs;
use std::path::Path;

use ferrocaffe::vision::{Classifier, Decoder, Mean, Photo, Preprocessor};
use ferrocaffe_data::db::{Backend, Record, Writer};
use ferrocaffe_data::image::{ChannelOrder, Encoding, Image, PixelLayout};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Blob, Net, Result, context, memory, settings};
use ferrocaffe_proto::schema::{BlobProto, Datum};
use ferrocaffe_tests::nets::{self, input, layer, pick};
use ferrocaffe_tests::{Executor, Outcome, Suite, environment};
use prost::Message;

const DEVICES: [Executor; 2] = [Executor::Fused, Executor::Cuda];

pub fn register(suite: &mut Suite) {
    suite.add_on(&DEVICES, "device_images::photos_give_the_hosts_bits", photos);
    suite.add_on(&DEVICES, "device_images::records_give_the_hosts_bits", records);
    suite.add_on(&DEVICES, "device_images::files_are_decoded_there", files);
    suite.add_on(&DEVICES, "device_images::a_bad_file_fails_only_itself", bad_files);
    suite.add_on(&DEVICES, "device_images::one_seed_gives_one_run", |executor| {
        let name = format!("device_images::one_seed_gives_one_run::{}", executor.name());
        environment::alone(&name, &[("FERROCAFFE_DECODER", "gpu")], || encoded_records(executor))
    });
    suite.add("device_images::the_cpu_refuses_a_gpus_decoder", || {
        let net = nets::net(&input("data", &[1, 3, 8, 8]), Executor::Cpu)?;
        let steps = Preprocessor::new([3, 8, 8])?.with_decoder(Decoder::Gpu);
        nets::refused(Classifier::new(net.into(), steps, Vec::new(), None), &["FERROCAFFE_DECODER", "runs on CPU"])
    });
}

/// By how many levels of 255 the executor's decoder may differ from the host's.
fn tolerance(executor: Executor) -> f32 {
    if executor.is_gpu() { 6.0 } else { 0.0 }
}

fn assert_within(levels: f32, values: &[f32], expected: &[f32], case: &str) {
    assert_eq!(values.len(), expected.len(), "{case}");
    let worst = values.iter().zip(expected).map(|(own, other)| (own - other).abs()).max_by(f32::total_cmp);
    assert!(worst.is_some_and(|worst| worst <= levels), "{case}: off by {worst:?}");
}

fn noise(rng: &mut Rng, count: usize) -> Vec<u8> {
    (0..count).map(|_| rng.below(256) as u8).collect()
}

fn jpeg(rng: &mut Rng, channels: usize) -> Result<Vec<u8>> {
    let [height, width] = [0; 2].map(|_| 70 + rng.below(60));
    Ok(Image::new(channels, height, width, noise(rng, channels * height * width))?.encode(Encoding::named("jpg")?)?)
}

/// Without a scale, so that differences are in levels.
fn random_steps(rng: &mut Rng) -> Result<Preprocessor> {
    let [channels, height, width] = [pick(rng, &[1, 3]), 90 + rng.below(40), 90 + rng.below(40)];
    let (steps, larger) =
        (Preprocessor::new([channels, height, width])?, [channels, height + 9, width + rng.below(20)]);
    let steps = if rng.below(2) == 0 { steps.with_rgb_order() } else { steps.with_kept_proportions() };
    match rng.below(3) {
        0 => steps.with_mean(Mean::Image { shape: larger, values: nets::noise(rng, larger.iter().product()) }),
        1 => steps.with_resize(larger[1], larger[2])?.with_mean(Mean::Values(nets::noise(rng, channels))),
        _ => Ok(steps),
    }
}

/// What the executor's device, and what the host, makes of the photos in a batch of this size.
fn both(steps: &Preprocessor, photos: &[Photo], size: usize, executor: Executor) -> Outcome<[Vec<f32>; 2]> {
    let (backend, blob) = (nets::net(&input("data", &[1]), executor)?.backend()?, Blob::default());
    let prepared = photos.iter().map(|photo| steps.prepare_for_device(photo)).collect::<Result<Vec<_>>>()?;
    steps.write_batch(&blob, &Vec::from_iter(&prepared), size, &*backend, 1)?;
    assert!(blob.data().device().is_some(), "the host wrote the batch");
    let mut expected = photos.iter().map(|photo| steps.apply(photo)).collect::<Result<Vec<_>>>()?.concat();
    expected.resize(blob.count(), 0.0);
    Ok([blob.data().to_vec()?, expected])
}

fn photos(executor: Executor) -> Outcome {
    for seed in 0..8 {
        let rng = &mut Rng::new(seed);
        let steps = random_steps(rng)?;
        let steps = steps.clone().with_scale(nets::noise(rng, steps.shape()[0]))?;
        let photo = |_| {
            let [height, width] = [0; 2].map(|_| 1 + rng.below(150));
            let layout = PixelLayout { height, width, stride: 3 * width, order: ChannelOrder::Rgb };
            Photo::Raw { bytes: Box::new(noise(rng, 3 * height * width)), layout }
        };
        let [values, expected] = both(&steps, &Vec::from_iter((0..3).map(photo)), 17, executor)?;
        assert_within(0.0, &values, &expected, &format!("seed {seed}"));
    }
    Ok(())
}

fn files(executor: Executor) -> Outcome {
    for seed in 0..8 {
        let rng = &mut Rng::new(seed);
        let steps = random_steps(rng)?;
        let made = (0..4).map(|index| Ok(Photo::Encoded { bytes: jpeg(rng, [3, 1][index % 2])?, name: String::new() }));
        let mut photos = made.collect::<Result<Vec<_>>>()?;
        // These are left to the host.
        let kinds = ["progressive.jpg", "mode_CMYK.jpg", "orientation_6.jpg"];
        photos.insert(1, Photo::File(environment::data().join("photos/kinds").join(pick(rng, &kinds))));
        photos.push(Photo::File(environment::data().join("photos/codes.jpg")));
        let is_deferred = |photo| Ok(steps.write(&steps.prepare_for_device(photo)?, &mut []).is_err());
        assert_eq!(photos.iter().map(is_deferred).collect::<Result<Vec<_>>>()?, [true, false, true, true, true, true]);
        let [values, expected] = both(&steps, &photos, 7, executor)?;
        assert_within(tolerance(executor), &values, &expected, &format!("seed {seed}"));
        let second = values.len() / 7..2 * values.len() / 7;
        assert_within(0.0, &values[second.clone()], &expected[second], &format!("seed {seed}, on the host"));
    }
    Ok(())
}

fn bad_files(executor: Executor) -> Outcome {
    let pooling = "pooling_param { pool: AVE global_pooling: true }";
    let net =
        nets::net(&(input("data", &[1, 3, 32, 32]) + &layer("means", "Pooling", "data", "means", pooling)), executor)?;
    let rng = &mut Rng::new(1);
    let mut files = (0..150).map(|_| jpeg(rng, 3)).collect::<Result<Vec<_>>>()?;
    files[3].truncate(2000);
    // Its scan names Huffman tables that do not exist, which only a decoder notices.
    let scan = files[70].windows(2).position(|marker| marker == [0xff, 0xda]).ok_or("it has no scan")?;
    files[70][scan + 6] = 0x33;
    let results = |decoder| -> Result<Vec<Result<Vec<f32>>>> {
        let steps = Preprocessor::new([3, 32, 32])?.with_decoder(decoder);
        let photo =
            |(index, bytes): (usize, &Vec<u8>)| Ok(Photo::Encoded { bytes: bytes.clone(), name: format!("#{index}") });
        let mut all = Vec::new();
        Classifier::new(net.clone().into(), steps, Vec::new(), None)?.classify(
            files.iter().enumerate().map(photo),
            3,
            |found| {
                all.push(found.map(|found| found.results.iter().map(|class| class.score).collect()));
                Ok(())
            },
        )?;
        Ok(all)
    };
    let (on_device, on_host) = (results(Decoder::Gpu)?, results(Decoder::Cpu)?);
    assert_eq!(on_device.len(), files.len());
    for (index, (own, expected)) in on_device.into_iter().zip(on_host).enumerate() {
        match index {
            3 | 70 => nets::refused(own, &[&format!("#{index}:")])?,
            _ => assert_within(tolerance(executor) / 10.0 + 1e-3, &own?, &expected?, &format!("photo {index}")),
        }
    }
    Ok(())
}

/// A Data layer that crops and mirrors at random.
fn data_net(path: &Path, transform: &str, executor: Executor) -> Result<Net> {
    let settings = format!(
        "data_param {{ source: {path:?} backend: LMDB batch_size: 13 }} transform_param {{ mirror: true {transform} }}"
    );
    context::set_random_seed(7);
    nets::net(&format!("state {{ phase: TRAIN }} {}", layer("data", "Data", "", "data", &settings)), executor)
}

fn batches(path: &Path, transform: &str, executor: Executor) -> Outcome<Vec<f32>> {
    let net = data_net(path, transform, executor)?;
    let batch = |_| net.forward().map_err(Into::into).and_then(|_| nets::data(&net, "data"));
    Ok((0..6).map(batch).collect::<Outcome<Vec<_>>>()?.concat())
}

fn store(path: &Path, datums: impl Iterator<Item = Datum>) -> Outcome {
    let record =
        |(index, datum): (usize, Datum)| Record { key: format!("{index:02}").into(), value: datum.encode_to_vec() };
    Ok(Writer::create(path, Backend::Lmdb)?.commit(&Vec::from_iter(datums.enumerate().map(record)))?)
}

fn records(executor: Executor) -> Outcome {
    let (folder, rng) = (tempfile::tempdir()?, &mut Rng::new(2));
    let (path, mean) = (folder.path().join("lmdb"), folder.path().join("mean.binaryproto"));
    let (channels, height, width) = (Some(4), Some(60), Some(71));
    store(
        &path,
        (0..9).map(|_| Datum { channels, height, width, data: Some(noise(rng, 4 * 60 * 71)), ..Datum::default() }),
    )?;
    let data = nets::noise(rng, 4 * 60 * 71);
    let image = BlobProto { num: Some(1), channels, height, width, data, ..Default::default() };
    fs::write(&mean, image.encode_to_vec())?;
    for transform in
        ["scale: 0.3", "crop_size: 53 mean_value: [1, 2, 3.5, 4]", &format!("crop_size: 57 mean_file: {mean:?}")]
    {
        assert_within(
            0.0,
            &batches(&path, transform, executor)?,
            &batches(&path, transform, Executor::Cpu)?,
            transform,
        );
    }
    Ok(())
}

fn encoded_records(executor: Executor) -> Outcome {
    const TRANSFORM: &str = "crop_size: 48 mean_value: 100";
    let (folder, rng) = (tempfile::tempdir()?, &mut Rng::new(3));
    let (path, files) = (folder.path().join("lmdb"), (0..9).map(|_| jpeg(rng, 3)).collect::<Result<Vec<_>>>()?);
    store(&path, files.into_iter().map(|file| Datum { data: Some(file), encoded: Some(true), ..Datum::default() }))?;
    let (net, before) = (data_net(&path, TRANSFORM, executor)?, memory::live_device_bytes());
    net.forward()?;
    assert!(memory::live_device_bytes() > before, "so small a batch goes to the device only for its files");
    let first = batches(&path, TRANSFORM, executor)?;
    assert_within(0.0, &batches(&path, TRANSFORM, executor)?, &first, "the second run");
    nets::refused(
        batches(&path, TRANSFORM, Executor::Cpu).map_err(|cause| format!("{cause:?}")),
        &["FERROCAFFE_DECODER"],
    )?;
    settings::set("decoder", "cpu")?;
    let on_host = batches(&path, TRANSFORM, Executor::Cpu)?;
    assert_within(tolerance(executor), &first, &on_host, "the host's run");
    Ok(())
}
