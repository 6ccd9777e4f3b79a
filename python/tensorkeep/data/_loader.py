"""`StatefulDataLoader`: its arguments, and the life cycle of its iterators."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal, TypeVar

from tensorkeep.data import _collate, _datapipes, _randomness, _state
from tensorkeep.data._generator import check_generator, draw_seed
from tensorkeep.data._indices import (
    END,
    EPOCHS,
    Indices,
    given_generators,
    has_unsaved_epoch,
    innermost,
)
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
from tensorkeep.data._sampling import Endless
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
from tensorkeep.data.sampler import BatchSampler, RandomSampler, StatefulDistributedSampler

T_co = TypeVar("T_co", covariant=True)

_FIXED = {"dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"}


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


class StatefulDataLoader(DataLoader[T_co]):
    """torchdata's `StatefulDataLoader`, with its arguments and three more.

    framework: whether default collation gives tensors or arrays. The default is "torch" if that
        is installed.
    seeding: "worker" seeds each worker once, as torch does. "batch" derives each batch's
        randomness from a seed, the epoch and the batch's number.
    max_worker_restarts: how many dead workers to replace in an epoch before raising.
    """

    __module__ = "tensorkeep.data"

    _iterator: Any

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
        seeding: Literal["worker", "batch"] = "worker",
        max_worker_restarts: int = 0,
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
        _require(seeding in ("worker", "batch"), f"seeding is 'worker' or 'batch', not {seeding!r}")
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

        self.next_iter_state: dict[str, Any] | None = None
        # The next three have the names and meanings that they have in torch.
        self._dataset_kind = int(iterable)
        self._IterableDataset_len_called = None
        self._iterator = None
        self._iterator_is_unused = False
        self._epochs_begun = 0
        self._seed = draw_seed(generator) if seeding == "batch" else None
        self._is_built = True
        if HAS_TORCH:
            self.check_worker_number_rationality()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_is_built" in vars(self):
            raise ValueError(f"{name} attribute should not be set after the loader is built")
        super().__setattr__(name, value)

    @property
    def multiprocessing_context(self) -> Any:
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
        state: dict[str, Any] = self._iterator.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next `iter()` resume from `state_dict`, or refuse it if it does not fit."""
        self._iterator = None
        if state_dict != {}:
            self.next_iter_state = state_dict

    def _start(self) -> None:
        plan = self._plan()
        if self.next_iter_state is not None and self._resume(plan, self.next_iter_state):
            return
        epoch = self._next_epoch()
        if plan.persistent and self._iterator is not None and self._iterator.broken is None:
            self._iterator.begin_next_epoch(plan, epoch)
        else:
            self._iterator = None
            self._iterator = _iterator_class(plan)(plan, *begin_epoch(plan, epoch), None)
        self._epochs_begun += 1

    def _next_epoch(self) -> Epoch:
        return Epoch(self._epochs_begun, self._seed, self._IterableDataset_len_called)

    def _resume(self, plan: Plan, state: dict[str, Any]) -> bool:
        """Goes back to the saved position. False if that is the end of an epoch."""
        saved = _state.read(state, plan, self._next_epoch())
        warn_of_replay(saved)
        epoch = saved.epoch
        if epoch.base_seed is None and epoch.seed is not None:
            epoch = epoch._replace(base_seed=with_derived_seeds(plan, epoch).base_seed)
        sampler = innermost(plan.index_sampler)
        chosen_epoch = _epoch_after(sampler, saved) if saved.finished else None
        iterator: LoaderIterator | None = None
        # An unbroken run made these draws before the state was saved.
        with _randomness.globals_put_back():
            indices = Indices(plan, epoch, saved)
            if saved.finished and plan.source.num_workers and not plan.persistent:
                # The next epoch has new workers, so only the sampler has anything to carry over.
                while not saved.iterable and indices.next() is not END:
                    pass
            else:
                iterator = _iterator_class(plan)(plan, epoch, indices, saved)
        _randomness.restore(given_generators(plan), saved.generators)
        if chosen_epoch is not None:
            sampler.set_epoch(chosen_epoch)
        self._iterator, self.next_iter_state = iterator, None
        self._epochs_begun, self._seed = epoch.number + 1, epoch.seed
        if iterator is not None and not saved.finished:
            iterator._expect_remainder()
        return not saved.finished

    def _plan(self) -> Plan:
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
            worker_init_fn=self.worker_init_fn,
            num_workers=self.num_workers,
            world_size=world_size,
            rank=rank,
        )
        return Plan(
            source,
            self._index_sampler,
            self.generator,
            pin_memory=self.pin_memory and _can_pin(),
            timeout=self.timeout,
            context=self.multiprocessing_context or multiprocessing,
            prefetch_factor=self.prefetch_factor or 2,
            persistent=self.persistent_workers and self.num_workers > 0,
            in_order=self.in_order,
            # Batches that came out of order could not be fetched again and dropped.
            snapshot_interval=(self.snapshot_every_n_steps or 0) if self.in_order else 1,
            max_worker_restarts=self.max_worker_restarts,
            fit=self._fit(world_size),
        )

    def _fit(self, world_size: int) -> dict[str, Any]:
        index_sampler = self._index_sampler
        fit = {
            "kind of dataset": "iterable" if self._dataset_kind else "map-style",
            "batch size": _plain_int(getattr(index_sampler, "batch_size", None)),
            "world size": _plain_int(getattr(innermost(index_sampler), "num_replicas", world_size)),
            "seeding": self.seeding,
        }
        sampler = innermost(index_sampler)
        if isinstance(sampler, DistributedSampler):
            fit["sampler's seed"] = (
                _plain_int(getattr(sampler, "seed", None))
                if getattr(sampler, "shuffle", False)
                else None
            )
        # The length of a stream with a state may be what is left of it.
        if not (self._dataset_kind and is_stateful(self.dataset)):
            # torchdata does not ask, so a dataset may refuse in any way.
            with suppress(Exception):
                fit["dataset length"] = len(self.dataset)  # type: ignore[arg-type]
        return fit


def _epoch_after(sampler: Any, saved: _state.Position) -> Any:
    """The sampler's epoch for the pass after a finished one. None leaves it as it was saved."""
    if has_unsaved_epoch(sampler):
        return saved.sampler_moments.get(EPOCHS, {}).get("next", sampler.epoch)
    is_set = isinstance(sampler, StatefulDistributedSampler) and sampler._epoch_was_set
    return sampler.epoch if is_set else None


def _plain_int(value: Any) -> int | None:
    return value.__index__() if hasattr(value, "__index__") else None


def _iterator_class(plan: Plan) -> type[LocalIterator | ParallelIterator]:
    return ParallelIterator if plan.source.num_workers else LocalIterator


def _can_pin() -> bool:
    if HAS_TORCH and torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
        if device is not None and device.type != "mps":
            return True
    warnings.warn("pin_memory is set, but there is no accelerator to pin memory for", stacklevel=5)
    return False
