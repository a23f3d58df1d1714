import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def dscd_command(tmp_path):
    """Runs the installed `dscd` in a scratch folder, with a scratch cache."""

    def run(*arguments, stdin="", **environment):
        return subprocess.run(
            [Path(sys.executable).with_name("dscd"), *map(str, arguments)],
            cwd=tmp_path,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            env=os.environ | {"DSCD_CACHE": str(tmp_path / ".cache")} | environment,
        )

    return run
