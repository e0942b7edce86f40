//! The order of the passes, some of them alone, and the verifier on planted faults.

use super::pipeline::{PASSES, Pass, Run};
use super::{Options, run};
use crate::ErrorKind;
use crate::ir::{Axis, Builder, Convolution, DType, Graph, Layout, Node, Op, Slot, Stage, Term, ValueId, Var};
use crate::plan::{DepthFirst, Fuses, Fusions, Limits, Location, Plan, PlanData, Rewrites, Target};

const TARGET: Target = Target {
    takes_epilogue: |op| op.convolution().is_some(),
    streams: 2,
    image_layout: Layout::ChannelsLast,
    filter_layout: Layout::ChannelsLast,
    rewrites: Rewrites::ALL,
    ..Target::UNFUSED
};

const IMAGE: [usize; 4] = [2, 8, 32, 32];

fn graph_of(result: impl for<'g> Fn(&'g Builder) -> Var<'g>) -> Graph {
    let builder = Builder::default();
    builder.output(Slot::Data(99), result(&builder), Stage::Main);
    builder.finish().unwrap()
}

fn image(builder: &Builder, blob: usize) -> Var<'_> {
    builder.source(Slot::Data(blob), IMAGE.to_vec(), false)
}

fn convolved(image: Var<'_>, blob: usize) -> Var<'_> {
    let axis = Axis { input: 32, output: 32, kernel: 3, pad: 1, ..Axis::UNIT };
    let geometry = Convolution { batch: 2, channels: 8, filters: 8, groups: 1, axes: vec![axis; 2] };
    image.convolve(image.builder().source(Slot::Data(blob), geometry.filter_shape(), true), None, &geometry)
}

/// Two branches of two convolutions each, and their product.
fn branches() -> Graph {
    graph_of(|builder| {
        let x = image(builder, 0);
        convolved(convolved(x, 1).relu(), 2) * convolved(convolved(x, 3), 4).tanh()
    })
}

fn pass(name: &str) -> &'static Pass {
    PASSES.iter().find(|pass| pass.name == name).unwrap()
}

/// The nodes after one pass.
fn after(name: &str, mut graph: Graph, target: &Target) -> Vec<Node> {
    let Run::Rewrite(run) = pass(name).run else { panic!("{name} is no plain rewrite") };
    run(&mut graph, target);
    graph.verify(|_| Ok(())).unwrap();
    graph.nodes
}

fn summaries(nodes: &[Node]) -> Vec<String> {
    nodes.iter().map(Node::summary).collect()
}

#[test]
fn the_table_keeps_its_ordering_rules() {
    let binding = PASSES.iter().position(|pass| matches!(pass.run, Run::BindSlots)).unwrap();
    for (index, pass) in PASSES.iter().enumerate() {
        for name in pass.after {
            assert!(PASSES[..index].iter().any(|other| other.name == *name), "{} must follow {name}", pass.name);
        }
        for name in pass.before {
            assert!(PASSES[index + 1..].iter().any(|other| other.name == *name), "{} must precede {name}", pass.name);
        }
        assert_eq!(matches!(pass.run, Run::Schedule(_)), index > binding, "{}", pass.name);
    }
}

#[test]
fn dead_code_drops_what_no_output_needs() {
    let graph = graph_of(|builder| {
        convolved(image(builder, 0), 1);
        image(builder, 2).relu()
    });
    assert_eq!(summaries(&after("dead_code", graph, &TARGET)), ["map"]);
}

#[test]
fn only_stable_factors_are_folded_into_a_convolution() {
    for (stable, last) in [(true, "convolve+bias"), (false, "map")] {
        let scaled = graph_of(|builder| {
            convolved(image(builder, 0), 1) * builder.source(Slot::Data(2), vec![1, 8, 1, 1], stable)
        });
        assert_eq!(summaries(&after("fold_batch_norm", scaled, &TARGET)).last().unwrap(), last);
    }
}

