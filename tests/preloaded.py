"""What the fork server imports once, for all the ranks that it starts."""

import gc
import importlib

import reference  # noqa: F401
import transformers
from harness import ON_CUDA
from PIL import Image

import dsclip.api
import dsclip.training.trainer  # noqa: F401
from dsclip.commands import main
from dsclip.engine.startup import deepspeed

importlib.import_module("torch._inductor.compile_fx")  # ZeRO loads it, and never uses it
if not ON_CUDA:  # importing DeepSpeed starts CUDA, which does not survive a fork
    deepspeed()
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
for kind in ("CLIP", "Siglip"):
    getattr(transformers, f"{kind}Model"), getattr(transformers, f"{kind}Processor")
for command in main.COMMANDS:
    importlib.import_module(f"dsclip.commands.{command}")
    main._parser(command)
Image.init()
gc.freeze()  # or each rank would copy every page to collect it
