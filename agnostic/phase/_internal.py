"""What the project's other packages may use of this one. None of it is public."""

from agnostic.phase._shapes import fields
