"""Forms of the primitives of `ag.nn` that suit XLA, for the adapters of JAX and TensorFlow."""

from agnostic_trace.xla._images import as_one_channel, batch_norm_channels_last, has_colours
from agnostic_trace.xla._lstm import lstm_backward, lstm_forward
from agnostic_trace.xla._pooling import MAX_TAPS, Padding, PoolWindows, Shape
