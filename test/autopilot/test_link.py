"""The link's thread against a peer on loopback and on a pseudo-terminal."""

import contextlib
import hashlib
import os
import select
import socket
import threading
import time
import tty

import pytest
from autopilot_peer import PARAMETERS, AutopilotPeer, convert_to_offset_m, is_gps_rate_healthy
from integrity_support import make_estimate

from agcosplace_ros.autopilot.host import LinkHost
from agcosplace_ros.autopilot.inspection import inspect_autopilot
from agcosplace_ros.autopilot.link import AutopilotLink
from agcosplace_ros.autopilot.mavlink.connection import read_signing_key
from agcosplace_ros.autopilot.mavlink.transport import Address, Transport, parse_url
from agcosplace_ros.autopilot.settings import AutopilotSettings, check_gps_topic
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.integrity.monitor import IntegrityMonitor
from agcosplace_ros.integrity.settings import FailoverSettings

LOOPBACK = "127.0.0.1"


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.02)


def find_free_port(kind):
    with socket.socket(type=kind) as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve_peer(peer, connection):
    """Runs the peer on a connected socket or a file, which it closes at the end."""
    done = threading.Event()

    def serve():
        sent_s = 0
        while not done.is_set():
            with contextlib.suppress(OSError):
                if time.monotonic() - sent_s > 0.05:
                    sent_s = time.monotonic()
                    os.write(connection.fileno(), b"noise" + peer.encode_telemetry())
                if select.select([connection], [], [], 0.01)[0]:
                    peer.receive_bytes(os.read(connection.fileno(), 65_535), time.monotonic())

    thread = threading.Thread(target=serve)
    os.set_blocking(connection.fileno(), False)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        connection.close()


@pytest.fixture
def open_link():
    links = []

    def make_link(url, kind="ardupilot", on_height=lambda *_: None, **options):
        monitor = IntegrityMonitor(FailoverSettings())
        host = LinkHost(
            Settings(),
            time.monotonic_ns,
            lambda stamp_ns: monitor.evaluate_integrity(make_estimate(stamp_ns / 1e9, (5, 6))),
            lambda: "",
            lambda *_: True,
            # The monitor gets no GPS, so that the position sent does not depend on timing.
            lambda _: None,
            lambda _: None,
            on_height,
            lambda *_: None,
        )
        links.append(AutopilotLink(AutopilotSettings(url, kind, **options), host))
        return links[-1]

    yield make_link
    for link in links:
        link.close()
    assert "autopilot" not in [thread.name for thread in threading.enumerate()]


def get_fixes(peer):
    return [(t, message) for t, message in peer.get_messages("GPS_INPUT") if message.fix_type >= 3]


def wait_for_healthy_rate(peer):
    """A loaded machine may stall either side, so this waits for one healthy interval."""
    wait_until(lambda: is_gps_rate_healthy([time_s for time_s, _ in get_fixes(peer)[-8:]]))
    peer.check_protocol()
    message = get_fixes(peer)[-1][1]
    assert convert_to_offset_m(message.lat, message.lon) == pytest.approx((5, 6), abs=0.02)


def connect_udp(port):
    connection = socket.socket(type=socket.SOCK_DGRAM)
    connection.connect((LOOPBACK, port))
    return connection


def test_listening_udp_answers_the_autopilot_alone_and_says_no_fix_on_closing(open_link):
    port, peer, other = (
        find_free_port(socket.SOCK_DGRAM),
        AutopilotPeer(armed=True),
        AutopilotPeer(system_id=9),
    )
    link = open_link(f"udpin:{LOOPBACK}:{port}")
    with serve_peer(peer, connect_udp(port)), serve_peer(other, connect_udp(port)):
        wait_for_healthy_rate(peer)
        wait_until(lambda: link.get_status()["sending"] == "vision")
        wait_until(lambda: link.is_healthy)
        link.close()
        wait_until(lambda: peer.get_messages("GPS_INPUT")[-1][1].fix_type == 1)
    assert not other.received


