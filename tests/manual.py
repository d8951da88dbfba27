"""Follow a page of the manual: write the files that it shows, and give its commands."""

import re
import shlex
import shutil

from tests.running import ROOT

DOCS = ROOT / "docs"


def commands(page, folder, section=None):
    """Each line of its `sh` blocks, as words. With `section`, only those under that `##` heading.

    A block that starts with `# path` is that file. The examples that it links to are copied too.
    """
    text = (DOCS / page).read_text()
    if section:
        [text] = (part for part in text.split("\n## ") if part.startswith(f"{section}\n"))
    for example in re.findall(r"\]\((examples/\w+\.py)\)", text):
        shutil.copy(DOCS / example, folder)
    lines = []
    for kind, body in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if kind == "sh":
            lines += body.splitlines()
        elif name := re.match(r"# (\S+\.\w+)\n", body):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / name[1]).write_text(body)
    assert lines or any(folder.glob("*.py"))
    return [shlex.split(line, comments=True) for line in lines]
