import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opera_cli.readers import MAX_ROW_SIZE
from opera_cli.rows import parse_map, read_rows
from opera_cli.terminal import UserError
from tests.cli.support import ROW, write_jsonl

HEADER = ["prompt", "completion", "reference", "task_type"]
CELLS = [
    ['Say "a, b; c".', "<think>\n等等\u2028x\n\nBut\ty\n</think>\n\n7", "007", "open"],
    ["Halve 3.", " leading space", "1.50", "math"],
]
LINES = [json.dumps(dict(zip(HEADER, cells, strict=True)), ensure_ascii=False) for cells in CELLS]
JSONL = "\n".join(LINES) + "\n"
GOOD = json.dumps(ROW)


def table(rows=(HEADER, *CELLS), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(path, **options))


SAVED = {
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + " \n\n".join(LINES),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "keys.jsonl": JSONL.replace('"prompt"', '"Prompt "').replace("task_type", "Task Type"),
    "labels.jsonl": JSONL.replace('"math"', '" Ｍath. "'),
    "array.jsonl": f"[{','.join(LINES)}]",
    "indented.json": json.dumps([json.loads(line) for line in LINES], indent=2),
    "lines.json": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "clean.csv": table(),
    "UPPER.CSV.GZ": gzip.compress(table().encode()),
    "excel.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "clean.tsv": table(delimiter="\t"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header.csv": table([[" PROMPT", "Completion ", "Reference", "Task-Type"], *CELLS]),
    "title.csv": 'Prompt, and "more\n\n' + table(),
    "padded.csv": table([[*HEADER, ""], [*CELLS[0], ""], [], [*CELLS[1], ""], [""] * 5]),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name):
    rows = read(tmp_path / name, SAVED[name])
    assert [[row.prompt, row.completion, row.reference, row.task_type] for row in rows] == CELLS


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SAVED["bom.jsonl"].encode()), encoding="ascii"))
    assert [(row.where, row.completion) for row in read_rows("-")] == [
        ("standard input, row 1", CELLS[0][1]),
        ("standard input, row 2", CELLS[1][1]),
    ]


@pytest.mark.parametrize("number", ["1.50", "72", "72.0", "1e3", "-0.10", "123456789012345678901234567890"])
def test_a_json_number_as_the_reference_keeps_its_spelling(tmp_path, number):
    [row] = read(tmp_path / "a.jsonl", f'{{"prompt": "p", "completion": "", "reference": {number}}}')
    assert row.reference == number


@pytest.mark.parametrize(
    "column, text",
    [
        (pa.array([72]), "72"),
        (pa.array([72.0]), "72"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array(["1.50"]).cast(pa.decimal128(5, 2)), "1.50"),
    ],
)
def test_a_parquet_number_as_the_reference(tmp_path, column, text):
    pq.write_table(pa.table({"prompt": ["p"], "completion": ["c"], "reference": column}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0].reference == text


def test_verl_rows_in_parquet(tmp_path):
    prompt = [{"role": "system", "content": "Be brief.", "name": "a"}, {"role": "user", "content": "5 + 7?"}]
    verl = {"prompt": prompt, "reward_model": {"ground_truth": "12", "task_type": "math"}}
    pq.write_table(pa.Table.from_pylist([verl]), tmp_path / "a.parquet")
    [row] = read(tmp_path / "a.parquet", required=("reference",))
    assert (row.prompt, row.completion, row.reference, row.task_type) == (prompt, None, "12", "math")


def test_messages_in_parts_and_in_a_cell(tmp_path):
    prompt = [{"role": "user", "content": [{"type": "text", "text": "5 + "}, {"type": "text", "text": "7?"}]}]
    completion = [{"role": "assistant", "reasoning_content": "Add.", "content": None}]
    cells = [json.dumps(prompt), json.dumps(completion), '{"ground_truth": 1.50}']
    [row] = read(tmp_path / "a.csv", table([["prompt", "completion", "reward_model"], cells]))
    assert row.prompt == [{"role": "user", "content": "5 + 7?"}]
    assert row.completion == [{"role": "assistant", "reasoning_content": "Add.", "content": ""}]
    assert row.reference == "1.50"


def test_map_names_other_columns_and_reaches_into_objects(tmp_path):
    data = {"Question": "p", "completion": "c", "reference": "not this", "info": {"answer": "a"}}
    mapping = parse_map(["prompt=question", "reference=info.answer"])
    [row] = read(write_jsonl(tmp_path / "a.jsonl", [data]), mapping=mapping)
    assert (row.prompt, row.reference, row.data) == ("p", "a", data)
    with pytest.raises(UserError, match="no row has the column 'gruop'"):
        read(tmp_path / "a.jsonl", mapping=mapping | {"group": "gruop"})
    with pytest.raises(UserError, match="among prompt, completion, reference, group, task_type; got 'answer=x'"):
        parse_map(["answer=x"])


def test_group_keys(tmp_path):
    as_messages = {"prompt": [{"role": "user", "content": ROW["prompt"]}]}
    changes = [{}, {"group": float("nan")}, as_messages, {"reference": "13"}, {"group": 1}, {"group": "1 "}]
    changes += [{"group": "é"}, {"group": "e\u0301"}]
    keys = [row.group_key for row in read(write_jsonl(tmp_path / "a.jsonl", [ROW | change for change in changes]))]
    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 4, 4, 6, 6]


