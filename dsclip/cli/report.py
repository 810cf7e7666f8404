"""`dsclip report`: writes one HTML page about one run or several."""

from pathlib import Path
from typing import Any

from dsclip.cli.options import ReportConfig
from dsclip.config.values import as_list
from dsclip.report.page import TITLE, page
from dsclip.utils.console import say
from dsclip.utils.files import atomic_write, require_replaceable


def run(config: ReportConfig) -> dict[str, Any]:
    """Writes the page, and returns its path."""
    folders = [Path(folder).expanduser() for folder in as_list(config.runs)]
    content = page(folders)
    out = Path(config.out).expanduser() if config.out else folders[0] / "report.html"
    out = out / "report.html" if out.is_dir() else out
    require_replaceable(out, TITLE, "a report")
    with atomic_write(out) as temporary_path:
        temporary_path.write_text(content, encoding="utf-8", errors="replace")
    say(f"Wrote {out}")
    return {"out": out}
