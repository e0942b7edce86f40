//! A net as a table. Its arithmetic is counted in its unfused plan, so every layer type is covered.

use std::collections::{HashMap, HashSet};

use ferrocaffe_engine::ir::{Formula, Node, Op, Term};
use ferrocaffe_engine::plan::{Plan, Stage};
use ferrocaffe_engine::shape::{self, describe};
use ferrocaffe_engine::{NetLayer, Phase};
use ferrocaffe_proto::schema::NetParameter;
use itertools::Itertools;

use super::dry_run::DryRun;
use super::markup::printable;
use super::table::{aligned, column_widths};
use super::units::{abbreviated, bytes, grouped};
use super::{defined_layers, settings};

const FLOAT_BYTES: u64 = size_of::<f32>() as u64;

/// The columns of numbers, which are aligned on the right.
const NUMBERS: std::ops::Range<usize> = 3..7;

/// A plan's steps know their layers only by name, so a name that is taken gets a number.
pub fn with_distinct_names(mut definition: NetParameter) -> NetParameter {
    let mut taken = HashSet::new();
    for (index, layer) in definition.layer.iter_mut().enumerate() {
        while !taken.insert(layer.name().to_owned()) {
            layer.name = Some(format!("{} (#{index})", layer.name()));
        }
    }
    definition
}

#[derive(Clone, Copy, Default)]
struct Cost {
    parameters: u64,
    multiply_adds: u64,
    other_operations: u64,
    top_bytes: u64,
}

impl Cost {
    fn plus(self, other: Cost) -> Cost {
        Cost {
            parameters: self.parameters + other.parameters,
            multiply_adds: self.multiply_adds.saturating_add(other.multiply_adds),
            other_operations: self.other_operations.saturating_add(other.other_operations),
            top_bytes: self.top_bytes + other.top_bytes,
        }
    }

    fn of_step(plan: &Plan, node: &Node) -> Cost {
        let results = node.outputs.first().map_or(0, |&value| plan.tensor(value).count());
        let is_function = |term: &&Term| matches!(term, Term::Unary(..) | Term::Binary(..) | Term::Select(..));
        let functions = |formula: &Formula| formula.terms.iter().filter(is_function).count();
        let other_operations = match &node.op {
            Op::Map(formula) => results * functions(formula),
            Op::Reduce { formula, domain, .. } => shape::count(domain) * (1 + functions(formula)),
            // Two products and their sum.
            Op::Resample(_) => results * 3,
            Op::Pool(pooling) => results.saturating_mul(pooling.taps()),
            // The window's sum; and a square, a factor, an offset, a power and a product.
            Op::Lrn(lrn) => results.saturating_mul(lrn.size + 5),
            // A maximum, a difference, an exponential, a sum and a quotient.
            Op::Softmax { .. } => results * 5,
            _ => results * usize::from(node.epilogue.bias.is_some()),
        };
        Cost { multiply_adds: node.op.products() as u64, other_operations: other_operations as u64, ..Cost::default() }
    }

    /// Shared parameters count for their owner, and a top that is a bottom takes no memory.
    fn of_storage(unfused: &DryRun, layer: &NetLayer) -> Cost {
        let params = layer.param_indices.iter().map(|&index| &unfused.net.params()[index]).enumerate();
        let owned = params.filter(|(position, param)| {
            std::ptr::eq(&unfused.net.layers()[param.layer], layer) && param.position == *position
        });
        let new_tops = layer.tops.iter().filter(|top| !layer.bottoms.contains(top));
        Cost {
            parameters: owned.map(|(_, param)| param.blob.count() as u64).sum(),
            top_bytes: new_tops.map(|&top| FLOAT_BYTES * shape::count(&unfused.shapes[top]) as u64).sum(),
            ..Cost::default()
        }
    }

    fn memory(&self) -> u64 {
        self.top_bytes + FLOAT_BYTES * self.parameters
    }

    fn columns(&self) -> [String; 4] {
        let shown = |count: u64, unit: fn(u64) -> String| if count == 0 { "-".to_owned() } else { unit(count) };
        let [products, others] = [self.multiply_adds, self.other_operations].map(|count| shown(count, abbreviated));
        [shown(self.parameters, grouped), products, others, shown(self.memory(), bytes)]
    }
}

