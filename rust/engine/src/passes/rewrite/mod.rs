//! Rewrites that give the same results with other operations, while all values are row-major f32.

pub mod across_concat;
pub mod dead_code;
pub mod expand_moments;
pub mod fold_batch_norm;
pub mod merge_1x1_gradients;
pub mod pad_channels;
pub mod pool_gradients;
pub mod propagate_strides;
pub mod space_to_depth;
pub mod split_strided_1x1;
