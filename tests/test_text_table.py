import pytest

from dlrm.text_table import format_table


def test_names_go_left_and_numbers_right_under_headings_of_two_lines():
    rows = [["top", "1,024", "3"], ["  広告", "7", ""]]
    assert format_table(["layer", "rows", "peak\nMB"], rows).splitlines() == [
        "               peak",
        "layer    rows    MB",
        "top     1,024     3",
        "  広告      7",
    ]


def test_empty_headings_take_no_line():
    assert format_table(["", ""], [["auc", "0.75"], ["rows", "9"]], 2) == "auc   0.75\nrows  9"


@pytest.mark.parametrize("terminal", ["xterm-256color", "dumb"])
def test_text_is_not_interpreted_wrapped_or_coloured(monkeypatch, terminal):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal}.items():
        monkeypatch.setenv(name, value)
    text = "[bold]a[/b] :smile: 12 https://example.com " * 20 + "end"
    assert format_table([text], [[text]]) == f"{text}\n{text}"