#[test]
fn an_epilogue_keeps_its_order() {
    let residual = graph_of(|builder| (convolved(image(builder, 0), 1) + image(builder, 2)).relu());
    assert_eq!(summaries(&after("fuse_epilogues", residual, &TARGET)), ["convolve+add+relu"]);
    let reversed = graph_of(|builder| convolved(image(builder, 0), 1).relu() + image(builder, 2));
    assert_eq!(summaries(&after("fuse_epilogues", reversed, &TARGET)), ["convolve+relu", "map"]);
}

#[test]
fn formulas_merge_within_the_limits() {
    let sum = graph_of(|builder| (1..10).fold(image(builder, 0), |sum, blob| sum + image(builder, blob)));
    let inputs = |formula_inputs| {
        let target = Target { limits: Limits { formula_inputs, ..Limits::DEFAULT }, ..TARGET };
        Vec::from_iter(after("fuse_elementwise", sum.clone(), &target).iter().map(|node| node.inputs.len()))
    };
    assert_eq!((inputs(16), inputs(4)), (vec![10], vec![4, 4, 4]));

    let builder = Builder::default();
    (1..5).fold(image(&builder, 0), |x, blob| {
        let y = x.tanh();
        builder.output(Slot::Data(blob), y, Stage::Main);
        y
    });
    let target = Target { limits: Limits { formula_outputs: 2, ..Limits::DEFAULT }, ..TARGET };
    let nodes = after("fuse_elementwise", builder.finish().unwrap(), &target);
    assert_eq!(Vec::from_iter(nodes.iter().map(|node| node.outputs.len())), [2, 2]);
}

/// The result of a map is read again at the end, as a wgrad would, beside the image that it came from.
fn kept_activations() -> Graph {
    graph_of(|builder| {
        let before = convolved(image(builder, 0), 1);
        let after = before.abs();
        let far = convolved(convolved(after, 2), 3);
        convolved(convolved(far, 4) * far, 5) * after * before
    })
}

#[test]
fn a_large_map_is_computed_again_after_the_peak() {
    let bytes = IMAGE.iter().product::<usize>() * size_of::<f32>();
    let planned = |recompute_bytes| {
        let plan = Plan::new(kept_activations(), &Target { recompute_bytes, ..Target::UNFUSED }).unwrap();
        (plan.steps.len(), plan.arena_bytes / bytes)
    };
    let (steps, images) = planned(None);
    assert_eq!(planned(Some(bytes + 1)), (steps, images));
    assert_eq!(planned(Some(bytes)), (steps + 1, images - 1));
}

#[test]
fn a_map_of_stable_values_is_computed_once() {
    let graph = graph_of(|builder| {
        let weights = builder.source(Slot::Data(1), IMAGE.to_vec(), true).abs();
        let far = convolved(image(builder, 0) * weights, 2);
        convolved(convolved(far, 3) * far, 4) * weights
    });
    let target = Target { recompute_bytes: Some(0), ..Target::UNFUSED };
    assert_eq!(after("recompute", graph.clone(), &target), graph.nodes);
}

#[test]
fn streams_make_only_a_small_arena_larger() {
    // A side branch reads each image of a chain, like a wgrad.
    let arena_bytes = |count: usize, streams| {
        let builder = Builder::default();
        let last = (1..9).fold(builder.source(Slot::Data(0), vec![count], false), |image, blob| {
            let next = image.tanh();
            builder.output(Slot::Data(blob), next.abs(), Stage::Main);
            next
        });
        builder.output(Slot::Data(9), last.tanh(), Stage::Main);
        Plan::new(builder.finish().unwrap(), &Target { streams, ..Target::UNFUSED }).unwrap().arena_bytes
    };
    assert!(arena_bytes(1 << 16, 2) > arena_bytes(1 << 16, 1));
    assert_eq!(arena_bytes(1 << 25, 2), arena_bytes(1 << 25, 1));
}

