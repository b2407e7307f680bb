import json

from onediff_sd.bench.tables import tables
from onediff_sd.cli import main

SETTING = {"height": 1024, "width": 1024, "text": 77, "frames": 1, "tiny": False}


def rows(table):
    """By their first cell, and then by their column's title."""
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {line[0]: dict(zip(header, line)) for line in lines}


def with_setting(**variants):
    return {name.replace("_", "-"): figures | {"setting": SETTING} for name, figures in variants.items()}


def test_steps_are_compared_with_the_full_compile_and_the_fastest_peer():
    figures = with_setting(full={"step_ms": 30.0}, full_fp8={"step_ms": 24.0}, int8={"step_ms": 20.0, "error": 0.03})
    title, table, target = tables("sdxl", figures)
    assert title == "sdxl: 1024\u00d71024, 77 tokens"
    assert rows(table)["int8"] == {
        "Variant": "int8",
        "Step": "20.00 ms (1.50\u00d7)",
        "Over the fastest peer": "1.20\u00d7 full-fp8",
        "Error": "0.0300",
    }
    assert target == "int8 over full: 1.50\u00d7. Target: at least 1.8\u00d7, missed."


def test_a_start_beside_other_processes_is_marked_and_not_compared():
    figures = with_setting(full={"cold_s": 80.0}, regional={"cold_s": 10.0}) | {"aot": {"failed": {"step": "No."}}}
    _, table = tables("wan", figures)
    assert rows(table)["regional"]["Cold start"] == "10.0 s (8.00\u00d7)"
    figures["regional"]["side_by_side"] = True
    _, table, note = tables("wan", figures)
    assert rows(table)["regional"]["Cold start"] == "10.0 s*"
    assert note.startswith("* Prepared beside other processes")


def test_image_rows_are_held_against_their_targets():
    ours = {
        "Pipeline, 1 step": 40.0,
        "Pipeline, 20 steps": 400.0,
        "One ControlNet": 640.0,
        "then A, used before": 20.0,
        "Offloaded": 3000.0,  # its baseline has failed
    }
    (table,) = tables("sdxl", {"int8": {"images": ours}, "full": {"images": {"Pipeline, 1 step": 100.0}}})
    assert {name: (row["Ratio"], row["Target"]) for name, row in rows(table).items()} == {
        "Pipeline, 1 step": ("2.50\u00d7", "at least 2.2\u00d7, met"),
        "Pipeline, 20 steps": ("", ""),
        "One ControlNet": ("1.60", "at most 1.5, missed"),
        "then A, used before": ("", "at most 50 ms, met"),
        "Offloaded": ("", ""),
    }


def test_the_file_of_a_run_that_was_cut_short_is_shown(tmp_path, capsys):
    figures = with_setting(eager={"step_ms": 9.0}, int8={"cold_s": 12.0}) | {"full": {"failed": {"step": "No."}}}
    path = tmp_path / "figures.json"
    path.write_text(json.dumps({"machine": {"device": "CPU"}, "results": {"sd15": figures, "sdxl": {}}}))
    assert main(["bench", "--show", str(path)]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("9.00 ms", "12.0 s", "Failed: full on sd15 (step)"))
    path.write_text("[]")
    assert main(["bench", "--show", str(path)]) == 1
    assert "does not hold figures" in capsys.readouterr().err
