//! The server: each request gets what it would get alone, whatever it shares a batch or a queue with.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ferrocaffe::serving::{Input, Listener, Server, ServerOptions, Ticket};
use ferrocaffe::{Model, Predictor, Tensor};
use ferrocaffe_engine::layers::{HostIo, HostLayer, Logic, Setup, registry};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{ErrorKind, Result};
use ferrocaffe_proto::text;
use ferrocaffe_tests::nets::{self, input, layer, noise, pick, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, environment, logs, relative_error};

const HOUR: Duration = Duration::from_secs(3600);
const DEADLINE: Duration = Duration::from_secs(120);

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::OPTIMISED, "serving::only_outputs_per_item_are_batched", only_per_item);
    suite.add_on(&Executor::OPTIMISED, "serving::detections_go_to_their_own_requests", detections);
    suite.add_on(&Executor::OPTIMISED, "serving::many_callers_get_their_own_results", many_callers);
    suite.add_on(&Executor::OPTIMISED, "serving::a_bad_request_fails_only_itself", bad_request);
    suite.add_on(&Executor::OPTIMISED, "serving::large_requests_arrive_whole", large_requests);
    suite.add("serving::random_nets_answer_as_they_do_alone", random_nets);
    suite.add("serving::a_full_queue_refuses_and_a_cancellation_makes_room", full_queue);
    suite.add("serving::a_lone_request_waits_no_longer_than_the_delay", lone_request);
    // These change the process's layer types and its level of logging.
    let mut add_alone = |name: &'static str, test: fn() -> Outcome| {
        suite.add(name, move || environment::alone(name, &[], test));
    };
    add_alone("serving::a_panic_fails_one_request", a_panic);
    add_alone("serving::warming_up_plans_every_worker_and_counts_nothing", warm_up);
}

/// A model with random positive weights, and the two ways to run it.
struct Served {
    server: Server,
    alone: Predictor,
}

impl Served {
    fn new(layers: &str, executor: Executor, options: ServerOptions) -> Outcome<Self> {
        let (net, mut rng) = (nets::net(layers, Executor::Reference)?, Rng::new(1));
        for data in net.params().iter().map(|param| param.blob.data()) {
            data.set(&Vec::from_iter(noise(&mut rng, data.len()).iter().map(|value| 0.3 + 0.29 * value)))?;
        }
        let weights = ferrocaffe::WeightsFile::decode(&prost::Message::encode_to_vec(&net.to_proto(false)?), "weights");
        let files = (!net.params().is_empty()).then_some(weights);
        let model = Arc::new(Model::new(&text::parse(layers.as_bytes(), "net")?, None, files, executor.options())?);
        let alone = Predictor::new(model.clone(), Executor::Reference.options())?;
        Ok(Self { server: Server::new(model, executor.options(), options)?, alone })
    }

    /// Its batches leave when they are full or it is closed, and never by the clock.
    fn batching(layers: &str, executor: Executor, max_batch: usize) -> Outcome<Self> {
        Self::new(
            layers,
            executor,
            ServerOptions { workers: Some(1), max_batch, max_delay: HOUR, ..Default::default() },
        )
    }

    fn submit(&self, x: &Tensor, outputs: &[&str]) -> Result<Ticket> {
        self.server.submit(vec![x.clone()], outputs.iter().map(|&name| name.to_owned()).collect(), None)
    }

    fn check(&self, x: &Tensor, outputs: &[&str], ticket: &Ticket) {
        let expected = self.alone.predict(&[&x.values], std::slice::from_ref(&x.shape), outputs);
        match (ticket.wait(), expected) {
            (Ok(actual), Ok(expected)) => {
                assert_eq!(actual.len(), expected.len());
                for (actual, expected) in actual.iter().zip(&expected) {
                    assert_eq!(actual.shape, expected.shape);
                    let error = relative_error(&actual.values, &expected.values, 1e-3);
                    assert!(error < 1e-4, "{actual:?} is not {expected:?}");
                }
            }
            (actual, expected) => assert_eq!(actual, expected),
        }
    }

    /// Submits all, closes the server, checks each result, and returns the number of passes.
    fn passes_for(&self, inputs: &[Tensor], outputs: &[&str]) -> Outcome<u64> {
        let tickets = inputs.iter().map(|x| self.submit(x, outputs)).collect::<Result<Vec<_>>>()?;
        self.server.close();
        inputs.iter().zip(&tickets).for_each(|(x, ticket)| self.check(x, outputs, ticket));
        Ok(self.server.statistics().passes)
    }
}

fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    Tensor { shape: shape.to_vec(), values: noise(rng, shape.iter().product()) }
}

