"""The package as a whole: its layout, its recipes, its docs, and how it installs and starts."""

import ast
import collections
import graphlib
import re
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.harness import ROOT
from support.manual import DOCS, meanings

import dsclip as package
from dsclip.cli.parsing import COMMANDS, parse
from dsclip.engine.json.file import read_ds_config
from dsclip.models.names import locate

# A name may import those on later lines, and its own package.
LAYERS = """
    __main__ train __init__
    api
    cli
    run
    verify
    memory report
    evaluate
    embeddings
    step
    models
    migrate
    data
    storage
    objective
    engine
    dist
    config
    utils
    errors version
"""
SOURCES = sorted((ROOT / "dsclip").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_only_the_engine_knows_deepspeed():
    depth = {name: level for level, line in enumerate(LAYERS.splitlines()) for name in line.split()}
    for path in SOURCES:
        own = path.relative_to(ROOT / "dsclip").parts[0].removesuffix(".py")
        for top, *rest in (name.split(".") for name in imports(path)):
            assert top != "deepspeed" or own == "engine", path
            assert top != "dsclip" or rest[0] == own or depth[rest[0]] > depth[own], (path, rest)


def import_graph():
    """For each module, those of dsclip that it imports anywhere: also in a function, or only for types."""
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    return {
        module: {known for name in imports(path) for known in (name, name.rpartition(".")[0]) if known in modules}
        for module, path in modules.items()
    }


def test_no_import_cycle_between_modules_or_between_folders():
    modules, folders = import_graph(), collections.defaultdict(set)
    for module, imported in modules.items():
        own = module.rpartition(".")[0]
        # The root holds both the entry points and errors.py, which LAYERS tells apart.
        folders[own] |= {name.rpartition(".")[0] for name in imported} - {own, "dsclip"}
    for graph in (modules, folders):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20  # it raises on a cycle


def test_only_migrate_and_the_changelog_know_of_an_earlier_release():
    signs = re.compile(r"dsclip 0\.\d|(first|earlier) release|\blegacy\b|cee0b84|7e8674d|model_rules|data\.picture\b")
    manual = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    paths = [path for path in SOURCES + manual if "migrate" not in path.parts and path.name != "other_trainers.py"]
    assert [path.name for path in paths if signs.search(path.read_text())] == []


def test_the_extra_does_not_allow_transformers_4():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (allowed,) = (each.specifier for each in map(Requirement, extras["transformers"]) if each.name == "transformers")
    assert version("transformers") in allowed and "4.99" not in allowed


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_recipes_parse(path):
    import open_clip

    config, _ = parse("train", ["--config", str(path)])
    assert read_ds_config(config.ds_config) and locate(config.model, open_clip.list_models())
    assert config.model.pretrained in (None, *open_clip.list_pretrained_tags_by_model(config.model.name))


def test_the_reference_has_every_flag_as_its_help_has_it_and_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    flags = [flag for command in COMMANDS for flag in meanings(command)]
    expected = [text for name, meaning in flags for text in (f"`--{name}`", meaning)] + package.__all__
    assert [text for text in expected if text not in reference] == []


def test_links_in_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = [(page, *link) for page in DOCS for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())]
    assert links
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, name, anchor)


def test_the_constraints_pin_every_requirement_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()[1:]
    pinned = {canonicalize_name(name): number for name, number in (line.split("==") for line in lines)}
    extras = (line for name, lines in project["optional-dependencies"].items() if name != "wandb" for line in lines)
    for required in map(Requirement, [*project["dependencies"], *extras]):
        assert required.name == "dsclip" or pinned[canonicalize_name(required.name)] in required.specifier


def test_the_version_is_the_changelogs_and_no_earlier_releases():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    earlier = re.findall(r"^## From \w+ \((\d+\.\d+)\)", changelog, re.MULTILINE)
    assert len(earlier) == changelog.count("\n## From") and package.__version__.rpartition(".")[0] not in earlier
    assert f"This release is {package.__version__}." in changelog
