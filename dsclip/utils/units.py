"""Formats and parses counts and sizes."""

import math
import re

from dsclip.errors import UserError

GIB = 2**30


def pluralize(count: int, noun: str) -> str:
    """Returns the count with its noun, such as "1 rank" or "1,024 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_epochs(epochs: float) -> str:
    """Returns text such as "1 epoch" or "0.25 epochs"."""
    number = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
    return "1 epoch" if number == "1" else f"{number} epochs"


def format_speed(pairs_per_second: float) -> str:
    """Returns text such as "1,200 pairs/s" or "0.35 pairs/s", with at least two significant figures."""
    decimals = 0
    if 0 < pairs_per_second < math.inf:
        exponent = math.floor(math.log10(pairs_per_second))
        decimals = max(0, 1 - exponent)
    return f"{pairs_per_second:,.{decimals}f} pairs/s"


def format_size(size: float) -> str:
    """Returns a size in bytes as GiB, or as MiB if it is below 0.1 GiB."""
    return f"{size / GIB:.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def parse_size(text: str, flag: str) -> int:
    """Returns the bytes in a size such as 20GiB, 20G or 500MB. `flag` names the option in the error message."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([kmgt])(i?)(b?)\s*", text.lower())
    if not match:
        raise UserError(f"{flag} {text} is not a size. Write it with a unit, such as 20GiB or 500MB.")
    number, prefix, letter_i, letter_b = match.groups()
    is_decimal = letter_b and not letter_i  # GB is decimal; G and GiB are binary
    base = 1000 if is_decimal else 1024
    power = 1 + "kmgt".index(prefix)
    return int(float(number) * base**power)
