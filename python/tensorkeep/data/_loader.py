"""`StatefulDataLoader`: its arguments, and the life cycle of its iterators."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeVar

from tensorkeep._errors import warn
from tensorkeep.data import _collate, _datapipes, _epochs, _fit, _randomness, _state, _wrapped
from tensorkeep.data._generator import check_generator, draw_seed
from tensorkeep.data._indices import END, Indices, given_generators, holder_of_epoch, with_reads
from tensorkeep.data._iterator import (
    LoaderIterator,
    begin_epoch,
    warn_of_replay,
    with_derived_seeds,
)
from tensorkeep.data._local import LocalIterator
from tensorkeep.data._parallel import ParallelIterator
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Plan, Source
from tensorkeep.data._sampling import Endless, innermost
from tensorkeep.data._stateful import is_stateful
from tensorkeep.data._torch import (
    HAS_TORCH,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    process_group,
    torch,
)
from tensorkeep.data.sampler import BatchSampler, RandomSampler

T_co = TypeVar("T_co", covariant=True)

_FIXED = {"dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"}


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


class Progress(NamedTuple):
    """An epoch's number, and how much of it has been delivered."""

    epoch: int
    samples: int
    batches: int


class StatefulDataLoader(DataLoader[T_co]):
    """torchdata's `StatefulDataLoader`, with its arguments and four more.

    framework: whether default collation gives tensors or arrays. The default is "torch" if that
        is installed.
    seeding: "worker" seeds each worker once, as torch does. "batch" derives each batch's
        randomness from a seed, the epoch and the batch's number. "sample" derives each sample's
        from a seed, the epoch and its place in the epoch's order, whatever rank reads it.
    replay: resume by reading the epoch again, and not by the dataset's own state.
    max_worker_restarts: how many dead workers to replace in an epoch before raising.
    """

    __module__ = "tensorkeep.data"

    _iterator: Any
    replay = False
    _has_checked_dataset = False
    # The sampler's or dataset's epoch when the latest pass began, or the loader was built.
    _epoch_seen: int | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        framework: Literal["numpy", "torch"] | None = None,
        seeding: Literal["worker", "batch", "sample"] = "worker",
        max_worker_restarts: int = 0,
        replay: bool = False,
    ) -> None:
        counts = {
            "num_workers": num_workers,
            "timeout": timeout,
            "prefetch_factor": prefetch_factor,
            "snapshot_every_n_steps": snapshot_every_n_steps,
            "max_worker_restarts": max_worker_restarts,
        }
        for name, count in counts.items():
            _require((count or 0) >= 0, f"{name} option should be non-negative, not {count}")
        _require(num_workers or prefetch_factor is None, "prefetch_factor needs num_workers > 0")
        _require(num_workers or not persistent_workers, "persistent_workers needs num_workers > 0")
        _require(
            seeding in ("worker", "batch", "sample"),
            f"seeding is 'worker', 'batch' or 'sample', not {seeding!r}",
        )
        _require(
            framework in (None, "numpy", "torch"),
            f"framework is 'numpy' or 'torch', not {framework!r}",
        )
        if framework == "torch" and not HAS_TORCH:
            raise ImportError("framework='torch' needs torch, which is not installed")
        check_generator(generator)

        iterable = isinstance(dataset, IterableDataset)
        if iterable:
            given = {
                "shuffle": shuffle and not _datapipes.is_iterable_pipe(dataset),
                "sampler": sampler is not None,
                "batch_sampler": batch_sampler is not None,
            }
            for name, is_given in given.items():
                _require(not is_given, f"an IterableDataset takes no {name} option")
        _require(sampler is None or not shuffle, "sampler is mutually exclusive with shuffle")
        if batch_sampler is not None:
            _require(
                batch_size == 1 and not shuffle and sampler is None and not drop_last,
                "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and "
                "drop_last",
            )
            batch_size = None
        _require(batch_size is not None or not drop_last, "drop_last needs a batch_size")

        self.num_workers = num_workers
        self.multiprocessing_context = multiprocessing_context
        if sampler is None:
            if iterable:
                sampler = Endless()
            elif shuffle:
                sampler = RandomSampler(dataset, generator=generator)
            else:
                sampler = SequentialSampler(dataset)
        if batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)

        self.dataset = _datapipes.adopt(dataset, shuffle)
        self.batch_size = batch_size
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.framework = framework or ("torch" if HAS_TORCH else "numpy")
        if collate_fn is None:
            collate_fn = _collate.choose(self.framework, batch_sampler is not None)
        self.collate_fn = collate_fn
        self.pin_memory = pin_memory
        self.drop_last = drop_last
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.generator = generator
        self.prefetch_factor = 2 if num_workers and prefetch_factor is None else prefetch_factor
        self.persistent_workers = persistent_workers
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self.seeding = seeding
        self.max_worker_restarts = max_worker_restarts
        self.replay = replay

        self.next_iter_state: dict[str, Any] | None = None
        # The next three have the names and meanings that they have in torch.
        self._dataset_kind = int(iterable)
        self._IterableDataset_len_called = None
        self._iterator = None
        self._iterator_is_unused = False
        self._epochs_begun = 0
        self._epoch_seen = _epochs.epoch_of(self._holder_of_epoch())
        self._seed = None
        if seeding == "sample" and isinstance(
            inner := innermost(self._index_sampler), DistributedSampler
        ):
            # The one seed that all ranks are sure to share.
            self._seed = int(getattr(inner, "seed", 0))
        elif seeding != "worker":
            self._seed = draw_seed(generator)
        self._is_built = True
        if HAS_TORCH:
            self.check_worker_number_rationality()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_is_built" in vars(self):
            raise ValueError(f"{name} attribute should not be set after the loader is built")
        super().__setattr__(name, value)

    @property
    def multiprocessing_context(self) -> Any:
        """How workers are started, or `None` for the default of `multiprocessing`."""
        return self._context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        if context is not None:
            _require(self.num_workers, "multiprocessing_context needs num_workers > 0")
            if isinstance(context, str):
                methods = multiprocessing.get_all_start_methods()
                _require(
                    context in methods,
                    f"multiprocessing_context must be one of {methods}, not {context!r}",
                )
                context = multiprocessing.get_context(context)
            if not isinstance(context, multiprocessing.context.BaseContext):
                raise TypeError(
                    f"multiprocessing_context must be a context or its name, not {context!r}"
                )
        self._context = context

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        if not self._dataset_kind:
            return len(self._index_sampler)
        length = len(self.dataset)  # type: ignore[arg-type]
        self._IterableDataset_len_called = length  # type: ignore[assignment]
        batches, rest = divmod(length, self.batch_size or 1)
        return batches + bool(rest and not self.drop_last)

    def __iter__(self) -> Any:
        is_waiting = self._iterator_is_unused and self._iterator is not None
        if is_waiting and self.num_workers and self._epoch_has_changed():
            # `state_dict` made the iterator, and its workers have begun on the epoch of that time.
            self._iterator, self._epochs_begun = None, self._epochs_begun - 1
        if not self._iterator_is_unused or self._iterator is None:
            self._start()
        self._iterator_is_unused = False
        return self._iterator

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator, as an independent copy.

        If there is none yet, this makes the one that the next `iter()` returns.
        """
        if self.next_iter_state is not None:
            return independent_copy(self.next_iter_state)
        if self._iterator is None:
            self._start()
            self._iterator_is_unused = True
        position = self._iterator._full_position()
        if not self._has_checked_dataset:
            self._has_checked_dataset = True
            self._warn_of_flaw(position)
        return _state.write(position)

    def _warn_of_flaw(self, position: _state.Position) -> None:
        if self.replay:
            return
        has_state = not all(fetcher.is_stateless for fetcher in position.fetchers)
        flaw = _wrapped.flaw_of_state(self.dataset, iterable=position.iterable, has_state=has_state)
        if flaw is not None:
            warn(flaw)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next `iter()` resume from `state_dict`, or refuse it if it does not fit."""
        if state_dict != {}:
            self._restore_epoch(state_dict)
            self.next_iter_state = state_dict
            if self._iterator is not None:
                self._iterator._is_superseded = True
        self._iterator = None

    @property
    def position(self) -> Progress:
        """The epoch, and the samples and batches of it that have been delivered.

        After an epoch's loop, it is the start of the next. After `load_state_dict`, it is where
        the loader will resume. With a `StatefulDistributedSampler`, all ranks' samples count.
        """
        holder = self._holder_of_epoch()
        if self.next_iter_state is not None:
            position = self._read(self.next_iter_state)
        elif self._iterator is not None:
            position = self._iterator._full_position()
        else:
            return Progress(_epochs.label_of(holder, self._epochs_begun), 0, 0)
        epochs = position.sampler_moments.get(_epochs.EPOCHS, {})
        label = epochs.get(_epochs.LABEL)
        if label is None:
            label = _saved_epoch(position) or position.epoch.number
        if position.finished:
            return Progress(max(label + 1, epochs.get(_epochs.NEXT, 0)), 0, 0)
        batches = position.step + position.steps_since
        return Progress(label, _fit.samples_of_all_ranks(position), batches)

    def _can_take_over(self, state: Any = None) -> bool:
        """Whether a state from another world size can fit, or whether this one does."""
        plan = self._plan(pin_memory=False)
        if state is None or not _fit.can_deal(plan):
            return _fit.can_deal(plan)
        with suppress(_state.StateMismatchError):
            return not _fit.fitted(self._read(state), plan).from_torchdata
        return False

    def _read(self, state: dict[str, Any]) -> _state.Position:
        return _state.read(state, self._next_epoch(), self.batch_size)

    def _holder_of_epoch(self) -> Any:
        stream = self.dataset if self._dataset_kind else None
        return _epochs.holder_of_epoch(self._index_sampler, stream)

    def _epoch_has_changed(self) -> bool:
        """Whether the caller has set another epoch since the loader last looked."""
        seen = self._epoch_seen
        if self._iterator is not None and self._iterator._finished:
            at_end = self._iterator._indices.epoch_at_end
            seen = seen if at_end is None else at_end
        return _epochs.epoch_of(self._holder_of_epoch()) != seen

    def _restore_epoch(self, state: dict[str, Any]) -> None:
        """Sets the saved epoch now, so that a later `set_epoch` wins. A recent one wins too."""
        holder = self._holder_of_epoch()
        if holder is None or self._epoch_has_changed():
            return
        if _epochs.was_set(holder) and not self._epochs_begun and self.next_iter_state is None:
            return
        # `iter()` reports a state that cannot be read.
        with suppress(_state.StateMismatchError):
            _epochs.set_epoch(holder, _saved_epoch(self._read(state)))
            self._epoch_seen = holder.epoch

    def _start(self) -> None:
        plan = self._plan(self.pin_memory and _can_pin())
        if self.next_iter_state is None or not self._resume(plan, self.next_iter_state):
            self._begin_epoch(plan)
        self._epoch_seen = _epochs.epoch_of(holder_of_epoch(plan))

    def _begin_epoch(self, plan: Plan) -> None:
        epoch = self._next_epoch()
        if plan.persistent and self._iterator is not None and self._iterator.broken is None:
            self._iterator.begin_next_epoch(plan, epoch)
        else:
            self._iterator = None
            self._iterator = _iterator_class(plan)(plan, *begin_epoch(plan, epoch), None)
        self._iterator._mark_replay_start()
        self._epochs_begun += 1

    def _next_epoch(self) -> Epoch:
        return Epoch(self._epochs_begun, self._seed, self._IterableDataset_len_called)

    def _resume(self, plan: Plan, state: dict[str, Any]) -> bool:
        """Goes back to the saved position. False if that is the end of an epoch."""
        saved = _fit.fitted(self._read(state), plan)
        if not self.replay:
            warn_of_replay(saved)
        epoch = saved.epoch
        if epoch.base_seed is None and epoch.seed is not None:
            epoch = epoch._replace(base_seed=with_derived_seeds(plan, epoch).base_seed)
        holder = holder_of_epoch(plan)
        chosen_epoch = _epochs.epoch_of(holder) if saved.finished else None
        if saved.finished and _saved_epoch(saved) is None and is_stateful(holder):
            # Only the holder's own state can tell.
            chosen_epoch = chosen_epoch if self._epoch_has_changed() else None
        if holder is self.dataset and saved.step and not saved.finished:
            _warn_of_other_epoch(holder, saved)
        iterator: LoaderIterator | None = None
        # An unbroken run made these draws before the state was saved.
        with _randomness.keeping_what_stands(), _randomness.globals_put_back():
            saved = with_reads(plan, epoch, saved)
            indices = Indices(plan, epoch, saved)
            if saved.finished and plan.source.num_workers and not plan.persistent:
                # The next epoch has new workers, so only the sampler has anything to carry over.
                while not saved.iterable and indices.next() is not END:
                    pass
            else:
                iterator = _iterator_class(plan)(plan, epoch, indices, saved)
        _randomness.restore(given_generators(plan), saved.generators)
        _epochs.set_epoch(holder, chosen_epoch)
        self._iterator, self.next_iter_state = iterator, None
        self._epochs_begun, self._seed = epoch.number + 1, epoch.seed
        if iterator is not None and not saved.finished:
            iterator._mark_replay_start(saved.start)
            iterator._expect_remainder()
        return not saved.finished

    def _plan(self, pin_memory: bool) -> Plan:
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be at least 1")
        if self.timeout and not self.num_workers:
            raise AssertionError("a timeout needs num_workers > 0")
        world_size, rank = process_group() or (1, 0)
        source = Source(
            self.dataset,
            iterable=bool(self._dataset_kind),
            batched=self.batch_sampler is not None,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            collate_fn=self.collate_fn,
            has_own_collate=self.collate_fn
            is not _collate.choose(self.framework, self.batch_sampler is not None),
            worker_init_fn=self.worker_init_fn,
            num_workers=self.num_workers,
            world_size=world_size,
            rank=rank,
            seeding=self.seeding,
            replay=self.replay,
            pin_memory=pin_memory,
        )
        # Between snapshots, batches are fetched again and dropped. Those that came out of order
        # cannot be, and a replay sends nothing that it skips.
        is_every_step = not self.in_order or self.replay
        return Plan(
            source,
            self._index_sampler,
            self.generator,
            timeout=self.timeout,
            context=self.multiprocessing_context or multiprocessing,
            prefetch_factor=self.prefetch_factor or 2,
            persistent=self.persistent_workers and self.num_workers > 0,
            in_order=self.in_order,
            snapshot_interval=1 if is_every_step else self.snapshot_every_n_steps or 0,
            max_worker_restarts=self.max_worker_restarts,
            fit=_fit.settings(source, self._index_sampler, self.in_order),
        )


def _saved_epoch(saved: _state.Position) -> int | None:
    """The sampler's or dataset's epoch for the first pass after a resume, if it was saved."""
    epochs = saved.sampler_moments.get(_epochs.EPOCHS, {})
    epoch: int | None = epochs.get(_epochs.NEXT if saved.finished else "open")
    return _state.distributed_state(saved.sampler).get("epoch") if epoch is None else epoch


def _warn_of_other_epoch(dataset: Any, saved: _state.Position) -> None:
    epochs = saved.sampler_moments.get(_epochs.EPOCHS)
    if epochs and dataset.epoch not in epochs.values():
        warn(
            f"the state was saved in the dataset's epoch {epochs['open']}, and its epoch is now "
            f"{dataset.epoch}, so this pass is not the rest of the saved one. Go on from "
            "loader.position.epoch"
        )


def _iterator_class(plan: Plan) -> type[LocalIterator | ParallelIterator]:
    return ParallelIterator if plan.source.num_workers else LocalIterator


def _can_pin() -> bool:
    if HAS_TORCH and torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
        if device is not None and device.type != "mps":
            return True
    warnings.warn("pin_memory is set, but there is no accelerator to pin memory for", stacklevel=4)
    return False
