"""`where` and `repeats`: SQL expressions, checked and evaluated by DuckDB.

DuckDB is given no path and may open no file. It sees only the arrays of the columns that an expression names.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, islice, product
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.online.columns import excerpt

# A column's name, followed by the names of the fields within it.
Column = tuple[str, ...]
LENGTH: Column = ("length",)
FILE: Column = ("file",)
MAX_SQL_CHARACTERS = 1 << 20
_MAX_TYPE_TRIALS = 400

_LOCKED_DOWN = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # A division by 0 then gives null. It would give NaN, which DuckDB ranks above every threshold.
    "ieee_floating_point_ops": False,
    "temp_directory": "",
    "threads": 1,
}
_REFUSED_NODES = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "* or columns()",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column by its position",
}
# SQL writes these functions without brackets, so they parse as columns.
_CLOCK = re.compile(r"current_(date|time|timestamp)|localtime(stamp)?", re.IGNORECASE)
# Functions whose result is not settled by their arguments, or is not one value for each row. Those of a time zone
# count as settled, since the zone is fixed. DuckDB does not mark macros, so they are judged by their text.
_REFUSED_FUNCTIONS = r"""
    select function_name from duckdb_functions() group by function_name
    having not bool_or(function_type = 'macro' or function_type = 'scalar' and stability = 'CONSISTENT')
            and function_name not in ('error', 'strftime', 'timezone', 'make_timestamptz')
        or bool_or(regexp_matches(lower(macro_definition), '\b(select|unnest|now|random)\b|current_'))
        or regexp_matches(function_name, '^(current_.*|age|version|getvariable)$')
