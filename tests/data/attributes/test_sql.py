"""An expression is one deterministic expression over one document's columns."""

import os

import pyarrow as pa
import pytest

from hyper_parallel.data.attributes.sql import Query, _database
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.mixture.exclusion import read_limits

duckdb = pytest.importorskip("duckdb")


@pytest.mark.parametrize(
    ("where", "columns"),
    [
        ("a.b['c'][1] > 0 and A.d < 1 -- why", [("a", "b", "c"), ("a", "d")]),
        ("a.b > 0 and a is not null and LENGTH > 1", [("a",), ("length",)]),
        ("list_max(list_transform(spans, lambda s: s[3] * weight)) > 0", [("spans",), ("weight",)]),
        ("(meta->'a'->>'b') = lang.lower()", [("lang",), ("meta",)]),
        ("url not like '%;)%' and year(day) > 2020 and strftime(day, '%Y') > '2'", [("day",), ("url",)]),
    ],
)
def test_the_columns_of_an_expression_are_found(where, columns):
    assert Query("data", where, None).columns == columns


@pytest.mark.parametrize(
    ("where", "message"),
    [
        *((text, "not one SQL expression") for text in ("a >", "a, b", "a; select 1", "a) or (b", "a from t", "a;")),
        *((f"{call} > 0", "not deterministic") for call in ("random()", "now()", "current_date", "uuid()", "today()")),
        ("day > pg_postmaster_start_time()", "not deterministic"),
        ("a > avg(a)", "looks beyond one document"),
        ("unnest(a) > 0", "looks beyond one document"),
        ("row_number() over () < 5", "a window function"),
        ("a in (select a from 'other.csv')", "a subquery"),
        ("a = ?", "a parameter"),
        ("a + 1", "gives int.*not true or false"),
        ("no_such_function(a)", "cannot be evaluated for s0: .*no_such_function"),
    ],
)
def test_anything_else_is_refused(where, message):
    with pytest.raises(ConfigError, match=rf"data.where=.*{message}"):
        Query("data", where, None).evaluate({("a",): pa.array([1, 2])}, 2, "s0")


def test_the_database_reads_no_file_and_keeps_its_settings(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with _database(os.getpid()).cursor() as cursor:
        with pytest.raises(duckdb.PermissionException):
            cursor.execute("select * from read_csv(?)", [str(tmp_path / "a.csv")])
        with pytest.raises(duckdb.Error, match="locked"):
            cursor.execute("set autoload_known_extensions = true")


def test_repeats_are_evaluated_only_for_the_chosen_documents():
    values, nulls = Query("data", "a > 0", "log2(a)").evaluate({("a",): pa.array([0, 4, None])}, 3, "s0")
    assert (values.tolist(), nulls.tolist()) == ([0, 2, 0], [False, False, True])


def test_a_division_by_0_passes_no_threshold():
    values, nulls = Query("data", "a / a > 0.5", None).evaluate({("a",): pa.array([0.0, 4.0])}, 2, "s0")
    assert (values.tolist(), nulls.tolist()) == ([False, True], [True, False])


def test_columns_without_values_fit_any_expression():
    query = Query("data", "coalesce(a[1][3] > 0.5, b[1][3] > 0.5, c like 'x%', year(d) > 1, e)", None)
    values, _ = query.evaluate({("a",): pa.array([[], None]), ("e",): pa.array([True, False])}, 2, "s0")
    assert values.tolist() == [True, False]


def test_a_number_is_sql_and_a_list_is_not():
    assert read_limits("data", repeats=0.5).repeats == "0.5"
    with pytest.raises(ConfigError, match=r"data.where must be an SQL expression"):
        read_limits("data", where=["a > 1"])
