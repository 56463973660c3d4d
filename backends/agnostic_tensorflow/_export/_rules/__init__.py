"""The rules for TensorFlow's operations. Importing this fills the table."""

from agnostic_tensorflow._export._rules import (  # noqa: F401
    _control,
    _elementwise,
    _fourier,
    _images,
    _indexing,
    _reductions,
    _shapes,
    _state,
    _windows,
)
