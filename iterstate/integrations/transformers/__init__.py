"""transformers: trainers whose `resume_from_checkpoint` goes on exactly, with no replay."""

from .trainer import Trainer, resumable

__all__ = ["Trainer", "resumable"]
