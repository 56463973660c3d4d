"""What the project's other packages may use of this one. None of it is public."""

from agnostic.tree._path import Key, describe, describe_all, describe_mismatch, extend
from agnostic.tree._static import (
    Children,
    Splitter,
    StaticKeys,
    fields_of,
    from_fields,
    split_fields,
)
from agnostic.tree._structure import (
    MAX_DEPTH,
    SPLITTER_SOURCES,
    Tree,
    align,
    children_of,
    filtered,
    is_box,
    is_filtered,
    nest,
    static_paths,
)
from agnostic.tree._unrolled import filler, flattener
