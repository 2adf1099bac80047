"""The text summary of a map."""

import numpy as np

from agcosplace_ros.maps.store import Map
from agcosplace_ros.maps.views import RegistrationMethod

SAMPLED_PHOTO_COUNT = 40
"""Enough for a median, without reading every photo of a large map."""
DESCRIPTIONS = {
    RegistrationMethod.ORTHOPHOTO: "orthophoto tiles",
    RegistrationMethod.RECONSTRUCTED: "reconstructed photos",
    RegistrationMethod.NEIGHBOURS: "photos registered to their neighbours",
    RegistrationMethod.LOGGED_ATTITUDE: "photos projected by their logged attitude",
    RegistrationMethod.GEOTAG_ONLY: "photos with a geotag alone (place fixes)",
}


def summarize_map(site: Map) -> str:
    manifest = site.manifest
    west, south, east, north = site.bounds_m
    east_m, north_m, _ = site.origin_utm_m
    latitude, longitude = site.zone.to_latlon(east_m, north_m)
    counts = np.bincount(site.views.registration, minlength=len(RegistrationMethod))
    methods = ", ".join(
        f"{counts[method]:,} {DESCRIPTIONS[method]}"
        for method in RegistrationMethod
        if counts[method]
    )
    shard_count = len(manifest.shards)
    shards = f", {shard_count} shards" if shard_count > 1 else ""
    megabytes = sum((site.path / name).stat().st_size for name in manifest.checksums) / 1e6
    lines = {
        "Map": f"{site.path} (format {manifest.format_version}, {megabytes:,.0f} MB{shards})",
        "Views": f"{len(site):,}: {methods}",
        "Area": f"{east - west:,.0f} x {north - south:,.0f} m in UTM zone {site.zone}",
        "Origin": f"{latitude:.7f}, {longitude:.7f} ({east_m:.0f} E, {north_m:.0f} N)",
        "Model": manifest.model_name,
    }
    if photos := site.photos:
        sample = photos.view_ids[:: len(photos) // SAMPLED_PHOTO_COUNT + 1].tolist()
        sigma_m = np.median([photos.read_features(view)[1].sigma_m for view in sample])
        lines["Photos"] = f"median position sigma {sigma_m:.1f} m"
    if levels_m := manifest.ground_levels_m:
        terrain = "with terrain" if manifest.terrain_pixel_m else "flat ground assumed"
        lines["Imagery"] = (
            f"{levels_m[0]:.2f} to {levels_m[-1]:.2f} m a pixel, position sigma up to "
            f"{manifest.ground_sigma_m:.1f} m, {terrain}"
        )
    return "\n".join(f"{label + ':':9}{text}" for label, text in lines.items())
