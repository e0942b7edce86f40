"""Writes the files of `kinds/`, and stores checksums of the pixels that OpenCV reads from them.

It needs NumPy, Pillow, tifffile, imagecodecs and opencv-python-headless 4, and the commands cjpeg, tiffcp and webpmux.
"""

from __future__ import annotations

import io
import struct
import subprocess
import zlib
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

Array = Any
HERE = Path(__file__).parent
KINDS = HERE / "kinds"
HEIGHT, WIDTH = 11, 19
RANDOM = np.random.default_rng(1)


def noise(channels: int, bits: int = 8) -> Array:
    """Its last rows are gray, and its first pixels are zeros."""
    samples = RANDOM.integers(0, 1 << bits, (HEIGHT, WIDTH, channels), np.uint16 if bits > 8 else np.uint8)
    samples[-3:, :, :3] = samples[-3:, :, :1]
    samples[0, :3] = 0
    return samples


def picture(mode: str) -> Image.Image:
    return Image.fromarray(noise(4 if "A" in mode else 3)).convert(mode)


def turned() -> Image.Exif:
    exif = Image.Exif()
    exif[0x112] = 6
    return exif


def run(*words: str, given: bytes | None = None) -> None:
    subprocess.run(words, cwd=KINDS, input=given, check=True)


