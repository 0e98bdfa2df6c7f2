"""Prints docs/configuration.md from the config's own docstrings."""

import json
from collections.abc import Iterator

from dlrm.config import Config
from dlrm.config.section import Section

INTRODUCTION = """# Configuration

A config is a YAML file with these sections. `--set section.key=value` changes one key, and takes
lists as `[a, b]`. An unknown key is refused, with the nearest valid one. Relative paths start from
the working directory."""


def table(section: Section) -> Iterator[str]:
    yield "\n| Key | Default | Meaning |\n|---|---|---|"
    for key, value in section.model_dump(mode="json").items():
        if description := type(section).model_fields[key].description:
            shown = json.dumps(value).replace('"', "").replace("|", "\\|")
            default = "" if value in (None, [], {}) else f"`{shown}`"
            yield f"| `{key}` | {default} | " + description.replace("|", "\\|") + " |"


def main() -> None:
    print(INTRODUCTION, *table(Config()), sep="\n")
    for name, section in Config():
        if isinstance(section, Section):
            print(f"\n## {name}", *table(section), sep="\n")


if __name__ == "__main__":
    main()
