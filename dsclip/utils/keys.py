"""Hashes values into the keys that name cached and stored data."""

import hashlib
import json


def stable_hash(*parts: object) -> str:
    """Returns a hash of these values as 16 hexadecimal digits. The order of a dict's entries does not matter.

    The values must be JSON types. Any other raises `TypeError`, so that no class's name or `repr` becomes part of a
    stored format.
    """
    canonical_json = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(canonical_json.encode(), digest_size=8).hexdigest()
