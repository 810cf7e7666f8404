"""Checks each key of one DeepSpeed JSON by its *verdict* in keys.py: apply it, pass it on, ignore it or refuse it."""

import difflib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dsclip.engine.json.file import AUTO, lookup
from dsclip.engine.json.keys import ALIASES, VERDICTS, Applied, Block, Ignored, PassedOn, Refused
from dsclip.errors import UserError, require
from dsclip.utils.console import notice

_TYPE_DESCRIPTIONS = {bool: "true or false", list: "a [list]", int: "a whole number", float: "a number"}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_BOOLEAN_PARAMETERS = ("adam_w_mode", "torch_adam", "bias_correction", "amsgrad", "nesterov", "foreach", "fused")
_NUMBER_PARAMETERS = ("lr", "eps", "weight_decay", "momentum", "gamma")


def screen_keys(user_json: dict[str, Any]) -> dict[str, Any]:
    """Checks every key against its verdict, and returns the values to pass on to DeepSpeed, by dotted path.

    A refused key raises a `UserError`. Ignored and unknown keys are listed in one notice.
    """
    for path, verdict in VERDICTS.items():
        if isinstance(verdict, Refused) and _has_effect(lookup(user_json, path), verdict.harmless):
            raise UserError(f'Remove "{path}" from the DeepSpeed JSON: {verdict.reason}.')

    passed_on: dict[str, Any] = {}
    ignored_by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for path, value in _entries(user_json):
        match VERDICTS.get(path):
            case PassedOn() as expected:
                require(path not in passed_on, f'The DeepSpeed JSON sets "{path}" under two names. Remove one.')
                passed_on[path] = _convert(path, value, expected)
            case Ignored(reason, harmless) if _has_effect(value, harmless):
                ignored_by_reason[reason].append(path)
            case None:
                ignored_by_reason[_explain_unknown(path)].append(path)
    if ignored_by_reason:
        lines = (", ".join(map(json.dumps, paths)) + f": {reason}" for reason, paths in ignored_by_reason.items())
        notice("These keys of the DeepSpeed JSON have no effect.\n  " + "\n  ".join(lines))
    return passed_on


def _entries(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted path and the value of each key that needs a verdict. Null and "auto" need none."""
    for key, value in block.items():
        path = ALIASES.get(prefix + key, prefix + key)
        is_path_written_as_key = "." in key and path in VERDICTS
        require(
            not is_path_written_as_key,
            f'DeepSpeed would ignore "{key}" in its JSON. Write each part of it as a {{block}} inside the last.',
        )
        if value is None:
            continue
        if isinstance(VERDICTS.get(path), Block):
            is_nested = bool(prefix)
            is_auto = is_nested and value == AUTO  # only a nested block may be "auto"
            require(is_auto or isinstance(value, dict), f'"{path}" in the DeepSpeed JSON must be a {{block}}.')
            if not is_auto:
                yield from _entries(value, f"{path}.")
        elif value != AUTO or path not in VERDICTS:
            yield path, value


def _has_effect(value: Any, harmless: Any) -> bool:
    """Returns whether a value asks for anything other than the `harmless` one.

    A block that is switched off asks for nothing. Configs often carry such blocks.
    """
    if isinstance(value, dict):
        if "enabled" in value:
            return _has_effect(value["enabled"], harmless=False)
        return any(_has_effect(inner, harmless=False) for inner in value.values())
    if value in (None, AUTO, harmless):
        return False
    # False or 0 switches a feature off. That matters only if dsclip has the feature on, or no value is harmless.
    switching_off_matters = harmless is True or harmless is None
    return bool(value) or switching_off_matters


def _convert(path: str, value: Any, expected: PassedOn) -> Any:
    """Returns the value as the expected type, or raises. It accepts counts such as 5e8 or "5e8", and "true"."""
    if expected.kind is list and isinstance(value, list):
        return value
    if expected.kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if expected.kind in (int, float):
        number = as_number(value)
        if type(number) in (int, float) and expected.minimum <= number < math.inf:
            return expected.kind(number)
    bound_text = f", {expected.minimum} or more" if expected.kind in (int, float) else ""
    raise UserError(f'"{path}" is {json.dumps(value)}, and must be {_TYPE_DESCRIPTIONS[expected.kind]}{bound_text}.')


def as_number(value: Any) -> Any:
    """Converts a number that was written in quotes, such as "1e-4". Any other value is returned unchanged."""
    try:
        number = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
    return number if type(number) in (int, float) else value


def read_params(block_name: str, block: dict[str, Any], auto_values: dict[str, Any]) -> dict[str, Any]:
    """Returns the checked "params" of the optimizer's or scheduler's block, with "auto" taken from `auto_values`."""
    parameters = {}
    for key, value in (block.get("params") or {}).items():
        if value == AUTO:
            require(key in auto_values, f'"{block_name}.params.{key}" cannot be "auto". Give a value.')
            parameters[key] = auto_values[key]
        elif value is not None:
            parameters[key] = _convert_parameter(f"{block_name}.params.{key}", value)
    return parameters


def _convert_parameter(path: str, value: Any) -> Any:
    """Checks and converts a common parameter, since torch's and DeepSpeed's errors often do not say which is wrong."""
    _, _, key = path.rpartition(".")
    if key in _BOOLEAN_PARAMETERS:
        return _convert(path, value, PassedOn(bool))
    if key == "betas":
        require(isinstance(value, list) and len(value) == 2, f'"{path}" must be two numbers, such as [0.9, 0.98].')
        return tuple(_convert(path, beta, PassedOn(float)) for beta in value)
    if key.endswith("_lr") and isinstance(value, list) and len(value) == 1:
        value = value[0]  # a scheduler also takes one for each parameter group
    if key.endswith("steps"):
        return _convert(path, value, PassedOn(int))
    if key in _NUMBER_PARAMETERS or key.endswith(("_lr", "_ratio")):
        return _convert(path, value, PassedOn(float))
    return as_number(value)


def _explain_unknown(path: str) -> str:
    """Returns why an unknown key has no effect. Raises a `UserError` if it looks like a typo of a key that matters."""
    block_path, _, key = path.rpartition(".")
    sibling_paths = {}
    for known_path in VERDICTS:
        parent_path, _, name = known_path.rpartition(".")
        if parent_path == block_path:
            sibling_paths[name] = known_path
    if close_keys := difflib.get_close_matches(key.lower(), sibling_paths, n=1, cutoff=0.8):
        intended_key = close_keys[0]
        if not isinstance(VERDICTS[sibling_paths[intended_key]], Ignored):
            raise UserError(f'DeepSpeed would ignore "{path}" in its JSON. Did you mean "{intended_key}"?')
    for known_path, verdict in VERDICTS.items():
        parent_path, _, name = known_path.rpartition(".")
        if name == key and isinstance(verdict, Applied | PassedOn | Block):
            return f'it belongs in "{parent_path}"' if parent_path else "it belongs at the top level"
    return "DeepSpeed has no such key"