fn convolution(name: &str, bottom: &str, filters: usize) -> String {
    layer(name, "Convolution", bottom, name, &format!("convolution_param {{ num_output: {filters} kernel_size: 1 }}"))
}

/// A layer's type, number of bottoms and settings, and whether it keeps the items of 2x2x2x2 apart.
const LAYERS: &[(&str, usize, &str, bool)] = &[
    ("Convolution", 1, "convolution_param { num_output: 2 kernel_size: 1 }", true),
    ("InnerProduct", 1, "inner_product_param { num_output: 3 }", true),
    ("InnerProduct", 1, "inner_product_param { num_output: 3 axis: 0 }", false),
    ("Softmax", 1, "", true),
    ("Softmax", 1, "softmax_param { axis: 0 }", false),
    ("Softmax", 1, "softmax_param { axis: -4 }", false),
    ("BatchNorm", 1, "", true),
    ("BatchNorm", 1, "batch_norm_param { use_global_stats: false }", false),
    ("MVN", 1, "mvn_param { across_channels: true }", true),
    ("Concat", 2, "", true),
    ("Concat", 2, "concat_param { axis: 0 }", false),
    ("Concat", 2, "concat_param { concat_dim: 0 }", false),
    ("Tile", 1, "tile_param { tiles: 2 }", true),
    ("Tile", 1, "tile_param { tiles: 2 axis: 0 }", false),
    ("Permute", 1, "permute_param { order: [0, 2, 3, 1] }", true),
    ("Permute", 1, "permute_param { order: [1, 0, 2, 3] }", false),
    ("Reshape", 1, "reshape_param { shape { dim: [-1, 4] } }", true),
    ("Reshape", 1, "reshape_param { shape { dim: [2, -1] } }", false),
    ("Flatten", 1, "flatten_param { axis: 0 }", true),
    ("Reduction", 1, "reduction_param { axis: 1 }", true),
    ("Reduction", 1, "", false),
    ("ArgMax", 1, "argmax_param { axis: 1 }", true),
    ("ArgMax", 1, "argmax_param { axis: 0 }", false),
    ("Scale", 2, "scale_param { axis: 0 }", true),
    ("Scale", 1, "scale_param { axis: 0 }", false),
    ("Eltwise", 2, "eltwise_param { operation: PROD }", true),
    ("EuclideanLoss", 2, "", false),
];

fn listed(&(kind, bottoms, settings, _): &(&str, usize, &str, bool), bottom: &str, top: &str) -> String {
    layer(top, kind, &format!("{bottom} ").repeat(bottoms), top, settings)
}

fn only_per_item(executor: Executor) -> Outcome {
    let (shape, mut rng) = ([2, 2, 2, 2], Rng::new(2));
    let inputs = [(); 3].map(|()| random(&mut rng, &shape));
    for case in LAYERS {
        let served = Served::batching(&(input("x", &shape) + &listed(case, "x", "y")), executor, 8)?;
        assert_eq!(served.passes_for(&inputs, &["y"])?, if case.3 { 1 } else { 3 }, "{case:?}");
    }
    // A layer that mixes items spoils what shares its memory, but no other branch.
    let mixing = |top| layer("mix", "Softmax", "flat", top, "softmax_param { axis: 0 }");
    let head = input("x", &shape) + &convolution("a", "x", 2) + &layer("flat", "Flatten", "a", "flat", "");
    assert_eq!(Served::batching(&(head.clone() + &mixing("y")), executor, 8)?.passes_for(&inputs, &["a"])?, 1);
    assert_eq!(Served::batching(&(head + &mixing("flat")), executor, 8)?.passes_for(&inputs, &["a"])?, 3);
    Ok(())
}

fn random_nets() -> Outcome {
    let (mut rng, mut batched, mut alone) = (Rng::new(3), 0, 0);
    let choices = Vec::from_iter(LAYERS.iter().filter(|case| case.0 != "ArgMax"));
    for _ in 0..300 {
        let shape = [1 + rng.below(2), 2, 1 + rng.below(2), 2];
        let mut layers = input("x", &shape);
        for [bottom, top] in [["x", "a"], ["a", "b"], ["b", "y"]] {
            layers += &listed(pick(&mut rng, &choices), bottom, top);
        }
        if nets::net(&layers, Executor::Reference).is_ok() {
            let inputs = Vec::from_iter((0..2 + rng.below(4)).map(|_| random(&mut rng, &shape)));
            let passes = Served::batching(&layers, Executor::Reference, 10)?.passes_for(&inputs, &["y", "a"])?;
            *if passes == 1 { &mut batched } else { &mut alone } += 1;
        }
    }
    assert!(batched > 20 && alone > 20, "{batched} nets were batched, and {alone} were not");
    Ok(())
}

