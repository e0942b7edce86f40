//! A layer's most telling settings, in a few characters.

use ferrocaffe_proto::schema::LayerParameter;

/// A setting that is given once, for each axis, or as `_h` and `_w`.
fn sizes(list: impl IntoIterator<Item = u32>, pair: [Option<u32>; 2]) -> Vec<u32> {
    list.into_iter().chain(pair.into_iter().flatten()).collect()
}

/// `3x3/2`: the kernel, and the stride unless it is 1.
fn window(mut kernel: Vec<u32>, mut strides: Vec<u32>, spatial_axes: usize) -> String {
    let joined = |sizes: &[u32]| sizes.iter().map(u32::to_string).collect::<Vec<_>>().join("x");
    if kernel.len() == 1 {
        kernel = kernel.repeat(spatial_axes.max(1));
    }
    if strides.iter().all(|stride| *stride == strides[0]) {
        strides.truncate(1);
    }
    if matches!(strides[..], [] | [1]) { joined(&kernel) } else { format!("{}/{}", joined(&kernel), joined(&strides)) }
}

/// The type and its settings, such as `Pooling max 3x3/2`. `axes` is the number of its top's axes, if that is known.
pub fn described(layer: &LayerParameter, axes: Option<usize>) -> String {
    let mut words = vec![layer.r#type().to_owned()];
    if let Some(param) = &layer.convolution_param {
        let kernel = sizes(param.kernel_size.clone(), [param.kernel_h, param.kernel_w]);
        let strides = sizes(param.stride.clone(), [param.stride_h, param.stride_w]);
        let channel_axis = |axes: usize| i64::from(param.axis()).rem_euclid(axes.max(1) as i64) as usize;
        words.push(window(kernel, strides, axes.map_or(2, |axes| axes.saturating_sub(channel_axis(axes) + 1))));
        words.extend(param.dilation.iter().max().filter(|&&most| most > 1).map(|most| format!("dilation {most}")));
        words.extend(param.group.filter(|&groups| groups > 1).map(|groups| format!("group {groups}")));
    } else if let Some(param) = &layer.pooling_param {
        words.push(param.pool().as_str_name().to_lowercase());
        let kernel = sizes(param.kernel_size, [param.kernel_h, param.kernel_w]);
        let strides = sizes(param.stride, [param.stride_h, param.stride_w]);
        words.push(if param.global_pooling() { "global".to_owned() } else { window(kernel, strides, 2) });
    } else if layer.r#type() == "Eltwise" {
        words.push(layer.eltwise_param.clone().unwrap_or_default().operation().as_str_name().to_lowercase());
    }
    words.join(" ")
}