#[test]
fn a_buffer_beyond_the_limit_is_refused() {
    let plan = |allocation_bytes| {
        Plan::new(branches(), &Target { limits: Limits { allocation_bytes, ..Limits::DEFAULT }, ..TARGET })
    };
    let arena_bytes = plan(usize::MAX).unwrap().arena_bytes;
    assert!(plan(arena_bytes).is_ok());
    for (limit, what) in [(arena_bytes - 1, "the values between layers"), (1000, "a blob")] {
        let error = plan(limit).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().starts_with(what) && error.to_string().ends_with(&limit.to_string()), "{error}");
    }
}

#[test]
fn stopping_after_any_pass_gives_a_valid_plan() {
    let steps = |last| {
        let (plan, owners) =
            run(PASSES, branches(), &TARGET, &Options { stop_after: Some(last), dump_after: None }).unwrap();
        plan.verify(&owners, &TARGET).unwrap();
        plan.steps.len()
    };
    let counts = Vec::from_iter((0..PASSES.len()).map(steps));
    assert_eq!(counts.last(), Some(&Plan::new(branches(), &TARGET).unwrap().steps.len()));
    assert_eq!(counts[0], counts[PASSES.len() - 1] + 2, "the ReLU and the tanh are steps of their own");
}

#[test]
fn a_graph_prints_as_text() {
    let text = graph_of(|builder| image(builder, 0).relu()).to_string();
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert_eq!(words, "1 nodes Data(0) -> %0 2x8x32x32 0 main map(%0) -> %1 2x8x32x32 %1 -> Data(99)");
}

fn assert_internal<T>(result: crate::Result<T>, facts: &[&str]) {
    let Err(error) = result else { panic!("the fault {facts:?} went unnoticed") };
    assert_eq!(error.kind(), ErrorKind::Internal);
    assert!(facts.iter().all(|fact| error.to_string().contains(fact)), "{facts:?} are not in: {error}");
}

fn find<'g>(graph: &'g mut Graph, name: &str) -> &'g mut Node {
    graph.nodes.iter_mut().find(|node| node.op.name() == name).unwrap()
}

fn features(graph: &mut Graph) -> &mut crate::ir::Tensor {
    let value = find(graph, "convolve").outputs[0];
    &mut graph.values[value]
}

#[test]
fn the_verifier_names_the_pass_that_broke_the_graph() {
    type Fault = fn(&mut Graph, &Target);
    let faults: [(&str, Fault); 15] = [
        ("read before it is defined", |graph, _| graph.nodes.reverse()),
        ("read before it is defined", |graph, _| graph.nodes[0].inputs[0] = usize::MAX),
        ("defined twice", |graph, _| graph.nodes.push(graph.nodes[0].clone())),
        ("wrong shapes", |graph, _| find(graph, "convolve").inputs.truncate(1)),
        ("wrong shapes", |graph, _| features(graph).shape[3] += 1),
        ("wrong shapes", |graph, _| {
            let Op::Convolve(geometry) = &mut find(graph, "convolve").op else { unreachable!() };
            geometry.groups = 0;
        }),
        ("wrong shapes", |graph, _| {
            let Op::Convolve(geometry) = &mut find(graph, "convolve").op else { unreachable!() };
            geometry.axes[0].stride = usize::MAX;
        }),
        ("wrong shapes", |graph, _| {
            let Op::Map(formula) = &mut find(graph, "map").op else { unreachable!() };
            formula.terms[0] = Term::Input(9);
        }),
        ("wrong layouts for the target", |graph, _| features(graph).layout = Layout::RowMajor),
        ("wrong dtypes", |graph, _| features(graph).dtype = DType::U8),
        ("wrong dtypes for the target", |graph, _| features(graph).dtype = DType::Bf16),
        ("wrong epilogue", |graph, _| find(graph, "convolve").epilogue.bias = Some(0)),
        ("not take this epilogue", |graph, _| find(graph, "map").epilogue.relu = true),
        ("not take this operation", |graph, _| {
            let statistic = crate::ir::Tensor::row_major(vec![1, 8, 1, 1]);
            let outputs = vec![graph.add_value(statistic.clone()), graph.add_value(statistic)];
            graph.nodes.push(Node { op: Op::Moments, outputs, ..Node::copy(0, 0, Stage::Main) });
        }),
        ("is in a slot", |graph, _| graph.outputs[0].value = find(graph, "convolve").outputs[0]),
    ];
    let binding = PASSES.iter().position(|pass| pass.name == "slots").unwrap();
    let options = Options { stop_after: Some(usize::MAX), dump_after: None };
    for (fact, fault) in faults {
        let mut passes = Vec::from_iter(PASSES.iter().map(|pass| Pass { ..*pass }));
        let planted = Pass { name: "planted", run: Run::Rewrite(fault), applies: |_| true, ..*pass("narrow_images") };
        passes.insert(binding, planted);
        assert_internal(run(&passes, branches(), &TARGET, &options), &["after pass planted", fact]);
    }
}

