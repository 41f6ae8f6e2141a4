import pytest

from mlfleet.cli import main


@pytest.mark.live
def test_neither_harms_the_other_and_each_clears_up_its_own(machine_to_myself, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with machine_to_myself():
        code = main(["drill", "--two-airflows"])
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines() if line.startswith(("staging ", "production "))]
    assert (code, rows) == (
        0,
        [[name, "1", "1", "2", "1", "1", "0", "0", "0"] for name in ("staging", "production")],
    ), printed
