"""An ArduPilot SITL process that runs only when it is stepped, and its ground station link."""

import select
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from agcosplace_ros.core.errors import InputError

LOOPBACK = "127.0.0.1"
TIMEOUT_S = 120.0
GROUND_STATION_ID = 255
TRUTH_RATE_HZ = 40
"""The most that Plane sends at its default loop rate."""
SPEEDUP = 1
"""Limits how far the simulator runs on between its last message and the signal that stops it."""
UNUSED_SERIAL_PORTS = (2, 5, 6, 7, 8)
"""By default each of them listens on every network interface."""
MissionItem = tuple[int, float, float, float, float]
"""The command, its first parameter, latitude, longitude and height."""


class Simulator:
    def __init__(
        self, process: subprocess.Popen[bytes], station: socket.socket, companion: socket.socket
    ) -> None:
        self._process, self._station, self._companion = process, station, companion
        self._codec = mavlink.MAVLink(station.makefile("wb", 0), GROUND_STATION_ID, 190)
        self._codec.robust_parsing = True
        self._mission: Sequence[MissionItem] = ()
        self._parameters: dict[str, float] = {}
        self.time_s = 0.0
        self.latest: dict[str, Any] = {}
        self.texts: list[tuple[float, str]] = []
        self.states: list[tuple[float, Any, Any]] = []
        """The time, GLOBAL_POSITION_INT (the estimate) and SIM_STATE (the truth)."""

    @property
    def is_armed(self) -> bool:
        return bool(self.latest["HEARTBEAT"].base_mode & mavlink.MAV_MODE_FLAG_SAFETY_ARMED)

    def advance_time(self, step_s: float, from_companion: bytes = b"") -> bytes:
        """Run for at least `step_s`, and return what the autopilot sent to the companion."""
        self._companion.sendall(from_companion)
        end_s, to_companion = self.time_s + step_s, b""
        self._process.send_signal(signal.SIGCONT)
        is_running = True
        while ready := select.select(
            [self._station, self._companion], [], [], TIMEOUT_S * is_running
        )[0]:
            for connection in ready:
                if not (data := connection.recv(1 << 16)):
                    raise InputError("The simulator stopped. See its sitl.log.")
                if connection is self._companion:
                    to_companion += data
                else:
                    for message in self._codec.parse_buffer(data) or ():
                        self._receive_message(message)
            if is_running and self.time_s >= end_s - 1e-6:
                self._process.send_signal(signal.SIGSTOP)
                is_running = False
        if is_running:
            raise InputError("The simulator sent nothing. See its sitl.log.")
        return to_companion

    def set_parameters(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if self._parameters.get(name) != value:
                self._parameters[name] = value
                self._codec.param_set_send(1, 1, name.encode(), value, 0)

    def send_command(self, command: int, *arguments: float) -> None:
        self._codec.command_long_send(1, 1, command, 0, *arguments, *[0] * (7 - len(arguments)))

    def set_rc_channel(self, channel: int, pwm_us: int) -> None:
        values = [pwm_us if index == channel else 0 for index in range(1, 9)]
        self._codec.rc_channels_override_send(1, 1, *values)

    def upload_mission(self, items: Sequence[MissionItem]) -> None:
        self._mission = items
        self._codec.mission_count_send(1, 1, len(items))

    def _receive_message(self, message: Any) -> None:
        name = message.get_type()
        if message.get_srcComponent() == mavlink.MAV_COMP_ID_AUTOPILOT1:
            self.latest[name] = message
        if name == "STATUSTEXT":
            self.texts.append((self.time_s, message.text))
        elif name == "SIM_STATE" and (estimate := self.latest.get("GLOBAL_POSITION_INT")):
            # SIM_STATE has no time. It is sent at the same rate as the estimate, just after it.
            self.time_s = estimate.time_boot_ms / 1000
            self.states.append((self.time_s, estimate, message))
        elif name == "HEARTBEAT" and not self.states:
            rates_hz = dict.fromkeys(("GLOBAL_POSITION_INT", "SIM_STATE"), TRUTH_RATE_HZ)
            for stream, rate_hz in (rates_hz | {"GPS2_RAW": 5, "MISSION_CURRENT": 2}).items():
                message_id = getattr(mavlink, f"MAVLINK_MSG_ID_{stream}")
                self.send_command(mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, message_id, 1e6 / rate_hz)
        elif name in ("MISSION_REQUEST", "MISSION_REQUEST_INT"):
            command, argument, latitude, longitude, height_m = self._mission[message.seq]
            self._codec.mission_item_int_send(
                *(1, 1, message.seq, mavlink.MAV_FRAME_GLOBAL_RELATIVE_ALT, command, 0, 1),
                *(argument, 0, 0, 0, round(latitude * 1e7), round(longitude * 1e7), height_m),
            )


@contextmanager
def start_simulator(
    binary: Path,
    model: str,
    home: Sequence[float],
    parameters: Mapping[str, float],
    directory: Path,
) -> Iterator[Simulator]:
    """`home` is the latitude, longitude and altitude. Both links connect out to loopback."""
    defaults = "".join(f"{name} {value}\n" for name, value in parameters.items())
    (directory / "defaults.parm").write_text(defaults)
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(2)]
        command = [str(binary.resolve()), "--wipe", f"--model={model}", f"--speedup={SPEEDUP}"]
        command += ["--defaults=defaults.parm", "--home={},{},{},0".format(*home)]
        command += [f"--serial{port}=none" for port in UNUSED_SERIAL_PORTS]
        for port, server in enumerate(servers):
            command.append("--serial{}=tcpclient:{}:{}".format(port, *server.getsockname()))
            server.settimeout(TIMEOUT_S)
        command.append(f"--rc-in-port={servers[0].getsockname()[1]}")
        log = stack.enter_context((directory / "sitl.log").open("wb"))
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=subprocess.STDOUT)
        stack.callback(process.wait)
        stack.callback(process.kill)
        connections = [stack.enter_context(server.accept()[0]) for server in servers]
        for connection in connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Simulator(process, *connections)
