"""Print the peak resident memory of ``mmext detect`` on one very large image. It needs Linux.

The image is a mosaic of a folder's images, so that a trained model has objects to find and draw.
A TIFF is georeferenced by a rotated transform, and is read by window.

With no model, the tests' stand-in looks for one white object that is planted on noise, and GDAL
compares the GeoJSON polygon with that object. It is fast enough for a TIFF full of data.

The exit status is 1 if the peak is over 1.5 GB for a TIFF, or is 2 GB above the decoded size of
another image, or if the polygon is over a pixel off.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ALLOWANCE, TIFF_LIMIT = 2e9, 1.5e9
ROOT = Path(__file__).resolve().parents[1]
CRS, TRANSFORM = "EPSG:32633", (0.4, 0.3, 400_000, 0.3, -0.4, 6_650_000)
ROWS = 512
STAND_IN = """
from mmdet.registry import MODELS
from tests.inference.bright_shapes import BrightShapes

MODELS.register_module(module=BrightShapes)
"""


def planted_object(data_side: int) -> dict[str, Any]:
    """A polygon on the map, 80 m by 20 m, in the far corner of the data."""
    import numpy as np

    middle = np.reshape(TRANSFORM, (2, 3)) @ (data_side - 300, data_side - 200, 1)
    along, across = np.array([38.4, 11.2]), np.array([-2.8, 9.6])
    signs = [(1, 1), (-1, 1), (-1, -1), (1, -1), (1, 1)]
    ring = [(middle + a * along + b * across).tolist() for a, b in signs]
    return {"type": "Polygon", "coordinates": [ring]}


def mosaic_rows(folder: Path | None, side: int) -> Iterator[tuple[int, Any]]:
    """Yield the top and the BGR pixels of each row of the mosaic's cells. None of them is 0."""
    import cv2
    import numpy as np

    from mmext.datasets import read_image
    from mmext.datasets.io.image_files import find_images

    if folder is None:
        cells = [np.random.default_rng(0).integers(1, 100, (ROWS, 32, 3), np.uint8)]
    else:
        files = find_images([folder])[0]
        size = read_image(files[0]).shape[1::-1]
        cells = [np.maximum(cv2.resize(read_image(file), size), 1) for file in files]
    endless = itertools.cycle(cells)
    height, width = cells[0].shape[:2]
    for top in range(0, side, height):
        row = np.hstack([next(endless) for _ in range(0, side, width)])
        yield top, row[: side - top, :side]


def write_tiff(args: argparse.Namespace, path: Path) -> None:
    import rasterio
    from rasterio import features, windows

    blocks = {"blockysize": 1} if args.striped else {"tiled": True}
    options = {"compress": "deflate", "zlevel": 1, "bigtiff": "yes", "sparse_ok": True, **blocks}
    place = (CRS, rasterio.Affine(*TRANSFORM))
    shape = (args.side, args.side, 3)
    with rasterio.open(path, "w", "GTiff", *shape, *place, "uint8", nodata=0, **options) as file:
        for top, row in mosaic_rows(args.images, args.data_side):
            window = windows.Window(0, top, row.shape[1], row.shape[0])
            bands = row[..., ::-1].transpose(2, 0, 1).copy()
            if args.images is None and top > args.data_side - 2 * ROWS:
                shapes, transform = [planted_object(args.data_side)], file.window_transform(window)
                bands[:, features.geometry_mask(shapes, row.shape[:2], transform, invert=True)] = (
                    255
                )
            file.write(bands, window=window)


def write_inputs(args: argparse.Namespace, path: Path) -> None:
    import numpy as np
    import torch

    from mmext.datasets.io.image_files import write_image

    if args.suffix == "tif":
        write_tiff(args, path)
    else:
        write_image(path, np.vstack([row for _, row in mosaic_rows(args.images, args.side)]))
    if args.images is None:
        sys.path.insert(0, str(ROOT))
        from tests.inference.bright_shapes import CLASSES, CONFIG

        path.with_name("stand_in.py").write_text(STAND_IN)
        config = CONFIG.format(steps=[], dataset="mmext.DOTADataset")
        Path(args.config).write_text(f"{config}custom_imports = dict(imports=['stand_in'])\n")
        meta = {"dataset_meta": {"classes": CLASSES}}
        torch.save({"state_dict": {"weight": torch.ones(2)}, "meta": meta}, args.checkpoint)


def pixels_off(geojson: Path, data_side: int) -> float:
    """The greatest distance from a corner of the planted object to the polygon's nearest."""
    import numpy as np
    from rasterio import warp

    (found,) = json.loads(geojson.read_text())["features"]
    print(found["properties"])
    shapes = warp.transform_geom("EPSG:4326", CRS, found["geometry"]), planted_object(data_side)
    ours, truth = (np.array(shape["coordinates"][0]) for shape in shapes)
    metres = np.linalg.norm(ours - truth[:, None], axis=2).min(axis=1).max()
    return float(metres / np.hypot(*TRANSFORM[:2]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?")
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("images", nargs="?", type=Path, help="the folder to make the mosaic from")
    parser.add_argument("--side", type=int, default=20000)
    parser.add_argument("--suffix", default="tif", help="the mosaic's format")
    parser.add_argument("--data-side", type=int, help="leave the rest of a TIFF as no-data")
    parser.add_argument("--striped", action="store_true", help="write a TIFF in strips, not tiles")
    parser.add_argument("--out", type=Path, default="work_dirs/large_image")
    parser.add_argument("--score-thr", default="0.3")
    args = parser.parse_args()
    if args.images is None and (args.config or args.suffix != "tif"):
        parser.error("give a config, a checkpoint and images, or none of them for a TIFF")
    args.data_side = args.data_side or args.side
    return args


def main() -> int:
    args = parse_arguments()
    flags = ["--out", str(args.out), "--score-thr", args.score_thr]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"mosaic.{args.suffix}")
        if args.images is None:
            args.config, args.checkpoint = f"{folder}/config.py", f"{folder}/model.pth"
        # In a process of its own, since a child's peak starts at its parent's.
        maker = multiprocessing.Process(target=write_inputs, args=(args, path))
        maker.start()
        maker.join()
        stored = path.stat().st_size
        command = [sys.executable, "-m", "mmext.apis.cli", "detect", args.config, args.checkpoint]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([folder, str(ROOT)])}
        start = time.perf_counter()
        child = os.posix_spawn(command[0], [*command, str(path), *flags], environment)
        _, status, usage = os.wait4(child, 0)
    if status:
        return 1
    decoded, peak = 3 * args.side**2, 1024 * usage.ru_maxrss
    print(
        f"file {stored / 1e9:.2f} GB, decoded {decoded / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB; "
        f"{time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    )
    off = 0.0
    if args.images is None:
        off = pixels_off(args.out / "geojson/mosaic.geojson", args.data_side)
        print(f"The polygon's corners are within {off:.2f} px of the object's.")
    return int(off > 1 or peak > (TIFF_LIMIT if args.suffix == "tif" else decoded + ALLOWANCE))


if __name__ == "__main__":
    sys.exit(main())
