"""Pieces for the learner's side: a loss for replayed windows, and a fit for TorchRL's trainers."""

from torchrl_ext.training.r2d2 import R2D2Loss
from torchrl_ext.training.trainer import prepare_trainer

__all__ = ["R2D2Loss", "prepare_trainer"]
