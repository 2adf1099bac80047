"""Independent localization of photo files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import Reason, Result
from agcosplace_ros.inference.engines import get_thread_count
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.sources.photos.calibration import read_calibration
from agcosplace_ros.sources.photos.reader import read_frame


def locate_photos(
    localizer: Localizer, paths: Sequence[Path], retrieval_only: bool = False
) -> Iterator[Result]:
    """Return one result for each of `paths`, in order, computed on every allowed core."""
    calibration = localizer.settings.camera.calibration
    lens = read_calibration(Path(calibration).expanduser()) if calibration else None

    def locate_photo(path: Path) -> Result:
        try:
            frame = read_frame(path)
        except FrameError as error:
            return Result(0, reason=Reason.BAD_FRAME, note=str(error))
        return localizer.process(replace(frame, lens=lens or frame.lens), retrieval_only)

    return map_in_parallel(locate_photo, paths, get_thread_count(localizer.settings))
