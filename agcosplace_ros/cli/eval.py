"""Measure Recall@1, 5, 10 and 20: the fraction of queries with a correct result in the top N.

This is retrieval alone, as in the paper. To measure verified fixes, use `agcosplace replay`.
"""

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import check_output_file, write_atomically
from agcosplace_ros.core.settings import Settings

if TYPE_CHECKING:
    from agcosplace_ros.training.evaluation.evaluate import Evaluation

MAX_ROTATIONS = 72
STRIP_FILE_PATTERN = "query-[0-9][0-9][0-9][0-9]*-*.jpg"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="Directory with database/ and queries/, or survey/ (photos or GeoTIFFs) and flight/.",
    )
    add("--model", type=Path, metavar="FILE", help="As for `map build` (default: the shipped one).")
    add(
        "--threshold-m",
        type=float,
        default=25.0,
        metavar="N",
        help="Maximum distance of a correct result (default: %(default)g).",
    )
    add(
        "--rotations",
        type=int,
        default=1,
        metavar="N",
        help="Rotate each query through N even angles, cropping away the corners (default: 1).",
    )
    add(
        "--mirror-corners",
        action="store_true",
        help="Fill a rotated query's corners by reflection instead, which keeps its scale.",
    )
    add("--json", type=Path, metavar="FILE", help="Write the figures here too.")
    add("--pictures", type=Path, metavar="DIR", help="Draw each query beside six results here.")
    add("--overwrite", action="store_true", help="Replace an earlier JSON file and images.")
    add_settings_arguments(parser, Settings, only=("engine", "threads"))


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args, Settings)
    _check_arguments(args)

    from agcosplace_ros.training.evaluation.evaluate import evaluate

    with evaluate(args.data, args.model, settings, args.rotations, args.mirror_corners) as result:
        summary = {"data": str(args.data), "model": str(args.model or "shipped")}
        summary |= result.summarize(args.threshold_m)
        print(_format_table(summary))
        if args.json:
            write_atomically(args.json, json.dumps(summary, indent=2).encode() + b"\n")
        if args.pictures:
            _write_result_strips(result, args.threshold_m, args.pictures)
    return 0


def _check_arguments(args: argparse.Namespace) -> None:
    if not 0 < args.threshold_m < math.inf:
        raise InputError(f"--threshold-m is {args.threshold_m}. Give a distance above 0.")
    if not 1 <= args.rotations <= MAX_ROTATIONS:
        raise InputError(f"--rotations is {args.rotations}. Give 1 to {MAX_ROTATIONS}.")
    if args.json:
        check_output_file(args.json, args.overwrite)
    if args.pictures:
        args.pictures.mkdir(parents=True, exist_ok=True)
        for path in args.pictures.glob(STRIP_FILE_PATTERN):
            check_output_file(path, args.overwrite)


def _format_table(summary: dict[str, Any]) -> str:
    rows = {"as taken": summary["recall"]}
    if by_angle := summary.get("recall_by_rotation_deg"):
        rows |= {f"turned {angle}": recall for angle, recall in by_angle.items() if angle != "0"}
        rows[f"all {len(by_angle)} angles"] = summary["recall_over_rotations"]
    lines = [
        f"{summary['queries']} queries against {summary['database']} views, on {summary['engine']}",
        f"{summary['reachable']:.1f}% have a view within {summary['threshold_m']:g} m, "
        "which caps the recall",
        "",
        f"{'queries':<16}" + "".join(f"{rank:>7}" for rank in summary["recall"]),
    ]
    for name, recall in rows.items():
        lines.append(f"{name:<16}" + "".join(f"{value:7.1f}" for value in recall.values()))
    return "\n".join(lines)


def _write_result_strips(result: "Evaluation", threshold_m: float, output_directory: Path) -> None:
    from agcosplace_ros.core.images import encode_jpeg
    from agcosplace_ros.training.evaluation.evaluate import THUMBNAIL_SIDE_PX
    from agcosplace_ros.training.evaluation.result_strip import RESULTS_SHOWN, draw_strip

    stale_paths = set(output_directory.glob(STRIP_FILE_PATTERN))
    for index, name in enumerate(result.queries.names):
        ranked = zip(
            result.results[index, 0, :RESULTS_SHOWN], result.errors_m[index, 0], strict=False
        )
        shown = [
            (result.database.load_image(int(view)), error) for view, error in ranked if view >= 0
        ]
        strip = draw_strip(result.queries.load_image(index, THUMBNAIL_SIDE_PX), shown, threshold_m)
        path = output_directory / f"query-{index + 1:04}-{Path(name).stem[:40]}.jpg"
        write_atomically(path, encode_jpeg(strip).tobytes())
        stale_paths.discard(path)
    for path in stale_paths:
        path.unlink()
