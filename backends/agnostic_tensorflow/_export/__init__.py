"""Keras models as ported models, and ported models as Keras models."""
