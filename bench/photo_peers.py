"""The peers' side of photo_jobs.py. Each command prints a line of JSON; a rate is in photos a second.

write FOLDER COUNT
decode FOLDER THREADS SECONDS
decode_jpeg FOLDER BATCH SECONDS
classify|train FOLDER WORKERS SECONDS NET OPENCV_FOLDER
"""

from __future__ import annotations

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HEIGHT, WIDTH, CROP = 375, 500, 224


def write(folder: Path, count: int) -> dict[str, object]:
    """Noise at every scale, which makes files of about the size of ImageNet's."""
    import cv2
    import numpy

    generator = numpy.random.default_rng(1)
    folder.mkdir()
    for index in range(count):
        image = numpy.full((HEIGHT, WIDTH, 3), 128, numpy.float32)
        for cell in (1, 2, 4, 8, 16, 32, 64):
            noise = generator.standard_normal((HEIGHT // cell + 1, WIDTH // cell + 1, 3), numpy.float32)
            image += 14 * cv2.resize(noise, (WIDTH, HEIGHT))
        cv2.imwrite(str(folder / f"{index:04}.jpg"), image.clip(0, 255).astype(numpy.uint8), [cv2.IMWRITE_JPEG_QUALITY, 95])
    return {"by": f"photos of {sum(path.stat().st_size for path in folder.iterdir()) // count >> 10} KiB"}


def decode(paths: list[str], threads: int, seconds: float) -> dict[str, object]:
    import cv2

    def work(first: int) -> int:
        done = 0
        while time.perf_counter() < start + seconds:
            cv2.imread(paths[(first + done) % len(paths)])
            done += 1
        return done

    cv2.setNumThreads(0)
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        done = sum(pool.map(work, range(threads)))
    return {"rate": done / (time.perf_counter() - start), "by": f"OpenCV {cv2.__version__}"}


def decode_jpeg(paths: list[str], batch: int, seconds: float) -> dict[str, object]:
    """On the card, in batches, from files that are in memory already."""
    import torch
    import torchvision

    files = [torchvision.io.read_file(path) for path in paths]

    def rate(duration: float) -> float:
        start, done = time.perf_counter(), 0
        while time.perf_counter() < start + duration:
            torchvision.io.decode_jpeg([files[(done + index) % len(files)] for index in range(batch)], device="cuda")
            done += batch
        torch.cuda.synchronize()
        return done / (time.perf_counter() - start)

    # The first call starts the decoder.
    rate(1e-3)
    return {"rate": max(rate(seconds / 2) for _ in range(2)), "by": f"torchvision {torchvision.__version__}"}


class Photos:
    """Bytes in OpenCV's layout, without end. Training takes a random crop and mirror, and classifying the whole photo."""

    def __init__(self, paths: list[str], trains: bool) -> None:
        self.paths = paths
        self.trains = trains

    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import cv2

        cv2.setNumThreads(0)
        image = cv2.imread(self.paths[index % len(self.paths)])
        if not self.trains:
            return cv2.resize(image, (CROP, CROP)), 0
        top, left = random.randint(0, HEIGHT - CROP), random.randint(0, WIDTH - CROP)
        image = image[top : top + CROP, left : left + CROP]
        return cv2.flip(image, 1) if random.random() < 0.5 else image.copy(), index % len(self.paths)


def data_loader(paths: list[str], workers: int, seconds: float, definition: Path, trains: bool) -> dict[str, object]:
    """Bytes travel, and become floats on the device. On a GPU the net is compiled."""
    import torch
    from prototxt_torch import Net

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    net = Net(definition).to(device, memory_format=torch.channels_last).train(trains)
    model = torch.compile(net, dynamic=False) if device == "cuda" else net
    solver = torch.optim.SGD(net.parameters(), lr=1e-5, momentum=0.9)
    mean = torch.tensor([104.0, 117.0, 123.0], device=device).view(1, 3, 1, 1)
    batch = net.data_shape[0]
    batches = iter(torch.utils.data.DataLoader(Photos(paths, trains), batch, num_workers=workers, pin_memory=device == "cuda"))

    def step() -> None:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in next(batches))
        with torch.set_grad_enabled(trains):
            loss = model((images.permute(0, 3, 1, 2) - mean) * 0.017, labels)
        if trains:
            solver.zero_grad()
            loss.backward()
            solver.step()
        loss.item()

    # Each worker has two batches ready by the end of the first step.
    for _ in range(2 * workers + 2):
        step()
    start, done = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        step()
        done += batch
    return {"rate": done / (time.perf_counter() - start), "by": f"PyTorch {torch.__version__}"}


def main(command: str, folder: str, count: str, seconds: str = "", net: str = "", opencv: str = "") -> dict[str, object]:
    if command == "write":
        return write(Path(folder), int(count))
    paths = sorted(map(str, Path(folder).iterdir()))
    if command == "decode":
        return decode(paths, int(count), float(seconds))
    if command == "decode_jpeg":
        return decode_jpeg(paths, int(count), float(seconds))
    sys.path.append(str(Path(opencv).parent))
    return data_loader(paths, int(count), float(seconds), Path(net), trains=command == "train")


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
