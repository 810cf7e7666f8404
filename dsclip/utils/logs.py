"""Filters what libraries log. Only commands reroute `logging`; a program that imports dsclip keeps its own setup."""

import functools
import logging.config
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from dsclip.utils.console import print_above_bars
from dsclip.utils.redaction import without_secrets

# Matches the libraries' warnings that no user of dsclip can act on. All others are shown.
NOISE = re.compile(
    "|".join(
        [
            # open_clip: dsclip loads the weights itself, and the summary says where they came from.
            r"No pretrained weights loaded for model",
            r"initialized partially",
            # transformers, when all that it reports is a pretraining head or pooler that a text tower leaves out.
            r"LOAD REPORT(?!.*(MISSING|MISMATCH|CONVERSION))",
            # transformers, about its own defaults for SigLIP, which are CLIP's token numbers and are never used.
            r"[be]os_token_id must be `None` or an integer within the vocabulary .* got 4940[67]",
            # transformers, when dsclip counts the tokens of a whole caption. The model gets the caption cut.
            r"Token indices sequence length is longer than",
            # open_clip calls these by their old names.
            r"`gradient_checkpointing_(en|dis)able` is deprecated",
            # DeepSpeed, for any optimizer but its Adams. dsclip tests those that it offers.
            r"using ZeRO with an untested optimizer",
            # torch, about how DeepSpeed and timm call it.
            r"`torch\.distributed\.\w+` is deprecated",
            r"torch\.searchsorted\(\): input value tensor is non-contiguous",
            r"Using a non-tuple sequence for multidimensional indexing",
            # torch 2.11, for any profile. --profile has one cycle, so it loses nothing.
            r"Profiler clears events at the end of each cycle",
        ]
    ),
    re.DOTALL,
)

_LOGGERS_WITH_HANDLERS = ("torch", "transformers", "huggingface_hub")


@functools.cache  # so that each warning is shown once
def _show_warning(library: str, message: str) -> None:
    """Prints a library's warning unless it is known noise. Nodes differ, so the first rank of each node prints."""
    is_first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
    if is_first_on_node and not NOISE.search(message):
        print_above_bars(f"warning: {library}: {without_secrets(message.strip())}", sys.stderr)


class _Handler(logging.Handler):
    """Prints each warning once and every error, without the credentials that they may quote."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            library, _, _ = record.name.partition(".")
            _show_warning(library, record.getMessage())
        else:
            print_above_bars(without_secrets(self.format(record)), sys.stderr)


def _forward_to_root_logger(record: logging.LogRecord) -> bool:
    """As a logging filter, sends the record to the root logger instead of its own logger's handlers."""
    logging.getLogger().handle(record)
    return False


def quieten_libraries() -> None:
    """Hides the libraries' progress messages and known noise, and shows each of their other warnings once.

    A library adds handlers when it is imported, so call this both before and after the imports. It does nothing if
    DSCLIP_VERBOSE is set.
    """
    if os.environ.get("DSCLIP_VERBOSE"):
        return
    logging.disable(logging.INFO)
    logging.config.dictConfig(
        {
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"dsclip": {"()": _Handler}},
            "root": {"handlers": ["dsclip"]},
            "loggers": {name: {"propagate": True} for name in _LOGGERS_WITH_HANDLERS},
        }
    )
    # DeepSpeed is imported later still, and its handler writes to standard output.
    logging.getLogger("DeepSpeed").addFilter(_forward_to_root_logger)
    warnings.showwarning = lambda message, category, *_, **__: _show_warning(category.__name__, str(message))
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # torch's C++ log warns with a page of stack for each poll of a lost rank, which dsclip names in one line.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # silences torch's profiler


@contextmanager
def without_noise(logger_name: str) -> Iterator[None]:
    """Hides one logger's known noise during the block, even in a program that has not called `quieten_libraries`."""
    logger = logging.getLogger(logger_name)

    def is_not_noise(record: logging.LogRecord) -> bool:
        return not NOISE.search(record.getMessage())

    logger.addFilter(is_not_noise)
    try:
        yield
    finally:
        logger.removeFilter(is_not_noise)
