"""Reads an experiment file: the options of `compare`, groups of scenes, and named variants."""

from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Sequence

import tomli

from ..common.errors import AddonsError, require
from .variants import Variant, parse_variants

_VARIANT_KEYS = "name", "addons", "flags", "trainer"


class Experiment(NamedTuple):
    options: List[str]  # as on the command line
    groups: Dict[str, List[Path]]  # scene directories by group name; "" for the scenes without a group
    rows: List[Dict[str, Any]]

    def build_variants(self, shared_settings: Sequence[str], shared_counts: Dict[str, Any]) -> List[Variant]:
        specs = [str(row.get("addons", "none")) for row in self.rows]
        parse_variants(specs, shared_settings, shared_counts)  # each shared setting must match a variant
        variants = []
        for row, spec in zip(self.rows, specs):
            sweep = parse_variants([spec], shared_settings, shared_counts, requires_targets=False)
            for variant in sweep:
                suffix = variant.name[len(variant.addons) :] * (len(sweep) > 1)
                name = f"{row['name']}{suffix}" if "name" in row else variant.name
                flags, trainer = tuple(_list_strings(row.get("flags", []))), row.get("trainer")
                variants.append(variant._replace(name=name, flags=flags, trainer=trainer and str(trainer)))
        require(len({variant.name for variant in variants}) == len(variants), "two variants have the same name")
        return variants


def read_experiment(path: Path) -> Experiment:
    try:
        contents = tomli.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise AddonsError(f"cannot read {path} as TOML in UTF-8: {error}") from error
    scenes, rows = contents.pop("scenes", {}), contents.pop("variants", [])
    groups = scenes if isinstance(scenes, dict) else {"": scenes}
    require(isinstance(rows, list) and all(isinstance(row, dict) for row in rows), f"{path} must use [[variants]]")
    for key in (key for row in rows for key in row):
        require(key in _VARIANT_KEYS, f"a variant in {path} has the key {key!r}; use {', '.join(_VARIANT_KEYS)}")
    options = [f"--{key.replace('_', '-')}={text}" for key, value in contents.items() for text in _list_strings(value)]
    return Experiment(options, {name: list(map(Path, _list_strings(paths))) for name, paths in groups.items()}, rows)


def _list_strings(value: Any) -> List[str]:
    return list(map(str, value if isinstance(value, list) else [value]))
