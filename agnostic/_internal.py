"""The helpers beside this file, for all of the project's packages. None of it is public."""

from agnostic._fingerprint import digest, digest_values, summaries_match, summary
from agnostic._formats import check_version, describe_kind, file_kind
from agnostic._html import Markup, document, preformatted, tag
from agnostic._text import aligned, match_stars, printable
