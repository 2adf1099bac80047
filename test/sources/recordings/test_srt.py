import pytest
from sample_files import fuzz_reader

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.recordings.srt import read_srt

LABELLED = "[latitude: 47.2512] [longitude: -11.5034] [rel_alt: 80.5 abs_alt: 680.5]"
PHANTOM = "F/2.8, SS 400, GPS (-11.5034, 47.2512, 15), HOME (1.0, 2.0, 3m), D 9m, H 80.5m, H.S 1m/s"
MAVIC = "HOME(1.0,2.0) 2017.08.05 14:11:51\nGPS(-11.5034,47.2512,16) BAROMETER:80.5"
MATRICE = "2022.06.21 16:06:17\nGPS(47.2512,-11.5034,0.0M) BAROMETER:80.5M"
DIALECTS = [LABELLED, LABELLED.replace("longitude", "longtitude "), PHANTOM, MAVIC, MATRICE]


def format_subtitles(*bodies):
    return "".join(
        f"{i + 1}\n00:00:0{i},500 --> 00:00:0{i + 1},500\n{body}\n\n"
        for i, body in enumerate(bodies)
    )


def parse_text(tmp_path, text):
    path = tmp_path / "vol d'été.SRT"
    path.write_bytes(text.encode())
    return read_srt(path)


@pytest.mark.parametrize("body", DIALECTS)
@pytest.mark.parametrize(
    "save",
    [
        str,
        str.upper,
        lambda text: "\ufeffFlight 3\r\n" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",500", ".5").replace("\n\n", "\n"),
    ],
)
def test_dialects_as_people_save_them(tmp_path, body, save):
    first, second = parse_text(tmp_path, save(format_subtitles(body, body))).cues
    assert (first.geotag.latitude, first.geotag.longitude) == (47.2512, -11.5034)
    assert (second.start_ns, second.height_m) == (1_500_000_000, 80.5)


def test_decimal_commas_are_read_or_named(tmp_path):
    for body in (LABELLED, PHANTOM):
        (cue,) = parse_text(tmp_path, format_subtitles(body.replace(".", ","))).cues
        assert (cue.geotag.latitude, cue.geotag.longitude, cue.height_m) == (
            47.2512,
            -11.5034,
            80.5,
        )
    with pytest.raises(InputError, match=r"line 2.*decimal points"):
        parse_text(tmp_path, format_subtitles(MAVIC.replace(".", ",")))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "HOME(W: 1.0, N: 2.0) 2025-06-15 10:00:00\nGPS(W: 122.15, N: 47.65, 48.1m)",
            (47.65, -122.15, 48.1),
        ),
        ("GPS(E: 18.42, S: 33.92, 100ft)\nG.PRY (-90.0°, 0.0°, 90.0°)", (-33.92, 18.42, 30.48)),
        ("GPS(S: -33.92, W: -18.42)", (-33.92, -18.42, None)),
        ("GPS (47.65N, 12.15E, 5m)", (47.65, 12.15, 5)),
        ("GPS(W: 12,15, N: 47,65, 5,5m)", (47.65, -12.15, 5.5)),
        ("[latitude: 33.92 S] [longitude: 18.42°W] [abs_alt: 100ft]", (-33.92, -18.42, 30.48)),
        ("latitude: 33.92 longitude: 18.42 s: 4 w 3", (33.92, 18.42, None)),
    ],
)
def test_compass_letters_and_feet(tmp_path, body, expected):
    geotag = parse_text(tmp_path, format_subtitles(body)).cues[0].geotag
    assert (geotag.latitude, geotag.longitude, geotag.altitude_m) == pytest.approx(expected)


def test_gps_altitude_is_never_a_height(tmp_path):
    (cue,) = parse_text(
        tmp_path, format_subtitles("[latitude: 1.5] [longitude: 2.5] [altitude: 117.0]")
    ).cues
    assert (cue.geotag.altitude_m, cue.height_m) == (117, None)


def test_no_position_and_no_subtitles(tmp_path):
    assert (
        parse_text(tmp_path, format_subtitles("GPS (n/a, n/a, 0), H 1.0m")).cues[0].geotag is None
    )
    with pytest.raises(InputError, match="no subtitles"):
        parse_text(tmp_path, "hello")


def test_fuzz(tmp_path):
    path = tmp_path / "a.srt"
    path.write_text(
        format_subtitles(
            *DIALECTS, "G.PRY (-24.4, 0.0, 110.4) [focal_len : 240]", "GPS(W: 1.5, N: 4.5, 9m)"
        )
    )
    fuzz_reader(path, read_srt, 200)


@pytest.mark.parametrize(
    ("name", "cues", "latitude", "longitude", "height_m"),
    [
        ("air2s.srt", 17, 41.424724, 2.234156, None),
        ("matrice_300.srt", 381, 36.6146, -6.112, 0.3),
        ("mavic_air2.srt", 25, 41.420684, 2.162162, None),
        ("mavic_mini.SRT", 117, 48.0771, -121.7458, 200.7),
        ("mavic_pro.SRT", 468, -20.2533, 149.0251, 1.9),
        ("p4_rtk.SRT", 55, -34.237922, -58.851745, 85.8),
        ("p4p_sample.SRT", 5, 47.4692, 8.209, 45.6),
    ],
)
def test_real_files(shared_data, name, cues, latitude, longitude, height_m):
    parsed_cues = read_srt(shared_data / "formats/dji_srt" / name).cues
    assert len(parsed_cues) == cues
    assert all(cue.geotag for cue in parsed_cues)
    geotag = parsed_cues[0].geotag
    assert (geotag.latitude, geotag.longitude) == pytest.approx((latitude, longitude), abs=2e-6)
    assert parsed_cues[0].height_m == height_m
    if name == "p4_rtk.SRT":
        assert geo.compute_camera_heading_deg(geotag.R_enu_from_camera) == pytest.approx(110.4)
