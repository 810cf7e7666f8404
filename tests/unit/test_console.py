"""What reaches the screen, and what happens when the screen is gone."""

import subprocess
import sys

import pytest

from dsclip.errors import UserError, as_user_error, first_line
from dsclip.utils.units import format_epochs, format_speed


def test_a_librarys_error_is_one_line_with_its_cause():
    assert first_line(RuntimeError("Errors in loading:\n\tMissing key a\n\tMissing key b")).endswith(": Missing key a")
    with pytest.raises(UserError, match=r"^It failed: the key 'width' is unknown"), as_user_error("It failed"):
        {}["width"]


def test_epochs_read_as_a_person_would_write_them():
    shown = [format_epochs(epochs) for epochs in (0.25, 1.0004, 2.4, 1200.3)]
    assert shown == ["0.25 epochs", "1 epoch", "2.4 epochs", "1,200 epochs"]


def test_only_a_command_touches_logging(tmp_path):
    program = """
import logging, warnings
def state():
    root = logging.getLogger()
    return list(root.handlers), root.level, root.manager.disable, dict(vars(logging.Logger)), warnings.showwarning
before = state()
import dsclip, dsclip.cli.main
dsclip.fit, dsclip.load
assert state() == before
dsclip.cli.main.quieten_libraries()
assert state()[0] and state()[3] == before[3]
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


def test_a_slow_speed_keeps_two_significant_figures():
    shown = [format_speed(speed).removesuffix(" pairs/s") for speed in (0.0314, 0.47, 3.14, 31.4, 3141.5)]
    assert shown == ["0.031", "0.47", "3.1", "31", "3,142"]
