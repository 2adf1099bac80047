"""Measure this machine beside the paper's pipeline: AGResNet18, fp32 TorchScript, 512 x 512 and
exact search, on the same threads. With no map, it generates a landscape and simulates the frames.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import Settings

if TYPE_CHECKING:
    from agcosplace_ros.core.records import Frame
    from agcosplace_ros.localize.localizer import Localizer
    from agcosplace_ros.replay.benchmark import Timing

VIDEO_DURATION_S = 12
"""Long enough for the mean to include several matches."""
VIDEO_RATE_HZ = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("map", type=Path, nargs="?", metavar="MAP", help="a map of your own")
    parser.add_argument("images", type=Path, nargs="?", metavar="DIR", help="photos inside it")
    parser.add_argument(
        "--frames", type=int, metavar="N", default=60, help="how many to time (default: 60)"
    )
    add_settings_arguments(parser, Settings, only=("engine", "threads", "model"))


def run(args: argparse.Namespace) -> int:
    if args.frames < 3:
        raise InputError(f"--frames {args.frames}: too few to time. Give at least 3.")
    if args.map and not args.images:
        raise InputError(f"{args.map}: name a directory of photos to locate in this map, too.")
    settings = load_settings(args, Settings)
    if args.map:
        _time_user_map(args, settings)
    else:
        with tempfile.TemporaryDirectory() as directory:
            _time_simulated_maps(Path(directory), args.frames, settings)
    return 0


def _time_user_map(args: argparse.Namespace, settings: Settings) -> None:
    from agcosplace_ros.localize.localizer import Localizer
    from agcosplace_ros.replay.benchmark import Benchmark
    from agcosplace_ros.sources.photos.reader import find_photos, read_frame

    localizer = Localizer.open(args.map, settings)
    paths = find_photos([args.images])
    if not paths:
        raise InputError(f"{args.images}: holds no JPEG, PNG or TIFF image. Check the path.")
    paths = paths[:: max(len(paths) // args.frames, 1)][: args.frames]
    decoders, benchmark = [partial(read_frame, path) for path in paths], Benchmark(localizer)
    _print_header(localizer, "your")
    _print_timings(*benchmark.time_retrieval(decoders))
    _print_timings(*benchmark.time_fixes(decoders), *benchmark.time_predicted_matches(decoders))
    _print_timings(benchmark.time_directory(paths))


def _time_simulated_maps(directory: Path, frame_count: int, settings: Settings) -> None:
    from agcosplace_ros.core.images import decode_jpeg, encode_jpeg
    from agcosplace_ros.localize.localizer import Localizer
    from agcosplace_ros.mapping.build import build_map
    from agcosplace_ros.mapping.options import BuildOptions
    from agcosplace_ros.replay.benchmark import Benchmark, Timing
    from agcosplace_ros.simulate.flight import Flight
    from agcosplace_ros.simulate.landscape import write_landscape
    from agcosplace_ros.simulate.options import FlightOptions
    from agcosplace_ros.simulate.survey import write_survey

    def make_decoder(frame: "Frame") -> Callable[[], "Frame"]:
        encoded = encode_jpeg(frame.image)
        return lambda: replace(frame, image=decode_jpeg(encoded))

    landscape = write_landscape(directory / "landscape.tif")
    survey = write_survey(landscape, directory / "survey")
    stills = FlightOptions(duration_s=frame_count, rate_hz=1, height_m=70)
    video = replace(stills, duration_s=min(VIDEO_DURATION_S, frame_count), rate_hz=VIDEO_RATE_HZ)
    frames, clip = (
        [frame for frame, _ in Flight(landscape, options, bounds_m=survey.bounds_m)]
        for options in (stills, video)
    )
    decoders = list(map(make_decoder, frames))
    # Without reconstruction, so that this runs on a Jetson; the time per frame is the same.
    options = BuildOptions(overwrite=True, geotags_only=True, settings=settings)
    for source in landscape, directory / "survey":
        start_s = time.perf_counter()
        build_map([source], directory / "map", options)
        build_s = time.perf_counter() - start_s
        localizer = Localizer.open(directory / "map", settings)
        benchmark, view_count = Benchmark(localizer), len(localizer.map)
        if source == landscape:
            _print_header(localizer, "simulated")
            note = f"{view_count:,} views in {build_s:.1f} s"
            _print_timings(Timing("raster build, a view", 1000 * build_s / view_count, note=note))
            _print_timings(*benchmark.time_retrieval(decoders))
        _print_timings(*benchmark.time_fixes(decoders), *benchmark.time_predicted_matches(decoders))
        _print_timings(benchmark.time_tracking(clip), benchmark.time_directory(list(survey.truth)))


def _print_header(localizer: "Localizer", frame_origin: str) -> None:
    from agcosplace_ros.replay.benchmark import describe_hardware

    print(f"{describe_hardware(localizer)}; {frame_origin} frames")
    print(f"{'Mean wall-clock time':34}{'ours':>9}{'reference':>12}{'speed-up':>10}")


def _print_timings(*timings: "Timing") -> None:
    for timing in timings:
        comparison = ""
        if reference_ms := timing.reference_ms:
            comparison = f"{reference_ms:9.1f} ms{reference_ms / timing.ours_ms:9.2f}x"
        print(
            f"{timing.label:34}{timing.ours_ms:6.1f} ms{comparison:22}  {timing.note}", flush=True
        )
