//! The passes, in their order.

use super::fuse::{elementwise, epilogues};
use super::lower::{
    dtypes, fuse_formulas, fuse_lrn_pool, fuse_moments, fuse_pointwise, layouts, microbatch, mixed_precision,
    recompute, views,
};
use super::rewrite::dead_code::remove_dead_code;
use super::rewrite::{
    across_concat, expand_moments, fold_batch_norm, merge_1x1_gradients, pad_channels, pool_gradients,
    propagate_strides, space_to_depth, split_strided_1x1,
};
use super::schedule::{arena, constants, depth_first, streams};
use crate::ir::{DType, Graph, ValueId};
use crate::plan::{Legality, PlanData, Target};
use crate::{Result, shape};
use Run::{BindSlots, Rewrite, Schedule, TryRewrite};

pub(crate) struct Pass {
    pub name: &'static str,
    pub run: Run,
    pub applies: fn(&Target) -> bool,
    /// Whether it only optimises, so that a plan made without it still runs.
    pub is_optional: bool,
    /// What the verifier demands of the graph from this pass on.
    pub establishes: Legality,
    /// Ordering rules, which a test holds the table to: the passes that must come earlier, and those that must follow.
    #[cfg_attr(not(test), expect(dead_code))]
    pub after: &'static [&'static str],
    #[cfg_attr(not(test), expect(dead_code))]
    pub before: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub(crate) enum Run {
    Rewrite(fn(&mut Graph, &Target)),
    TryRewrite(fn(&mut Graph, &Target) -> Result<()>),
    /// Turns the graph into a plan's steps.
    BindSlots,
    /// It is also given the owner of each value's memory; see [`Graph::owners`].
    Schedule(fn(&mut PlanData, &[ValueId], &Target)),
}

const DEAD_CODE: Pass = required("dead_code", Rewrite(|graph, _| remove_dead_code(graph)));

