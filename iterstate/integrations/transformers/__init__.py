"""transformers: trainers whose `resume_from_checkpoint` goes on exactly, with no replay."""

from .packing import causal_lm_inputs
from .trainer import Trainer, resumable

__all__ = ["Trainer", "causal_lm_inputs", "resumable"]
