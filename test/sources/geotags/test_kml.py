import zipfile

import numpy as np
import pytest
from sample_files import HOME, compute_error_m, fuzz_reader, offset_position

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources import kml_documents
from agcosplace_ros.sources.geotags.kml import read_kml

POSITION = "<longitude>11.5</longitude><latitude>47.25</latitude>"
CAMERA = (
    f"<Camera>{POSITION}<altitude>80.5</altitude><heading>90</heading><tilt>60</tilt>"
    "<altitudeMode>relativeToGround</altitudeMode></Camera>"
)
LOOK_AT = f"<LookAt>{POSITION}<range>200</range><heading>90</heading><tilt>30</tilt></LookAt>"
POINT = (
    "<Point><altitudeMode>absolute</altitudeMode><coordinates>11.5,47.25,600</coordinates></Point>"
)


def make_document(*views):
    placemarks = "".join(f"<Placemark><name>a</name>{view}</Placemark>\n" for view in views)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<kml xmlns="http://www.opengis.net/kml/2.2">\n'
        f"<Document><Folder>{placemarks}</Folder></Document></kml>"
    )


def write_and_read_kml(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "tour.kml"
    path.write_bytes(text.encode(encoding))
    return read_kml(path)


def write_kmz(path, text):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("doc.kml", text)
    return path


@pytest.mark.parametrize(
    "transform_text",
    [
        str,
        str.lower,
        lambda text: "\ufeff\r\n" + text.replace("><", ">\r\n\r\n<"),
        lambda text: "Exported views\n" + text,
        lambda text: text.replace("11.5", " 11,5 ").replace("47.25", "47,25"),
    ],
)
def test_camera_format_variants_give_equal_geotags(tmp_path, transform_text):
    (entry,) = write_and_read_kml(tmp_path, transform_text(make_document(CAMERA)))
    assert entry.names == ("a", "tour")
    assert (compute_error_m(entry.geotag, HOME), entry.geotag.height_agl_m) == (0, 80.5)
    assert np.allclose(entry.geotag.R_enu_from_camera[:, 2], [np.sqrt(0.75), 0, -0.5])


def test_look_at_camera_is_offset_by_its_range(tmp_path):
    (entry,) = write_and_read_kml(tmp_path, make_document(LOOK_AT + POINT))
    assert compute_error_m(entry.geotag, offset_position(-100)) < 0.01
    assert entry.geotag.height_agl_m == pytest.approx(173.205)


def test_a_linked_photo_was_taken_at_the_point(tmp_path):
    link = '<description><![CDATA[<img src="files/my%20photo.jpg">]]></description>'
    (entry,) = write_and_read_kml(tmp_path, make_document(link + LOOK_AT + POINT))
    assert entry.names[0] == "files/my photo.jpg"
    assert (compute_error_m(entry.geotag, HOME), entry.geotag.altitude_m) == (0, 600)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (make_document(POINT.replace("11.5,47.25", "37.5,141.0")), "look swapped"),
        (make_document(POINT.replace(".", ",")), "decimal points"),
        (make_document(CAMERA.replace("47.25", "north")), "placemark 'a': its latitude"),
        (make_document(CAMERA)[:-20], "not valid XML"),
        ("<kml>" + "<Folder>" * 100_000, "nested over 100"),
        ('<!DOCTYPE a [<!ENTITY b "c"><!ENTITY d "&b;&b;">]><kml>&d;</kml>', "entities"),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_kml_error_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"tour.kml: .*{cause}"):
        write_and_read_kml(tmp_path, text)


def test_nothing_outside_the_file_is_read(tmp_path):
    other = tmp_path / "other.kml"
    other.write_text(make_document(CAMERA))
    link = f"<NetworkLink><Link><href>{other}</href></Link></NetworkLink>"
    assert write_and_read_kml(tmp_path, f"<kml>{link}</kml>") == []
    with pytest.raises(InputError, match="entities"):
        write_and_read_kml(
            tmp_path, f'<!DOCTYPE a [<!ENTITY b SYSTEM "{other.as_uri()}">]><kml>&b;</kml>'
        )


def test_kmz_and_its_limits(tmp_path, monkeypatch):
    path = write_kmz(tmp_path / "tour.KMZ", make_document(CAMERA, POINT) + " " * 2_000_000)
    assert len(read_kml(path)) == 2
    for limit in ("MAX_KML_MB", "MAX_KMZ_MB"):
        monkeypatch.setattr(kml_documents, limit, 1)
        with pytest.raises(InputError, match="limit of 1 MB"):
            read_kml(path)
        monkeypatch.undo()


def test_fuzz(tmp_path):
    text = make_document(CAMERA, LOOK_AT, POINT)
    (tmp_path / "a.kml").write_text(text)
    fuzz_reader(tmp_path / "a.kml", read_kml, 400)
    fuzz_reader(write_kmz(tmp_path / "a.kmz", text), read_kml, 400)


def test_a_real_file(shared_data):
    entries = read_kml(shared_data / "formats/kml/abstractview.kml")
    assert len(entries) == 8
    east, rolled_left = (entry.geotag.R_enu_from_camera for entry in entries[1:3])
    assert np.allclose(east[:, 2], [1, 0, 0])
    assert rolled_left[2, 0] == pytest.approx(np.sqrt(0.5))  # Its right side is raised.


def test_point_in_a_multigeometry_and_without_an_altitude_mode(tmp_path):
    point = "<Point><coordinates>11.5,47.25,300</coordinates></Point>"
    clamped = POINT.replace("absolute", "clampToGround")
    views = [f"<MultiGeometry>{points}</MultiGeometry>" for points in (point, clamped, point * 2)]
    single, on_ground, double = write_and_read_kml(tmp_path, make_document(*views))
    assert (compute_error_m(single.geotag, HOME), single.geotag.altitude_m) == (0, 300)
    assert on_ground.geotag.altitude_m is None
    assert double.geotag is None and "2 points" in double.error
