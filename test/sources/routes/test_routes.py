import json
import zipfile

import numpy as np
import pytest

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.routes.reader import read_area, read_route
from agcosplace_ros.sources.routes.route import AltitudeReference, Route, Waypoint, sample_route

HOME, A, B = (47.0, 11.0), (47.001, 11.0), (47.001, 11.002)
WAYPOINTS = """QGC WPL 110
0	1	0	16	0	0	0	0	47.0	11.0	500.5	1
1	0	3	22	0	0	0	0	0	0	60	1
2	0	3	16	0	0	0	0	47.001	11.0	60	1
3	0	3	201	0	0	0	0	48.0	12.0	0	1
4	0	3	16	0	0	0	0	47.001	11.002	60	1
5	0	3	20	0	0	0	0	0	0	0	1
"""
LINE = [(longitude, latitude) for latitude, longitude in (HOME, A, B)]
KML = (
    '<kml xmlns="http://www.opengis.net/kml/2.2"><Placemark><Point><coordinates>12,48</coordinates>'
    "</Point></Placemark><Placemark><LineString><altitudeMode>relativeToGround</altitudeMode>"
    f"<coordinates>{' '.join(f'{x}, {y},60' for x, y in LINE)}</coordinates></LineString>"
    "</Placemark></kml>"
)
GPX_POINTS = "".join(f'<rtept lat="{y}" lon="{x}"><ele>560.5</ele></rtept>' for x, y in LINE)
GPX = f"<gpx><rte>{GPX_POINTS}</rte></gpx>"
GEOJSON = json.dumps({"type": "Feature", "geometry": {"type": "LineString", "coordinates": LINE}})


def make_item(number, command, position=(None, None), altitude_m=60, first=(0, 0, 0)):
    parameters = [*first, None, *position, altitude_m]
    item = {"type": "SimpleItem", "doJumpId": number, "command": command}
    return item | {"frame": 3, "params": parameters}


def make_plan(*items):
    mission = {"items": items, "plannedHomePosition": [*HOME, 500.5], "hoverSpeed": 5}
    return json.dumps({"fileType": "Plan", "mission": mission})


SURVEY = {
    "type": "ComplexItem",
    "TransectStyleComplexItem": {"Items": [make_item(2, 16, A), make_item(3, 16, B)]},
}
PLAN = make_plan(make_item(1, 22), SURVEY)
FILES = {"a.plan": PLAN, "a.waypoints": WAYPOINTS, "a.kml": KML, "a.gpx": GPX, "a.json": GEOJSON}


def write_file(directory, name, text):
    (directory / name).write_bytes(text.encode())
    return directory / name


def get_positions(route):
    return [(waypoint.latitude, waypoint.longitude) for waypoint in route.waypoints]


def sample_level_terrain(points_m):
    return np.full(len(points_m), 500.5)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_route_with_the_way_home(tmp_path, name):
    route = read_route(str(write_file(tmp_path, name, FILES[name])))
    assert get_positions(route) == [HOME, A, B, HOME]
    samples = sample_route(route, route.zone, 10, sample_level_terrain)
    assert samples.distances_m[-1] == pytest.approx(111.2 + 152.1 + 188.4, abs=1)
    assert np.diff(samples.distances_m).max() <= 10
    assert samples.heights_agl_m == pytest.approx(np.nan if name == "a.json" else 60, nan_ok=True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + WAYPOINTS.replace("\n", "\r\n\r\n"),
        "North field\n" + WAYPOINTS.lower(),
        WAYPOINTS.replace("\t", " "),
        WAYPOINTS.replace("\t", ","),
        WAYPOINTS.replace(".", ",").replace("\t", ";"),
    ],
)
def test_waypoint_file_variants_give_the_same_route(tmp_path, text):
    expected = read_route(write_file(tmp_path, "a.txt", WAYPOINTS))
    assert read_route(write_file(tmp_path, "a.txt", text)) == expected


@pytest.mark.parametrize(("repeat_count", "lap_count"), [(0, 1), (2, 3), (-1, 2)])
def test_do_jump_repeats_its_items(tmp_path, repeat_count, lap_count):
    text = make_plan(SURVEY, make_item(4, 177, first=(2, repeat_count, 0)))
    route = read_route(write_file(tmp_path, "a.plan", text))
    assert get_positions(route) == [HOME, *[A, B] * lap_count, HOME]


def test_a_loiter_is_a_circle_and_a_landing_keeps_the_cruise_height(tmp_path):
    text = make_plan(make_item(1, 18, A, first=(1, 0, -80)), make_item(2, 21, B, altitude_m=0))
    route = read_route(write_file(tmp_path, "a.plan", text))
    circle_m = np.array([route.zone.to_utm(*point) for point in get_positions(route)[1:-2]])
    assert np.linalg.norm(circle_m - route.zone.to_utm(*A), axis=1) == pytest.approx(80, abs=0.5)
    assert {waypoint.altitude_m for waypoint in route.waypoints} == {60}


