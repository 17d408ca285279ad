import io

import pytest

from genloader import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def shown(monkeypatch, output):
    monkeypatch.setattr("sys.stderr", output)
    with progress_bar.progress_bar("Indexing", 3) as bar:
        bar.update(3)
    return output.getvalue()


@pytest.mark.parametrize(("output", "is_shown"), [(Terminal, True), (Notebook, True), (io.StringIO, False)])
def test_slow_work_has_a_bar_except_in_a_log(monkeypatch, output, is_shown):
    monkeypatch.setattr(progress_bar, "DELAY_S", 0)
    assert ("Indexing" in shown(monkeypatch, output())) == is_shown


def test_quick_work_has_no_bar(monkeypatch):
    assert shown(monkeypatch, Terminal()) == ""
