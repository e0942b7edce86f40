package org.ferrocaffe.spark;

import java.io.Serializable;
import java.util.Locale;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.resource.ResourceInformation;
import org.ferrocaffe.Device;
import org.ferrocaffe.DeviceException;
import org.ferrocaffe.Options;
import org.ferrocaffe.Precision;
import org.ferrocaffe.internal.Engine;
import org.ferrocaffe.internal.NativeOptions;

/** Where the calling task's nets run: on the GPU or the cores that Spark assigned to it. */
final class Placement implements Serializable {
    private static final long serialVersionUID = 1;

    private final String device;
    /** Null leaves it to the settings. */
    private final String precision;

    Placement(CaffeParams<?> params) {
        device = params.getDevice();
        precision = "auto".equals(params.getPrecision()) ? null : params.getPrecision().toUpperCase(Locale.ROOT);
    }

    /** The GPU's index, or {@link Engine#CPU}. */
    private int gpu() {
        ResourceInformation assigned = TaskContext.get().resourcesJMap().get("gpu");
        if ("cpu".equals(device) || assigned == null && "auto".equals(device)) {
            return Engine.CPU;
        }
        if (assigned == null) {
            // Spark assigns nothing in local mode.
            if ("driver".equals(SparkEnv.get().executorId())) {
                return 0;
            }
            throw new DeviceException("device is 'gpu', but Spark assigned no GPU to the task: set "
                + "spark.executor.resource.gpu.amount and spark.task.resource.gpu.amount");
        }
        String address = assigned.addresses()[0];
        if (!address.matches("\\d{1,9}")) {
            throw new DeviceException("Spark assigned the GPU '" + address + "', but the discovery script must list "
                + "the indices that `ferrocaffe device_query` shows, as find-gpus.sh does");
        }
        return Integer.parseInt(address);
    }

    /** For the internal classes. */
    NativeOptions nativeOptions() {
        return new NativeOptions(gpu(), TaskContext.get().cpus(), precision);
    }

    Options options() {
        Options options = Options.defaults().withThreads(TaskContext.get().cpus())
            .withDevice(gpu() == Engine.CPU ? Device.cpu() : Device.gpu(gpu()));
        return precision == null ? options : options.withPrecision(Precision.valueOf(precision));
    }

    /** Tasks with the same key can use the same net. */
    String key() {
        return nativeOptions().toString();
    }
}
