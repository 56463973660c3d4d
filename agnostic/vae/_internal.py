"""What the project's other packages may use of this one. None of it is public."""

from agnostic.vae._decoders import DECODERS
from agnostic.vae._diagnostics import diagnose
from agnostic.vae._held_out import hidden_score, split
from agnostic.vae._report._figures import MOST_GROUPS, Features
from agnostic.vae._report._page import Report, render
