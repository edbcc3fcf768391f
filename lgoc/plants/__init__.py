"""Simulated machines. Only the entry points see them; a learner never does."""
