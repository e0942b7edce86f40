package org.ferrocaffe.spark;

import java.io.Serializable;
import java.nio.ByteBuffer;
import java.util.SplittableRandom;

/** How one column's values become one input's floats. In between they are bytes of a fixed length, fit to be stored. */
interface Form extends Serializable {
    int bytes();

    /** Checks one of Spark's internal values that is not null, and appends its bytes. */
    void pack(Object value, ByteBuffer record);

    /** Reads those bytes. The random numbers, which are null outside training, choose crops and mirroring. */
    void unpack(ByteBuffer record, float[] batch, int start, SplittableRandom random);
}
