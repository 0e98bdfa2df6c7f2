"""Builds a config from the defaults, a YAML file and overrides, in that order."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin

import yaml
from pydantic import ValidationError

from dlrm.config.data import ROLES, ColumnConfig
from dlrm.config.job import Config
from dlrm.config.section import Section
from dlrm.errors import DlrmError

_INITIALIZERS = "takes dlrm, fan_in, {mean: 0, std: 0.1} or {low: -1, high: 1}, spaces included"
_OPTIONS, _OVERRIDES = "model.options", "data.overrides"
_OPTION_TYPES = {
    "bool": r"[Tt]rue|[Ff]alse",
    "int": r"-?(0|[1-9]\d*)",
    "float": r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?",
}
_FLAG_KEYS = {
    name: f"{section}.{name}"
    for section, names in {
        "data": ("train", "valid", "label", "regression", "features", *ROLES),
        "training": ("batch_size", "epochs", "max_steps", "init_from", "profile"),
    }.items()
    for name in names
} | {"sequence": "data.sequences"}


def load_config(
    base: str | Path | Config | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """The config in `base`, a YAML file or another config, changed at the given dotted keys."""
    if isinstance(base, Config):
        settings = base.flatten(only_stated=True)
    else:
        settings = {} if base is None else _read_yaml(Path(base))
    nested: dict[str, Any] = {}
    for key, value in [*_dotted(settings), *_dotted(overrides or {})]:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if key.startswith(f"{_OVERRIDES}."):
            key, value = _OVERRIDES, _with_override(nested.get("data", {}), key, value)
        if key.startswith(f"{_OPTIONS}."):
            earlier = nested.get("model", {}).get("options") or {}
            key, value = _OPTIONS, {**earlier, key.removeprefix(f"{_OPTIONS}."): value}
        section, _, name = key.rpartition(".")
        if _holds_list(key) and isinstance(value, str | int):
            value = [value]
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise DlrmError(_explain(error)) from None


def load_settings(
    base: str | Path | Config | None, keys: Mapping[str, Any], **flags: Any
) -> Config:
    """As `load_config`, with the command line's flags on top. A flag of None was not given."""
    config = load_config(base, keys)
    given = {name: value for name, value in flags.items() if value is not None}
    flagged = load_config(None, {_FLAG_KEYS.get(name, name): given[name] for name in given})
    # A role flag takes its columns out of whichever role the config gave them.
    moved = {column for role in ROLES for column in getattr(flagged.data, role)}
    moved |= flagged.data.sequences.keys()
    # And `--features` takes all other columns out of theirs.
    if features := flagged.data.features:
        moved |= set(features) & set(config.data.ignore)
        moved |= set(config.data.feature_columns()) - set(features)
    roles: dict[str, Any] = {
        f"data.{role}": [column for column in getattr(config.data, role) if column not in moved]
        + getattr(flagged.data, role)
        for role in ROLES
    }
    kept = {name: table for name, table in config.data.sequences.items() if name not in moved}
    roles["data.sequences"] = kept | flagged.data.sequences
    return load_config(config, flagged.flatten(only_stated=True) | roles)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Overrides from texts like `optimizer.lr=0.1` or `model.top=[64, 32]`."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise DlrmError(f"--set takes section.key=value, not {assignment!r}")
        key = key.strip()
        if key.startswith(_OPTIONS):
            overrides[key] = _parse(f"options: {text}", key)["options"]
        else:
            overrides[key] = _parse(text, key) if text.startswith(("[", "{")) else _nulls(text)
    return overrides


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars for pydantic to type, so that a column `no` or `007` keeps its name."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        for key, value in node.value:
            if key.value == "options" or str(key.value).startswith(_OPTIONS):
                _type_scalars(value)
        super().flatten_mapping(node)


def _type_scalars(node: yaml.Node) -> None:
    """A network's options have no schema, so unquoted numbers and booleans are taken as such."""
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            _type_scalars(item[1] if isinstance(node, yaml.MappingNode) else item)
    elif isinstance(node, yaml.ScalarNode) and not node.style:
        for kind, pattern in _OPTION_TYPES.items():
            if re.fullmatch(pattern, node.value):
                node.tag = f"tag:yaml.org,2002:{kind}"


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _nulls(text: str) -> str | None:
    return None if text == "null" else text


def _parse(text: str | bytes, source: str | Path) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise DlrmError(f"{source} is not valid YAML: {error}") from None


def _read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DlrmError(f"there is no config file at {path}")
    settings = _parse(path.read_bytes(), path) or {}
    if not isinstance(settings, dict):
        raise DlrmError(f"{path} is not a config: it must map keys to values")
    # A run's own config means that run, wherever it has been moved or copied to.
    is_of_a_run = path.name == "config.yaml" and path.with_name("run.json").exists()
    return settings | {"out": str(path.parent)} if is_of_a_run else settings


def _sections() -> dict[str, type[Section]]:
    defaults = {name: field.default for name, field in Config.model_fields.items()}
    return {name: type(value) for name, value in defaults.items() if isinstance(value, Section)}


def _with_override(data: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """The section's overrides with `data.overrides.COLUMN.KEY` set. A column may have dots."""
    column, _, name = key.removeprefix(f"{_OVERRIDES}.").rpartition(".")
    if not column or name not in ColumnConfig.model_fields:
        raise DlrmError(
            f"unknown config key {key}: write {_OVERRIDES}.COLUMN.KEY, where KEY is one of "
            + ", ".join(ColumnConfig.model_fields)
        )
    earlier = data.get("overrides") or {}
    if not isinstance(earlier, Mapping) or not isinstance(earlier.get(column, {}), Mapping):
        raise DlrmError(f"{_OVERRIDES} must map columns to their keys, as in {{item: {{dim: 8}}}}")
    return {**earlier, column: {**earlier.get(column, {}), name: value}}


def _holds_list(key: str) -> bool:
    section, _, name = key.rpartition(".")
    return bool(section) and get_origin(_sections()[section].model_fields[name].annotation) is list


def _dotted(settings: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each setting under its dotted key, which must exist."""
    pairs = []
    for key, value in settings.items():
        if key not in _sections():
            pairs.append((str(key), value))
        elif isinstance(value, Mapping | None):
            pairs += [(f"{key}.{name}", setting) for name, setting in (value or {}).items()]
        else:
            raise DlrmError(f"{key} is a section: set one of its keys, as in {key}.KEY=VALUE")
    known = list(Config().flatten())
    for key, _ in pairs:
        if key not in known and not key.startswith((f"{_OPTIONS}.", f"{_OVERRIDES}.")):
            raise DlrmError(f"unknown config key {key}; the nearest is {_nearest(key, known)}")
    return pairs


def _nearest(key: str, known: list[str]) -> str:
    same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
    return difflib.get_close_matches(key, same_name or known, n=1, cutoff=0)[0]


def _explain(error: ValidationError) -> str:
    problems = {}
    for problem in error.errors():
        depth = 4 if problem["loc"][:2] == ("data", "overrides") else 2
        key = ".".join(str(part) for part in problem["loc"][:depth])
        message = problem["msg"].removeprefix("Value error, ")
        given = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r})"
        problems[key] = _INITIALIZERS if key.endswith(".init") else message + given
    return "\n".join(f"{key}: {message}" for key, message in problems.items())