@pytest.mark.parametrize(
    ("reference", "altitude_m", "expected_m"),
    [("HOME", 60, (60, 40)), ("TERRAIN", 60, (60, 60)), ("SEA_LEVEL", 560, (60, 40))],
)
def test_heights_follow_the_stated_datum(reference, altitude_m, expected_m):
    waypoints = [Waypoint(*point, altitude_m, AltitudeReference[reference]) for point in (HOME, A)]
    route = Route("slope", tuple(waypoints))
    home_north_m = route.zone.to_utm(*HOME)[1]
    samples = sample_route(route, route.zone, 10, lambda m: 500 + (m[:, 1] - home_north_m) * 0.18)
    assert samples.heights_agl_m[[0, -1]] == pytest.approx(expected_m, abs=0.1)
    is_unknown = np.isnan(sample_route(route, route.zone, 10).heights_agl_m)
    assert (is_unknown == (reference == "SEA_LEVEL")).all()


@pytest.mark.parametrize(("mode", "flown_m"), [("relativeToStartPoint", 60), ("WGS84", 608.5)])
def test_a_dji_mission_is_read_from_its_waylines(tmp_path, mode, flown_m):
    def make_document(settings, heights):
        points = "".join(
            f"<Placemark><Point><coordinates>{x},{y}</coordinates></Point>{heights}</Placemark>"
            for x, y in LINE
        )
        return f'<kml xmlns:w="http://www.dji.com/wpmz/1.0.6"><Folder>{settings}{points}</Folder></kml>'

    with zipfile.ZipFile(tmp_path / "a.kmz", "w") as archive:
        planned = "<w:ellipsoidHeight>608.5</w:ellipsoidHeight><w:height>560.5</w:height>"
        template = make_document("<w:heightMode>EGM96</w:heightMode>", planned)
        archive.writestr("wpmz/template.kml", template)
        waylines = make_document(
            f"<w:executeHeightMode>{mode}</w:executeHeightMode>",
            f"<w:executeHeight>{flown_m}</w:executeHeight>",
        )
        archive.writestr("wpmz/waylines.wpml", waylines)
    route = read_route(tmp_path / "a.kmz")
    assert get_positions(route) == [HOME, A, B, HOME]
    samples = sample_route(route, route.zone, 50, sample_level_terrain)
    assert samples.heights_agl_m == pytest.approx(60)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.plan", make_plan({"type": "ComplexItem", "complexItemType": "Scan"}), "Scan item"),
        ("a.plan", make_plan(SURVEY, make_item(4, 177, first=(9, 1, 0))), "jumps to 9"),
        ("a.plan", make_plan(SURVEY, make_item(4, 177, first=(2, 1e9, 0))), "limit"),
        ("a.plan", make_plan(make_item(1, 16, A[::-1])), "500 km"),
        ("a.plan", PLAN[:-9], "malformed"),
        ("a.json", '{"type":' + "[" * 100_000, "malformed"),
        ("a.waypoints", WAYPOINTS.replace("\t60\t", "\thigh\t"), "line 3"),
        ("a.waypoints", WAYPOINTS.replace("\t3\t16", "\t1\t16"), "MAV_FRAME 1"),
        ("a.kml", "<kml/>", "no waypoints"),
        ("a.csv", "47,11", "Export it as one"),
    ],
    ids=range(10),
)
def test_a_bad_route_gets_one_line_naming_the_file_and_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_route(write_file(tmp_path, name, text))
    assert str(caught.value).count(name) == 1


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_route_is_read_or_refused(tmp_path, name):
    rng, text, refused_count = np.random.default_rng(0), FILES[name], 0
    for start in rng.integers(len(text), size=80):
        inserted = rng.choice(["", "null", "-", "e99", "[]", '"x"', ",", "<", "\n"])
        path = write_file(tmp_path, name, text[:start] + inserted + text[start + rng.integers(5) :])
        try:
            route = read_route(path)
        except InputError:
            refused_count += 1
        else:
            assert np.isfinite(sample_route(route, route.zone, 500).points_m).all()
    assert refused_count


def test_an_area_is_a_box_wkt_or_a_polygon_file(tmp_path):
    ring = [(11, 47), (11.01, 47), (11.01, 47.02), (11, 47.02), (11, 47)]
    coordinates = " ".join(f"{x},{y}" for x, y in ring)
    kml = (
        "<kml><Placemark><Polygon><outerBoundaryIs><LinearRing>"
        f"<coordinates>{coordinates}</coordinates>"
        "</LinearRing></outerBoundaryIs></Polygon></Placemark></kml>"
    )
    for area in (
        "11,47,11.01,47.02",
        "11, 47, 11.01, 47.02",
        "11;47;11,01;47,02",
        f"POLYGON(({','.join(f'{x} {y}' for x, y in ring)}))",
        write_file(tmp_path, "a.kml", kml),
        write_file(tmp_path, "a.geojson", json.dumps({"type": "Polygon", "coordinates": [ring]})),
    ):
        assert read_area(area).bounds == pytest.approx((11, 47, 11.01, 47.02))
    for area, cause in ("11,47,10,48", "WEST,SOUTH"), (write_file(tmp_path, "b", PLAN), "--route"):
        with pytest.raises(InputError, match=cause):
            read_area(area)
