"""What the fork server imports once, for all the ranks that it starts."""

import reference  # noqa: F401

import dsclip.api  # noqa: F401
from dsclip.engine.startup import deepspeed

deepspeed()