fn detections(executor: Executor) -> Outcome {
    let settings = "detection_output_param { num_classes: 2 confidence_threshold: 0.3 keep_top_k: 3 }";
    let layers = [
        input("x", &[1, 2, 3, 3]),
        convolution("offsets", "x", 4),
        layer("scores", "Flatten", "x", "scores", ""),
        layer("boxes", "PriorBox", "x x", "boxes", "prior_box_param { min_size: 2 }"),
        layer("y", "DetectionOutput", "offsets scores boxes", "y", settings),
    ];
    let mut rng = Rng::new(4);
    for images in [1, 2] {
        let mut inputs = [(); 5].map(|()| random(&mut rng, &[images, 2, 3, 3]));
        // Nothing is found in this one.
        inputs[2].values.fill(0.0);
        assert_eq!(Served::batching(&layers.concat(), executor, 16)?.passes_for(&inputs, &["y", "boxes"])?, 1);
    }
    Ok(())
}

fn small_net() -> String {
    input("x", &[1, 3, 4, 4]) + &convolution("a", "x", 4) + &layer("y", "Softmax", "a", "y", "")
}

fn many_callers(executor: Executor) -> Outcome {
    let max_delay = Duration::from_micros(200);
    let options = ServerOptions { workers: Some(3), max_batch: 5, max_delay, ..Default::default() };
    let served = &Served::new(&small_net(), executor, options)?;
    let call = |seed: u64| {
        let mut rng = Rng::new(seed);
        for _ in 0..40 {
            // Two channels are an error.
            let shape = [pick(&mut rng, &[1, 1, 2, 7]), pick(&mut rng, &[3, 3, 3, 2]), 4, 4 + rng.below(2)];
            let (x, outputs) = (random(&mut rng, &shape), pick(&mut rng, &[&["y"][..], &["a", "y"]]));
            let ticket = served.submit(&x, outputs).unwrap();
            if rng.below(8) > 0 || !ticket.cancel() {
                served.check(&x, outputs, &ticket);
            }
        }
    };
    thread::scope(|scope| (0..12).for_each(|seed| _ = scope.spawn(move || call(seed))));
    let counts = served.server.statistics();
    assert_eq!([counts.accepted, counts.queued, counts.running, counts.rejected], [480, 0, 0, 0]);
    assert_eq!(counts.succeeded + counts.failed + counts.cancelled, 480);
    assert_eq!([counts.latency.count(), counts.queue_time.count()], [counts.succeeded + counts.failed; 2]);
    Ok(())
}

fn bad_request(executor: Executor) -> Outcome {
    let layers = input("x", &[1, 1]) + &layer("y", "Embed", "x", "y", "embed_param { input_dim: 5 num_output: 2 }");
    let served = Served::batching(&layers, executor, 4)?;
    let inputs = [1.0, 9.0, 3.0, 4.0, 2.0, 0.0].map(|index| Tensor { shape: vec![1, 1], values: vec![index] });
    // The first batch fails and its four run alone; the second is whole.
    assert_eq!(served.passes_for(&inputs, &["y"])?, 6);
    let counts = served.server.statistics();
    assert_eq!([counts.succeeded, counts.failed], [5, 1]);
    refused(served.submit(&inputs[0], &["y"]), &["closed"])
}

fn full_queue() -> Outcome {
    let options = ServerOptions { workers: Some(1), queue_capacity: 2, ..Default::default() };
    let (served, x) = (Served::new(&small_net(), Executor::Cpu, options)?, random(&mut Rng::new(5), &[1, 3, 4, 4]));
    let ((is_held, held), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let hold: Listener = Box::new(move |_| _ = (is_held.send(()), released.recv()));
    let first = served.server.submit(vec![x.clone()], vec!["y".into()], Some(hold))?;
    held.recv_timeout(DEADLINE)?;

    let [second, third] = [served.submit(&x, &["y"])?, served.submit(&x, &["y"])?];
    let refusal = served.submit(&x, &["y"]).err().ok_or("the queue took too many")?;
    assert_eq!(refusal.kind(), ErrorKind::Overloaded);
    assert!(second.cancel() && !second.cancel() && !first.cancel());
    refused(second.wait(), &["cancelled"])?;
    let fourth = served.submit(&x, &["y"])?;
    drop(release);
    [first, third, fourth].iter().for_each(|ticket| served.check(&x, &["y"], ticket));
    let counts = served.server.statistics();
    assert_eq!([counts.accepted, counts.rejected, counts.cancelled, counts.succeeded], [4, 1, 1, 3]);
    Ok(())
}

fn lone_request() -> Outcome {
    let max_delay = Duration::from_millis(20);
    let options = ServerOptions { max_batch: 8, max_delay, ..Default::default() };
    let (served, x) = (Served::new(&small_net(), Executor::Cpu, options)?, random(&mut Rng::new(6), &[1, 3, 4, 4]));
    served.check(&x, &["y"], &served.submit(&x, &["y"])?);
    assert!(served.server.statistics().queue_time.total() >= max_delay);

    // With a queue that is shorter than a batch, waiting for more would be in vain.
    let options = ServerOptions { max_batch: 8, max_delay: HOUR, queue_capacity: 2, ..Default::default() };
    let served = Served::new(&small_net(), Executor::Cpu, options)?;
    let (ended, end) = mpsc::channel();
    served.submit(&x, &["y"])?;
    served.server.submit(vec![x], vec!["y".into()], Some(Box::new(move |failure| _ = ended.send(failure.cloned()))))?;
    assert_eq!(end.recv_timeout(DEADLINE)?, None);
    Ok(())
}

struct Brittle;

impl HostLayer for Brittle {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        io.tops[0].reshape(&io.bottoms[0].shape())
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let values = io.bottoms[0].data().to_vec()?;
        if values[0] < 0.0 {
            std::panic::resume_unwind(Box::new("it is negative"));
        }
        io.tops[0].data().set(&values)
    }
}

