import json
import subprocess
import sys


def test_the_demo_flies_the_node_and_keeps_earlier_output(tmp_path):
    command = [sys.executable, "-m", "agcosplace_ros", "demo", "--duration-s", "5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "demo-output/summary.json").read_text())
    assert summary["false_fixes"] == 0
    assert summary["median_m"] < 5
    assert "demo-output/report.html" in done.stdout
    again = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert again.returncode == 1
    assert "--overwrite" in again.stderr
