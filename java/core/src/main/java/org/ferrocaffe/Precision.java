package org.ferrocaffe;

/** The arithmetic of convolutions and matrix products. Blobs always hold {@code float} values. */
public enum Precision {
    /** Exact single precision. */
    FP32,
    /** Single precision with 10-bit mantissas on tensor cores; the default on a GPU. */
    TF32,
    /** Convolutions and the images between them in bfloat16, with single-precision sums and weights. */
    BF16,
    /**
     * The same in half precision, for inference on a GPU. It reaches the tensor cores of a T4 or a V100 too. A value
     * beyond 65504 is an {@link IllegalArgumentException} that names the layer.
     */
    FP16,
    /** Eight-bit inference on the CPU. It needs weights from {@link Model#quantize}, and is their default. */
    INT8
}