fn convolutions(plan: &PlanData) -> Vec<usize> {
    (0..plan.steps.len()).filter(|&step| plan.steps[step].node.op.convolution().is_some()).collect()
}

/// The result of one of the convolutions.
fn result(plan: &PlanData, number: usize) -> ValueId {
    plan.steps[convolutions(plan)[number]].node.outputs[0]
}

fn relocate(plan: &mut PlanData, number: usize, location: Location) {
    let value = result(plan, number);
    plan.values[value].location = location;
}

fn location(plan: &PlanData, number: usize) -> Location {
    plan.values[result(plan, number)].location
}

fn assert_rejected(graph: Graph, target: &Target, fact: &str, fault: fn(&mut PlanData)) {
    let (mut plan, owners) = run(PASSES, graph, target, &Options::default()).unwrap();
    plan.verify(&owners, target).unwrap();
    fault(&mut plan);
    assert_internal(plan.verify(&owners, target), &[fact]);
}

#[test]
fn the_verifier_rejects_misplaced_values() {
    let rejected = |fact, fault| assert_rejected(branches(), &TARGET, fact, fault);
    rejected("does not fit Arena", |plan| plan.arena_bytes -= 4);
    rejected("does not fit Arena", |plan| relocate(plan, 0, Location::Arena(4)));
    rejected("does not fit Arena", |plan| relocate(plan, 0, Location::Arena(usize::MAX - 255)));
    rejected("does not fit Constants", |plan| plan.constants_bytes -= 4);
    rejected("does not fit Slot", |plan| plan.slots[0].count -= 1);
    rejected("does not fit Slot", |plan| relocate(plan, 0, Location::Slot(99)));
    rejected("does not fit Nowhere", |plan| relocate(plan, 0, Location::Nowhere));
    rejected("does not fit Loss", |plan| relocate(plan, 0, Location::Loss));
    rejected("does not exist", |plan| plan.steps[0].node.inputs[0] = usize::MAX);
    rejected("is not in Slot", |plan| plan.slots[0].read = [false; 3]);
    rejected("may not write", |plan| plan.slots.iter_mut().for_each(|used| used.written = None));
    rejected("is not in Arena", |plan| {
        let filter = plan.steps[0].node.outputs[0];
        plan.values[filter].location = Location::Arena(0);
    });
    rejected("overlaps the constant", |plan| {
        let filter = plan.steps[1].node.outputs[0];
        plan.values[filter].location = Location::Constants(0);
    });
    rejected("out of order", |plan| plan.steps.reverse());
}

#[test]
fn the_verifier_rejects_overlaps_of_live_values() {
    let one_stream = Target { streams: 1, ..TARGET };
    let rejected = |fault| assert_rejected(branches(), &one_stream, "overwritten while it is live", fault);
    // A step's own operand, then the other branch's result, and then only the end of that.
    rejected(|plan| relocate(plan, 1, location(plan, 0)));
    rejected(|plan| relocate(plan, 3, location(plan, 1)));
    rejected(|plan| {
        let (free, bytes) = (plan.arena_bytes, plan.tensor(result(plan, 1)).bytes());
        plan.arena_bytes += 2 * bytes;
        relocate(plan, 1, Location::Arena(free));
        relocate(plan, 3, Location::Arena(free + bytes - 256));
    });
}

