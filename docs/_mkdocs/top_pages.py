"""MkDocs hooks that make pages of the README and CONTRIBUTING.md, and mend links that leave docs/.

Links are written to work in the repository. Here they are pointed at the same pages in the site.
"""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
SOURCES = {page: source for source, page in PAGES.items()}
LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?!\w+:)(?P<path>[^)#\s]+)(?P<anchor>#[^)\s]*)?\)")
CODE_BLOCK = re.compile(r"(^```.*?^```)", re.MULTILINE | re.DOTALL)

log = logging.getLogger("mkdocs.hooks.top_pages")


def on_files(files, config):
    for source, page in PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown, page, **_):
    name = page.file.src_uri
    source = SOURCES.get(name, f"docs/{name}")

    def mended(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link["path"]))
        if target in PAGES or target.startswith("docs/"):
            target = PAGES.get(target, target.removeprefix("docs/"))
            path = posixpath.relpath(target, posixpath.dirname(name) or ".")
            return f"[{link['text']}]({path}{link['anchor'] or ''})"
        if not (ROOT / target).exists():
            log.warning("%s links to %s, which does not exist.", source, target)
        return link["text"]  # the site has no copy of the source

    parts = CODE_BLOCK.split(markdown)
    parts[::2] = [LINK.sub(mended, prose) for prose in parts[::2]]
    return "".join(parts)
