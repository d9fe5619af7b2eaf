"""Parse the README, the contributing guide and the manual into code blocks, links and anchors."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


class Block(NamedTuple):
    language: str
    #: The name that follows the language, if the block is a file's content.
    file: str
    text: str
    #: Whether it is under a heading of measurements, whose commands take too long to run.
    measured: bool

    def lines(self):
        """Return each shell command of the block, split into words."""
        lines = (shlex.split(line, comments=True) for line in self.text.replace("\\\n", " ").splitlines())
        return [words for words in lines if words]


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix()
        self.blocks, self.anchors, self.links, self.spans = [], set(), [], []
        tokens, headings = MarkdownIt().enable("table").parse(path.read_text("utf-8")), []
        for at, token in enumerate(tokens):
            if token.type == "heading_open":
                title = tokens[at + 1].content
                headings[int(token.tag[1]) - 1 :] = [title]
                self.anchors.add(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
            elif token.type == "fence":
                language, _, file = token.info.partition(" ")
                measured = any(title.startswith(("Measured", "Speed")) for title in headings)
                self.blocks.append(Block(language, file, token.content, measured))
            for child in token.children or ():
                self.links += filter(None, [child.attrGet("href"), child.attrGet("src")])
                self.spans += [child.content] if child.type == "code_inline" else []


def gluetune_arguments(words):
    """Return the arguments that a shell command passes to gluetune, or None for another program."""
    match words:
        case ["python", "try.py", "test", *_]:
            return None
        case ["gluetune", *arguments] | ["python", "try.py", *arguments]:
            return arguments
        case ["torchrun", *rest]:
            return rest[rest.index("gluetune") + 1 :]
    return None


PAGES = [Page(path) for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]]
