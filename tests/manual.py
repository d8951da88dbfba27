"""Follow a page of the manual: write the files that it shows, and give its commands."""

import re
import shlex

from tests.running import ROOT


def commands(page, folder):
    """Each line of its `sh` blocks, as words. A block that starts with `# path` is that file."""
    lines = []
    for kind, body in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text()):
        if kind == "sh":
            lines += body.splitlines()
        elif name := re.match(r"# (\S+\.\w+)\n", body):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / name[1]).write_text(body)
    assert lines or any(folder.glob("*.py"))
    return [shlex.split(line, comments=True) for line in lines]