pub(crate) const PASSES: &[Pass] = &[
    DEAD_CODE,
    required("expand_moments", TryRewrite(expand_moments::run)).establishes(Legality::Ops),
    // It makes 1x1 convolutions without a stride, and gradients of pooling.
    optional("split_strided_1x1", Rewrite(split_strided_1x1::run))
        .when(|target| target.rewrites.split_strided_1x1)
        .before(&["merge_1x1_gradients", "pool_gradients"]),
    optional("merge_1x1_gradients", Rewrite(merge_1x1_gradients::run))
        .when(|target| target.rewrites.merge_1x1_gradients)
        .before(&["dead_code", "fuse_epilogues"]),
    DEAD_CODE.when(|target| target.rewrites.merge_1x1_gradients),
    // The gates and sums that it joins may move on, to the small side of pooling.
    optional("across_concat", Rewrite(across_concat::run)).when(has_views).before(&[
        "dead_code",
        "pool_gradients",
        "fuse_epilogues",
    ]),
    DEAD_CODE.when(has_views),
    optional("pool_gradients", Rewrite(pool_gradients::run))
        .when(|target| target.rewrites.pool_gradients)
        .before(&["dead_code", "fuse_epilogues"]),
    DEAD_CODE,
    // The other two would put a copy between the convolution and its factors, or change its operation.
    optional("fold_batch_norm", Rewrite(fold_batch_norm::run))
        .when(|target| target.rewrites.fold_batch_norm)
        .before(&["space_to_depth", "pad_channels"]),
    // Padded channels would no longer look few.
    optional("space_to_depth", Rewrite(space_to_depth::run))
        .when(|target| target.rewrites.space_to_depth)
        .before(&["pad_channels"]),
    // It pads a bias, but no addend or gate.
    optional("pad_channels", Rewrite(pad_channels::run))
        .when(|target| target.channel_multiple > 1)
        .before(&["dead_code", "fuse_epilogues"]),
    DEAD_CODE,
    // It recognises only formulas of one term.
    optional("fuse_epilogues", Rewrite(epilogues::run)).before(&["fuse_elementwise"]),
    // It passes through a shortcut only if that is an epilogue.
    optional("propagate_strides", Rewrite(propagate_strides::run))
        .when(|target| target.rewrites.propagate_strides)
        .after(&["fuse_epilogues"])
        .before(&["layouts"]),
    optional("fuse_elementwise", Rewrite(elementwise::run)).when(fuses).before(&["dead_code"]),
    DEAD_CODE.when(fuses),
    // A reduction with an epilogue could not be joined with another.
    optional("fuse_reduction_epilogues", Rewrite(epilogues::run_on_reductions))
        .when(fuses)
        .after(&["fuse_elementwise"]),
    optional("join_statistics", Rewrite(elementwise::join_statistics)).when(fuses).after(&["fuse_reduction_epilogues"]),
    // A value that fusion has removed may have any size.
    required("check_sizes", TryRewrite(check_sizes)).after(&["fuse_elementwise"]).before(&["microbatch"]),
    required("layouts", Rewrite(layouts::run)).establishes(Legality::Layouts).after(&["fuse_elementwise"]),
    // Its estimates and its sums are in f32.
    optional("microbatch", TryRewrite(microbatch::run))
        .when(|target| target.microbatch.is_some())
        .after(&["layouts"])
        .before(&["narrow_argmax", "narrow_images"]),
    optional("narrow_argmax", Rewrite(dtypes::narrow_argmax))
        .when(|target| target.argmax_dtype == DType::U8)
        .after(&["layouts"]),
    required("narrow_images", Rewrite(dtypes::narrow_images))
        .when(|target| target.image_dtype != DType::F32)
        .establishes(Legality::DTypes)
        .after(&["layouts"]),
    required("mixed_precision", Rewrite(mixed_precision::run))
        .when(Target::narrows_products)
        .establishes(Legality::DTypes)
        .after(&["layouts", "microbatch", "narrow_argmax"]),
    // Those would give the moments the layout and the dtype of the convolution's image.
    optional("fuse_moments", Rewrite(fuse_moments::run))
        .when(|target| target.takes_moments)
        .after(&["layouts", "narrow_images"]),
    // The joint steps keep their operands' formats, and take their argmax only as bytes.
    optional("fuse_lrn_pool", Rewrite(fuse_lrn_pool::run)).after(&["layouts", "narrow_argmax", "narrow_images"]),
    // No earlier pass knows views or fusions.
    optional("views", Rewrite(views::run)).when(has_views).after(&["fuse_moments", "fuse_lrn_pool"]),
    // A depthwise convolution that has taken a formula could no longer be joined.
    optional("fuse_pointwise", Rewrite(fuse_pointwise::run))
        .when(|target| target.fusions.is_some())
        .after(&["views"])
        .before(&["fuse_formulas"]),
    optional("fuse_formulas", Rewrite(fuse_formulas::run)).when(|target| target.fusions.is_some()).after(&["views"]),
    // Fusion decides which images are stored.
    optional("recompute", Rewrite(recompute::run))
        .when(|target| target.recompute_bytes.is_some())
        .after(&["fuse_formulas"]),
    required("slots", BindSlots),
    // It removes steps, to which the others refer by index.
    required("constants", Schedule(constants::run)).after(&["slots"]).before(&["depth_first", "streams", "arena"]),
    optional("depth_first", Schedule(depth_first::run)).when(|target| target.depth_first.is_some()).before(&["arena"]),
    optional("streams", Schedule(streams::run)).when(|target| target.streams > 1).before(&["arena"]),
    required("arena", Schedule(arena::run)),
];

fn fuses(target: &Target) -> bool {
    target.rewrites.fuse_elementwise
}

fn has_views(target: &Target) -> bool {
    target.takes_view.is_some()
}

fn check_sizes(graph: &mut Graph, _: &Target) -> Result<()> {
    for node in &graph.nodes {
        let checked = node.outputs.iter().try_for_each(|&value| shape::check(&graph.values[value].shape));
        checked.map_err(|error| error.within(format!("layer '{}'", node.layer)))?;
    }
    Ok(())
}

const fn required(name: &'static str, run: Run) -> Pass {
    Pass { name, run, applies: |_| true, is_optional: false, establishes: Legality::Unchecked, after: &[], before: &[] }
}

const fn optional(name: &'static str, run: Run) -> Pass {
    Pass { is_optional: true, ..required(name, run) }
}

impl Pass {
    const fn when(self, applies: fn(&Target) -> bool) -> Self {
        Self { applies, ..self }
    }

    const fn establishes(self, establishes: Legality) -> Self {
        Self { establishes, ..self }
    }

    const fn after(self, after: &'static [&'static str]) -> Self {
        Self { after, ..self }
    }

    const fn before(self, before: &'static [&'static str]) -> Self {
        Self { before, ..self }
    }
}