/// `planned` adds a column of steps.
pub fn render(definition: &NetParameter, unfused: &DryRun, planned: Option<&DryRun>) -> String {
    let mut work: HashMap<&str, Cost> = HashMap::new();
    for (plan, step) in unfused.steps(Stage::Main) {
        let cost = work.entry(&step.node.layer).or_default();
        *cost = cost.plus(Cost::of_step(plan, &step.node));
    }
    let header = ["Layer", "Type", "Output", "Parameters", "Multiply-adds", "Other ops", "Memory", "Steps"];
    let header = if planned.is_some() { &header[..] } else { &header[..NUMBERS.end] };
    let mut rows = vec![header.iter().map(|title| title.to_string()).collect()];
    let (mut total, mut fused) = (Cost::default(), 0);
    for (layer, defined) in defined_layers(definition, &unfused.net).into_iter().zip(&definition.layer) {
        let own_work = work.get(layer.name()).copied();
        let cost = Cost::of_storage(unfused, layer).plus(own_work.unwrap_or_default());
        total = total.plus(cost);
        let kind = settings::described(defined, layer.tops.first().map(|&top| unfused.shapes[top].len()));
        let shapes = layer.tops.iter().map(|&top| describe(&unfused.shapes[top])).dedup().join(", ");
        let mut row = [&[printable(layer.name()), printable(&kind), shapes][..], &cost.columns()].concat();
        if let Some(steps) = planned.map(|planned| steps_of(planned, layer)) {
            let is_fused = steps.is_empty() && own_work.is_some();
            fused += usize::from(is_fused);
            row.push(if is_fused { "(fused)".to_owned() } else { steps });
        }
        rows.push(row);
    }
    rows.push([&["Total", "", ""].map(String::from)[..], &total.columns()].concat());

    let (net, layers) = (&unfused.net, definition.layer.len());
    let name = if net.name().is_empty() { "The net".to_owned() } else { printable(net.name()) };
    let mut text = format!("{name}, {} phase, {layers} layers\n\n{}\n", net.phase().as_str_name(), table(rows));
    let [weights, blobs] = [FLOAT_BYTES * total.parameters, total.top_bytes].map(bytes);
    text += &format!("Memory: {weights} of parameters, and {blobs} of blobs if each is stored.\n");
    text + &planned.map(|planned| plan_totals(planned, fused)).unwrap_or_default()
}

/// Such as `convolve+bias+relu, 2 map`.
fn steps_of(planned: &DryRun, layer: &NetLayer) -> String {
    let own = planned.steps(Stage::Main).map(|(_, step)| &step.node).filter(|node| *node.layer == *layer.name());
    let summaries: Vec<String> = own.map(Node::summary).collect();
    let counts = summaries.iter().counts();
    let counted = |summary: &String| match counts[summary] {
        1 => summary.clone(),
        count => format!("{count} {summary}"),
    };
    summaries.iter().unique().map(counted).join(", ")
}

fn plan_totals(planned: &DryRun, fused: usize) -> String {
    let pass = if planned.net.phase() == Phase::Train { "forward and backward" } else { "forward" };
    let [main, setup] = [Stage::Main, Stage::Setup].map(|stage| planned.steps(stage).count());
    let arena = planned.plans.iter().map(|plan| plan.arena_bytes as u64).max().unwrap_or(0);
    let constants = planned.plans.iter().map(|plan| plan.constants_bytes as u64).sum();
    let mut text = format!("\nPlan for {}\n", planned.description);
    text += &format!("  Steps {pass}: {main}\n  Layers fused into the steps of others: {fused}\n");
    text += &format!("  Memory that the values between steps share: {}\n", bytes(arena));
    if setup > 0 {
        text +=
            &format!("  Steps that run only when weights change: {setup}, whose results take {}\n", bytes(constants));
    }
    text
}

/// The first row is the header, and the last the totals.
fn table(mut rows: Vec<Vec<String>>) -> String {
    let widths = column_widths(&rows);
    let dashes = |column: usize| "-".repeat(if column == NUMBERS.end { rows[0][column].len() } else { widths[column] });
    let rule: Vec<String> = (0..widths.len()).map(dashes).collect();
    rows.insert(rows.len() - 1, rule.clone());
    rows.insert(1, rule);
    aligned(&rows, NUMBERS).concat()
}
