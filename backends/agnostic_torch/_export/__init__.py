"""A PyTorch module as a ported model."""
