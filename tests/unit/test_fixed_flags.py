"""A fixed flag that an older run did not record has the value that the run behaved as."""

import json
from dataclasses import dataclass

import pytest
from support.harness import ROOT

from dsclip.config import TrainConfig
from dsclip.config.values import fixed, flag_fields
from dsclip.migrate.runs import upgraded_identity, with_every_fixed_flag

MANIFESTS = sorted(ROOT.glob("tests/stored/**/checkpoints/step-*/manifest.json"))


@dataclass
class LaterFlags:
    recorded: int = fixed(1, earlier=0)
    same_default: int = fixed(5)
    new_default: str = fixed("frozen", earlier="updated")
    adjustable: int = 0


def test_an_unrecorded_flag_is_compared_and_a_changed_default_does_not_reach_the_run():
    old = {"essential": {"--recorded": 1}, "adjustable": {}, "kept": {"flags": {"other": 3}}}
    upgraded = with_every_fixed_flag(old, LaterFlags)
    assert upgraded["essential"] == {"--recorded": 1, "--same_default": 5, "--new_default": "updated"}
    assert upgraded["kept"] == {"flags": {"other": 3, "new_default": "updated"}}
    assert with_every_fixed_flag(upgraded, LaterFlags) == upgraded


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: "/".join(path.parts[-5:-3]))
def test_every_stored_run_has_a_value_for_every_fixed_flag(manifest):
    identity = upgraded_identity(json.loads(manifest.read_text())["content"]["identity"], manifest.parent)
    wanted = {name for name, flag in flag_fields(TrainConfig, "--") if flag.metadata.get("fixed")}
    assert wanted <= identity["essential"].keys()
