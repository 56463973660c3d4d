"""Exporting and importing runs."""
