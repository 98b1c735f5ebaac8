"""Makes runs and lists them. `records.store` names their folders and files."""

import json
import secrets
from datetime import UTC, datetime
from pathlib import Path

from instep.errors import InputError
from instep.records.folders import write_whole
from instep.records.privacy import keep_private, make_private_folder
from instep.records.results import Result
from instep.records.store import RunFolder, home, runs_folder, suite_folder
from instep.runs.owners import Owner

_RUN_ID = "[0-9]*-*-*"


def create_run(owner: Owner | str, mark: str = "") -> RunFolder:
    """A new run of a suite, or of the named command. Run ids sort by time, and end in `mark`."""
    run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{mark or secrets.token_hex(3)}"
    run = RunFolder(suite_folder(owner if isinstance(owner, str) else owner.name) / run_id)
    try:
        keep_private(home())
        make_private_folder(run.root)
        if isinstance(owner, Owner):
            owner.write(run.owner)
    except OSError as error:
        raise InputError(f"Can't make {run.root}: {error.strerror}. Set INSTEP_HOME to a writable folder.") from None
    return run


def stored_runs(name: str | None = None) -> list[RunFolder]:
    """The runs of all projects' suites of that name, or of any name. The newest come first."""
    paths = runs_folder().glob(f"*/{_RUN_ID}/") if name is None else suite_folder(name).glob(f"{_RUN_ID}/")
    return [RunFolder(path) for path in sorted(paths, key=lambda path: path.name, reverse=True)]


def result_text(result: Result) -> str:
    return json.dumps(result.to_json(), indent=1, allow_nan=False) + "\n"


def write_result(path: Path, result: Result) -> None:
    write_whole(path, result_text(result))
