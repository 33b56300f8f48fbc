"""Column names: matching them to those that a transform asks for, and quoting them in messages."""

from collections.abc import Collection, Iterable, Sequence

from hyper_parallel.data.errors import ConfigError, suggest

_LISTED = 40


def excerpt(text: str, most: int = 40) -> str:
    """A file's text as a message may show it: short, quoted, and with control characters escaped."""
    return repr(text[:most]) + ("..." if len(text) > most else "")


def list_names(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isidentifier() and len(name) <= 40 else excerpt(name) for name in names[:_LISTED])
    return shown + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def fold(name: str) -> str:
    return name.strip().casefold()


def match_columns(names: Collection[str], wanted: Iterable[str]) -> dict[str, str]:
    """Name in the file to wanted name: the same name, or else the only one that differs by case or outer spaces."""
    wanted = list(wanted)
    matches = {}
    for name in wanted:
        near = [name] if name in names else [x for x in names if fold(x) == fold(name) and x not in wanted]
        if len(near) == 1:
            matches[near[0]] = name
    return matches


def select_columns(names: Sequence[str], wanted: Sequence[str] | None, path: str) -> dict[str, str]:
    """The columns of a table to read, each with the name to give it. At least one wanted column must exist."""
    if wanted is None:
        chosen = {name: name for name in names if name.strip()}
    elif not (chosen := match_columns(list(dict.fromkeys(names)), wanted)):
        raise ConfigError(
            f"{path} has no column {' or '.join(wanted[:4])}. Its columns are {list_names(names)}."
            f"{suggest(wanted[0], [name for name in names if name.isidentifier() and len(name) <= 40])} "
            "Name the right one with data.text_key, or with data.keys for conversations."
        )
    for name in chosen:
        if names.count(name) > 1:
            raise ConfigError(f"{path} has {names.count(name)} columns named {excerpt(name)}. Rename all but one.")
    return chosen
