"""The keys under which stored things are found again."""

import hashlib
import json


def stored_key(*parts: object) -> str:
    """16 hexadecimal digits that stand for these values, whatever the order of a dict's entries.

    The values must be JSON's. Any other type raises `TypeError`, so no class's name or `repr` becomes part of a format.
    """
    written = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(written.encode(), digest_size=8).hexdigest()
