"""A Trainer's saves: staged by all ranks, and then written, published and pruned by the first."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

from tensorkeep._errors import CheckpointError
from tensorkeep._native import Location
from tensorkeep._training.background import BackgroundSaver, Saved
from tensorkeep._training.ranks import Ranks
from tensorkeep.transformers import _folders, _integrity
from tensorkeep.transformers._deferred import DeferredWrites
from tensorkeep.transformers._folders import Workspace


class Saves:
    """Every rank must make the same calls, apart from `close`."""

    def __init__(self, ranks: Ranks) -> None:
        self.deferred = DeferredWrites()
        # The names of the checkpoints that a resume passed over.
        self.damaged: set[str] = set()
        self._written: set[str] = set()
        self._ranks = ranks
        self._saver = BackgroundSaver()

    def save(
        self,
        target: Location,
        stage: Callable[[Location], str | None],
        limit: int | None,
    ) -> None:
        """`stage` makes the checkpoint under the folder that it is given.

        It returns the name of the best checkpoint, which is not to be pruned.
        """
        run, workspaces = target.parent, []

        def begin() -> str:
            self._saver.wait()
            workspaces.append(Workspace(run))
            return workspaces[0].folder.name

        try:
            best = stage(run / self._ranks.on_first("begin a save", begin))
            self._ranks.each("stage a save", lambda: None)
        except BaseException:
            for workspace in workspaces:
                self._end(workspace)
            raise
        for workspace in workspaces:
            write = functools.partial(self._write, workspace, target, best, limit)
            log = functools.partial(_log, target)
            self._saver.save(lambda _: write, copies=True, on_failure=log)  # noqa: B023 (called at once)

    def _write(
        self, workspace: Workspace, target: Location, best: str | None, limit: int | None
    ) -> Saved:
        try:
            staged = workspace.folder / target.name
            nbytes = self.deferred.write(staged)
            _integrity.seal(staged)
            _folders.publish(workspace, target.name)
            self._written.add(target.name)
            self.damaged.discard(target.name)
            leftovers = []
            try:
                if limit is not None and limit > 0:
                    self._prune(workspace, limit, {target.name, best or target.name})
            except (CheckpointError, OSError) as error:
                leftovers.append(error)
            return Saved(str(target), nbytes, leftovers=leftovers)
        finally:
            self._end(workspace)

    def _prune(self, workspace: Workspace, limit: int, protected: set[str]) -> None:
        run = workspace.folder.parent
        for name in _folders.obsolete(run, limit, protected, self._written, self.damaged):
            workspace.discard(run / name)

    def _end(self, workspace: Workspace) -> None:
        self.deferred.forget()
        workspace.remove()

    def seal_again(self, target: Location) -> None:
        if self._ranks.rank == 0:
            self._saver.afterwards(lambda: _integrity.seal_again(target))

    def wait(self) -> None:
        """Returns once the last checkpoint is there, or raises its failure on every rank."""
        self._ranks.on_first("finish a save", self._saver.wait)

    def close(self) -> None:
        try:
            self._saver.close()
        finally:
            self.deferred.remove_hook()


def _log(target: Location, error: Exception) -> None:
    """The error itself is raised only at the next save, which may be hours away."""
    logging.getLogger("tensorkeep").error("%s was not saved: %s", target, error)
