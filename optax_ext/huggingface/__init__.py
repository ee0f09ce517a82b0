"""Twins of the Hugging Face Trainer's optimization, with no need for PyTorch or transformers."""

from optax_ext.huggingface._schedules import get_scheduler

__all__ = ["get_scheduler"]
