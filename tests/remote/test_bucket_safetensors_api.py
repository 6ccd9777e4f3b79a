"""`tensorkeep.safetensors` in a bucket."""

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep.safetensors as ours
import tensorkeep.safetensors.numpy
import tensorkeep.safetensors.torch

assert tensorkeep.safetensors is ours
pytestmark = pytest.mark.server("any")


def test_the_bytes_tensors_and_slices_of_the_safetensors_package(bucket):
    tensors = {"weight": torch.arange(12.0).view(3, 4), "count": torch.tensor(7)}
    url, options = bucket.url("model.bin"), {"storage_options": bucket.options}
    ours.torch.save_file(tensors, url, {"format": "pt"}, **options)
    assert bucket.keys() == ["model.bin"]
    assert bucket.get("model.bin") == safetensors.torch.save(tensors, {"format": "pt"})
    torch.testing.assert_close(ours.torch.load_file(url, **options), tensors)
    assert ours.numpy.load_file(url, **options)["count"] == 7
    with ours.safe_open(url, "pt", **options) as file:
        assert (file.keys(), file.metadata()) == (["count", "weight"], {"format": "pt"})
        part = file.get_slice("weight")
    assert torch.equal(part[1:, ::2], tensors["weight"][1:, ::2])
    with pytest.raises(FileNotFoundError, match="absent"):
        ours.safe_open(bucket.url("absent"), "pt", **options)


def test_a_tied_model_with_settings_from_the_environment(bucket, use):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    use(bucket)
    model, loaded, url = tied(), tied(), bucket.url("model.safetensors")
    ours.torch.save_model(model, url)
    assert ours.torch.load_model(loaded, url) == (set(), [])
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_many_small_tensors_take_few_requests(bucket, relay):
    tensors = {f"{index:03}": torch.full([1024], index) for index in range(300)}
    bucket.put("many", safetensors.torch.save(tensors))
    with ours.safe_open(bucket.url("many"), "pt", storage_options=relay.options) as file:
        assert all(torch.equal(file.get_tensor(name), it) for name, it in tensors.items())
    assert len(relay.take_log()) < 30
