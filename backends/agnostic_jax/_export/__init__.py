"""Exporting a JAX model as a graph, and running any ported model as an NNX module."""