def test_second_vehicle_with_the_same_id_is_ignored_and_named(open_link):
    port = find_free_port(socket.SOCK_DGRAM)
    peer, other = AutopilotPeer(armed=True), AutopilotPeer(armed=True, height_m=500)
    link = open_link(f"udpin:{LOOPBACK}:{port}")
    with serve_peer(peer, connect_udp(port)):
        wait_until(lambda: get_fixes(peer))
        with serve_peer(other, connect_udp(port)):
            wait_until(lambda: "second vehicle" in link.get_status()["warning"])
            count = len(get_fixes(peer))
            wait_until(lambda: len(get_fixes(peer)) > count + 3)
            assert not link.is_healthy
    assert {message.alt for _, message in get_fixes(peer)} == {580}
    assert not other.received


def test_signed_link_rejects_another_key(open_link, tmp_path):
    port, key_file = find_free_port(socket.SOCK_DGRAM), tmp_path / "key"
    key_file.write_text("passphrase\n")
    link = open_link(f"udpin:{LOOPBACK}:{port}", signing_key_file=str(key_file))
    for passphrase in b"another", b"passphrase":
        peer = AutopilotPeer(armed=True)
        signing = peer.codec.signing
        signing.secret_key, signing.sign_outgoing = hashlib.sha256(passphrase).digest(), True
        signing.timestamp = round((time.time() - 1_420_070_400) * 1e5)
        with serve_peer(peer, connect_udp(port)):
            if passphrase == b"another":
                wait_until(lambda: "signing key" in link.get_status()["warning"])
                assert not peer.received
            else:
                wait_for_healthy_rate(peer)
    assert all(message.get_signed() for _, message in peer.received)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\xef\xbb\xbf" + b"aB" * 32 + b"\r\n", b"\xab" * 32),
        (bytes(range(200, 232)), bytes(range(200, 232))),
        (b"two words\r\n", hashlib.sha256(b"two words").digest()),
        (b"", None),
        (b"one\ntwo\n", None),
    ],
)
def test_signing_key_formats(content, expected, tmp_path):
    (tmp_path / "key").write_bytes(content)
    if expected:
        assert read_signing_key(str(tmp_path / "key")) == expected
    else:
        with pytest.raises(InputError, match="not a signing key"):
            read_signing_key(str(tmp_path / "key"))


def test_tcp_backlog_is_an_error_and_is_discarded():
    with socket.create_server((LOOPBACK, 0)) as server:
        transport = Transport(Address("tcp", *server.getsockname()))
        with server.accept()[0] as connection:
            with pytest.raises(TimeoutError, match="stopped reading"):
                while True:
                    transport.check_output_queue()
                    transport.write(bytes(1000))
            transport.close()
            with pytest.raises(ConnectionResetError):
                while connection.recv(1 << 20):
                    pass


def test_inspection_lists_each_wrong_parameter_and_sends_no_position():
    port = find_free_port(socket.SOCK_DGRAM)
    parameters = PARAMETERS | {"GPS_AUTO_SWITCH": 4, "EK3_SRC1_POSZ": 2, "EK3_AFFINITY": 3}
    del parameters["SCR_ENABLE"]
    peer = AutopilotPeer(parameters=parameters, has_script=False)
    with serve_peer(peer, connect_udp(port)):
        lines = inspect_autopilot(AutopilotSettings(f"udpin:{LOOPBACK}:{port}"), Settings())
    assert lines[0] == (True, f"ardupilot 4.6.0 on udpin:{LOOPBACK}:{port}")
    assert [(is_ok, line.split(",")[0]) for is_ok, line in lines[1:]] == [
        (False, "GPS_AUTO_SWITCH is 4: set it to 1"),
        (False, "EK3_AFFINITY is 3: set it to 2"),
        (False, "SCR_ENABLE is missing: set it to 1"),
        (False, "install agcosplace_gps_hold.lua"),
    ]
    assert not peer.get_messages("GPS_INPUT")


