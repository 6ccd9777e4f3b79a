"""Under many faults and under kills, no load is torn or mixed, and no returned save is lost."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from remote_states import KIB, MIB, MULTIPART, blank, is_same, python, wait_until, weights

import tensorkeep as tk

pytestmark = pytest.mark.server("any")

CHANCES = {
    "503": 0.11,
    "reset": 0.11,
    "drop": 0.11,
    "cut": 0.11,
    "stall": 0.004,
    "stall-body": 0.004,
}
# name: the state's size, and the options of `save`
TARGETS = {
    "a.safetensors": (MIB, {}),
    "a.pt": (MIB, {}),
    "a.tk": (MIB, {}),
    "large.safetensors": (MULTIPART, {}),
    "set": (512 * KIB, {"max_shard_size": "200KB"}),
    "dcp": (512 * KIB, {"format": "dcp"}),
}


class Versions:
    """One target, which a writer saves again and again while a reader loads it."""

    def __init__(self, url, size, options):
        self.url, self.size, self.options = url, size, options
        self.begun = self.returned = 0

    def save(self, storage):
        self.begun += 1
        tk.save(weights(self.size, self.begun), self.url, storage_options=storage, **self.options)
        self.returned = self.begun

    def check(self, storage):
        oldest = self.returned
        found = tk.load(self.url, storage_options=storage)
        allowed = range(oldest, self.begun + 1)
        assert any(is_same(found, weights(self.size, seed)) for seed in allowed), self.url


def test_a_thousand_faults(bucket, relay):
    storage = relay.options | {"timeout": "2s", "retry_timeout": "60s"}
    targets = [Versions(bucket.url(name), *how) for name, how in TARGETS.items()]
    for target in targets:
        target.save(bucket.options)
    relay.inject_at_random(CHANCES)
    has_failed = threading.Event()

    def goes_on():
        return not has_failed.is_set() and sum(bool(r.fault) for r in relay.log) < 1000

    def write(target):
        while target.returned < 2 or goes_on():
            target.save(storage)
            target.check(storage)

    def read(target):
        while goes_on():
            version = target.returned
            try:
                target.check(storage)
            except (OSError, tk.CheckpointError) as error:
                # Only a save that replaced the target meanwhile is an excuse.
                assert target.begun > version, error

    def train(name):
        for step in itertools.takewhile(lambda _: goes_on(), itertools.count()):
            with tk.Checkpointer(bucket.url(name), keep=2, storage_options=storage) as checkpoints:
                state = blank(weights(512 * KIB))
                assert checkpoints.restore(state, generators=False) == (step - 1 if step else None)
                assert not step or is_same(state, weights(512 * KIB, step - 1))
                checkpoints.save(step, weights(512 * KIB, step))

    def guarded(work, argument):
        try:
            work(argument)
        except BaseException:
            has_failed.set()
            raise

    jobs = [*itertools.product((write, read), targets), (train, "run-a"), (train, "run-b")]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(guarded, *zip(*jobs, strict=True)))
    for target in targets:
        target.check(bucket.options)


SAVING = """
url, size, options, first = sys.argv[1], int(sys.argv[2]), eval(sys.argv[3]), int(sys.argv[4])
checkpoints = tk.Checkpointer(url, keep=1) if url.endswith("run") else None
for step in range(first, first + 1000):
    if checkpoints:
        checkpoints.save(step, weights(size, step)).result()
    else:
        tk.save(weights(size, step), url, **options)
    print(step, flush=True)
"""


@pytest.mark.parametrize("name", ["large.safetensors", "set", "dcp", "run"])
def test_kills_during_saves(bucket, relay, use, name):
    """The writer dies as its request number `n` arrives, which the server then acts on."""
    use(relay)
    url, (size, options) = bucket.url(name), TARGETS.get(name, (MIB, {}))
    generator = random.Random(name)
    for round, passed in enumerate(generator.sample(range(12), 4)):
        relay.heal()
        with python(SAVING, url, size, options, round * 1000) as process:
            first = process.stdout.readline()
            assert first, process.stderr.read()
            relay.inject(lambda _, process=process: process.kill(), skip=passed, times=1)
            returned = int((first + process.stdout.read()).split()[-1])
        wait_until(relay.is_idle)
        if name == "run":
            reader = tk.Checkpointer(url, read_only=True, storage_options=bucket.options)
            assert reader.restore(found := blank(weights(size)), generators=False) >= returned
        else:
            found = tk.load(url, storage_options=bucket.options)
        assert any(is_same(found, weights(size, step)) for step in (returned, returned + 1))
