"""What reaches the screen, and what happens when the screen is gone."""

import os
import subprocess
import sys

import pytest
from support.harness import start
from support.samples import ds_config

PRELUDE = """
from dsclip.utils.console import *
from dsclip.utils.logs import quieten_libraries
fill_closed_streams()
quieten_libraries()
"""
WORK = """
with open(sys.argv[1], "w") as result, progress_bar(2, "work") as bar:
    for _ in range(2):
        say("a line"), notice("a note"), bar.update()
        with stdout_silenced():
            print("chatter")
    os.write(1, b"from a C library")
    result.write("done")
"""


def test_warnings_show_once_and_only_named_noise_is_hidden():
    program = """
import logging, warnings
speaks_on_stdout = logging.getLogger("DeepSpeed")
speaks_on_stdout.propagate = False
speaks_on_stdout.addHandler(logging.StreamHandler(sys.stdout))
speaks_on_stdout.setLevel(logging.INFO)
with stdout_silenced():
    for _ in range(2):
        warnings.warn("The NVIDIA driver on your system is too old")
        speaks_on_stdout.warning("a %s bucket", "small")
        speaks_on_stdout.info("progress")
logging.getLogger("open_clip.factory").warning("No pretrained weights loaded for model 'x'.")
logging.getLogger("timm").error("broken")
"""
    done = subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True, text=True, check=True)
    assert done.stdout == ""
    assert done.stderr.splitlines() == [
        "warning: UserWarning: The NVIDIA driver on your system is too old",
        "warning: DeepSpeed: a small bucket",
        "broken",
    ]


@pytest.mark.parametrize("redirection", ["", "2>&1", ">&-", ">&- 2>&-", ">/dev/full 2>&1"])
def test_work_goes_on_when_the_output_is_lost(tmp_path, redirection):
    reader, writer = os.pipe()
    os.close(reader)  # as `| head` does
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-c", PRELUDE + WORK, tmp_path / "result"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, (tmp_path / "result").read_text()) == (0, "done"), done.stderr
    assert ("Standard output is lost" in done.stderr) == (not redirection)


def _lose_standard_output():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    sys.stdout.reconfigure(write_through=True)  # as under the deepspeed launcher


def test_a_run_outlives_its_standard_output_but_a_lost_result_is_an_error(job):
    out = job.train(ds_config(stage=3), 2, _lose_standard_output)
    assert (out / "model").is_dir() and "Traceback" not in job.last.text
    assert "warning:" not in job.last.text  # an ordinary run has only known noise
    assert job.last.text.count("Standard output is lost") == 1
    start(f"report {out} --json", {}, before=_lose_standard_output).refused("could not be written to standard output")


@pytest.mark.parametrize("arguments", ["--help", "train --help"])
def test_help_into_a_closed_pipe_shows_no_exception(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command, buffered = [sys.executable, "-m", "dsclip", *arguments.split()], os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=buffered)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
