"""Successive checkpoints of a real fine-tuning run, made once and kept."""

import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

MODELS = {"gpt": "distilbert/distilgpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
STEPS = (20, 21, 30)
LEARNING_RATE = 3e-6
SEQUENCES, SEQUENCE_LENGTH = 2, 48


def training_steps(model: str) -> Path:
    """The folder of `weights-N.safetensors` in bfloat16, and for "gpt" `state-N.pt` in float32.

    It is `model` under `BENCH_STEPS`, or else under `build/steps`. If it is missing, a model is
    trained to fill it, which takes minutes.
    """
    parent = Path(os.environ.get("BENCH_STEPS") or Path(__file__).parents[2] / "build" / "steps")
    if not (parent / model).is_dir():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            (unfinished := Path(scratch) / model).mkdir()
            _train(MODELS[model], unfinished, with_state=model == "gpt")
            unfinished.rename(parent / model)
    return parent / model


def _train(repository: str, folder: Path, with_state: bool) -> None:
    """AdamW on float32 master weights, and on the English of Python's own help."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).train()
    masters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for master in masters.values():
        # Weights that were published in bfloat16 get low bits, as those in training have.
        if torch.equal(master, master.bfloat16().float()):
            low_bits = torch.randint_like(master, -32767, 32768).int()
            master.view(torch.int32).add_(low_bits * (master != 0))
    text = "\n".join(topic for _, topic in sorted(topics.items()))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(repository)(text, verbose=False).input_ids)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0, fused=True
    )
    for step in range(1, STEPS[-1] + 1):
        starts = torch.randint(len(tokens) - SEQUENCE_LENGTH, (SEQUENCES, 1))
        batch = tokens[starts + torch.arange(SEQUENCE_LENGTH)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        if step in STEPS:
            published = {name: master.bfloat16() for name, master in masters.items()}
            save_file(published, folder / f"weights-{step}.safetensors")
        if step in STEPS and with_state:
            state = {"model": masters, "optimizer": optimizer.state_dict()}
            torch.save(state, folder / f"state-{step}.pt")
