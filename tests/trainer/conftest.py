import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def quick_trainers():
    """Tiny models are quickest on one thread, and each Trainer begins with a garbage collection."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