def chunk(name: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def write_pngs() -> None:
    def gamma(value: int) -> bytes:
        return chunk(b"gAMA", struct.pack(">I", value))

    palette = io.BytesIO()
    picture("RGB").quantize(16).save(palette, "png", transparency=3)
    plain, deep = imagecodecs.png_encode(noise(3)), imagecodecs.png_encode(noise(3, 16))
    for name, file, extra in [
        ("gamma", plain, gamma(55556)),
        ("gamma_near_1", plain, gamma(96000)),
        ("srgb_alpha", imagecodecs.png_encode(noise(4)), gamma(70000) + chunk(b"sRGB", b"\0")),
        ("gamma_palette", palette.getvalue(), gamma(45455)),
        ("16_bit", deep, b""),
        ("16_bit_gamma", deep, gamma(45455)),
        ("16_bit_gamma_9_significant", deep, chunk(b"sBIT", b"\x09" * 3) + gamma(220000)),
        ("gray_transparent", imagecodecs.png_encode(noise(1)[..., 0]), chunk(b"tRNS", b"\0\0")),
    ]:
        (KINDS / f"{name}.png").write_bytes(file[:33] + extra + file[33:])
    (KINDS / "exif_last.png").write_bytes(plain[:-12] + chunk(b"eXIf", turned().tobytes()[6:]) + plain[-12:])
    picture("RGBA").save(KINDS / "animated.png", save_all=True, append_images=[picture("RGBA")] * 2, default_image=True)


def write_pnms() -> None:
    for kind, maximum in [(2, 100), (2, 1023), (3, 15), (5, 15), (5, 4095), (6, 100), (6, 1023)]:
        samples = RANDOM.integers(0, maximum + 1, (3, 5 * (1 if kind in (2, 5) else 3)))
        text = "".join(" ".join(map(str, row)) + " # row\n" for row in samples).encode()
        body = samples.astype(">u2" if maximum > 255 else "u1").tobytes() if kind > 3 else text
        (KINDS / f"p{kind}_{maximum}.pnm").write_bytes(f"P{kind}\n5 3\n{maximum}\n".encode() + body)
    picture("1").save(KINDS / "bitmap.pbm")


def write_bmps() -> None:
    def write(name: str, bits: int, compression: int, tables: bytes, pixels: bytes) -> None:
        colours = len(tables) // 4 if bits <= 8 else 0
        header = struct.pack("<IiiHHIIiiII", 40, 4, 3, 1, bits, compression, len(pixels), 0, 0, colours, 0) + tables
        start = 14 + len(header)
        (KINDS / f"{name}.bmp").write_bytes(b"BM" + struct.pack("<III", start + len(pixels), 0, start) + header + pixels)

    write("555", 16, 0, b"", RANDOM.bytes(24))
    write("565", 16, 3, struct.pack("<III", 0xF800, 0x7E0, 0x1F), RANDOM.bytes(24))
    write("runs_with_gaps", 8, 1, RANDOM.bytes(12), bytes([2, 1, 0, 0, 0, 2, 1, 0, 2, 2, 0, 0, 1, 1, 0, 1]))
    picture("L").save(KINDS / "gray.bmp")
    cv2.imwrite(str(KINDS / "alpha.bmp"), noise(4))


def write_subsampled_tiff(across: int, down: int, more_tags: dict[int, list[int]]) -> None:
    """No common program writes these. Tags with more than two values hold fractions."""
    pixels = RANDOM.bytes(-(-WIDTH // across) * -(-HEIGHT // down) * (across * down + 2))
    tags = {256: [WIDTH], 257: [HEIGHT], 258: [8], 262: [6], 273: [8], 277: [3], 279: [len(pixels)], 530: [across, down]}
    tags |= more_tags
    entries, fractions = b"", b""
    for tag, values in sorted(tags.items()):
        if len(values) <= 2:
            entries += struct.pack("<HHI2H", tag, 3, len(values), *(values + [0])[:2])
        else:
            entries += struct.pack("<HHII", tag, 5, len(values), 8 + len(pixels) + len(fractions))
            fractions += b"".join(struct.pack("<II", value, 10000) for value in values)
    head = b"II*\0" + struct.pack("<I", 8 + len(pixels) + len(fractions))
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    (KINDS / f"ycbcr_{across}x{down}.tif").write_bytes(head + pixels + fractions + directory)


def write_tiffs() -> None:
    def write(name: str, samples: Array, photometric: str, **options: Any) -> None:
        tifffile.imwrite(KINDS / f"{name}.tif", samples, photometric=photometric, metadata=None, **options)

    write("alpha", noise(4), "rgb", extrasamples=[2], compression="packbits")
    write("alpha_premultiplied", noise(4), "rgb", extrasamples=[1], compression="lzw", predictor=True, rowsperstrip=4)
    write("alpha_16_bit", noise(4, 16), "rgb", extrasamples=[2], byteorder=">", compression="zlib", predictor=True)
    write("gray_alpha", noise(2), "minisblack", extrasamples=[2], planarconfig="contig")
    write("gray_alpha_planes", noise(2).transpose(2, 0, 1), "minisblack", extrasamples=[2], planarconfig="separate")
    write("signed", noise(1)[..., 0].view(np.int8), "minisblack")
    write("signed_16_bit", noise(1, 16)[..., 0].view(np.int16), "minisblack")
    write("white_is_zero", noise(1)[..., 0], "miniswhite")
    write("big_tiled_planes", noise(3).transpose(2, 0, 1), "rgb", bigtiff=True, tile=(16, 16), compression="zlib")
    write("big_endian_big", noise(3), "rgb", bigtiff=True, byteorder=">", extratags=[(274, "H", 1, 7)])
    write("lab", noise(3), "cielab")
    write("cmyk", noise(4), "separated")
    write("palette", noise(1)[..., 0], "palette", colormap=RANDOM.integers(0, 1 << 16, (3, 256), np.uint16))
    write_subsampled_tiff(2, 2, {})
    write_subsampled_tiff(4, 1, {529: [2126, 7152, 722], 532: [10000 * code for code in (16, 235, 128, 240, 128, 240)]})
    picture("1").save(KINDS / "fax_run_lengths.tif", compression="tiff_ccitt")
    for name, options in [("3", "g3:1d"), ("3_2d_reversed", "g3:2d:fill -f lsb2msb"), ("4", "g4 -r 4")]:
        run("tiffcp", "-c", *options.split(), "fax_run_lengths.tif", f"fax_group_{name}.tif")
    write("plain", noise(3), "rgb")
    run("tiffcp", "-c", "jpeg", "-t", "-w", "16", "-l", "16", "plain.tif", "jpeg_tiles.tif")


def write_webps_and_gifs() -> None:
    picture("RGB").save(KINDS / "lossy.webp")
    picture("RGB").save(KINDS / "lossless_turned.webp", lossless=True, exif=turned())
    picture("RGBA").save(KINDS / "lossy_alpha.webp")
    picture("RGBA").save(KINDS / "lossless_alpha.webp", lossless=True)
    frames = ["-frame", "lossless_alpha.webp", "+100+4+2+0+b", "-frame", "lossy.webp", "+100+6+4"]
    run("webpmux", *frames, "-bgcolor", "255,9,99,199", "-o", "animated.webp")

    def few_colours() -> Image.Image:
        return picture("RGB").quantize(16)

    few_colours().save(KINDS / "plain.gif")
    few_colours().resize((17, 17)).save(KINDS / "interlaced.gif", interlace=True)
    few_colours().save(KINDS / "animated.gif", save_all=True, append_images=[few_colours()], transparency=2, background=5)
    file = bytearray((KINDS / "plain.gif").read_bytes())
    file[6:10], file[11] = struct.pack("<HH", WIDTH + 5, HEIGHT + 3), 7
    file[13 + 3 * 16 + 1 : 13 + 3 * 16 + 5] = struct.pack("<HH", 3, 2)
    (KINDS / "on_background.gif").write_bytes(file)


def write_jpegs() -> None:
    source = io.BytesIO()
    picture("RGB").resize((35, 21)).save(source, "ppm")
    for name, options in {
        "baseline": "-optimize",
        "gray": "-optimize -grayscale",
        "progressive": "-progressive",
        "restarts": "-optimize -restart 1B",
        "progressive_restarts": "-progressive -restart 2B",
        "rgb": "-optimize -rgb",
        "tall_blocks": "-optimize -sample 1x2",
        "arithmetic": "-arithmetic -progressive",
    }.items():
        run("cjpeg", *options.split(), "-outfile", f"{name}.jpg", given=source.getvalue())
    for name in ["cmyk", "ycck"]:
        (KINDS / f"{name}.jpg").write_bytes(imagecodecs.jpeg8_encode(noise(4), 50, colorspace="cmyk", outcolorspace=name))


def summary(file: Path, flag: int) -> str:
    pixels = np.atleast_3d(cv2.imdecode(np.fromfile(file, np.uint8), flag))
    if pixels.itemsize == 2:
        pixels = (pixels.view(np.uint16) >> 8).astype(np.uint8)
    height, width, channels = pixels.shape
    return f"{channels}x{height}x{width}:{zlib.crc32(pixels.tobytes()):08x}"


if __name__ == "__main__":
    KINDS.mkdir(exist_ok=True)
    for write_some in [write_pngs, write_pnms, write_bmps, write_tiffs, write_webps_and_gifs, write_jpegs]:
        write_some()
    with (HERE / "opencv.txt").open("w") as out:
        for path in sorted(HERE.parent.glob("*/kinds/*")):
            reads = (summary(path, flag) for flag in (cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_UNCHANGED))
            print(path.relative_to(HERE.parent).as_posix(), *reads, file=out)
