"""What the project's other packages may use of this one. None of it is public."""

from agnostic.snapshot._atomic import (
    FolderLock,
    FolderWatch,
    atomic_write,
    make_folder,
    sync,
    sync_folder,
)
from agnostic.snapshot._compare import (
    Container,
    Inspected,
    describe_node,
    differences,
)
from agnostic.snapshot._dtypes import CODES
from agnostic.snapshot._faults import DamagedError, reporting
from agnostic.snapshot._header import parse_json, read_header
from agnostic.snapshot._index import NOTE_KEY
from agnostic.snapshot._io import dumps, loads, resolve
from agnostic.snapshot._outline import Stored
from agnostic.snapshot._read import open_file
from agnostic.snapshot._restore import Restorer
from agnostic.snapshot._retention import NonFinite, Note, diverged, merged, non_finite_leaves
from agnostic.snapshot._tensors import Tensor
from agnostic.snapshot._write import FilePlan
