"""What the fork server imports once, for all the ranks that it starts."""

import gc
import importlib

import reference  # noqa: F401
from PIL import Image

import dsclip.api  # noqa: F401
from dsclip.engine.startup import deepspeed

deepspeed()
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # ZeRO loads torch's compiler through it
Image.init()
gc.freeze()  # or each rank would copy every page to collect it
