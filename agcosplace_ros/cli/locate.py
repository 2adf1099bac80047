"""Find where each image was taken. Its own geotag is never used."""

import argparse
import csv
import io
from pathlib import Path

from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import check_inputs_untouched, check_output_file, write_atomically
from agcosplace_ros.core.settings import Settings

COLUMN_WIDTHS = {
    "status": 14,
    "latitude": 13,
    "longitude": 14,
    "altitude_m": 11,
    "heading_deg": 12,
    "sigma_m": 8,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("map", type=Path, metavar="MAP", help="the map's directory")
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGE_OR_DIRECTORY", help="JPEG, PNG or TIFF"
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write one row for each image")
    parser.add_argument("--overwrite", action="store_true", help="replace the CSV file")
    parser.add_argument(
        "--retrieval-only",
        action="store_true",
        help="answer with the best match's geotag, unverified, as the paper does",
    )
    only = ("engine", "threads", "model", "top_k", "max_sigma_m", "camera.")
    add_settings_arguments(parser, Settings, only=only)


def run(args: argparse.Namespace) -> int:
    from agcosplace_ros.core.tables import RESULT_COLUMNS, format_result_row
    from agcosplace_ros.localize.localizer import Localizer
    from agcosplace_ros.sources.paths import make_relative_names
    from agcosplace_ros.sources.photos.batch import locate_photos
    from agcosplace_ros.sources.photos.reader import find_photos

    if args.csv:
        check_output_file(args.csv, args.overwrite)
    localizer = Localizer.open(args.map, load_settings(args, Settings))
    paths = find_photos(args.images)
    if not paths:
        raise InputError(f"{args.images[0]}: holds no JPEG, PNG or TIFF image. Check the path.")
    if args.csv:
        calibration = localizer.settings.camera.calibration
        inputs = [*localizer.map.path.rglob("*"), *paths]
        inputs += [Path(calibration).expanduser()] if calibration else []
        check_inputs_untouched([args.csv], inputs)
    names = make_relative_names(paths)
    width = max(map(len, ["image", *names])) + 1
    print(f"{'image':{width}}", *(f"{column:>{size}}" for column, size in COLUMN_WIDTHS.items()))
    rows = []
    finished = False
    try:
        results = locate_photos(localizer, paths, args.retrieval_only)
        for name, result in zip(names, results, strict=True):
            rows.append(row := format_result_row(name, result))
            cells = (f"{row[column]:>{size}}" for column, size in COLUMN_WIDTHS.items())
            print(" ".join([f"{row['image']:{width}}", *cells, row["note"]]).rstrip())
        if all(row["status"] == "bad_frame" for row in rows):
            raise InputError(rows[0]["note"])
        finished = True
    finally:
        # A run that stops early keeps its rows, but not at the cost of an earlier table.
        if args.csv and rows and (finished or not args.csv.exists()):
            writer = csv.DictWriter(table := io.StringIO(), RESULT_COLUMNS)
            writer.writeheader()
            writer.writerows(rows)
            write_atomically(args.csv, table.getvalue().encode())
    print(f"{sum(bool(row['latitude']) for row in rows)} of {len(rows)} images have a position.")
    return 0
