from pathlib import Path

import pytest

from benchmarks import machine, page

EMPTY = f"intro\n\n{page.MARKER}\n{page.MARKER}\n\n### After\n\n| a |\n"


def table(stamp, **ratios):
    return page.Table(stamp, [*page.speed_header([1, 2]), *page.speed_rows("job", [0.004, 0.002], 2, ratios)])


def test_writing_one_kind_keeps_the_others_and_the_prose():
    first, second = {"Products": table("v1", a=[3, 4])}, {"Products": table("v2", a=[5, 6])}
    text = page.rewritten(page.rewritten(EMPTY, "one", first), "two", second)
    assert list(page.read(text).items()) == [("two", second), ("one", first)]
    assert text.split(page.MARKER)[::2] == EMPTY.split(page.MARKER)[::2]
    assert list(page.read(page.rewritten(text, "one", second)).items()) == [("two", second), ("one", second)]
    assert list(page.read(page.rewritten(text, "forced", first, leading=False))) == ["two", "one", "forced"]


def test_writing_one_group_keeps_the_others_with_their_own_versions():
    old, new = table("old", a=[3, 4]), table("new", a=[5, 6])
    text = page.rewritten(EMPTY, "one", dict.fromkeys(["Frozen inference", "Products", "Operations"], old))
    assert text.count("old") == 1
    tables = page.read(page.rewritten(text, "one", {"Training steps": new, "Products": new}))["one"]
    expected = [("Products", new), ("Training steps", new), ("Operations", old), ("Frozen inference", old)]
    assert list(tables.items()) == expected


def test_the_fastest_peer_is_marked_and_charted_at_each_thread_count():
    steps = table("v1", slow=[10, 1.5], fast=[2, 3])
    assert steps.lines[2:] == [
        "| job | 4 / 2 | 2.00 | fast | **2.00** / 3.00 |",
        "|  |  |  | slow | 10.00 / **1.50** |",
    ]
    tables = {"Training steps": steps, page.GROUPS["twins"]: table("v1", twin=[1, 1])}
    assert page.against_fastest(tables) == {"job": {"1": (2, "fast"), "2": (1.5, "slow")}}


def test_the_real_page_survives_rewriting():
    text = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text(encoding="utf-8")
    assert page.read(text)
    for kind, tables in page.read(text).items():
        assert page.rewritten(text, kind, tables) == text and page.against_fastest(tables)


@pytest.mark.parametrize(
    ("vendor", "family", "model", "name"),
    [
        ("AuthenticAMD", "25", "1", "CPU (Zen 3)"),
        ("AuthenticAMD", "25", "17", "CPU (Zen 4)"),
        ("AuthenticAMD", "26", "2", "CPU (Zen 5)"),
        ("GenuineIntel", "6", "143", "CPU (family 6, model 143)"),
        ("", "", "", "CPU"),
    ],
)
def test_cpus_of_one_name_are_told_apart(vendor, family, model, name):
    info = {"model name": "CPU", "vendor_id": vendor, "cpu family": family, "model": model}
    assert machine.cpu_name(info) == name