/// So many values go straight to a device: from a batch's requests, or from the caller of one that runs alone.
fn large_requests(executor: Executor) -> Outcome {
    let (layers, rng) = (input("x", &[1, 3, 4, 4]) + &convolution("y", "x", 2), &mut Rng::new(9));
    let inputs = Vec::from_iter((0..5).map(|_| random(rng, &[1, 3, 173, 211])));
    assert_eq!(Served::batching(&layers, executor, 6)?.passes_for(&inputs, &["y"])?, 1);

    let served = Served::batching(&layers, executor, 2)?;
    let submit = |x: &Tensor| {
        let staged = served.server.staging_for(&x.shape);
        assert_eq!(staged.is_some(), executor != Executor::Cpu);
        let Some(mut staged) = staged else { return served.submit(x, &["y"]) };
        staged.values_mut().copy_from_slice(&x.values);
        served.server.submit(vec![Input::Pinned(staged)], vec!["y".into()], None)
    };
    // Later pairs get the first one's buffers.
    for pair in inputs.windows(2) {
        let tickets = [submit(&pair[0])?, submit(&pair[1])?];
        pair.iter().zip(&tickets).for_each(|(x, ticket)| served.check(x, &["y"], ticket));
    }

    let (served, x) = (Served::batching(&layers, executor, 6)?, random(rng, &[4, 3, 173, 211]));
    assert!(served.server.upload_for(&[3, 3, 173, 211]).is_none(), "two of those would share a pass");
    let upload = served.server.upload_for(&x.shape);
    assert_eq!(upload.is_some(), executor != Executor::Cpu);
    if let Some(upload) = upload {
        refused(upload.write(&[&x.values[1..]]), &["values were given"])?;
        upload.write(&[&x.values[..7], &[], &x.values[7..]])?;
        served.check(&x, &["y"], &served.server.submit(vec![Input::Device(upload)], vec!["y".into()], None)?);
    }
    Ok(())
}

fn a_panic() -> Outcome {
    let create = |setup: &mut Setup<'_>| setup.expect(1..=1, 1..=1).and_then(|()| Logic::host(Brittle));
    let layers = input("x", &[1]) + &layer("y", "Brittle", "x", "y", "");
    registry::register("Brittle", Arc::new(create))?;
    let served = Served::batching(&layers, Executor::Cpu, 3)?;
    let inputs = [1.0, -1.0, 2.0].map(|value| Tensor { shape: vec![1], values: vec![value] });
    let tickets = inputs.iter().map(|x| served.submit(x, &["y"])).collect::<Result<Vec<_>>>()?;
    [0, 2].into_iter().for_each(|index| served.check(&inputs[index], &["y"], &tickets[index]));
    refused(tickets[1].wait(), &["a fault in Ferrocaffe", "it is negative"])
}

fn warm_up() -> Outcome {
    let options = ServerOptions { workers: Some(2), max_batch: 6, ..Default::default() };
    let (served, x) = (Served::new(&small_net(), Executor::Cpu, options)?, random(&mut Rng::new(7), &[1, 3, 4, 4]));
    let (outcome, records) = logs::capture(log::Level::Debug, || served.server.warm_up(vec![x], vec!["y".into()]));
    outcome?;
    // Batches of 6, 4, 2 and 1.
    assert_eq!(records.iter().filter(|record| record.contains("Plan for")).count(), 2 * 4);
    assert_eq!(served.server.statistics().passes, 0);
    refused(served.server.warm_up(vec![random(&mut Rng::new(8), &[1, 2, 4, 4])], vec!["y".into()]), &["channels"])
}
