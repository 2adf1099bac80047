"""Wall-clock timing of each path beside the paper's pipeline, in one run, on the same threads."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import cv2
import faiss
import numpy as np
import torch

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.core.records import Frame
from agcosplace_ros.inference.engines import get_thread_count
from agcosplace_ros.integrity.tracker import Tracker
from agcosplace_ros.localize.candidates import SearchRegion
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.network.architecture import Architecture
from agcosplace_ros.network.model import AGCosPlace, Normalize
from agcosplace_ros.network.torchscript import trace_module
from agcosplace_ros.sources.photos.batch import locate_photos
from agcosplace_ros.sources.photos.reader import read_frame

Item = TypeVar("Item")
FrameDecoder = Callable[[], Frame]

ROUND_COUNT = 3
"""The reference and our frames are timed in alternating rounds, so both see the same load."""
REFERENCE_RUN_COUNT = 5
"""Per round."""
WARM_UP_COUNT = 2
"""Untimed runs, in which TorchScript optimises its graph."""
TRACK_SIGMA_M = 2.0
"""The uncertainty of a healthy track between two matches; its prediction is off by as much."""


@dataclass(frozen=True)
class Timing:
    """Mean times for one item."""

    label: str
    ours_ms: float
    reference_ms: float | None = None
    note: str = ""


class ReferencePipeline:
    """AGResNet18 as fp32 TorchScript, then exact search. Weights do not change its speed."""

    def __init__(self, views: int, threads: int, size_px: tuple[int, int] = (512, 512)) -> None:
        torch.set_num_threads(threads)
        # glibc reuses large buffers only once it has freed one; until then torch is twice as slow.
        np.empty(30 << 20, np.uint8)
        self._size_px, self._device = size_px, "cuda" if torch.cuda.is_available() else "cpu"
        model = AGCosPlace(Architecture()).eval().to(self._device)
        self._normalize = Normalize().to(self._device)
        example = torch.zeros(1, 3, 512, 512, device=self._device)
        self._model = trace_module(model, example, freeze=False)
        self._index = faiss.IndexFlatL2(512)
        self._index.add(np.random.default_rng(0).random((views, 512), np.float32))

    def __call__(self, image: Array) -> None:
        pixels = torch.from_numpy(resize_image(image, *self._size_px)[None]).to(self._device)
        with torch.no_grad():
            descriptor = self._model(self._normalize(pixels).contiguous())
        self._index.search(descriptor.cpu().numpy(), 20)


def describe_hardware(localizer: Localizer) -> str:
    cpu_info = Path("/proc/cpuinfo")
    text = cpu_info.read_text() if cpu_info.exists() else ""
    names = re.findall(r"^model name\s*: (.+)", text, re.MULTILINE) or [platform.machine()]
    thread_count = get_thread_count(localizer.settings)
    hardware = f"{names[0]} ({torch.backends.cpu.get_cpu_capability()}), {thread_count} threads"
    if torch.cuda.is_available():
        hardware += f"; {torch.cuda.get_device_name()}"
    return f"{hardware}; engine {localizer.engine_name}"


class Benchmark:
    """The timings of one map."""

    def __init__(self, localizer: Localizer) -> None:
        self._localizer, self._thread_count = localizer, get_thread_count(localizer.settings)
        self._reference = ReferencePipeline(len(localizer.map), self._thread_count)
        self._map_kind = "orthophoto" if localizer.map.ortho else "photo map"

    def time_retrieval(self, decoders: Sequence[FrameDecoder]) -> list[Timing]:
        """Time the network and the index alone, on decoded images."""
        descriptor, site = self._localizer.descriptor, self._localizer.map
        images = [decode().image for decode in decoders]
        inputs = [descriptor.resize_input(image) for image in images]
        size_px = inputs[0].shape[1], inputs[0].shape[0]

        def describe_image(image: Array) -> Array:
            return descriptor.describe_images([image])[0]

        def search_index(image: Array) -> None:
            site.index.search(describe_image(image), self._localizer.settings.top_k)

        _measure_times_ms(search_index, images[:1] * WARM_UP_COUNT)
        same_size = ReferencePipeline(1, self._thread_count, size_px)
        search_ms = _compare_times_ms(search_index, self._reference, images)
        engine_ms = _compare_times_ms(describe_image, same_size, inputs)
        return [
            Timing("describe and search", *search_ms, f"{len(site):,} views"),
            Timing("the engine alone", *engine_ms, "both at {} x {}".format(*size_px)),
        ]

    def time_fixes(self, decoders: Sequence[FrameDecoder]) -> list[Timing]:
        """Both sides decode each frame. A mirrored frame stands for ground outside the map."""
        mirrored: list[FrameDecoder] = [partial(_decode_mirrored, decode) for decode in decoders]
        # A GPU captures a graph for each input shape on first use.
        _measure_times_ms(self._locate_cold, [decoders[0], mirrored[0]])
        return [
            self._time_outcomes(label, self._locate_cold, selected, lambda decode: decode().image)
            for label, selected in (("a fix from cold", decoders), ("no match", mirrored))
        ]

    def time_predicted_matches(self, decoders: Sequence[FrameDecoder]) -> list[Timing]:
        """Match each frame near the pose of its own cold fix. Empty if there is no such pose."""
        localizer, predictions = self._localizer, []
        for decode in decoders:
            frame = localizer.preprocess(decode())
            match = localizer.match_frame(frame)
            if (
                not match.reason
                and (best := match.pose_candidates[0]).R_map_from_camera is not None
            ):
                position_m = best.position_m + (TRACK_SIGMA_M, 0, 0)
                region = SearchRegion(position_m, TRACK_SIGMA_M, best.R_map_from_camera)
                predictions.append((frame, region))

        def match_prediction(prediction: tuple[Frame, SearchRegion]) -> bool:
            # A copy of the frame, because the localizer keeps the last one's features.
            return localizer.match_frame(replace(prediction[0]), [prediction[1]]).reason is None

        if not predictions:
            return []
        label = "a match near a track"
        return [self._time_outcomes(label, match_prediction, predictions, lambda x: x[0].image)]

    def time_tracking(self, video: Sequence[Frame]) -> Timing:
        """The mean includes the map matches."""
        tracker = Tracker(self._localizer)
        timing = self._time_outcomes(
            "a tracked frame",
            lambda x: tracker.process(x).fix is not None,
            video,
            lambda x: x.image,
        )
        tracker.close()
        return timing

    def time_directory(self, paths: Sequence[Path]) -> Timing:
        """Time the parallel loop of `agcosplace locate`."""
        self._localizer.clear_cache()
        start_s, start_cpu_s = time.perf_counter(), sum(os.times()[:4])
        fix_count = sum(result.fix is not None for result in locate_photos(self._localizer, paths))
        duration_s = time.perf_counter() - start_s
        busy_cores = (sum(os.times()[:4]) - start_cpu_s) / duration_s
        reference_ms = _measure_reference_ms(lambda x: self._reference(read_frame(x).image), paths)
        return Timing(
            f"locate, {self._map_kind}",
            1000 * duration_s / len(paths),
            statistics.mean(reference_ms),
            f"{fix_count} of {len(paths)} fixed; {busy_cores:.1f} cores busy",
        )

    def _locate_cold(self, decode: FrameDecoder) -> bool:
        self._localizer.clear_cache()
        return self._localizer.process(decode()).fix is not None

    def _time_outcomes(
        self,
        label: str,
        locate: Callable[[Item], bool],
        items: Sequence[Item],
        get_image: Callable[[Item], Array],
    ) -> Timing:
        outcomes: list[bool] = []
        times_ms = _compare_times_ms(
            lambda item: outcomes.append(locate(item)),
            lambda item: self._reference(get_image(item)),
            items,
        )
        note = f"{sum(outcomes)} of {len(outcomes)} fixed"
        return Timing(f"{label}, {self._map_kind}", *times_ms, note)


def _decode_mirrored(decode: FrameDecoder) -> Frame:
    frame = decode()
    return replace(frame, image=cv2.flip(frame.image, 1))


def _measure_times_ms(work: Callable[[Item], object], items: Sequence[Item]) -> list[float]:
    times_ms = []
    for item in items:
        start_s = time.perf_counter()
        work(item)
        times_ms.append(1000 * (time.perf_counter() - start_s))
    return times_ms


def _measure_reference_ms(work: Callable[[Item], object], items: Sequence[Item]) -> list[float]:
    selected = [items[index % len(items)] for index in range(WARM_UP_COUNT + REFERENCE_RUN_COUNT)]
    times_ms = _measure_times_ms(work, selected)[WARM_UP_COUNT:]
    # Torch's threads spin for a moment after their work, and would be counted against ours.
    time.sleep(0.05)
    return times_ms


def _compare_times_ms(
    ours: Callable[[Item], object], reference: Callable[[Item], object], items: Sequence[Item]
) -> tuple[float, float]:
    """Return the mean time of each."""
    ours_ms: list[float] = []
    reference_ms: list[float] = []
    round_size = -(-len(items) // ROUND_COUNT)
    for start in range(0, len(items), round_size):
        reference_ms += _measure_reference_ms(reference, items[start : start + round_size])
        ours_ms += _measure_times_ms(ours, items[start : start + round_size])
    return statistics.mean(ours_ms), statistics.mean(reference_ms)
