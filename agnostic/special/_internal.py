"""What the project's other packages may use of this one. None of it is public."""

from agnostic.special._elementwise import cast, on_reals, portable_lgamma
from agnostic.special._twins import TWINS, in_range, or_nan
