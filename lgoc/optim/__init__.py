"""Improving the input on the learned model."""
