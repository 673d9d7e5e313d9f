from types import SimpleNamespace

from flows.cli import progress


def test_reporter_prints_one_line_per_minute_when_stderr_is_not_a_terminal(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    with progress.open_progress_reporter() as reporter:
        reporter.report_progress("Checking", 5, 5)
        for now in range(150):
            reporter.report_progress("Training", now, 200)
        first_line, second_line = capsys.readouterr().err.splitlines()
    assert first_line.startswith("Training")
    assert "60/200" in first_line
    assert "120/200" in second_line