def test_values_may_cross_the_readers_window(tmp_path):
    rows = [ROW | {"completion": "等\\" * length, "x": [1.5e-7, True, None]} for length in range(0, 40_000, 997)]
    assert [row.data for row in read(tmp_path / "a.json", json.dumps(rows, indent=1))] == rows


def second(**change):
    return f"{GOOD}\n{json.dumps(ROW | change)}\n{GOOD}\n"


REFUSED = [
    ("a.jsonl", f'{GOOD}\n\n{{"prompt": "p"}}', ", row 2 (line 3): missing field 'completion' (the row has 'prompt')"),
    ("a.jsonl", f"{GOOD}\n{GOOD[:-1]}\n{GOOD}\n", ", row 2: broken JSON"),
    ("a.jsonl", f"{GOOD}\n{GOOD[:20]}", ", row 2: broken JSON (Unterminated string"),
    ("a.jsonl", f"{GOOD}\n[1]", ", row 2: expected an object"),
    ("a.jsonl", GOOD[:-1] + ', "reference": "13"}', ", row 1: the key 'reference' appears twice"),
    ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', ", row 1: both 'Prompt' and 'PROMPT' could be"),
    ("a.jsonl", second(reference=" \n"), ", row 2: 'reference' is empty"),
    ("a.jsonl", second(reference=float("nan")), ", row 2: 'reference' is null"),
    ("a.jsonl", second(reference=["1", "2"]), ", row 2: expected 'reference' to be text or a number"),
    ("a.jsonl", second(completion=None), ", row 2: 'completion' is null"),
    ("a.jsonl", second(completion=["a", "b"]), ", row 2: expected 'completion' to be text or messages"),
    ("a.jsonl", second(completion="cut \ud83d"), ", row 2: 'completion' holds half of a character"),
    ("a.jsonl", second(prompt=[{"content": "p"}]), ", row 2: expected 'prompt.role' to be text"),
    ("a.jsonl", second(x=json.loads("[" * 40 + "]" * 40)), ", row 2: lists and objects are nested deeper"),
    ("a.jsonl", '{"x": ' + "[" * 300_000, ", row 1: lists and objects are nested deeper"),
    ("a.jsonl", second(prompt="caf#").encode().replace(b"#", b"\xe9"), ", row 2: the byte 0xe9 is not UTF-8"),
    ("a.jsonl", JSONL.encode("utf-16"), ", row 1: the byte 0xff is not UTF-8"),
    ("a.jsonl", "\n\n", ": no rows"),
    ("a.json", f"[{GOOD},\n{GOOD}", ", row 3 (line 2): broken JSON (unexpected end of the file)"),
    ("a.json", f"[{GOOD}]\n[{GOOD}]", ", row 2: broken JSON (unexpected '[')"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], ", row 1: Compressed file ended"),
    ("a.jsonl.gz", JSONL, ", row 1: Not a gzipped file"),
    ("a.parquet", JSONL, ", row 1: Parquet magic bytes not found"),
    ("a.csv", "prompt,completion,reference\np,c,1,000\n", ", row 1 (line 2): 4 cells under 3 columns"),
    ("a.csv", 'prompt,completion,reference\np,c,r\np,"c,r\n', ", row 2 (line 3): broken CSV"),
    ("a.csv", "prompt,completion,reference,reference\n", ", row 1: the column 'reference' appears twice"),
    ("a.csv", "q,a\n1,2\n", ": no header in the first 50 lines"),
    ("a.csv", table().encode("gbk", "ignore"), ", row 1 (line 2): the byte 0xb5 is not UTF-8"),
    ("a.csv", table([HEADER, [str([{"role": "user", "content": "p"}]), "c", "r"]]), ", row 1 (line 2): messages or"),
    ("absent.jsonl", None, ": No such file or directory"),
]


