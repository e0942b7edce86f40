//! What plans and first passes cost in memory, and that it is given back.

use std::sync::Arc;

use ferrocaffe::Predictor;
use ferrocaffe_engine::Net;
use ferrocaffe_engine::memory::live_host_bytes;
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_tests::nets::{self, input, layer};
use ferrocaffe_tests::{Executor, Outcome, Suite, environment, logs};
use log::Level;

use crate::meter;

const FIRST_PREDICTION: &str = "plan_cache::a_first_prediction_replays_nothing";

pub fn register(suite: &mut Suite) {
    let mut add_alone = |name: &'static str, mebibytes: &'static str, test: fn() -> Outcome| {
        suite.add(name, move || environment::alone(name, &[("FERROCAFFE_PLAN_CACHE_MIB", mebibytes)], test));
    };
    add_alone("plan_cache::a_pyramid_keeps_its_plans", "", a_pyramid_keeps_its_plans);
    add_alone("plan_cache::all_nets_share_one_budget", "1", all_nets_share_one_budget);
    add_alone("plan_cache::two_plans_need_no_budget", "0", two_plans_need_no_budget);
    add_alone("plan_cache::shared_constants_count_once", "1", shared_constants_count_once);
    #[cfg(target_os = "linux")]
    add_alone("plan_cache::freed_pages_go_back_to_the_system", "", freed_pages_go_back_to_the_system);
    suite.add("plan_cache::a_replica_copies_no_definition", a_replica_copies_no_definition);
    suite.add_on(&Executor::OPTIMISED, FIRST_PREDICTION, |executor| {
        environment::alone(&format!("{FIRST_PREDICTION}::{}", executor.name()), &[], || replays_nothing(executor))
    });
}

fn convolution(name: &str, bottom: &str, filters: usize) -> String {
    let settings = format!("num_output: {filters} kernel_size: 3 pad: 1 weight_filler {{ value: 0.1 }}");
    layer(name, "Convolution", bottom, name, &format!("convolution_param {{ {settings} }}"))
}

fn small_net() -> Outcome<Net> {
    let layers = [convolution("a", "x", 4), layer("relu", "ReLU", "a", "a", ""), convolution("y", "a", 2)];
    Ok(nets::net(&(input("x", &[1, 3, 4, 4]) + &layers.concat()), Executor::Cpu)?)
}

/// Runs a pass on an image of this width.
fn plan_for(net: &Net, width: usize) -> Outcome<Arc<Plan>> {
    nets::blob(net, "x")?.reshape(&[1, 3, 4, width])?;
    net.forward()?;
    Ok(net.latest_plan()?.ok_or("there is no plan")?)
}

fn a_pyramid_keeps_its_plans() -> Outcome {
    let net = small_net()?;
    let plans: Vec<_> = (1..=40).map(|width| plan_for(&net, width)).collect::<Outcome<_>>()?;
    for (width, plan) in (1..).zip(&plans) {
        assert!(Arc::ptr_eq(plan, &plan_for(&net, width)?), "width {width} was planned again");
    }
    Ok(())
}

fn all_nets_share_one_budget() -> Outcome {
    let nets: Vec<Net> = (0..8).map(|_| small_net()).collect::<Outcome<_>>()?;
    let oldest = Arc::downgrade(&plan_for(&nets[0], 200)?);
    nets.iter().try_for_each(|net| [200, 199].into_iter().try_for_each(|width| plan_for(net, width).map(drop)))?;
    let many_sizes = |net: &Net| (1..150).try_for_each(|width| plan_for(net, width).map(drop));
    let (outcome, cost) = meter::measure(|| nets.iter().try_for_each(many_sizes));
    outcome?;
    assert!((400 << 10..=1 << 20).contains(&cost.kept_bytes), "the spare plans take {} bytes", cost.kept_bytes);
    assert!(oldest.upgrade().is_none());

    // The nets that are idle now must make room.
    let plans: Vec<_> = (1..=12).map(|width| plan_for(&nets[0], width)).collect::<Outcome<_>>()?;
    assert!(Arc::ptr_eq(&plans[0], &plan_for(&nets[0], 1)?));
    let spare = Arc::downgrade(&plans[3]);
    drop((plans, nets));
    assert!(spare.upgrade().is_none());
    Ok(())
}

fn two_plans_need_no_budget() -> Outcome {
    let net = small_net()?;
    let [first, second, third] = [plan_for(&net, 1)?, plan_for(&net, 2)?, plan_for(&net, 3)?];
    assert!(Arc::ptr_eq(&second, &plan_for(&net, 2)?) && Arc::ptr_eq(&third, &plan_for(&net, 3)?));
    assert!(!Arc::ptr_eq(&first, &plan_for(&net, 1)?));
    Ok(())
}

