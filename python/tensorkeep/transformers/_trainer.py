"""`Trainer` and `TrainerMixin`. Every override of a private method of transformers is here."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from accelerate import DistributedType

from tensorkeep._errors import warn
from tensorkeep._native import Location
from tensorkeep._training.copier import checked_mode
from tensorkeep.transformers import _callbacks
from tensorkeep.transformers._deferred import replacing_method
from tensorkeep.transformers._feed import Feed
from tensorkeep.transformers._folders import checkpoint_name
from tensorkeep.transformers._integrity import STATE
from tensorkeep.transformers._renamed_weights import load_renamed_weights
from tensorkeep.transformers._session import Session, local

# The stock methods that are overridden, with the parameters that the overrides rely on.
_OVERRIDDEN = {
    "_save_checkpoint": ("model", "trial"),
    "_get_output_dir": ("trial",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_init_training_state": ("max_steps", "num_update_steps_per_epoch", "resume_from_checkpoint"),
    "_run_epoch": (
        "epoch",
        "train_dataloader",
        "steps_in_epoch",
        "resume_from_checkpoint",
        "epochs_trained",
        "steps_trained_in_current_epoch",
    ),
    "_load_rng_state": ("checkpoint",),
    "get_resumed_dataloader": ("dataloader", "num_batches"),
}
_UNHANDLED = (
    DistributedType.DEEPSPEED,
    DistributedType.FSDP,
    DistributedType.MEGATRON_LM,
    DistributedType.XLA,
)

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def _require_overridden_methods() -> None:
    for name, parameters in _OVERRIDDEN.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or not inspect.signature(method).parameters.keys() >= set(parameters):
            raise RuntimeError(
                f"tensorkeep does not work with transformers {transformers.__version__}, which has "
                f"no Trainer.{name}({', '.join(parameters)}); install transformers 5.27, or use "
                "transformers.Trainer"
            )


def _arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of a stock method, by name."""
    signature = inspect.signature(getattr(transformers.Trainer, name))
    bound = signature.bind(None, *args, **kwargs).arguments
    return {key: value for key, value in bound.items() if key != "self"}


