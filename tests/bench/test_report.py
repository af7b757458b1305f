"""The report's arithmetic and verdicts, on made-up results."""

import json

import pytest

from bench import report

SETTING = {"threads": 2, "vectors": "AVX2", "gpu": None, "versions": {"torch": "2"}, "seed": 0, "smoke": False}


def record(peer, seconds=None, *, targets=(), **more):
    outcome = {"seconds": seconds, "peak_bytes": 2e6} if seconds else {"missing": "needs a GPU"}
    kind = {"ours": "ours", "products": "limit"}.get(peer, "peer")
    case = {"function": "opera", "device": "cpu", "case": "rows=3", "targets": list(targets)}
    return case | {"peer": peer, "kind": kind} | outcome | more


@pytest.fixture
def page(tmp_path):
    """The page that the report makes of some runs, each a list of records."""

    def page(*runs):
        path = tmp_path / "page.md"
        path.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
        files = [tmp_path / f"{i}.json" for i in range(len(runs))]
        for file, records in zip(files, runs, strict=True):
            machine = {"cpu": {"brand_raw": "A chip"}}
            file.write_text(
                json.dumps({"records": records, "setting": SETTING, "machine_info": machine, "datetime": ""})
            )
        report.main([*map(str, files), "--page", str(path)])
        return path.read_text()

    return page


@pytest.mark.parametrize(
    ("seconds", "ending"),
    [
        (4, "1.50× | 3.00× | 6.00× | **must missed** |"),
        (2, "3.00× | 3.00× | 6.00× | must met, goal missed |"),
        (1, "6.00× | 3.00× | 6.00× | goal met |"),
        (None, "– | 3.00× | 6.00× | unmeasured |"),
    ],
)
def test_a_target_is_held_against_the_fastest_of_its_peers(page, seconds, ending):
    targets = [{"against": ["slow", "fast"], "must": 3, "goal": 6}]
    assert ending in page([record("slow", 60, targets=targets), record("fast", 6), record("ours", seconds)])


def test_a_faster_peer_is_a_loss_and_a_limit_is_not(page):
    text = page([record("trl", 1), record("eager", 8), record("products", 0.5), record("ours", 2)])
    assert "| `opera` | CPU, rows 3 | trl | **0.50×** |" in text


def test_the_ablation_multiplies_to_the_whole(page):
    stages = {"authors": 24, "kv_loop": 12, "kv_loop_needed": 4, "ours": 1}
    text = page([record(name, seconds, token_ratio=5) for name, seconds in stages.items()])
    assert "| 5.00× | 2.00× | 3.00× | 4.00× | 24.0× |" in text


def test_no_ratio_mixes_two_runs_and_a_skip_erases_nothing(page):
    text = page([record("trl", 7), record("ours", 1)], [record("eager", 6), record("ours", 2)], [record("ours")])
    assert "| CPU, rows 3 | 2.00 s, 2 MB | 3.00×, 2 MB |" in text
    assert "trl" not in text


def test_only_the_marked_block_changes(page, tmp_path):
    text = page([record("eager", 2), record("cce"), record("ours", 1)])
    assert text.startswith(f"before\n{report.START}") and text.endswith(f"{report.END}\nafter\n")
    assert "stale" not in text
    assert "| CPU cases: needs a GPU | `opera` | cce |" in text
    assert (tmp_path / report.CHART).read_bytes().startswith(b"\x89PNG")


def test_another_kind_of_file_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit, match="1"):
        report.main([str(tmp_path / "other.json"), "--page", str(tmp_path / "page.md")])
    assert "other.json to come from `pytest bench/" in capsys.readouterr().err
