"""A plain pycolmap reconstruction, to set beside `map build`: plain_colmap.py PHOTOS"""

import sys
import tempfile
import time
from pathlib import Path

import pycolmap


def main() -> None:
    photos, start = Path(sys.argv[1]), time.perf_counter()
    pycolmap.logging.minloglevel = pycolmap.logging.FATAL.value
    with tempfile.TemporaryDirectory() as work_directory:
        database = Path(work_directory, "survey.db")
        pycolmap.extract_features(database, photos)
        nearest = pycolmap.SpatialPairingOptions(max_num_neighbors=12)
        pycolmap.match_spatial(database, pairing_options=nearest)
        models = pycolmap.incremental_mapping(database, photos, work_directory)
    sizes = [model.num_reg_images() for model in models.values()]
    print(f"{time.perf_counter() - start:.1f} s; parts of {sizes} photos")


if __name__ == "__main__":
    main()
