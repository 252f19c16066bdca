import json
import sys
from types import SimpleNamespace

import pytest

from evenbatch.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the command in `tmp_path`. `status` is 0, or the message that it exits with."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["evenbatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        result = json.loads(out) if "--json" in arguments and not ended.value.code else None
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err, result=result)

    return run