"""


def read_sql(option: str, value: Any) -> str | None:
    """The text of an option that holds SQL. A number or a boolean is SQL too."""
    if value is None:
        return None
    if not isinstance(value, str | int | float) or not 0 < len(str(value).strip()) <= MAX_SQL_CHARACTERS:
        raise ConfigError(
            f'{option} must be an SQL expression such as "quality > 0.8", of up to {MAX_SQL_CHARACTERS:,} characters.'
        )
    return str(value).strip()


def _duckdb() -> Any:
    try:
        import duckdb
    except ImportError:
        raise ConfigError("where and repeats need DuckDB: pip install 'hyper-parallel[sql]'.") from None
    return duckdb


@cache
def _database(process: int) -> Any:
    """One for each process, since a connection does not survive a fork. Each use takes a cursor of its own."""
    database = _duckdb().connect(config=_LOCKED_DOWN)
    if int(_duckdb().__version__.partition(".")[0]) > 1:
        database.execute("set global error_on_division_by_zero = false")
    database.execute("set global TimeZone = 'UTC'; set global Calendar = 'gregorian'; set lock_configuration = true")
    return database


@cache
def _refused_functions() -> set[str]:
    with _database(os.getpid()).cursor() as cursor:
        return {name for (name,) in cursor.execute(_REFUSED_FUNCTIONS).fetchall()}


class Expression:
    """One SQL expression whose value depends on nothing but one document's attributes.

    columns: those that it names, in order.
    """

    def __init__(self, option: str, text: str) -> None:
        self.name, self.sql = f"{option}={excerpt(text, 200)}", f"(\n{text}\n)"
        # Text that is one expression both bare and in brackets cannot reach outside those brackets.
        self._parse(text)
        self.columns = list(self._walk(self._parse(self.sql), frozenset()))

    def _parse(self, text: str) -> dict[str, Any]:
        with _database(os.getpid()).cursor() as cursor:
            tree = cursor.execute("select json_serialize_sql(?::varchar)", [f"select {text}"]).fetchone()[0]
        try:
            parsed = json.loads(tree)
        except RecursionError:
            raise ConfigError(f"{self.name} is nested too deeply.") from None
        if parsed["error"]:
            raise ConfigError(f"{self.name} is not one SQL expression: {_first_line(parsed['error_message'])}")
        items = [item for statement in parsed["statements"] for item in statement["node"].get("select_list", [])]
        if len(items) != 1:
            raise ConfigError(f"{self.name} is not one SQL expression. Join conditions with `and` or `or`.")
        return dict(items[0])

    def _walk(self, node: Any, bound: frozenset[str]) -> Iterator[Column]:
        """Check a parsed expression, and yield its columns. `bound` are the parameters of the lambdas around it."""
        if not isinstance(node, dict):
            for child in node if isinstance(node, list) else ():
                yield from self._walk(child, bound)
            return
        kind = node.get("class", "")
        if kind in _REFUSED_NODES:
            raise ConfigError(f"{self.name} has {_REFUSED_NODES[kind]}. It may use only the document's own columns.")
        if column := _column_at(node):
            if _CLOCK.fullmatch(column[0]):
                raise self._unsettled(column[0])
            if column[0].casefold() not in bound:
                yield column
            return
        if kind == "FUNCTION":
            if node["function_name"].lower() in _refused_functions():
                raise self._unsettled(f"{node['function_name']}()")
            # In `lang.lower()`, the column parses as the function's schema.
            owner = tuple(name for name in (node.get("catalog"), node.get("schema")) if name)
            if owner and owner[0].casefold() not in (*bound, "main", "system"):
                yield owner
        # An arrow is a lambda only where it does not look into JSON, as `metadata->'a'` does.
        if kind == "LAMBDA" and node["expr"]["class"] != "CONSTANT":
            bound |= {column[0].casefold() for column in self._walk(node["lhs"], frozenset())}
        yield from self._walk(list(node.values()), bound)

    def _unsettled(self, function: str) -> ConfigError:
        return ConfigError(
            f"{self.name} uses {function}, which is not deterministic or looks beyond one document, so ranks and "
            "resumed runs could choose other documents. Write its value out. For a random share, set repeats=0.1."
        )


def _column_at(node: Mapping[str, Any]) -> Column | None:
    """The column that a node stands for, if it is written as `a.b` or `a['b']`."""
    if node.get("class") == "COLUMN_REF":
        return tuple(node["column_names"])
    if node.get("type") in ("ARRAY_EXTRACT", "STRUCT_EXTRACT"):
        parent, key = node["children"]
        # DuckDB 2 has a literal where DuckDB 1 has a value.
        literal = key.get("literal", {})
        name = literal["text"] if literal.get("kind") == "STRING" else key.get("value", {}).get("value")
        if isinstance(name, str) and (column := _column_at(parent)):
            return (*column, name)
    return None


def _first_line(message: object) -> str:
    return "".join(filter(str.isprintable, str(message).partition("\n")[0][:300]))


def distinct_columns(columns: Iterable[Column]) -> list[Column]:
    """Sorted, without those that lie within another or that differ from another only in case, as SQL ignores case."""
    spelling: dict[Column, str] = {}
    found = set()
    for column in columns:
        folded = tuple(name.casefold() for name in column)
        column = tuple(spelling.setdefault(folded[: at + 1], name) for at, name in enumerate(column))
        found.add(folded[:1] if folded[:1] in (LENGTH, FILE) else column)
    return sorted(column for column in found if not any(column[:at] in found for at in range(1, len(column))))


def nest(arrays: Mapping[Column, Any]) -> dict[str, Any]:
    """Arrow arrays by their first names, with the fields of one column gathered in a struct."""
    import pyarrow as pa

    nested = {}
    for name in dict.fromkeys(column[0] for column in arrays):
        within = {column[1:]: array for column, array in arrays.items() if column[0] == name}
        if () in within:
            nested[name] = within[()]
        else:
            fields = nest(within)
            nested[name] = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return nested


def _with_type(kind: Any, filling: Any) -> Any:
    """An Arrow type, with `filling` where it has the type of null."""
    import pyarrow as pa

    if pa.types.is_list(kind):
        return pa.list_(_with_type(kind.value_type, filling))
    return filling if pa.types.is_null(kind) else kind


class Query:
    """A source's `where` and `repeats`. `option` names the source in messages.

    columns: all that they name, `LENGTH` and `FILE` included.
    """

    def __init__(self, option: str, where: str | None, repeats: str | None) -> None:
        self._where = Expression(f"{option}.where", where or "true")
        self._repeats = None if repeats is None else Expression(f"{option}.repeats", repeats)
        self.texts = where, repeats
        given = [each for each, text in ((self._where, where), (self._repeats, repeats)) if each and text]
        self.name = " with ".join(each.name for each in given)
        self.columns = distinct_columns(column for each in given for column in each.columns)
        # A case evaluates `repeats` only for the chosen documents, and gives null where `where` does.
        self._sql = f"select {self._where.sql} from documents"
        if self._repeats is not None:
            value = f"case __chosen when true then {self._repeats.sql}::double when false then 0 end"
            self._sql = f"select __chosen, {value} from (select *, {self._where.sql} as __chosen from documents)"

    def _run(self, arrays: Mapping[Column, Any]) -> Any:
        """A JSON column that has only nulls or empty lists here has no type, so it gets one that fits the SQL.

        Which one cannot change the result, since it has no values.
        """
        import pyarrow as pa

        spans = pa.list_(pa.list_(pa.float64()))
        kinds = (
            pa.null(),
            spans,
            spans.value_type,
            pa.float64(),
            pa.string(),
            pa.list_(pa.string()),
            pa.timestamp("us"),
        )
        untyped = [
            column
            for column, array in arrays.items()
            if isinstance(array, pa.Array) and _with_type(array.type, pa.string()) != array.type
        ]
        # First the choices in which all have one type.
        choices = chain(((kind,) * len(untyped) for kind in kinds), product(kinds, repeat=len(untyped)))
        errors = []
        for choice in islice(choices, _MAX_TYPE_TRIALS if untyped else 1):
            typed = {
                column: arrays[column].cast(_with_type(arrays[column].type, kind))
                for column, kind in zip(untyped, choice, strict=True)
            }
            with _database(os.getpid()).cursor() as cursor:
                cursor.register("documents", pa.table(nest({**arrays, **typed})))
                try:
                    return pa.table(cursor.sql(self._sql))
                except _duckdb().BinderException as error:
                    errors.append(error)
        raise errors[0]

    def evaluate(self, arrays: Mapping[Column, Any], count: int, place: str) -> tuple[np.ndarray, np.ndarray | None]:
        """For `count` documents: how often each comes, as booleans or as floats; and which are null, if any is.

        arrays: Arrow arrays. A column that is not among them is null.
        place: what messages call these documents.
        """
        import pyarrow as pa

        columns = {column: arrays.get(column, pa.nulls(count)) for column in self.columns}
        try:
            result = self._run(columns or {("nothing",): pa.nulls(count)})
        except (_duckdb().Error, pa.ArrowException, OSError) as error:
            raise ConfigError(f"{self.name} cannot be evaluated for {place}: {_first_line(error)}") from None
        if result.num_rows != count:
            raise ConfigError(f"{self.name} must give one value for each document.")
        chosen, values = result.column(0), result.column(-1 if self._repeats is None else 1)
        if chosen.type != pa.bool_() and chosen.null_count < count:
            raise ConfigError(f"{self._where.name} gives {chosen.type}, not true or false. Compare it with a value.")
        if self._repeats is None:
            values = values.cast(pa.bool_())
        if not values.null_count:
            return values.to_numpy(), None
        return values.fill_null(pa.scalar(0).cast(values.type)).to_numpy(), values.is_null().to_numpy()