#[test]
fn the_verifier_rejects_races_between_streams() {
    let rejected = |fact, fault| assert_rejected(branches(), &TARGET, fact, fault);
    rejected("without waiting", |plan| plan.steps.iter_mut().for_each(|step| step.waits.clear()));
    // The first branch is done with this memory only if the steps run one at a time.
    rejected("it writes", |plan| relocate(plan, 2, location(plan, 0)));
    rejected("no stream 2", |plan| plan.steps[0].stream = 2);
    rejected("no earlier one", |plan| plan.steps[0].waits.push(1));
}

#[test]
fn the_verifier_holds_a_chains_operands_until_its_end() {
    let depth_first = Some(DepthFirst { least_bytes: 0, admits: |_, node| node.op.convolution().is_some() });
    let target = Target { streams: 1, depth_first, ..TARGET };
    let chain = || graph_of(|builder| convolved(convolved(image(builder, 0), 1), 2));
    assert_rejected(chain(), &target, "overwritten while it is live", |plan| {
        let input = plan.steps[plan.chains[0].start].node.inputs[0];
        relocate(plan, 1, plan.values[input].location);
    });
    assert_rejected(chain(), &target, "cannot be a chain", |plan| plan.chains[0].end += 9);
}

const FUSING: Target = Target {
    takes_view: Some(|node, _| node.op.convolution().is_some()),
    fusions: Some(Fusions { least_count: 0, anywhere: fuses_convolutions, on_tensor_cores: fuses_convolutions }),
    ..TARGET
};

fn fuses_convolutions(node: &Node, _: &[crate::ir::Tensor]) -> Fuses {
    if node.op.convolution().is_some() { Fuses::ALL } else { Fuses::NOTHING }
}

/// Two convolutions write the halves of an image, and a third reads it whole.
fn joined() -> Graph {
    graph_of(|builder| {
        let x = image(builder, 0);
        let both = builder.concat(&[convolved(x, 1), convolved(x, 2)], 1);
        let axis = Axis { input: 32, output: 32, ..Axis::UNIT };
        let geometry = Convolution { batch: 2, channels: 16, filters: 8, groups: 1, axes: vec![axis; 2] };
        both.convolve(builder.source(Slot::Data(3), geometry.filter_shape(), true), None, &geometry)
    })
}

#[test]
fn the_verifier_rejects_wrong_views() {
    let rejected = |fact, fault| assert_rejected(joined(), &FUSING, fact, fault);
    rejected("is not in the memory of", |plan| relocate(plan, 1, location(plan, 0)));
    rejected("is not in the memory of", |plan| {
        let half = result(plan, 0);
        plan.values[half].tensor.gap += 8;
    });
    rejected("defined twice", |plan| {
        let (first, second) = (result(plan, 0), result(plan, 1));
        plan.values[second] = plan.values[first].clone();
    });
    rejected("before all its channels are written", |plan| {
        let steps = convolutions(plan);
        plan.steps.swap(steps[1], steps[2]);
        for step in &mut plan.steps {
            (step.stream, step.waits) = (0, Vec::new());
        }
    });
    let (plan, owners) = run(PASSES, joined(), &FUSING, &Options::default()).unwrap();
    assert_internal(plan.verify(&owners, &TARGET), &["as a view"]);
}

#[test]
fn the_verifier_rejects_wrong_fusions() {
    let graph = || graph_of(|builder| convolved(convolved(image(builder, 0), 1).abs(), 2));
    assert_rejected(graph(), &FUSING, "do not make up the fusion", |plan| {
        let fusion = plan.steps.iter_mut().find(|step| matches!(step.node.op, Op::Fusion(_))).unwrap();
        fusion.node.inputs.pop();
    });
    let (plan, owners) = run(PASSES, graph(), &FUSING, &Options::default()).unwrap();
    assert_internal(plan.verify(&owners, &TARGET), &["does not take fusions"]);
}
