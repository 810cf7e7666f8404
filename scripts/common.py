"""What the measuring scripts share."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that a script measures its own checkout


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def flags(values: dict[str, Any]) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def run(command: Sequence[object], **environment: object) -> str:
    """A command's standard output. If it fails, show all that it said and stop."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), variables.get("PYTHONPATH")]))
    words = list(map(str, command))
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def dsclip(*words: object, **environment: object) -> dict[str, Any]:
    return json.loads(run([sys.executable, "-m", "dsclip", *words, "--json"], **environment))


def write_json(path: Path, content: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1))
    return path


def metrics(out: Path, steps: bool = True) -> list[dict[str, Any]]:
    """A run's step rows, or else its evaluation rows."""
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if ("loss" in row) == steps]
