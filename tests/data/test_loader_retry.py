"""A state that is saved after a failed or interrupted fetch."""

import pytest
from loading import (
    ORDERS,
    Indexed,
    Recipe,
    Remembering,
    Stream,
    get_globals,
    set_globals,
    take,
)
from torch.utils.data import default_collate

from tensorkeep.data import StatefulDataLoader


class FailingCollate:
    def __init__(self, at, error):
        self.left, self.error = at, error

    def __call__(self, samples):
        self.left -= 1
        if self.left == -1:
            raise self.error
        return default_collate(samples)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("kind", "order"),
    [(Indexed, order) for order in [*ORDERS, "torch-generator"]] + [(Stream, "sequential")],
)
def test_without_workers_a_resume_tries_the_failed_batch_again(kind, order, error, caplog):
    recipe = Recipe(kind, 11, True, order, {"batch_size": 3, "seeding": "batch"})
    loader = recipe.build()
    first, second = take(loader), take(loader)
    for at in range(len(first)):
        loader = recipe.build(collate_fn=FailingCollate(at, error))
        iterator = iter(loader)
        assert take(iterator, at) == first[:at]
        with pytest.raises(error):
            next(iterator)
        resumed = recipe.build(seed=1)
        resumed.load_state_dict(loader.state_dict())
        assert (take(resumed), take(resumed)) == (first[at:], second)
    assert "can skip" not in caplog.text


@pytest.mark.parametrize("at", [0, 2])
def test_a_sampler_that_shuffles_with_the_global_generator_loses_nothing(at):
    recipe = Recipe(Indexed, 8, False, "torch", {"batch_size": 2})
    loader = recipe.build(collate_fn=FailingCollate(at, OSError))
    iterator = iter(loader)
    batches = take(iterator, at)
    with pytest.raises(OSError):
        next(iterator)
    state, states = loader.state_dict(), get_globals()
    resumed = recipe.build(seed=1)
    resumed.load_state_dict(state)
    set_globals(states)
    assert sorted(i for batch in batches + take(resumed) for i in batch) == list(range(8))


def test_a_batch_that_the_caller_went_past_is_not_tried_again():
    loader = StatefulDataLoader(range(5), collate_fn=FailingCollate(1, OSError))
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(OSError):
        next(iterator)
    assert take(iterator, 1) == [[2]]
    loader.load_state_dict(loader.state_dict())
    assert take(loader) == [[3], [4]]


@pytest.mark.parametrize(("kind", "order"), [(Remembering, "sequential"), (Indexed, "counting")])
def test_a_state_that_cannot_be_taken_back_warns(kind, order, caplog):
    loader = Recipe(kind, 5, False, order, {}).build(collate_fn=FailingCollate(1, OSError))
    with pytest.raises(OSError):
        take(loader)
    loader.state_dict()
    assert "can skip samples of that batch" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_an_interrupt_just_before_the_delivery_loses_nothing(workers, monkeypatch):
    recipe = Recipe(Indexed, 9, True, "shuffle", {"num_workers": workers})
    unbroken, loader = take(recipe.build()), recipe.build()
    iterator = iter(loader)
    take(iterator, 3)
    states = get_globals()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tensorkeep.data._iterator.report_since", lambda *_: throw(KeyboardInterrupt))
        next(iterator)
    loader.load_state_dict(loader.state_dict())
    set_globals(states)
    assert take(loader) == unbroken[3:]


def throw(error):
    raise error


class Unloadable:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        return throw, (self.error,)


@pytest.mark.parametrize(("error", "raised"), [(OSError, OSError), (StopIteration, RuntimeError)])
@pytest.mark.usefixtures("forking")
def test_a_batch_that_cannot_be_unpickled_is_not_delivered(error, raised):
    loader = StatefulDataLoader([0, Unloadable(error), 2], None, num_workers=1)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(raised):
        next(iterator)
    resumed = StatefulDataLoader(range(3), None, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == [1, 2]
    assert take(iterator) == [2]
