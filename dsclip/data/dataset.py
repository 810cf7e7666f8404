"""A data set: the parts of some sources, with one number for each sample."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dsclip.data.sample import BadSample, Part, Sample
from dsclip.utils.seeds import derive_seed


class Dataset:
    """Parts laid end to end, so that one number names a sample. Only a window's worth stay open."""

    def __init__(self, parts: Sequence[Part], window: int = 1) -> None:
        self.parts, self.window = list(parts), window
        self.starts = np.cumsum([0, *(part.count for part in parts)])
        self._open: OrderedDict[int, Part] = OrderedDict()

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _locate(self, number: int) -> tuple[Part, int]:
        which = int(self.starts.searchsorted(number, side="right")) - 1
        self._open[which] = self.parts[which]
        self._open.move_to_end(which)
        if len(self._open) > self.window:
            self._open.popitem(last=False)[1].close()
        return self.parts[which], number - int(self.starts[which])

    def read(self, number: int) -> Sample:
        part, index = self._locate(number)
        return part.read(index)

    def name(self, number: int) -> dict[str, str]:
        part, index = self._locate(number)
        return {"source": part.name, "key": part.key(index)}

    def fault(self, number: int, cause: BadSample) -> dict[str, str]:
        return self.name(number) | {"cause": str(cause)}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def describe(self) -> str:
        where = self.parts[0].name + (f" and {len(self.parts) - 1:,} more" if len(self.parts) > 1 else "")
        return f"{len(self):,} samples in {where}"

    def fingerprint(self) -> str:
        """The same for the same files, wherever they have been moved to."""
        files = [(Path(p.name.split("?")[0]).name, p.count, p.version.split("-")[0]) for p in self.parts]
        return f"{len(self):,} samples in {len(files):,} parts, digest {derive_seed(files):016x}"
