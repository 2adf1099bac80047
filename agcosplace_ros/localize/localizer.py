"""One frame against the map: describe, retrieve, verify, solve."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import FixKind, Frame, Reason, Result
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference import engines
from agcosplace_ros.localize.candidates import MatchResult, SearchRegion
from agcosplace_ros.localize.fixes import make_map_fix
from agcosplace_ros.localize.frame_search import (
    FrameSearch,
    estimate_detection_probability,
    merge_results,
)
from agcosplace_ros.localize.ortho.matcher import UNKNOWN_TERRAIN_SIGMA_M
from agcosplace_ros.localize.preprocessing import is_blank, preprocess_frame
from agcosplace_ros.localize.single_frame import make_single_frame_fix
from agcosplace_ros.maps.location import get_default_map_path
from agcosplace_ros.maps.store import Map


class Localizer:
    """No frame affects the result of another, so several threads may share one localizer."""

    def __init__(self, site: Map, settings: Settings) -> None:
        self.map, self.settings = site, settings
        self.descriptor = load_map_descriptor(site, settings)
        self.engine_name = self.descriptor.engine.name
        self._extractor = None
        if weights := site.manifest.matcher_file:
            self._extractor = engines.open_feature_extractor(
                site.get_verified_path, weights, settings
            )
        self._last_search: FrameSearch | None = None
        engines.limit_threads(settings)

    @classmethod
    def open(cls, path: Path | str | None = None, settings: Settings | None = None) -> "Localizer":
        return cls(Map(path or get_default_map_path()), settings or Settings())

    def process(self, frame: Frame, retrieval_only: bool = False) -> Result:
        """Return a fix, or the reason for none. Only a damaged map raises `InputError`."""
        try:
            frame = self.preprocess(frame)
        except FrameError as error:
            return Result(frame.stamp_ns, reason=Reason.BAD_FRAME, note=str(error))
        if retrieval_only:
            return self._make_unverified_result(frame)
        return self.make_result(frame, self.match_frame(frame))

    def preprocess(self, frame: Frame) -> Frame:
        """Validate and downscale `frame`, and give it a lens. Raises `FrameError`."""
        return preprocess_frame(frame, self.map.manifest.lenses)

    def match_frame(
        self, frame: Frame, regions: Sequence[SearchRegion] = (), search_globally: bool = False
    ) -> MatchResult:
        """Search `regions` for a frame from `preprocess`; with none, search the whole map.

        Consecutive calls with one `frame` object share its features.
        """
        if is_blank(frame.image):
            return MatchResult(frame.stamp_ns, reason=Reason.NO_TEXTURE)
        search = self._get_search(frame)
        results = [search.search(region) for region in regions]
        if search_globally or not regions:
            results.append(search.search(None))
        return merge_results(results)

    def make_result(self, frame: Frame, match: MatchResult) -> Result:
        """Decide on `match` alone, as `process` does."""
        result = Result(
            frame.stamp_ns,
            reason=match.reason,
            candidates=match.retrieved,
            stage_ms=match.stage_ms,
            agreement=match.agreement,
            note=match.note,
        )
        if match.reason:
            return result
        best = match.pose_candidates[0]
        fix, note = make_single_frame_fix(best, frame, self.map.zone, self.settings.camera)
        if not fix.sigma_m <= self.settings.max_sigma_m:
            return replace(result, reason=Reason.TOO_UNCERTAIN, match=best.match)
        return replace(result, fix=fix, match=best.match, note=note)

    def estimate_detection_probability(self, frame: Frame, ground_point_m: Array) -> float:
        """Return the probability of an accepted match if `frame` looks at `ground_point_m`."""
        if is_blank(frame.image):
            return 0.0
        return estimate_detection_probability(self.map, frame, ground_point_m)

    def clear_cache(self) -> None:
        """Drop cached map data, so that the next frame is timed from a cold cache."""
        self.map.clear_cache()
        self._last_search = None

    def _get_search(self, frame: Frame) -> FrameSearch:
        search = self._last_search
        if search is None or search.frame is not frame:
            search = self._last_search = FrameSearch(
                self.map, frame, self.descriptor, self._extractor, self.settings.top_k
            )
        return search

    def _make_unverified_result(self, frame: Frame) -> Result:
        """Return the top view's geotag, as in the paper, with the map's radius as its sigma."""
        search = self._get_search(frame)
        candidates = search.retrieve_candidates()
        west, south, east, north = self.map.bounds_m
        radius_m = math.hypot(east - west, north - south) / 2
        fix = make_map_fix(
            FixKind.UNVERIFIED,
            self.map.views.position_m[candidates[0].view],
            np.diag([radius_m, radius_m, UNKNOWN_TERRAIN_SIGMA_M]) ** 2,
            self.map.zone,
            self.settings.camera,
        )
        return Result(frame.stamp_ns, fix, candidates=candidates, stage_ms=search.stage_ms)


def load_map_descriptor(site: Map, settings: Settings) -> engines.Descriptor:
    manifest = site.manifest
    if manifest.descriptor_file:
        if settings.model:
            raise InputError(f"{site.path}: holds its own model. Leave the model setting empty.")
        return engines.open_stored_descriptor(
            site.get_verified_path, manifest.descriptor_file, settings
        )
    script = Path(settings.model).expanduser()
    if not script.is_file() or engines.compute_sha256(script) != manifest.descriptor_sha256:
        raise InputError(
            f"{site.path}: was built with the TorchScript file {manifest.model_name}, which a map "
            "cannot carry. Name that same file with --model, or the node's model parameter."
        )
    return engines.open_custom_descriptor(script, settings)