@pytest.mark.parametrize("name, content, message", REFUSED, ids=[message for *_, message in REFUSED])
def test_a_refusal_names_the_file_the_row_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=re.escape(f"{tmp_path / name}{message}")):
        read(tmp_path / name, content)


@pytest.mark.parametrize("name, start", [("a.jsonl.gz", '{"prompt": "'), ("a.csv.gz", "prompt,reference\n")])
def test_a_row_over_the_limit_is_refused_before_its_end(tmp_path, name, start):
    endless = gzip.compress(start.encode()) + gzip.compress(b"a" * MAX_ROW_SIZE, 1) * 3 + b"never reached"
    with pytest.raises(UserError, match="row 1: the row is over the limit of 16,000,000 characters"):
        read(tmp_path / name, endless)


KEYS = st.sampled_from(["role", "content", "reasoning_content", "text", "ground_truth", "task_type"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=())),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
RECORDS = st.dictionaries(st.sampled_from([*HEADER, "group", "reward_model"]), VALUES, max_size=2)
PARQUET = io.BytesIO()
pq.write_table(pa.Table.from_pylist([ROW]), PARQUET)
DAMAGED = st.builds(
    lambda whole, at, length, junk: whole[:at] + junk + whole[at + length :],
    st.sampled_from([JSONL.encode(), table().encode(), SAVED["packed.jsonl.gz"], PARQUET.getvalue()]),
    st.integers(-900, 250),
    st.integers(0, 4),
    st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\n", b"\r", b"[", b"]", b"{", b"\0"]),
)


@settings(max_examples=300)
@given(st.binary() | st.text().map(str.encode) | DAMAGED | RECORDS.map(lambda r: json.dumps(ROW | r).encode()))
def test_any_file_gives_rows_or_a_named_refusal(tmp_path, content):
    for name in ("a.jsonl", "a.jsonl.gz", "a.csv", "a.tsv", "a.parquet"):
        try:
            rows = read(tmp_path / name, content)
        except UserError as error:
            assert str(error).startswith(str(tmp_path / name))
        else:
            assert rows and all(row.prompt and row.reference.strip() and row.completion is not None for row in rows)


def test_token_ids_in_a_cell_are_ids_in_a_completion_and_text_elsewhere(tmp_path):
    (row,) = read(tmp_path / "ids.csv", table([HEADER, ["[1, 2]", "[5, 60,7]", "[3]", ""]]))
    assert (row.prompt, row.completion, row.reference) == ("[1, 2]", [5, 60, 7], "[3]")
    text, ids = ["a", "Text", "b", ""], ["a", "[1, 2]", "b", ""]
    assert read(tmp_path / "text.csv", table([HEADER, text, ids]))[1].completion == "[1, 2]"
    with pytest.raises(UserError, match=r"row 2.*expected token ids, as in the first completion, got 'Text'"):
        read(tmp_path / "mixed.csv", table([HEADER, ids, text]))
    pq.write_table(pa.Table.from_pylist([ROW | {"completion": "[1, 2]"}]), tmp_path / "text.parquet")
    assert read(tmp_path / "text.parquet")[0].completion == "[1, 2]"


def test_a_completion_is_one_message_with_its_reasoning_under_any_servers_name(tmp_path):
    messages = [{"thinking": "Hmm."}, {"content": "7"}]
    with pytest.raises(UserError, match="row 2: expected one message as the completion, got 2"):
        read(write_jsonl(tmp_path / "rows.jsonl", [ROW | {"completion": messages[:count]} for count in (1, 2)]))
