"""Works out what a Trainer's callbacks may see of a save that is under way."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

# A callback for one of these may well read the newest checkpoint.
_READING_EVENTS = ("on_save", "on_evaluate", "on_epoch_end")
# These come between a save and the optimizer's next step.
_EVENTS_BEFORE_STEP = (
    *_READING_EVENTS,
    "on_epoch_begin",
    "on_step_begin",
    "on_substep_end",
    "on_pre_optimizer_step",
)
# Loggers of transformers that read a checkpoint only if this attribute says to upload it.
_UPLOAD_SWITCHES = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
}
_SWITCHED_OFF = (False, "false", "end")


def is_from(function: Any, *packages: str) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] in packages


def _is_users(callback: Any, event: str) -> bool:
    method = getattr(callback, event, None)
    return method is not None and not is_from(method, "transformers", "tensorkeep")


def _uploads(callback: Any) -> bool:
    method = getattr(type(callback), "on_save", TrainerCallback.on_save)
    if method is TrainerCallback.on_save or not is_from(method, "transformers"):
        return False
    switch = _UPLOAD_SWITCHES.get(type(callback).__name__)
    return switch is None or getattr(callback, switch, True) not in _SWITCHED_OFF


def reading_events(callbacks: Iterable[Any]) -> set[str]:
    """The events before which the newest checkpoint must be in its place."""
    return {
        event
        for callback in callbacks
        for event in _READING_EVENTS
        if _is_users(callback, event) or (event == "on_save" and _uploads(callback))
    }


def may_touch_optimizer(callbacks: Iterable[Any]) -> bool:
    return any(_is_users(it, event) for it in callbacks for event in _EVENTS_BEFORE_STEP)
