"""The int8 engine. ONNX Runtime is imported on first use, because the import can abort."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.inference.engine import Engine
from agcosplace_ros.inference.shipped import get_shipped_weights_path

CPU_DIRECTORY = Path("/sys/devices/system/cpu")
PROBE_PROGRAM = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime
onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
"""


class OnnxEngine(Engine):
    name = "onnx int8"

    def __init__(self, path: Path, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Spin-waiting threads would occupy the cores during the later stages.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 3
        # With this base directory, a graph's references to external files fail to resolve.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.devnull
        )
        try:
            self._session = onnxruntime.InferenceSession(
                path.read_bytes(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise InputError(f"{path}: not a self-contained ONNX graph. Rebuild it.") from error

    def __call__(self, pixels: Array) -> list[Array]:
        return self._session.run(None, {"pixels": pixels})


@cache
def can_start_onnx_runtime() -> bool:
    """Return False if ONNX Runtime would abort the process.

    With cores offline, as in a Jetson's low-power modes, the Arm build of 1.23 aborts on import and
    that of 1.20 when it creates a session. An abort cannot be caught, so a subprocess tries first.
    """
    if not _has_offline_cores():
        return True
    graph_path = get_shipped_weights_path().with_name("aerial-matcher.onnx")
    command = [sys.executable, "-c", PROBE_PROGRAM, str(graph_path)]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _has_offline_cores() -> bool:
    try:
        return (CPU_DIRECTORY / "online").read_text() != (CPU_DIRECTORY / "present").read_text()
    except OSError:
        return False