/// Prior boxes are constants of a plan, which follow the image's size but not the batch's.
fn shared_constants_count_once() -> Outcome {
    let boxes = layer("boxes", "PriorBox", "x x", "boxes", "prior_box_param { min_size: 2 }");
    let net = nets::net(&(input("x", &[1, 1, 1, 1]) + &boxes), Executor::Cpu)?;
    let run = |batch: usize, width: usize| {
        nets::blob(&net, "x")?.reshape(&[batch, 1, 200, width])?;
        net.forward()?;
        Outcome::Ok(net.latest_plan()?.ok_or("there is no plan")?)
    };
    let first = run(1, 200)?;
    assert!(first.constants_bytes > 1 << 20);
    (2..=6).try_for_each(|batch| run(batch, 200).map(drop))?;
    assert!(Arc::ptr_eq(&first, &run(1, 200)?));
    let before = live_host_bytes();
    (190..200).try_for_each(|width| run(1, width).map(drop))?;
    assert!(live_host_bytes() < before + 2 * first.constants_bytes);
    Ok(())
}

#[cfg(target_os = "linux")]
fn freed_pages_go_back_to_the_system() -> Outcome {
    use ferrocaffe_engine::Blob;

    let resident_kibibytes = || {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).ok_or("no RssAnon")?;
        Outcome::Ok(line.trim_end_matches("kB").trim().parse::<usize>()?)
    };
    let filled = |count: usize| {
        let blob = Blob::new(&[count])?;
        blob.data().fill(1.0)?;
        Outcome::Ok(blob)
    };
    // After this, glibc takes smaller blocks from its heap, where a small one that stays holds all before it.
    drop(filled(4 << 20)?);
    let pairs = (0..32).map(|_| Ok((filled(256 << 10)?, filled(1 << 10)?))).collect::<Outcome<Vec<_>>>()?;
    let full = resident_kibibytes()?;
    let _small: Vec<Blob> = pairs.into_iter().map(|(_, small)| small).collect();
    let freed = full.saturating_sub(resident_kibibytes()?);
    assert!(freed > 24 << 10, "{freed} KiB of 32 MiB were returned");
    Ok(())
}

fn a_replica_copies_no_definition() -> Outcome {
    let net = small_net()?;
    let replica = net.replica(Executor::Cpu.options())?;
    assert!(net.layers().iter().zip(replica.layers()).all(|(a, b)| Arc::ptr_eq(&a.definition, &b.definition)));
    net.params()[0].blob.data().fill(2.0)?;
    nets::blob(&replica, "x")?.data().fill(1.0)?;
    replica.forward()?;
    assert_eq!(nets::data(&replica, "a")?[5], 2.0 * 27.0);
    Ok(())
}

/// A replay would store every blob of the net at once.
fn replays_nothing(executor: Executor) -> Outcome {
    let flat = |name: &str, bottom| layer(name, "Flatten", bottom, name, "");
    let layers = [
        input("x", &[1, 3, 4, 4]),
        convolution("a", "x", 4),
        convolution("offsets", "a", 4),
        convolution("scores", "a", 2),
        convolution("inner", "a", 2),
        flat("flat_offsets", "offsets"),
        flat("flat_scores", "scores"),
        flat("flat_inner", "inner"),
        layer("early", "TanH", "flat_inner", "early", ""),
        layer("boxes", "PriorBox", "a x", "boxes", "prior_box_param { min_size: 2 }"),
        layer(
            "y",
            "DetectionOutput",
            "flat_offsets flat_scores boxes",
            "y",
            "detection_output_param { num_classes: 2 }",
        ),
        layer("last", "TanH", "a", "last", ""),
    ];
    let predictor = Predictor::from(nets::net(&layers.concat(), executor)?);
    let predict = |side: usize| {
        predictor.predict(&[&vec![1.0; 3 * side * side]], &[vec![1, 3, side, side]], &["y", "flat_inner"])
    };
    for side in [4, 6, 3] {
        let (outputs, records) = logs::capture(Level::Debug, || predict(side));
        assert!(outputs?.iter().all(|output| !output.values.is_empty()));
        assert!(records.iter().any(|record| record.contains("Plan for")));
        assert!(!records.iter().any(|record| record.contains("Replaying")), "{records:?}");
    }
    Ok(())
}
