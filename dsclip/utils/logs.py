"""What the libraries log. Only a command routes it; a program that imports dsclip keeps its own `logging`."""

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

# What libraries say that no user of dsclip can act on, by a phrase of the message. All else is shown.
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
            # open_clip calls these by their old names.
            r"`gradient_checkpointing_(en|dis)able` is deprecated",
            # DeepSpeed, for any optimizer but its Adams. dsclip tests those that it offers.
            r"using ZeRO with an untested optimizer",
            # torch, about how DeepSpeed and timm call it.
            r"`torch\.distributed\.\w+` is deprecated",
            r"torch\.searchsorted\(\): input value tensor is non-contiguous",
            r"Using a non-tuple sequence for multidimensional indexing",
        ]
    ),
    re.DOTALL,
)

_WITH_OWN_HANDLERS = ("torch", "transformers", "huggingface_hub")


@functools.cache  # so that each is shown once
def _show_warning(source: str, message: str) -> None:
    """Show a library's warning unless it is known noise. Nodes differ, so the first rank of each one speaks."""
    first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
    if first_on_node and not NOISE.search(message):
        print_above_bars(f"warning: {source}: {without_secrets(message.strip())}", sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            _show_warning(record.name.partition(".")[0], record.getMessage())
        else:
            print_above_bars(without_secrets(self.format(record)), sys.stderr)


def _hand_to_root(record: logging.LogRecord) -> bool:
    logging.getLogger().handle(record)
    return False


def quieten_libraries() -> None:
    """Drop the libraries' progress messages and known noise, and show each of their other warnings once.

    A library adds handlers when it is imported, so call it both before and after. DSCLIP_VERBOSE turns it off.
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
            "loggers": {name: {"propagate": True} for name in _WITH_OWN_HANDLERS},
        }
    )
    # DeepSpeed is imported later still, and its handler writes to standard output.
    logging.getLogger("DeepSpeed").addFilter(_hand_to_root)
    warnings.showwarning = lambda message, category, *_, **__: _show_warning(category.__name__, str(message))
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # torch's C++ log warns with a page of stack for each poll of a lost rank, which dsclip names in one line.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")


@contextmanager
def without_noise(logger_name: str) -> Iterator[None]:
    """Drop one logger's known noise for a block, also in a program that has not called `quieten_libraries`."""
    logger = logging.getLogger(logger_name)

    def is_news(record: logging.LogRecord) -> bool:
        return not NOISE.search(record.getMessage())

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)
