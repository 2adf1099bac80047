"""The training loop that every preset shares.

Each step draws its random numbers from the seed, its own number and the process's rank, so a
resumed run needs no generator's state and repeats the uninterrupted one exactly.
"""

import math
import sys
import time
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.training.distributed import DistributedContext
from agcosplace_ros.training.prefetch import prefetch_items
from agcosplace_ros.training.recipe import Recipe
from agcosplace_ros.training.run_directory import History, RunDirectory
from agcosplace_ros.training.settings import Schedule

SAVE_PERIOD_S = 600
"""An epoch of the paper preset takes hours."""
LOG_PERIOD_S = 30
"""Keeps a redirected log short."""


class Trainer:
    """`directory` is None in every process except rank 0."""

    def __init__(
        self,
        recipe: Recipe,
        schedule: Schedule,
        context: DistributedContext,
        directory: RunDirectory | None,
    ) -> None:
        self._recipe, self._schedule, self._context, self._directory = (
            recipe,
            schedule,
            context,
            directory,
        )
        recipe.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimizer = recipe.make_optimizer()
        self._base_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler("cuda", enabled=context.device.type == "cuda")
        self._history = History()
        self._best_weights: dict[str, Any] = {}
        self._last_save_s = time.monotonic()
        if state := context.broadcast_value(directory and directory.state):
            self._restore_checkpoint(state)
        self._module = context.wrap_data_parallel(recipe, recipe.has_unused_parameters)

    def run_training(self, validate_first: bool) -> History:
        """With `validate_first`, the initial weights are a candidate for the best checkpoint."""
        steps_per_epoch, completed_steps = self._schedule.steps_per_epoch, len(self._history.losses)
        step_count = self._schedule.epochs * steps_per_epoch
        if completed_steps:
            self._log(f"Resuming after step {completed_steps} of {step_count}.")
        if completed_steps % steps_per_epoch == 0 and (completed_steps or validate_first):
            self._end_epoch()
        progress = tqdm(
            total=step_count,
            initial=completed_steps,
            unit="step",
            disable=not self._context.is_main_process,
            mininterval=0.2 if sys.stderr.isatty() else LOG_PERIOD_S,
        )
        batches = prefetch_items(self._load_batch, range(completed_steps, step_count))
        with progress:
            for step in range(completed_steps, step_count):
                try:
                    seed, batch = next(batches)
                except InputError:
                    self._save_checkpoint()
                    raise
                progress.set_postfix(loss=self._train_step(step, seed, batch), refresh=False)
                progress.update()
                if (step + 1) % steps_per_epoch == 0:
                    self._end_epoch()
                elif time.monotonic() - self._last_save_s > SAVE_PERIOD_S:
                    self._save_checkpoint()
        return self._history

    def _load_batch(self, step: int) -> tuple[int, Any]:
        rng = np.random.default_rng([self._schedule.seed, step, self._context.rank])
        size = self._schedule.batch_size // self._context.world_size
        return int(rng.integers(2**62)), self._recipe.load_batch(step, size, rng)

    def _train_step(self, step: int, seed: int, batch: Any) -> float:
        torch.manual_seed(seed)
        for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * self._recipe.compute_rate_factor(step)
        loss = self._module.train()(batch)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        if max_norm := self._recipe.max_gradient_norm:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._recipe.parameters(), max_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        mean_loss = self._context.compute_mean(loss)
        if not math.isfinite(mean_loss):
            raise InputError(
                f"The loss is {mean_loss} at step {step + 1}; earlier checkpoints are kept. "
                "Start again with a lower --learning-rate."
            )
        self._history.losses.append(mean_loss)
        return mean_loss

    def _end_epoch(self) -> None:
        """Idempotent: it runs again if the process was killed before writing the outputs."""
        history, step = self._history, len(self._history.losses)
        if self._directory and step not in history.recalls:
            self._validate_model(step)
            self._save_checkpoint()
        if self._directory and step:
            self._directory.write_outputs(history, self._recipe, self._best_weights)

    def _validate_model(self, step: int) -> None:
        history, steps_per_epoch = self._history, self._schedule.steps_per_epoch
        try:
            with torch.no_grad():
                history.recalls[step] = self._recipe.eval().validate()
        except InputError:
            self._save_checkpoint()
            raise
        if history.best_step == step:
            weights = self._recipe.model.state_dict()
            self._best_weights = {
                name: tensor.to("cpu", copy=True) for name, tensor in weights.items()
            }
        metrics = [f"loss {np.mean(history.losses[-steps_per_epoch:]):.3f}"] if step else []
        metrics += [f"{name} {value:.1f}" for name, value in history.recalls[step].items()]
        self._log(f"Epoch {step // steps_per_epoch}: {', '.join(metrics)}")

    def _save_checkpoint(self) -> None:
        if self._directory and self._history.losses:
            parts = {
                "recipe": self._recipe.state_dict(),
                "optimizer": self._optimizer.state_dict(),
                "scaler": self._scaler.state_dict(),
                "best": self._best_weights,
            }
            self._directory.save_state(self._history, parts)
        self._last_save_s = time.monotonic()

    def _restore_checkpoint(self, state: dict[str, Any]) -> None:
        self._recipe.load_state_dict(state["recipe"])
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self._history, self._best_weights = History.from_json(state["history"]), state["best"]

    def _log(self, line: str) -> None:
        if self._context.is_main_process:
            tqdm.write(line)
            sys.stdout.flush()
