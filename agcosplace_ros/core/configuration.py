"""Settings to and from dotted names, with one check for flags, files and ROS parameters."""

import difflib
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from agcosplace_ros.core.errors import InputError

T = TypeVar("T")

NODE_NAME = "agcosplace"
MAX_FILE_BYTES = 256 * 1024
_BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


@dataclass(frozen=True)
class Declaration:
    name: str
    default: bool | int | float | str
    help: str
    bounds: tuple[float, float] | None
    choices: tuple[str, ...] | None

    @property
    def allowed(self) -> str:
        if isinstance(self.default, bool):
            return "true or false"
        if isinstance(self.default, str):
            return f"one of {', '.join(self.choices)}" if self.choices else "text"
        kind = "a whole number" if isinstance(self.default, int) else "a number"
        return f"{kind} from {self.bounds[0]:g} to {self.bounds[1]:g}" if self.bounds else kind

    def parse(self, value: Any) -> bool | int | float | str:
        """Check a value, given as text or in its own type."""
        text = str(value).strip()
        if isinstance(self.default, bool):
            if text.lower() in _BOOLEAN_WORDS:
                return _BOOLEAN_WORDS[text.lower()]
        elif isinstance(self.default, str):
            if self.choices and text.lower() in self.choices:
                return text.lower()
            if not self.choices and isinstance(value, str | int | Path):
                return text
        else:
            number = self._parse_number(text)
            low, high = self.bounds or (-math.inf, math.inf)
            matches_type = isinstance(self.default, float) or number.is_integer()
            if math.isfinite(number) and low <= number <= high and matches_type:
                return type(self.default)(number)
        raise InputError(f"{self.name} is {text[:60]!r}. Set it to {self.allowed}.")

    def _parse_number(self, text: str) -> float:
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise InputError(
                f"{self.name} is {text!r}, whose comma could mark decimals or thousands. "
                "Write it without a comma."
            )
        try:
            return float(text.replace(",", "."))
        except ValueError:
            return math.nan


def list_declarations(settings: Any, prefix: str = "") -> list[Declaration]:
    """Every setting of a dataclass instance, with that instance's values as the defaults."""
    found = []
    for field in fields(settings):
        value, name, metadata = getattr(settings, field.name), prefix + field.name, field.metadata
        if is_dataclass(value):
            found += list_declarations(value, f"{name}.")
        elif "help" in metadata:
            value = float(value) if field.type in (float, "float") else value
            found.append(
                Declaration(name, value, metadata["help"], metadata["bounds"], metadata["choices"])
            )
    return found


def flatten_settings(settings: Any) -> dict[str, Any]:
    return {declared.name: declared.default for declared in list_declarations(settings)}


def build_settings(cls: type[T], values: Mapping[str, Any]) -> T:
    """The class's defaults, overridden by checked values."""
    settings = cls()
    declared = {declaration.name: declaration for declaration in list_declarations(settings)}
    checked = {}
    for key, value in values.items():
        name = key.lower().replace("-", "_")
        if name not in declared:
            raise InputError(f"There is no setting {key[:60]!r}. {_suggest_name(name, declared)}")
        checked[name] = declared[name].parse(value)
    return _replace_values(settings, checked, "")


def _suggest_name(name: str, known: Collection[str]) -> str:
    similar = [other for other in known if other.endswith(f".{name}")]
    similar = similar or difflib.get_close_matches(name, known, n=1)
    return (
        f"Did you mean {similar[0]}?" if similar else "Remove it; docs/settings.md lists them all."
    )


def _replace_values(settings: Any, values: Mapping[str, Any], prefix: str) -> Any:
    changes = {}
    for field in fields(settings):
        value, name = getattr(settings, field.name), prefix + field.name
        if is_dataclass(value):
            changes[field.name] = _replace_values(value, values, f"{name}.")
        elif name in values:
            changes[field.name] = values[name]
    return replace(settings, **changes)


def read_settings_file(path: Path, node_name: str = NODE_NAME) -> dict[str, Any]:
    """One node's values, as text, from a ROS parameter file or a plain YAML file of settings."""
    sections: dict[str, dict[str, Any]] = {}
    for keys, value in _read_entries(path):
        split = keys.index("ros__parameters") if "ros__parameters" in keys else -1
        section = sections.setdefault("/".join(keys[: max(split, 0)]), {})
        name = ".".join(keys[split + 1 :]).replace("-", "_")
        if section.setdefault(name, value) != value:
            raise InputError(f"{path}: {name} is set twice, to different values. Keep one.")
    values: dict[str, Any] = {}
    # As in ROS, a section that names the node wins over a wildcard.
    selected = [
        section
        for pattern in ("", "**", "*", node_name.lower())
        for node, section in sections.items()
        if node.rpartition("/")[2] == pattern
    ]
    if sections and not selected:
        raise InputError(
            f"{path}: its settings are for {', '.join(map(repr, sections))}, not for this node. "
            f"Head them with '{node_name}:' or '/**:'."
        )
    for section in selected:
        values |= section
    return values


def _read_entries(path: Path) -> list[tuple[tuple[str, ...], Any]]:
    with path.expanduser().open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: over {MAX_FILE_BYTES // 1024} KB. Give a YAML file of settings.")
    try:
        lines = data.decode("utf-8-sig").expandtabs(4).splitlines()
        # A title is blanked, not removed, so that line numbers in messages stay true.
        titles = list(itertools.takewhile(lambda line: not re.search("[:=]", line), lines))
        titles = titles if len(titles) < len(lines) else []
        # Composing keeps each value as it was typed; its declaration decides the type.
        root = yaml.compose("\n" * len(titles) + "\n".join(lines[len(titles) :]), yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: no settings found. Write each as 'name: value'.")
        return list(_iterate_leaves(root, (), set())) if root else []
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", "unreadable characters, or nested too deeply")
        raise InputError(
            f"{path}: not valid YAML{location} ({cause}). Write each setting as 'name: value'."
        ) from error


def _iterate_leaves(
    node: yaml.Node, keys: tuple[str, ...], visited: set[int]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, yaml.MappingNode):
        # ROS refuses aliases too, and a few of them can expand without bound.
        if id(node) in visited:
            raise yaml.MarkedYAMLError(problem="an alias repeats it", problem_mark=node.start_mark)
        visited.add(id(node))
        for key, value in node.value:
            name = key.value.lower() if isinstance(key, yaml.ScalarNode) else "?"
            yield from _iterate_leaves(value, (*keys, name), visited)
    elif isinstance(node, yaml.SequenceNode):
        # No setting of ours is a list, but another node's may be.
        yield keys, [item.value for item in node.value if isinstance(item, yaml.ScalarNode)]
    elif node.tag != "tag:yaml.org,2002:null":
        yield keys, node.value
