"""Finding and reading a configuration."""

import os
import re
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paperdesk.config.base import format_unknown_name
from paperdesk.config.settings import Settings
from paperdesk.errors import InputError
lazy from paperdesk.serialization import write_atomically

DEFAULT_CONFIG_FILE = Path("paperdesk.toml")
PRESETS_DIRECTORY = Path(__file__).parent / "presets"
REDIS_URL_VARIABLE = "PAPERDESK_REDIS_URL"
_KEYS_WITH_SOURCES = ("instruments", "fx", "cash_rate")
MAX_FILE_CHARACTERS = 1_000_000
MAX_NESTING_DEPTH = 32
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
# Parsing a dotted key takes time and memory quadratic in its length, so a long one is refused beforehand.
_DEEP_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_NESTING_DEPTH}}}")
_NESTING_ERROR = f"tables and arrays are nested more than {MAX_NESTING_DEPTH} levels deep"
_STARTER_BOOK = """
[books.momentum]
strategy = "strategy.py:Momentum"
params = { lookback = 60 }
cash = 10_000_000      # with less cash, rounding to whole futures contracts distorts the weights
"""

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Config:
    settings: Settings
    directory: Path
    """The directory that relative paths in the settings start from."""
    frames: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The pandas frames that were passed as sources, keyed by their `frame:` placeholders."""
    file: Path | None = None
    """The file from which the settings were read, if any."""
    table: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The settings as written. Unlike `settings`, it shows which keys are unset, which decides risk rules."""
    has_unterminated_number: bool = False
    """Whether the file ends in a digit, as one that was truncated within a number does."""

    def replace_table(self, table: Mapping[str, Any]) -> Config:
        """Return this configuration with the settings in `table`. Raise InputError if they are invalid."""
        return replace(self, settings=Settings.from_table(table, ""), table=table)

    @property
    def redis_url(self) -> str | None:
        return os.environ.get(REDIS_URL_VARIABLE) or self.settings.daemon.redis_url


def read_preset(name: str) -> str:
    """Return a preset's TOML text, with its comments."""
    names = sorted(path.stem for path in PRESETS_DIRECTORY.glob("*.toml"))
    if name not in names:
        raise InputError(format_unknown_name("preset", name, names))
    return read_text(PRESETS_DIRECTORY / f"{name}.toml")


def get_preset_notes(name: str) -> list[str]:
    """Return the preset's `Note:` comments, which `init` prints."""
    return [line.removeprefix("# ") for line in read_preset(name).splitlines() if line.startswith("# Note: ")]


def read_text(
    path: Path, encoding: str = "utf-8", remedy: str = "save it as UTF-8", max_length: int = -1
) -> str:
    """Return at most `max_length` characters of the file, or all of them by default."""
    try:
        with path.open(encoding=encoding) as file:
            return file.read(max_length).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {encoding.upper()} text; {remedy}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def read_bounded_text(path: Path) -> str:
    """Return a configuration or strategy file. Raise `InputError` beyond `MAX_FILE_CHARACTERS`."""
    # One character detects the excess, and another may be a byte order mark.
    text = read_text(path, max_length=MAX_FILE_CHARACTERS + 2)
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"{path}: the file is longer than the limit of {MAX_FILE_CHARACTERS:,} characters")
    return text


def _parse_toml(text: str, location: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise InputError(f"{location}: {_NESTING_ERROR}")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{location}: {_NESTING_ERROR}") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{location}: not valid TOML: {error}") from None
    except ValueError:
        raise InputError(f"{location}: an integer does not fit in 64 bits") from None


def _check_limits(value: object, location: str, keys: tuple[str, ...] = ()) -> None:
    """Raise `InputError` for a value that the ledger, the bus or the file system could not take."""
    if isinstance(value, Mapping | list):
        if len(keys) >= MAX_NESTING_DEPTH:
            raise InputError(f"{location}: {_NESTING_ERROR}")
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _check_limits(item, location, (*keys, str(key)))
    elif isinstance(value, str) and "\0" in value:
        raise InputError(f"{location}: {'.'.join(keys)}: contains a NUL character; remove it")
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InputError(f"{location}: {'.'.join(keys)}: the integer does not fit in 64 bits")


def _extract_frames(value: Any, frames: dict[str, Any]) -> Any:
    """Move each frame in `value` to `frames` and leave a placeholder, since settings are stored as JSON."""
    if isinstance(value, Mapping):
        return {key: _extract_frames(item, frames) for key, item in value.items()}
    if isinstance(value, list):
        return [_extract_frames(item, frames) for item in value]
    # A frame can exist only if pandas is already imported, so avoid the slow import.
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        source = next((name for name, item in frames.items() if item is value), f"frame:{len(frames) + 1}")
        frames[source] = value
        return source
    return value


def load_config(config: ConfigLike = None) -> Config:
    """Read a file or a mapping shaped like one; with neither, `./paperdesk.toml` or the default preset."""
    if isinstance(config, Mapping):
        _check_limits(config, "configuration")
        frames: dict[str, Any] = {}
        table = {
            key: _extract_frames(item, frames) if key in _KEYS_WITH_SOURCES else item
            for key, item in config.items()
        }
        return Config(Settings.from_table(table, "configuration"), Path.cwd(), frames, table=table)
    if config is None and not DEFAULT_CONFIG_FILE.exists():
        return load_config(tomllib.loads(read_preset("default")))
    path = DEFAULT_CONFIG_FILE if config is None else Path(config)
    text = read_bounded_text(path)
    table = _parse_toml(text, str(path))
    _check_limits(table, str(path))
    # A pipe cannot be read again.
    file = path.absolute() if path.is_file() else None
    return Config(
        Settings.from_table(table, str(path)),
        path.absolute().parent,
        file=file,
        table=table,
        has_unterminated_number=text[-1:].isdigit(),
    )


def write_starter(path: Path, name: str, with_strategy: bool) -> list[Path]:
    """Write the preset `name` and optionally a starter strategy. Raise `InputError` if a file exists."""
    contents = {path: read_preset(name)}
    if with_strategy:
        contents[path] += _STARTER_BOOK
        contents[path.parent / "strategy.py"] = read_text(PRESETS_DIRECTORY / "momentum.py.txt")
    for target in contents:
        if target.exists():
            raise InputError(f"{target} already exists")
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, text in contents.items():
        write_atomically(target, text)
    return list(contents)
