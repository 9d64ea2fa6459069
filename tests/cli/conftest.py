import json

import pytest

from minidl.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line, and gives what it printed: parsed under --json, and the one message if it is to fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIDL_BACKEND", "reference")

    def run(line, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(line.split() if isinstance(line, str) else line)
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        if code:
            assert (out, err.count("Error: ")) == ("", 1)
            return err
        return json.loads(out) if "--json" in line else out

    return run
