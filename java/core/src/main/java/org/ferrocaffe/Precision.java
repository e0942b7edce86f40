package org.ferrocaffe;

/** The arithmetic of convolutions and matrix products. Blobs always hold {@code float} values. */
public enum Precision {
    /** Exact single precision. */
    FP32,
    /** Single precision with 10-bit mantissas on tensor cores; the default on a GPU. */
    TF32,
    /** Convolutions and the images between them in bfloat16, with single-precision sums and weights. */
    BF16,
    /** Eight-bit inference on the CPU. It needs weights from {@link Model#quantize}, and is their default. */
    INT8
}
