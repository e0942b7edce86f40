//! What a product with narrow images makes of an f32 filter.

use ferrocaffe_proto::weights::WeightScale;

use super::{Array, to_bf16};
use crate::ir::{DType, Op};

pub(super) fn round_filter(op: &Op, image: DType, filter: &mut Array) {
    let count = filter.values.len();
    let (channels, channel_of): (usize, &dyn Fn(usize) -> usize) = match op {
        Op::MatMul(product) if product.right_transposed => (product.columns, &|index| index / product.depth),
        Op::MatMul(product) => (product.columns, &|index| index % product.columns),
        Op::Convolve(geometry) => (geometry.filters, &|index| index / (count / geometry.filters)),
        Op::ConvolveInputGradient(geometry) => (geometry.channels, &|index| {
            let in_group = geometry.channels / geometry.groups;
            index / (count / geometry.groups) * in_group + index / geometry.taps() % in_group
        }),
        _ => return,
    };
    match image {
        DType::Bf16 => {
            filter.values.iter_mut().for_each(|weight| *weight = f32::from_bits(u32::from(to_bf16(*weight)) << 16))
        }
        DType::Quantized(_) => {
            let mut greatest = vec![0.0_f32; channels];
            for (index, weight) in filter.values.iter().enumerate() {
                greatest[channel_of(index)] = greatest[channel_of(index)].max(weight.abs());
            }
            for (index, weight) in filter.values.iter_mut().enumerate() {
                let scale = WeightScale::of(greatest[channel_of(index)]);
                *weight = f32::from(scale.quantize(*weight)) * scale.scale;
            }
        }
        _ => {}
    }
}
