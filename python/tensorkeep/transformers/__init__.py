"""The Hugging Face `Trainer`, with checkpoints saved in the background and exact resumes.

from tensorkeep.transformers import Trainer, TrainerMixin

class MyTrainer(TrainerMixin, Seq2SeqTrainer): ...
"""

import importlib.util

if not all(map(importlib.util.find_spec, ("torch", "transformers", "accelerate"))):
    raise ImportError("tensorkeep.transformers needs: pip install 'tensorkeep[transformers]'")

from tensorkeep.transformers._trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
