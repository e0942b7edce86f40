"""both_caffes.py RESULTS.npz PHOTO: uses the pure Python of whichever `caffe` it finds. Real Caffe's Python is 3.6."""

import sys

import caffe
import numpy as np
from caffe import coord_map
from caffe import layers as L
from caffe import params as P


def images(results, photo, random):
    results["colour"], results["grey"] = caffe.io.load_image(photo), caffe.io.load_image(photo, color=False)
    for index in range(40):
        shape = [*random.randint(2, 40, 2), [1, 3, 3, 5][index % 4]]
        # With five channels SciPy does the work, which blanks the last row or column if its steps are not exact.
        size = random.randint(2, 40, 2) if shape[2] < 5 else 2 ** random.randint(6, size=2) + 1
        results[f"resize {index}"] = caffe.io.resize_image(random.randn(*shape).astype(np.float32), size)
    results["oversample"] = caffe.io.oversample([random.rand(9, 12, 3), random.rand(9, 12, 3)], (4, 5))
    transformer = caffe.io.Transformer({"data": (1, 3, 7, 5)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_channel_swap("data", (1, 2, 0))
    transformer.set_raw_scale("data", 255)
    transformer.set_mean("data", random.rand(3, 7, 5) * 100)
    transformer.set_input_scale("data", 0.1)
    results["preprocess"] = transformer.preprocess("data", results["colour"])
    results["deprocess"] = transformer.deprocess("data", results["preprocess"][None])


def specs(results):
    spec = caffe.NetSpec()
    spec.data = L.Input(shape={"dim": [4, 3, 12, 12]})
    conv = L.Convolution(spec.data, kernel_size=4, pad=6, stride=2, num_output=4, param=[{"lr_mult": 1}, {"lr_mult": 2}])
    spec["pool/1"] = L.Pooling(L.ReLU(conv, in_place=True), pool=P.Pooling.AVE, kernel_size=2, stride=2, name="pooling")
    spec.up = L.Deconvolution(spec["pool/1"], convolution_param={"kernel_size": 8, "stride": 4, "num_output": 3})
    left, right = L.Slice(coord_map.crop(spec.up, spec.data), slice_point=1, ntop=2)
    spec.quiet = L.Silence(left, ntop=0)
    spec.prob = L.Softmax(L.InnerProduct(right, num_output=5), include={"phase": caffe.TEST})
    for name, proto in [("named", spec.to_proto()), ("nameless", spec.prob.to_proto())]:
        results[name] = np.frombuffer(proto.SerializeToString(), np.uint8)
    results["map"] = np.hstack(coord_map.coord_map_from_to(conv, spec.up))
    with open("net.prototxt", "w") as file:
        file.write(str(spec.to_proto()))


def models(results, photo, random):
    net = caffe.Net("net.prototxt", caffe.TEST)
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = random.randn(*blob.data.shape) / 10
    net.save("net.caffemodel")
    settings = {"mean": np.array([100.0, 110, 120]), "raw_scale": 255, "input_scale": 0.1, "channel_swap": (2, 1, 0)}
    classifier = caffe.Classifier("net.prototxt", "net.caffemodel", image_dims=(17, 15), **settings)
    photos = [results["colour"], results["colour"][::-1], results["colour"][:9]]
    results["centre"] = classifier.predict(photos, oversample=False)
    # Caffe 1.0 cannot average the ten crops under Python 3.
    crops = caffe.io.oversample([caffe.io.resize_image(image, (17, 15)) for image in photos], (12, 12))
    scores = classifier.forward_all(data=np.array([classifier.transformer.preprocess("data", crop) for crop in crops]))["prob"]
    is_ours = hasattr(caffe, "ferrocaffe_version")
    results["ten crops"] = classifier.predict(photos) if is_ours else scores.reshape(3, 10, -1).mean(1)
    detector = caffe.Detector("net.prototxt", "net.caffemodel", **settings)
    detections = detector.detect_windows([(photo, np.array([[0, 0, 9, 7], [2, 3, 11, 14]]))])
    results["windows"] = np.array([detection["prediction"] for detection in detections])


def main(output, photo):
    results, random = {}, np.random.RandomState(1)
    images(results, photo, random)
    specs(results)
    models(results, photo, random)
    np.savez(output, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
