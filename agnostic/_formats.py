"""What every reader of files checks first: the kind of file, and the version of its format."""

import re

# Each kind of file: a pattern for its first bytes, and what to tell a user who gives one in error.
_SIGNATURES = {
    "gzip": (rb"\x1f\x8b", "compressed with gzip. Unpack it first"),
    "bzip2": (rb"BZh\d1AY", "compressed with bzip2. Unpack it first"),
    "xz": (rb"\xfd7zXZ", "compressed with xz. Unpack it first"),
    "zstd": (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard. Unpack it first"),
    "tar": (rb"(?s).{257}ustar[\x00 ]", "a tar archive. Unpack it first"),
    "zip": (
        rb"PK\x03\x04|PK\x05\x06",
        "a zip archive, as torch.save, numpy.savez and Keras write. Load it with its own library",
    ),
    "hdf5": (rb"\x89HDF", "an HDF5 file. Read it with h5py"),
    "npy": (rb"\x93NUMPY", "a NumPy .npy file. Load it with numpy.load"),
    "pickle": (
        rb"\x80[\x02-\x05]",
        "a pickle, which can run code when it is read. If you trust it, load it yourself",
    ),
    "gguf": (rb"GGUF[\x00-\x08]", "a GGUF file"),
    "r": (rb"(RD[ABX]\d\n)?X\n\x00\x00\x00", "an R object. Export a matrix with Matrix::writeMM"),
    "xls": (rb"\xd0\xcf\x11\xe0", "an Excel workbook. Save the sheet as CSV"),
    "parquet": (rb"PAR1\x15", "a Parquet file. Load it with pandas"),
    "lfs": (rb"version https://git-lfs", "a Git LFS pointer. Fetch the file with git lfs pull"),
    "json": (rb'\s*(\{\s*"|\[\s*[\[{])', "JSON. Load it with json.load"),
    "html": (rb"(?i)\s*<(!doctype|html|\?xml)", "a web page or XML, as a failed download often is"),
}


def file_kind(start: bytes) -> str | None:
    """The kind of file that begins with `start`, such as "gzip" or "hdf5", if it is a known one."""
    return next((kind for kind, (mark, _) in _SIGNATURES.items() if re.match(mark, start)), None)


def describe_kind(kind: str) -> str:
    """The end of a sentence that begins "It is", and what to do with such a file."""
    return _SIGNATURES[kind][1]


def check_version(what: str, found: object, newest: int, error: type[Exception]) -> None:
    """Raise `error` unless `found` is a version from 1 to `newest`. `what` starts the message."""
    if type(found) is int and 1 <= found <= newest:
        return
    newer = type(found) is int and found > newest
    raise error(
        f"{what} has format version {found!r}, and this release reads up to version {newest}. "
        + ("Upgrade agnostic-train." if newer else "It is damaged, or another program wrote it.")
    )