@pytest.mark.parametrize(
    "topic", ["/mavros/global_position/global", "/uav1/global_position/global"]
)
def test_fused_gps_topic_is_refused(topic):
    with pytest.raises(InputError, match="global_position/raw/fix"):
        check_gps_topic(topic)
    check_gps_topic("/mavros/global_position/raw/fix")


def test_outgoing_udp_to_px4(open_link):
    peer, heights_m = AutopilotPeer("px4", version=(1, 15)), []
    connection = socket.socket(type=socket.SOCK_DGRAM)
    connection.bind((LOOPBACK, 0))
    connection.settimeout(60)
    open_link(
        f"udpout:{LOOPBACK}:{connection.getsockname()[1]}",
        "px4",
        lambda _, height_m: heights_m.append(height_m),
    )
    connection.connect(connection.recvfrom(1000)[1])
    with serve_peer(peer, connection):
        wait_until(lambda: peer.get_messages("VISION_POSITION_ESTIMATE"))
    peer.check_protocol()
    assert heights_m


def test_tcp_waits_for_the_autopilot_and_reconnects(open_link):
    port = find_free_port(socket.SOCK_STREAM)
    link = open_link(f"tcp:{LOOPBACK}:{port}")
    for _ in range(2):
        wait_until(lambda: link.get_status()["link"].startswith("reconnecting"))
        assert not link.is_healthy
        with socket.create_server((LOOPBACK, port)) as server:
            server.settimeout(60)
            connection = server.accept()[0]
        with serve_peer(peer := AutopilotPeer(armed=True), connection):
            wait_for_healthy_rate(peer)


def test_serial_survives_being_unplugged(open_link, tmp_path):
    device = tmp_path / "usb-autopilot-if00"
    link = open_link(f"serial:{device}:921600")
    for _ in range(2):
        wait_until(lambda: link.get_status()["link"].startswith("reconnecting"))
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        device.symlink_to(os.ttyname(theirs))
        with serve_peer(peer := AutopilotPeer(armed=True), os.fdopen(ours, "r+b", 0)):
            wait_for_healthy_rate(peer)
            device.unlink()
        os.close(theirs)


def test_exception_in_a_callback_is_reported(open_link):
    port = find_free_port(socket.SOCK_DGRAM)
    link = open_link(f"udp:{LOOPBACK}:{port}", on_height=lambda *_: 1 / 0)
    with serve_peer(AutopilotPeer(), connect_udp(port)):
        wait_until(lambda: "ZeroDivisionError" in link.get_status()["link"])


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("serial:/dev/ttyTHS1:921600", ("serial", "/dev/ttyTHS1", 921_600)),
        ("serial:///dev/ttyTHS1:57600", ("serial", "/dev/ttyTHS1", 57_600)),
        ("/dev/ttyUSB7,57600", ("serial", "/dev/ttyUSB7", 57_600)),
        ("/dev/serial/by-path/usb-0:2:1.0", ("serial", "/dev/serial/by-path/usb-0:2:1.0", 115_200)),
        (" UDP:127.0.0.1:14550 ", ("udpin", LOOPBACK, 14_550)),
        ("tcp://localhost:5760", ("tcp", "localhost", 5760)),
    ],
)
def test_url_forms(url, expected):
    assert parse_url(url) == Address(*expected)


@pytest.mark.parametrize(
    "url", ["", "{log}", "serial:{log}", "udp://:14540@", "tcp:127.0.0.1", "tcp:127.0.0.1:70000"]
)
def test_other_urls_are_refused(url, tmp_path):
    log = tmp_path / "flight.tlog"
    log.touch()
    with pytest.raises(InputError, match=r"autopilot\.url: .* udpin:HOST:PORT"):
        parse_url(url.format(log=log))
