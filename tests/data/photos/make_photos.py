"""Draws the pictures of this folder, and stores what OpenCV makes of them.

It needs NumPy, Pillow and opencv-python-headless 4. Its argument is the folder with the pretrained models.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

Array = Any
HERE = Path(__file__).parent
ORIENTATION = 0x112
# Of a large blob, only each value with an index that this divides is stored.
SAMPLE_STEP = 997


def write_kinds() -> None:
    rows, columns = np.mgrid[:24, :32]
    colour = np.dstack([columns * 8, rows * 10, 250 - (rows + columns) * 4]).astype(np.uint8)
    colour[2:8, 3:12] = 240
    alpha = (rows * columns % 256).astype(np.uint8)
    photo, folder = Image.fromarray(colour), HERE / "kinds"
    folder.mkdir(exist_ok=True)
    for orientation, extension in [*((turn, "jpg") for turn in range(1, 9)), (6, "png"), (8, "tif")]:
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        photo.save(folder / f"orientation_{orientation}.{extension}", exif=exif)
    photo.save(folder / "progressive.jpg", progressive=True)
    for mode, extensions in {"L": "jpg png tif", "CMYK": "jpg tif", "P": "png bmp", "1": "png"}.items():
        for extension in extensions.split():
            photo.convert(mode).save(folder / f"mode_{mode}.{extension}")
    Image.fromarray(np.dstack([colour, alpha])).save(folder / "alpha.png")
    Image.fromarray(np.dstack([colour[..., 0], alpha])).save(folder / "grey_alpha.png")
    photo.convert("P").save(folder / "palette_alpha.png", transparency=0)
    deep = np.dstack([colour, alpha]).astype(np.uint16) * 256 + alpha[..., None]
    for name, pixels in {
        "16_bit.png": deep[..., :3],
        "16_bit_alpha.png": deep,
        "16_bit_grey.png": deep[..., 0],
        "16_bit.tif": deep[..., :3],
    }.items():
        cv2.imwrite(str(folder / name), pixels)
    (HERE / "decoded").mkdir(exist_ok=True)
    for file in folder.iterdir():
        cv2.imwrite(
            str(HERE / "decoded" / f"{file.name}.png"),
            cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR),
            [cv2.IMWRITE_PNG_COMPRESSION, 9],
        )


def card(title: str, note: str, accent: str) -> Image.Image:
    paper = Image.new("RGBA", (520, 700))
    pen = ImageDraw.Draw(paper)
    pen.rounded_rectangle((0, 0, 519, 699), 28, "#fbf8f1")
    pen.rounded_rectangle((0, 0, 519, 130), 28, accent, corners=(True, True, False, False))
    pen.text((260, 66), title, "white", ImageFont.load_default(64), "mm")
    pen.text((260, 650), note, "#555555", ImageFont.load_default(34), "mm")
    code = Image.fromarray(cv2.QRCodeEncoder.create().encode(f"{title}: {note}"))
    ink = code.resize((400, 400), Image.Resampling.NEAREST).point(lambda value: 255 - value)
    paper.paste("#1d1d22", (60, 205), ink)
    return paper


def write_codes() -> None:
    """Three cards with QR codes on a table, drawn at twice the size."""
    rows, columns = np.mgrid[:1080, :1760]
    grain = np.sin(rows / 9 + 3 * np.sin(columns / 310 + rows / 130)) * 4 - np.hypot(rows - 400, columns - 800) / 28
    table = np.array([104, 146, 190]) + grain[..., None]
    for title, note, accent, corners in [
        ("Menu", "Table 12", "#b8433a", [(110, 230), (560, 160), (660, 800), (170, 880)]),
        ("Ticket", "Row F, seat 7", "#2f6690", [(720, 120), (1160, 170), (1130, 780), (660, 720)]),
        ("Parcel", "2.4 kg, fragile", "#3a7d5c", [(1220, 400), (1620, 330), (1720, 900), (1290, 990)]),
    ]:
        placement = cv2.getPerspectiveTransform(
            np.array([(0, 0), (520, 0), (520, 700), (0, 700)], np.float32), np.array(corners, np.float32)
        )
        placed = cv2.warpPerspective(np.array(card(title, note, accent)), placement, (1760, 1080)).astype(np.float64)
        cover = placed[..., 3:] / 255
        shadow = np.roll(cv2.GaussianBlur(cover, (0, 0), 14), (16, 10), (0, 1))[..., None]
        table = table * (1 - 0.5 * shadow) * (1 - cover) + placed[..., 2::-1] * cover
    cv2.imwrite(
        str(HERE / "codes.jpg"),
        cv2.resize(table, (880, 540), interpolation=cv2.INTER_AREA).astype(np.uint8),
        [cv2.IMWRITE_JPEG_QUALITY, 88],
    )


def forward(definition: bytes, weights: Path, blob: Array, output: str = "") -> Array:
    net = cv2.dnn.readNetFromCaffe(np.frombuffer(definition, np.uint8), np.fromfile(weights, np.uint8))
    net.setInput(blob)
    return net.forward(output)


def detections(folder: Path, definition: bytes, blob: Array) -> Array:
    rows = forward(definition, folder / "weights.caffemodel", blob).reshape(-1, 7)
    return rows[rows[:, 2] > 0]


def write_values(pretrained: Path) -> None:
    blob_of = cv2.dnn.blobFromImage
    photo, grey = (cv2.imread(str(HERE / "codes.jpg"), mode) for mode in (cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE))
    turned = cv2.imread(str(HERE / "kinds/orientation_6.jpg"))
    blobs = {
        "blob_mean": blob_of(photo, 1.0, (320, 240), (104, 177, 123)),
        "blob_rgb": blob_of(photo, 1 / 128, (320, 240), (124, 117, 104), swapRB=True),
        "blob_crop": blob_of(photo, 1.0, (224, 224), (104, 117, 123), crop=True),
        "blob_crop_upright": blob_of(turned, 1.0, (224, 224), (104, 117, 123), crop=True),
        "blob_grey": blob_of(grey, 1 / 255, (384, 384)),
        "blob_batch": cv2.dnn.blobFromImages([photo, turned], 1.0, (320, 240), (104, 177, 123)),
    }
    values = {name: blob.ravel()[::SAMPLE_STEP] for name, blob in blobs.items()}

    mean = np.random.default_rng(1).uniform(90, 130, (3, 10, 12))
    np.save(HERE / "mean.npy", mean)
    tiny = (HERE / "../inputs/clean.prototxt").read_bytes(), HERE / "../inputs/clean.caffemodel"
    inputs = {
        "plain": blob_of(photo, 1 / 64, (8, 8), (104, 117, 123)),
        "rgb": blob_of(turned, 1 / 64, (8, 8), (124, 117, 104), swapRB=True),
        "crop": blob_of(photo, 1 / 64, (8, 8), crop=True),
        "mean_image": ((blob_of(photo, 1.0, (12, 10)) - mean) / 64)[..., 1:9, 2:10].astype(np.float32),
    }
    values |= {f"prob_{name}": forward(*tiny, blob) for name, blob in inputs.items()}
    values["fc1_plain"] = forward(*tiny, inputs["plain"], "fc1")

    ssd, codes, faces = HERE / "../forks/small_ssd", pretrained / "wechat_qr_detect", pretrained / "ultraface_slim"
    values["small_ssd"] = detections(ssd, (ssd / "net.prototxt").read_bytes(), blob_of(turned, 1 / 64, (13, 11), (104, 117, 123)))
    values["codes"] = detections(codes, (codes / "deploy.prototxt").read_bytes(), blobs["blob_grey"])
    cropped = detections(codes, (codes / "deploy.prototxt").read_bytes(), blob_of(grey, 1 / 255, (384, 384), crop=True))
    # The crop is the 540 columns from 170 on.
    cropped[:, 3::2] = (170 + 540 * cropped[:, 3::2]) / 880
    values["codes_cropped"] = cropped
    stored = (faces / "tensors.safetensors").read_bytes()
    length = int.from_bytes(stored[:8], "little")
    start, end = json.loads(stored[8 : 8 + length])["input/input"]["data_offsets"]
    portrait = np.frombuffer(stored[8 + length :][start:end], np.float32).reshape(1, 3, 240, 320)
    boxes = HERE / "../../../examples/models/ultraface_boxes.prototxt"
    values["faces"] = detections(faces, (faces / "deploy.prototxt").read_bytes() + boxes.read_bytes(), portrait)
    lines = (" ".join([name, *(f"{value:.7g}" for value in array.ravel())]) + "\n" for name, array in values.items())
    (HERE / "opencv.txt").write_text("".join(lines))


if __name__ == "__main__":
    write_kinds()
    write_codes()
    write_values(Path(sys.argv[1]))
