"""A test harness: the real node in its own process, with publishers and subscribers around it."""

import array
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rclpy.exceptions import InvalidHandle
from rclpy.node import Node
from rclpy.qos import QoSProfile

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.messages.inputs import get_stamp_ns
from agcosplace_ros.messages.outputs import DIAGNOSTICS_TOPIC, TOPIC_TYPES
from agcosplace_ros.ros.run import create_executor, open_ros_node
from agcosplace_ros.ros.subscriptions import get_message_class

TIMEOUT_S = 60.0


def isolate_dds() -> None:
    """Keep this process and its children on localhost, in a DDS domain of their own."""
    current_domain = os.environ.get("ROS_DOMAIN_ID")
    free = [domain for domain in map(str, range(20, 100)) if domain != current_domain]
    os.environ.update(ROS_DOMAIN_ID=random.choice(free), ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST")
    for name in ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER"):
        os.environ.pop(name, None)
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"


def make_message_constructor(name: str) -> Callable[..., Any]:
    """Like `get_message_class`, but takes numpy arrays, which rclpy would check item by item."""

    def make(**fields: Any) -> Any:
        for field, code in (("data", "B"), ("d", "d")):
            if isinstance(fields.get(field), np.ndarray):
                fields[field] = array.array(code, fields[field].tobytes())
        return get_message_class(name)(**fields)

    return make


def make_node_command(settings: Mapping[str, Any]) -> list[str]:
    command = [sys.executable, "-m", "agcosplace_ros", "node", "--ros-args"]
    for name, value in settings.items():
        quoted = str(value).replace("'", "''")
        command += ["-p", f"{name}:='{quoted}'" if isinstance(value, Path) else f"{name}:={value}"]
    return command


class NodeProcess:
    def __init__(self, command: Sequence[str], log_path: Path) -> None:
        self._log_path, self.started_s = log_path, time.monotonic()
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    @property
    def log_tail(self) -> str:
        return " | ".join(self.log.splitlines()[-5:])

    def read_memory_mb(self, kind: str = "VmRSS") -> float:
        """Resident now, or at its peak with VmHWM."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{kind}:")[1].split()[0]) * 1024 / 1e6

    def read_cpu_s(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def stop(self) -> int:
        """Send SIGINT, and return the exit status."""
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(TIMEOUT_S)
        finally:
            self.process.kill()


class ReceivedMessage(NamedTuple):
    msg: Any
    stamp_ns: int
    steady_s: float


class NodeHarness:
    def __init__(self, ros: Node, node: NodeProcess) -> None:
        self.ros, self.node = ros, node
        self.publishers: dict[str, Any] = {}
        self.received: dict[str, list[ReceivedMessage]] = {}
        self.diagnostics = self.subscribe(DIAGNOSTICS_TOPIC)

    def subscribe(self, topic: str, kind: str = "") -> list[ReceivedMessage]:
        """A list that grows as messages arrive."""
        received = self.received[topic] = []
        self.ros.create_subscription(
            get_message_class(kind or TOPIC_TYPES[re.sub(r".*(?=/vpr/)", "", topic)]),
            topic,
            lambda msg: received.append(ReceivedMessage(msg, get_stamp_ns(msg), time.monotonic())),
            100,
        )
        return received

    def advertise(self, topic: str, kind: type, qos: QoSProfile | int = 100) -> None:
        self.unadvertise(topic)
        self.publishers[topic] = self.ros.create_publisher(kind, topic, qos)

    def unadvertise(self, topic: str) -> None:
        if topic in self.publishers:
            self.ros.destroy_publisher(self.publishers.pop(topic))
            self.wait_until(lambda: not self.ros.count_publishers(topic))

    def connect(self, messages: Mapping[str, Any]) -> None:
        """Advertise these messages' topics, and wait until DDS has matched both directions."""
        if new_topics := messages.keys() - self.publishers.keys():
            for topic in new_topics:
                self.advertise(topic, type(messages[topic]))
            self.wait_for_subscribers(*new_topics)

    def wait_for_subscribers(self, *topics: str) -> None:
        """A publisher is matched a moment before its subscriber, and what it sends then is lost."""
        for topic in topics:
            self.wait_until(self.publishers[topic].get_subscription_count)
        reports = len(self.diagnostics)
        self.wait_until(lambda: len(self.diagnostics) > reports)

    def publish(self, messages: Mapping[str, Any]) -> None:
        """Only on advertised topics."""
        for topic, msg in messages.items():
            if topic in self.publishers:
                self.publishers[topic].publish(msg)

    def get_status(
        self, part: str = "localizer", received: ReceivedMessage | None = None
    ) -> dict[str, Any]:
        """One part of the newest diagnostics, or of `received`: its values, level and message."""
        for status in (received or self.diagnostics[-1]).msg.status:
            if status.name.endswith(part):
                values = {pair.key: pair.value for pair in status.values}
                return values | {"level": ord(status.level), "message": status.message}
        return {}

    def wait_until(self, condition: Callable[[], Any], timeout_s: float = TIMEOUT_S) -> Any:
        deadline_s = time.monotonic() + timeout_s
        while not (found := condition()):
            if self.node.process.poll() is not None:
                raise InputError(f"The node stopped. Its log ends: {self.node.log_tail}")
            if time.monotonic() > deadline_s:
                raise InputError(
                    "The node did not answer. Check that a firewall allows DDS on localhost. "
                    f"Its log ends: {self.node.log_tail}"
                )
            time.sleep(0.005)
        return found


@contextmanager
def start_node_harness(command: Sequence[str]) -> Iterator[NodeHarness]:
    with tempfile.TemporaryDirectory() as directory, open_ros_node("agcosplace_harness") as ros:
        executor, stop = create_executor(ros), threading.Event()

        def spin() -> None:
            while not stop.is_set():
                # Another thread may destroy a publisher whose events the executor is waiting on.
                with suppress(InvalidHandle):
                    executor.spin_once(timeout_sec=0.1)

        node = NodeProcess(command, Path(directory) / "node.log")
        spinner = threading.Thread(target=spin, daemon=True)
        spinner.start()
        try:
            yield NodeHarness(ros, node)
        finally:
            node.stop()
            stop.set()
            spinner.join()
