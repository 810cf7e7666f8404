"""The folder of a model with a user's own towers. It holds the weights and no code, which the user supplies again.

The probe is a few fixed images and captions, whose embeddings show whether a saved model computes the same.
"""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from dsclip.errors import UserError, as_user_error, require
from dsclip.models.formats.open_clip_folder import write_tensors
from dsclip.models.model import Model, Weights
from dsclip.models.names import CUSTOM_TOWERS_FILE
from dsclip.models.towers.pair import SIDES
from dsclip.storage.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint
from dsclip.storage.run_folder import PROBE_FILE, read_json
from dsclip.utils.files import atomic_write

FORMAT = 1
WEIGHTS_FILE = "model.safetensors"
_README = """# An image and text model with towers of its own, trained with dsclip

This folder holds the weights, and no code. With the function that built the towers for training:

```python
import dsclip

encoder = dsclip.load(folder, towers=towers)
image_embeddings, text_embeddings = encoder.encode_images(["a.jpg"]), encoder.encode_texts(["a dog"])
```

In `model.safetensors`, the image tower's tensors have the prefix `visual.`, and the text tower's `text.`.
"""


def write_description(folder: Path, model: Any) -> None:
    """Writes all but the weights of a `CustomModel`: its seed, loss, preprocessing and signatures.

    A tower's signature is a few numbers that change if its code computes something else.
    """
    signatures = {side: model.code_signature(side) for side in SIDES}
    description = {"format": FORMAT, "seed": model.seed, "loss": model.loss, "preprocess": model.preprocess}
    (folder / CUSTOM_TOWERS_FILE).write_text(json.dumps(description | {"signatures": signatures}, indent=1))


def write(folder: Path, model: Model, weights: Weights, probe_record: dict[str, Any]) -> None:
    """Writes the model with these weights. `probe_record` is saved too, so that the folder can be checked later."""
    with atomic_write(folder) as temporary_folder:
        temporary_folder.mkdir()
        write_description(temporary_folder, model)
        write_tensors(temporary_folder / WEIGHTS_FILE, weights)
        (temporary_folder / PROBE_FILE).write_text(json.dumps(probe_record))
        if not (folder / "README.md").exists():  # the user may have written in it
            (temporary_folder / "README.md").write_text(_README)


def read_description(folder: Path) -> dict[str, Any]:
    """Returns what `write_description` wrote into a model's folder or a checkpoint.

    Raises UserError if the folder has no such description.
    """
    description = read_json(folder / CUSTOM_TOWERS_FILE)
    model_subfolders = [str(path.parent) for path in sorted(folder.glob(f"*/{CUSTOM_TOWERS_FILE}"))]
    advice = f"Name {' or '.join(model_subfolders)}." if model_subfolders else "For any other model, leave towers= out."
    require(description, f"{folder} is no model or checkpoint that was saved from towers=. {advice}")
    return description


def read_weights(folder: Path) -> Weights:
    """Returns the weights in a model's folder or in a checkpoint."""
    is_checkpoint = (folder / MANIFEST).is_file()
    if not is_checkpoint:
        with as_user_error(f"{folder / WEIGHTS_FILE} could not be read"):
            return load_file(folder / WEIGHTS_FILE)
    try:
        checkpoint = Checkpoint(folder)
        checkpoint.verify()
    except DamagedCheckpoint as error:
        raise UserError(f"The checkpoint {folder} cannot be used: {error}.") from None
    return checkpoint.tensors("weights")
