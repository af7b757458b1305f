import csv
import datetime
import json
import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opera_cli.parquet import CHUNK
from opera_cli.rows import read_rows
from opera_cli.writers import write_rows
from tests.cli.support import ROW, parse_jsonl

NAMES = ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.tsv", "a.parquet"]
TEXT = st.text(st.sampled_from("'=+-@1.e\"\\,;\t\r\n \0\u2028等a") | st.characters(codec="utf-8"))


@given(st.lists(st.fixed_dictionaries({"completion": TEXT, "note": TEXT}), min_size=1, max_size=3))
def test_any_text_comes_back_from_every_format(tmp_path, changes):
    rows = [ROW | change | {"reward": "1", "status": "ok"} for change in changes]
    for name in NAMES:
        write_rows(tmp_path / name, lambda: rows)
        assert [row.data for row in read_rows(tmp_path / name)] == rows


def test_json_keeps_each_numbers_spelling_and_stays_standard(tmp_path):
    kept = '"reference": 1.50, "exact": 0.10000000000000000001, "huge": 1e400, "half": "\\ud83d", "line": "\\u2028"'
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "p", "completion": "", {kept}, "x": [NaN, -Infinity]}}')
    write_rows(tmp_path / "out.jsonl", lambda: (row.data for row in read_rows(tmp_path / "in.jsonl")))
    text = (tmp_path / "out.jsonl").read_text()
    assert kept in text
    assert parse_jsonl(text)[0]["x"] == [None, -math.inf]


def test_parquets_own_types_reach_json_and_parquet(tmp_path):
    row = {"day": datetime.date(2026, 1, 2), "price": Decimal("1.50"), "blob": b"\xff\x00"}
    write_rows(tmp_path / "a.jsonl", lambda: [row])
    write_rows(tmp_path / "a.parquet", lambda: [row])
    assert (tmp_path / "a.jsonl").read_text() == '{"day": "2026-01-02", "price": 1.50, "blob": "/wA="}\n'
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == [row]


@pytest.mark.parametrize("gap", [0, CHUNK])
@pytest.mark.parametrize(
    "values, expected",
    [
        ([None, 1.5], [None, 1.5]),
        ([1, 0.5], [1.0, 0.5]),
        ([{"a": 1}, {"b": "x"}], [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        ([[], ["x"]], [[], ["x"]]),
        ([1, "x"], ["1", "x"]),
        ([0.5, True], ["0.5", "true"]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([{}, {}], ["{}", "{}"]),
        (["x", [{"role": "user"}]], ["x", '[{"role": "user"}]']),
        ([[1, "x"], None], ['[1, "x"]', None]),
        ([[0.5, True], None], ["[0.5, true]", None]),
        (["\ud83d", "x"], ["\\ud83d", "x"]),
    ],
)
def test_parquet_holds_ragged_and_mixed_columns(tmp_path, values, expected, gap):
    rows = [{"n": 0, "x": values[0]}, *[{"n": 1}] * gap, {"n": 2, "x": values[1]}]
    write_rows(tmp_path / "a.parquet", lambda: rows)
    table = pq.read_table(tmp_path / "a.parquet")
    first, *_, last = table["x"].to_pylist()
    assert json.dumps([first, last]) == json.dumps(expected)
    assert (table["n"].type, len(table)) == (pa.int64(), len(rows))


def test_csv_has_every_column_and_no_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1"]
    rows = [*({"=text": text} for text in formulas), {"=text": "-5", "late": -1.5e-07, "list": [1, None]}]
    write_rows(tmp_path / "a.csv", lambda: rows)
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["'=text", "late", "list"],
            *([f"'{text}", "", ""] for text in formulas),
            ["-5", "-1.5e-07", "[1, null]"],
        ]


@pytest.mark.parametrize("name", NAMES)
def test_a_failed_write_leaves_the_old_file(tmp_path, name):
    def rows():
        yield ROW
        raise OSError(28, "No space left on device")

    (tmp_path / name).write_text("old")
    with pytest.raises(OSError, match=f"No space left on device: '.*{name}'"):
        write_rows(tmp_path / name, rows)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}


def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path):
    target, link = tmp_path / "private.jsonl", tmp_path / "link.jsonl"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_rows(link, lambda: [ROW])
    assert link.is_symlink()
    assert (parse_jsonl(target.read_text()), target.stat().st_mode & 0o777) == ([ROW], 0o600)
