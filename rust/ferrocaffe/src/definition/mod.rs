//! Edits of nets' definitions.

use ferrocaffe_proto::schema::NetParameter;

/// Makes the large parameters of an upgraded definition start as zeros, which take neither time nor memory.
pub fn strip_weights(definition: &mut NetParameter) {
    for layer in &mut definition.layer {
        layer.blobs.clear();
        layer.convolution_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.inner_product_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.embed_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.recurrent_param.iter_mut().for_each(|param| param.weight_filler = None);
    }
}