class TrainerMixin(_Base):  # type: ignore[misc]
    """Gives a subclass of `transformers.Trainer` background saves and exact resumes.

    List it first: `class MyTrainer(TrainerMixin, Seq2SeqTrainer)`. With `snapshot="overlap"`, a
    save does not wait for its copy, which is made during the next forward and backward pass.
    """

    __module__ = "tensorkeep.transformers"

    # None outside of `train`, and wherever the stock code is in charge.
    __session: Session | None = None
    __overlaps = False
    __has_warned = False
    __batches_in_epoch = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come first among the bases of {cls.__name__}")

    def __init__(
        self, *args: Any, snapshot: Literal["copy", "overlap"] = "copy", **kwargs: Any
    ) -> None:
        self.__overlaps = checked_mode(snapshot, ("copy", "overlap")) == "overlap"
        _require_overridden_methods()
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the stock method. It returns or raises only once every checkpoint is written."""
        with self.__in_session() as session:
            if session is not None:
                resume_from_checkpoint = session.verified(
                    resume_from_checkpoint, self.args.output_dir
                )
            return super().train(resume_from_checkpoint, *args, **kwargs)

    @contextlib.contextmanager
    def __in_session(self) -> Iterator[Session | None]:
        with contextlib.ExitStack() as undo:
            session, obstacle = None, self.__obstacle()
            if obstacle is None:
                session = Session(is_distributed=self.args.world_size > 1)
                undo.callback(session.close)
                if not session.can_stage(local(self.args.output_dir)):
                    session, obstacle = None, "a file system that cannot rename folders"
            if obstacle and not self.__has_warned and self.is_world_process_zero():
                self.__has_warned = True
                warn(f"tensorkeep does not handle {obstacle}, so the stock code saves and resumes")
            undo.callback(self.__attach, self.__session)
            self.__attach(session)
            yield session

    def __attach(self, session: Session | None) -> None:
        """Makes it the present session, with its callbacks before and after all others."""
        old, self.__session = self.__session, session
        callbacks = self.callback_handler.callbacks
        callbacks[:] = [it for it in callbacks if not (old and (it is old or it is old.closing))]
        if session is not None:
            callbacks[:] = [session, *callbacks, session.closing]

    def __obstacle(self) -> str | None:
        """What only the stock code can save and resume, if there is such a thing."""
        kind = self.accelerator.distributed_type
        found = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            str(kind.value): kind in _UNHANDLED,
            "XLA": transformers.utils.is_torch_xla_available(),
            "SageMaker's model parallelism": transformers.utils.is_sagemaker_mp_enabled(),
            "a model that is split among the ranks": (
                getattr(self, "is_distributed_loading_by_transformers", False)
                or self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
            ),
            "save_on_each_node": self.args.save_on_each_node and self.args.world_size > 1,
        }
        return next((name for name, is_used in found.items() if is_used), None)

    def __is_customized(self, *methods: str) -> bool:
        return not all(
            _callbacks.is_from(getattr(self, name, None), "transformers", "tensorkeep")
            for name in methods
        )

    # Saving

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        inherited = super()._save_checkpoint
        with contextlib.ExitStack() as undo:
            session = self.__session or undo.enter_context(self.__in_session())
            if session is None:
                inherited(model, trial, *args, **kwargs)
            elif not self.__overrides_of_save(type(self).__mro__.index(TrainerMixin)):
                self.__save(session, inherited, model, trial, *args, **kwargs)
            else:
                # A later base class expects the finished folder when the stock method returns.
                save = functools.partial(self.__save, session)
                with replacing_method(transformers.Trainer, "_save_checkpoint", self, save):
                    inherited(model, trial, *args, **kwargs)

    def __overrides_of_save(self, start: int = 0) -> list[Any]:
        """Those of the classes from `start` on. TRL's are known to work in a staged folder."""
        found = (vars(cls).get("_save_checkpoint") for cls in type(self).__mro__[start:])
        known = "transformers", "tensorkeep", "trl"
        return [it for it in found if it is not None and not _callbacks.is_from(it, *known)]

    def __save(
        self, session: Session, stock_save: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.__attach(session)
        run = self._get_output_dir(trial=trial)
        name = checkpoint_name(self.state.global_step)

        def stage(staging: Location) -> str | None:
            folder = staging / name
            self.__name_best_checkpoint(run)
            best = self.state.best_model_checkpoint
            # An override may read back the weights that it has just had written.
            weights = not self.__is_customized("save_model", "_save")
            session.staging = staging
            try:
                with session.saves.deferred.capturing(
                    folder,
                    self.model,
                    weights=weights,
                    overlaps=self.__overlaps,
                    quiet_optimizer=self.__quiet_optimizer(),
                ):
                    stock_save(model, trial, *args, **kwargs)
            finally:
                session.staging = None
                staged_best = self.state.best_model_checkpoint
                self.state.best_model_checkpoint = best
            if staged_best != best and self.args.should_save:
                self.state.save_to_json(str(folder / STATE))
            if not self.args.save_only_model:
                session.save_position(folder, self.control, self.__batches_in_epoch)
            return None if best is None else local(best).name

        session.newest = local(run) / name
        was_there = session.newest.kind() is not None
        session.saves.save(session.newest, stage, self.args.save_total_limit)
        events = _callbacks.reading_events(self.callback_handler.callbacks)
        # Code that asks for a save itself, or adds to one, expects the folder afterwards.
        is_expected = (
            not (self.is_in_train and self.control.should_save)
            or was_there
            or self.args.push_to_hub
            or self.__overrides_of_save()
        )
        events |= {"return"} if is_expected else set()
        session.reading_events = session.ranks.decide(
            "agree on waiting", lambda: events, lambda of_all: set().union(*of_all)
        )
        if session.reading_events & {"return", "on_save"}:
            session.saves.wait()
        if self.args.push_to_hub:
            self._push_from_checkpoint(os.path.join(run, name))

    def __name_best_checkpoint(self, run: str) -> None:
        """The stock code would look for it in the folder that stands in for the run's."""
        if step := self.state.best_global_step:
            best = os.path.join(run, checkpoint_name(step))
            if step == self.state.global_step or local(best).kind() == "folder":
                self.state.best_model_checkpoint = best

    def __quiet_optimizer(self) -> torch.optim.Optimizer | None:
        """The optimizer, if its state is in host memory and nothing changes it before its step."""
        optimizer = self.optimizer
        while not _callbacks.is_from(type(optimizer), "torch") and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        is_quiet = (
            _callbacks.is_from(type(optimizer), "torch")
            and self.args.device.type == "cpu"
            and not self.__is_customized("training_step")
            and not _callbacks.may_touch_optimizer(self.callback_handler.callbacks)
        )
        return optimizer if is_quiet else None

    def _get_output_dir(self, trial: Any) -> Any:
        staging = self.__session and self.__session.staging
        return super()._get_output_dir(trial) if staging is None else str(staging)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """The push is made once the checkpoint is in its place."""
        if self.__session is None or self.__session.staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    # Resuming

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The epoch to begin with, and how many of its batches are done."""
        place: tuple[int, int] = super()._init_training_state(*args, **kwargs)
        if (session := self.__session) is None:
            return place
        given = _arguments("_init_training_state", args, kwargs)
        checkpoint = given["resume_from_checkpoint"]
        if checkpoint is not None:
            load_renamed_weights(self.model, local(checkpoint))
            if self.state.global_step >= given["max_steps"]:
                return sys.maxsize, 0
        accumulation = self.args.gradient_accumulation_steps
        settings = {
            "the number of ranks": self.args.world_size,
            "the batch size": self._train_batch_size,
            "gradient_accumulation_steps": accumulation,
        }
        saved = session.plan_resume(None if self.args.ignore_data_skip else checkpoint, settings)
        if saved is None:
            return place
        if saved.is_over:
            session.before_epoch = functools.partial(super()._load_rng_state, checkpoint)
            return saved.epoch + 1, 0
        return saved.epoch, math.ceil(saved.batches / accumulation) * accumulation

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if (session := self.__session) is None:
            return super()._run_epoch(*args, **kwargs)  # type: ignore[no-any-return]
        given = _arguments("_run_epoch", args, kwargs)
        epoch, checkpoint = given["epoch"], given["resume_from_checkpoint"]
        self.__batches_in_epoch = given["steps_in_epoch"]
        session.use_loader(given["train_dataloader"])
        session.begin_epoch(epoch)
        if (feed := session.feed) is not None:
            given["train_dataloader"] = feed
            if checkpoint is not None and epoch == given["epochs_trained"]:
                load_generators = functools.partial(super()._load_rng_state, checkpoint)
                session.resume_feed(feed, given["steps_trained_in_current_epoch"], load_generators)
            else:
                feed.begin_epoch(epoch)
        session.mark_step()
        super()._run_epoch(**given)
        if self.control.should_training_stop or epoch + 1 >= self.state.num_train_epochs:
            session.saves.wait()
            best = self.state.best_model_checkpoint
            if self.args.load_best_model_at_end and best is not None:
                session.check(best, only_weights=True)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader for the first epoch of a resumed run, at the place where it was saved."""
        if isinstance(dataloader, Feed):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The stock code calls this after it has read batches, which may have drawn numbers."""
        if self.__session is None or self.__session.feed is None:
            super()._load_rng_state(checkpoint)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with background saves and exact resumes, and the same arguments."""

    __module__ = "tensorkeep.transformers"
