"""Simulated machines. Only the entry points see them; a learner never does."""

from lgoc.plants.base import Noise, Plant

__all__ = ["Noise", "Plant"]
