"""Checks that every run makes of itself."""

from dsclip.step.step import Step


class SelfCheck:
    def __init__(self, step: Step) -> None:
        self._step = step

    def at_start(self) -> None:
        """Called on every rank once the state is loaded, before the first step."""

    def before_save(self) -> None:
        """Called on every rank between steps, before a checkpoint that no signal asked for."""
