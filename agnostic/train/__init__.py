"""A learner that resumes exactly, on the backend that it stopped on or on another."""

from agnostic.train._batches import Batches
from agnostic.train._callbacks import Callback, EarlyStopping, Run
from agnostic.train._learner import Learner, LearningResult
from agnostic.train._live import LiveRenderer
from agnostic.train._metrics import accuracy
from agnostic.train._renderers import JsonRenderer, PlainRenderer, Progress, Renderer
from agnostic.train._steps import Aux, Context, InferenceStep, StepOptimizer, TrainOutput, TrainStep
from agnostic.train._tensorboard import TensorBoardRenderer
from agnostic.train._trainable import Trainable

__all__ = [
    "Aux",
    "Batches",
    "Callback",
    "Context",
    "EarlyStopping",
    "InferenceStep",
    "JsonRenderer",
    "Learner",
    "LearningResult",
    "LiveRenderer",
    "PlainRenderer",
    "Progress",
    "Renderer",
    "Run",
    "StepOptimizer",
    "TensorBoardRenderer",
    "TrainOutput",
    "TrainStep",
    "Trainable",
    "accuracy",
]
