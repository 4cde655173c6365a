"""The build backend: maturin's, with the `rankrun` binary added as a script, and its crates' licences.

Maturin packs either an extension or a binary. A console script would put Python's start-up, and
its signal settings, in front of every job. `RANKRUN_BINARY` names a binary that is already built.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

# Under `data` of pyproject.toml.
SCRIPTS = Path("target/wheel/scripts")
NOTICES = Path("target/wheel/data/share/doc/rankrun/notices")

os.environ.setdefault("MATURIN_NO_MISSING_BUILD_BACKEND_WARNING", "1")


def build_binary() -> str:
    if shutil.which("cargo") is None:
        raise SystemExit("rankrun is built with Rust, and there is no cargo\n  help: see https://rustup.rs")
    command = "cargo build --locked --release --package rankrun --message-format json-render-diagnostics"
    messages = subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
    (binary,) = filter(None, (json.loads(line).get("executable") for line in messages.splitlines()))
    return str(binary)


def build_wheel(*arguments: Any, **options: Any) -> Any:
    SCRIPTS.mkdir(parents=True, exist_ok=True)
    shutil.copy(os.environ.get("RANKRUN_BINARY") or build_binary(), SCRIPTS / "rankrun")
    NOTICES.parent.mkdir(parents=True, exist_ok=True)
    NOTICES.write_bytes(subprocess.check_output(["packaging/notices", "rankrun", "rankrun-python"]))
    return maturin.build_wheel(*arguments, **options)


def build_sdist(*arguments: Any, **options: Any) -> Any:
    SCRIPTS.mkdir(parents=True, exist_ok=True)
    return maturin.build_sdist(*arguments, **options)
