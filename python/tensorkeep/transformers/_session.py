"""What tensorkeep keeps for one call of `Trainer.train`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import TrainerCallback

from tensorkeep._errors import CheckpointError, warn
from tensorkeep._frameworks import generators
from tensorkeep._native import Location
from tensorkeep._operations import manifests
from tensorkeep._training.group_ranks import GroupRanks
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.resumable import ResumeCheck
from tensorkeep.transformers import _folders, _integrity, _position
from tensorkeep.transformers._feed import Feed, can_feed
from tensorkeep.transformers._position import Position
from tensorkeep.transformers._renamed_weights import load_renamed_weights
from tensorkeep.transformers._saves import Saves

_INEXACT = "so the data resumes by the count of steps, and the run may differ from an unbroken one"


def local(path: Any) -> Location:
    """The stock code reads these paths too, and it knows neither URLs nor `~`."""
    return Location.local(os.path.abspath(path))


class Session(TrainerCallback):  # type: ignore[misc]
    """It is also the first of the Trainer's callbacks, and `closing` is the last."""

    def __init__(self, is_distributed: bool) -> None:
        self.ranks = GroupRanks() if is_distributed else Ranks()
        self.saves = Saves(self.ranks)
        self.closing = _AfterOthers(self._after_on_save)
        # While the stock code saves, this stands in for the run's folder.
        self.staging: Location | None = None
        self.newest: Location | None = None
        self.reading_events: set[str] = set()
        self.feed: Feed | None = None
        # Called once, ahead of the other callbacks of the next epoch.
        self.before_epoch: Callable[[], None] | None = None
        self._resume_check = ResumeCheck()
        self._generators: dict[str, Any] | None = None
        self._stock_loader: Any = None
        self._settings: dict[str, Any] = {}
        self._saved: Position | None = None
        self._epoch = self._batches_at_step = 0
        self._epoch_has_ended = False

    def close(self) -> None:
        self.feed = None
        try:
            self.saves.close()
        finally:
            self.ranks.leave()

    def can_stage(self, run: Location) -> bool:
        def probe() -> bool:
            try:
                workspace = _folders.Workspace(run)
            except OSError:
                # A run may never save. One that does gets the error then.
                return True
            is_hidden = workspace.is_hidden
            workspace.remove()
            return is_hidden

        return self.ranks.on_first("try the folder", probe)

    def verified(self, resume: Any, output_dir: str) -> Any:
        """`resume_from_checkpoint` as the path of a sound checkpoint, if it means any."""
        if resume is True:
            run = local(output_dir)
            name, damaged = self.ranks.on_first("resume", lambda: _folders.newest_sound(run))
            self.saves.damaged.update(damaged)
            return True if name is None else os.path.join(output_dir, name)
        if resume and local(resume).kind() == "folder":
            self.check(resume)
        return resume

    def check(self, checkpoint: str, *, only_weights: bool = False) -> None:
        check = manifests.check_weights if only_weights else _integrity.check
        folder = local(checkpoint)
        try:
            self.ranks.on_first("verify", lambda: check(folder))
        except CheckpointError as error:
            if (folder / manifests.MANIFEST).kind():
                error.add_note(f"If you changed it on purpose, delete its {manifests.MANIFEST}.")
            raise

    def plan_resume(self, checkpoint: str | None, settings: dict[str, Any]) -> Position | None:
        """This rank's saved position, if every rank has one that holds under the `settings`."""
        self._settings, self._saved = settings, None
        if checkpoint is None:
            return None
        saved = self.ranks.each(
            "read a position", lambda: _position.read(local(checkpoint), self.ranks.rank)
        )
        old = self.ranks.on_first("compare settings", lambda: saved.settings if saved else None)
        if old is None:
            return None
        if changed := [name for name, value in settings.items() if old.get(name) != value]:
            self._warn(f"{' and '.join(changed)} changed since the checkpoint, {_INEXACT}")
        elif not self.ranks.any(saved is None):
            self._saved = saved
        return self._saved

    def _warn(self, message: str) -> None:
        if self.ranks.rank == 0:
            warn(message)

    def use_loader(self, stock: Any) -> None:
        """Sets `feed`, unless the loader is of an unknown kind."""
        if stock is self._stock_loader:
            return
        self._stock_loader = stock
        self.feed = Feed(stock, self.ranks) if can_feed(stock) else None
        if self.feed is None:
            self._warn(
                f"tensorkeep cannot save the position of a {type(stock).__name__}, {_INEXACT}"
            )

    def resume_feed(self, feed: Feed, batches: int, load_generators: Callable[[], None]) -> None:
        """Goes to the saved position. Without one, it skips the epoch's first `batches`."""
        saved, self._saved = self._saved, None
        if saved is not None and saved.is_over:
            # The generators were loaded before this epoch's first callbacks.
            load_generators = partial(generators.restore_globals, generators.capture_globals())
        is_in_place = False
        if saved is not None:
            feed.begin_epoch(saved.epoch)
            if (cause := feed.restore(saved.feed)) is not None:
                self._warn(f"{cause}, {_INEXACT}")
            is_in_place = cause is None and not saved.is_over
        if not is_in_place:
            feed.begin_epoch(self._epoch)
            feed.skip(batches)
        load_generators()

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._epoch_has_ended = epoch, False

    def mark_step(self) -> None:
        self._batches_at_step = self.feed.delivered if self.feed else 0

    def save_position(self, folder: Location, control: Any, batches_in_epoch: int) -> None:
        """A save in the middle of a step gets none, since the step's batches have been taken."""
        feed = self.feed
        if feed is None or feed.delivered != self._batches_at_step:
            return
        is_cut_short = control.should_epoch_stop
        is_finished = feed.is_spent or is_cut_short
        position = Position(
            self._epoch,
            batches_in_epoch if is_cut_short else feed.delivered,
            is_over=self._epoch_has_ended and (is_finished or not control.should_training_stop),
            settings=self._settings,
            feed=feed.state_dict(),
        )
        _position.write(position, folder, self.ranks.rank, self._resume_check)

    def _wait_if_read(self, event: str) -> None:
        if event in self.reading_events:
            self.saves.wait()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        call, self.before_epoch = self.before_epoch, None
        if call is not None:
            call()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.mark_step()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._wait_if_read("on_evaluate")

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._epoch_has_ended = True
        self._wait_if_read("on_epoch_end")

    def on_train_end(self, args: Any, state: Any, *_: Any, **others: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            load_renamed_weights(others["model"], local(state.best_model_checkpoint))

    def on_save(self, *_: Any, **__: Any) -> None:
        if "on_save" in self.reading_events:
            self._generators = generators.capture_globals()

    def _after_on_save(self) -> None:
        """A resume does not run these callbacks again, so their random draws must not count."""
        states, self._generators = self._generators, None
        if states is not None and self.newest is not None:
            generators.restore_globals(states)
            self.saves.seal_again(self.newest)


class _AfterOthers(TrainerCallback):  # type: ignore[misc]
    def __init__(self, after_save: Callable[[], None]) -> None:
        self._after_save = after_save

    def on_save(self, *_: Any, **__: Any) -> None:
        self._after_save()
