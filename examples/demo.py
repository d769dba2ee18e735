"""Double the size of a photograph with a transposed convolution: declare, tune, save, load and run.

Usage: python examples/demo.py [PICTURE]. Everything is written to demo-output/.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import tilewright as tw

SCALE = 2
TAPS = 4 * SCALE
BORDER = 2  # input pixels that the filter reaches beyond the picture
CROP = (TAPS - SCALE) // 2 + BORDER * SCALE


@tw.op
def upscale(x, w, *, stride, crop):
    """The textbook definition: each pixel adds a scaled copy of the filter to the canvas."""
    (colours, height, width), (taps, _) = x.shape, w.shape
    return tw.scatter(
        (colours, (height - 1) * stride + taps - 2 * crop, (width - 1) * stride + taps - 2 * crop),
        over=(colours, height, width, taps, taps),
        at=lambda c, row, column, ky, kx: (c, row * stride + ky - crop, column * stride + kx - crop),
        value=lambda c, row, column, ky, kx: x[c, row, column] * w[ky, kx],
    )


def upscale_with_numpy(x, w):
    _, height, width = x.shape
    canvas = np.zeros((len(x), (height - 1) * SCALE + TAPS, (width - 1) * SCALE + TAPS), np.float32)
    for (ky, kx), weight in np.ndenumerate(w):
        canvas[:, ky : ky + height * SCALE : SCALE, kx : kx + width * SCALE : SCALE] += x * weight
    return canvas[:, CROP:-CROP, CROP:-CROP]


def bicubic_filter():
    """The Catmull-Rom spline, sampled at the output's pixels."""
    distance = np.abs(np.arange(TAPS) - (TAPS - 1) / 2) / SCALE
    line = np.where(distance < 1, np.polyval([1.5, -2.5, 0, 1], distance), np.polyval([-0.5, 2.5, -4, 2], distance))
    return np.outer(line, line).astype(np.float32)


def read_picture(path):
    """As planes of red, green and blue, with the edge pixels repeated so that the borders keep their brightness."""
    if path is None:
        from skimage.data import chelsea  # a photograph of a cat by Stefan van der Walt, CC0

        pixels = chelsea()
    else:
        try:
            picture = ImageOps.exif_transpose(Image.open(path))
            is_deep_grey = picture.mode.startswith("I")  # 16 bits, which convert() would clip
            pixels = np.dstack([np.asarray(picture) / 257] * 3) if is_deep_grey else np.asarray(picture.convert("RGB"))
        except OSError as error:
            sys.exit(f"error: cannot read the picture {path}: {error.strerror or error}")
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    return np.pad(planes, [(0, 0), (BORDER, BORDER), (BORDER, BORDER)], "edge")


def milliseconds(run):
    run()
    times, end = [], time.perf_counter() + 0.3
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="a PNG or JPEG file; by default a cat")
    parser.add_argument("--budget", type=float, default=10, help="seconds of tuning")
    arguments = parser.parse_args()
    folder, x, w = Path("demo-output"), read_picture(arguments.picture), bicubic_filter()
    tensors = tw.spec((3, "height", "width")), tw.const(w)  # one kernel for pictures of any size
    attributes, typical = (
        {"stride": SCALE, "crop": CROP},
        {"height": min(x.shape[1], 150), "width": min(x.shape[2], 500)},
    )

    untuned = tw.compile(upscale, *tensors, **attributes)
    options = {"output": folder / "upscale.toml", "report": folder / "tuning.html", "progress": True}
    kernel = tw.tune(upscale, *tensors, budget=arguments.budget, sizes=typical, options=options, **attributes)
    kernel.save(folder / "upscale.twk")
    tuned = tw.load(folder / "upscale.twk")

    y = tuned(x)
    results = {"CPU, default schedule": untuned(x), "CPU, tuned": y}
    out = np.empty_like(y)
    times = {
        "NumPy": milliseconds(lambda: upscale_with_numpy(x, w)),
        "CPU, default schedule": milliseconds(lambda: untuned(x, out=out)),
        "CPU, tuned": milliseconds(lambda: tuned(x, out=out)),
    }
    try:
        on_device = tw.to_device(x)
    except tw.Error as error:
        print(f"OpenCL is left out: {error.message}")
    else:
        kernel = tw.compile(upscale, *tensors, target="opencl", **attributes)
        print(f"OpenCL runs on {kernel.target.partition(':')[2]}")
        result = kernel(on_device)
        results["OpenCL, default schedule"] = result.get()
        times["OpenCL, default schedule"] = milliseconds(lambda: kernel(on_device, out=result).queue.finish())

    expected = upscale_with_numpy(x, w)
    for name, got in results.items():
        np.testing.assert_allclose(got, expected, rtol=0, atol=0.01, err_msg=name)
    Image.fromarray(y.transpose(1, 2, 0).round().clip(0, 255).astype(np.uint8)).save(folder / "upscaled.png")

    _, height, width = y.shape
    print(f"\n{width // SCALE}x{height // SCALE} to {width}x{height} pixels; every kernel agrees with NumPy.\n")
    for name, taken in times.items():
        print(f"  {name:26}{taken:9.2f} ms{times['NumPy'] / taken:8.1f}x")
    print(f"\n{folder}/ holds upscaled.png, the kernel upscale.twk, its schedule upscale.toml, and tuning.html.")


if __name__ == "__main__":
    main()
