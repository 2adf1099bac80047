"""The directory of a run. `state.pt` is written first, and the other files derive from it."""

import copy
import fcntl
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import write_atomically
from agcosplace_ros.network.weights import save_model
from agcosplace_ros.training.recipe import Recipe

STATE_FILE = "state.pt"
BEST_FILE, LAST_FILE = "best.safetensors", "last.safetensors"
HISTORY_FILE, PLOT_FILE = "history.json", "loss.png"
RUN_FILES = (STATE_FILE, BEST_FILE, LAST_FILE, HISTORY_FILE, PLOT_FILE)
_STATE_KEYS = {"facts", "history", "recipe", "optimizer", "scaler", "best"}
_REMEDY = "Give another -o, or --overwrite to start afresh."
PLOT_POINTS = 400
"""About one point for every two pixels of the plot's width."""


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    """One value per completed step."""
    recalls: dict[int, dict[str, float]] = field(default_factory=dict)
    """Keyed by the number of completed steps at validation."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "History":
        return cls(losses=fields["losses"], recalls=fields["recalls"])

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Its keys are part of `state.pt` and `history.json`."""
        return {"losses": self.losses, "recalls": self.recalls}

    @property
    def best_step(self) -> int:
        """The step with the highest R@1. A tie selects the later step."""
        return max(self.recalls, key=lambda step: (self.recalls[step]["R@1"], step))


class RunDirectory:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self._configuration: dict[str, Any] = {}
        self.state = None if overwrite else self._read_state()

    def check_configuration(self, configuration: Mapping[str, Any]) -> None:
        """Record `configuration`, and raise `InputError` if a stored run has different values."""
        self._configuration |= configuration
        for name, value in configuration.items():
            if self.state and not _is_same_value(self.state["facts"], name, value):
                stored = self.state["facts"].get(name)
                raise InputError(
                    f"{self.path}: holds a run whose {name} is {stored}, not {value}. "
                    f"Repeat its command to resume it. {_REMEDY}"
                )

    def save_state(self, history: History, parts: Mapping[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save({"facts": self._configuration, "history": history.to_json(), **parts}, buffer)
        write_atomically(self.path / STATE_FILE, buffer.getvalue())

    def write_outputs(self, history: History, recipe: Recipe, best: Mapping[str, Any]) -> None:
        model = copy.deepcopy(recipe.model)
        save_model(model, self.path / LAST_FILE, recipe.saves_half_precision)
        model.load_state_dict(best)
        save_model(model, self.path / BEST_FILE, recipe.saves_half_precision)
        report = {
            "settings": self._configuration,
            "best_step": history.best_step,
            **history.to_json(),
        }
        write_atomically(self.path / HISTORY_FILE, json.dumps(report, indent=1).encode())
        write_atomically(
            self.path / PLOT_FILE, _plot_history(history, str(self._configuration["model"]))
        )

    def _read_state(self) -> dict[str, Any] | None:
        path = self.path / STATE_FILE
        if not path.exists():
            if found := [name for name in RUN_FILES if (self.path / name).exists()]:
                raise InputError(f"{self.path}: holds {found[0]} but no run to resume. {_REMEDY}")
            return None
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # Unpickling damaged bytes can raise nearly anything.
            state = None
        if not isinstance(state, dict) or set(state) != _STATE_KEYS:
            raise InputError(f"{path}: is damaged, or was written by another program. {_REMEDY}")
        return state


def _is_same_value(facts: Mapping[str, Any], name: str, value: Any) -> bool:
    """An aerial run of version 0.1.0, which has no "train_stem", is compared without its digest.

    That hashed resampled pixels, whose rounding differs in this version.
    """
    if name == "data" and facts.get("preset") == "aerial" and "train_stem" not in facts:
        return str(facts.get(name)).partition(" (digest")[0] == value.partition(" (digest")[0]
    return bool(facts.get(name) == value)


@contextmanager
def open_run_directory(path: Path, overwrite: bool) -> Iterator[RunDirectory]:
    path.mkdir(parents=True, exist_ok=True)
    lock = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"{path}: a run is training there now. Give another -o.") from error
        yield RunDirectory(path, overwrite)
    finally:
        os.close(lock)


def _plot_history(history: History, title: str) -> bytes:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    losses, recalls = figure.subplots(2, sharex=True, gridspec_kw={"height_ratios": [3, 2]})
    points = np.column_stack([np.arange(len(history.losses)) + 1, history.losses])
    bins = np.array_split(points, min(len(points), PLOT_POINTS))
    losses.plot(*np.transpose([points_in_bin.mean(axis=0) for points_in_bin in bins]))
    losses.set(title=title, ylabel="Training loss")
    for name in history.recalls[history.best_step]:
        values = [recall[name] for recall in history.recalls.values()]
        recalls.plot(list(history.recalls), values, "o-", markersize=4, label=name)
    recalls.axvline(history.best_step, color="grey", linestyle=":", label="best")
    recalls.set(xlabel="Step", ylabel="Validation recall (%)")
    recalls.legend(ncol=5)
    for axes in losses, recalls:
        axes.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
