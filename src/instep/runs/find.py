"""Which suite or run a user means by `latest`, a suite's name, or a run's id."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from instep.errors import InputError
from instep.histories.frame import listed
from instep.records.paths import user_path
from instep.records.store import RunFolder, home
from instep.runs.owners import Checkout, Owner
from instep.runs.past import runs_of
from instep.runs.store import stored_runs
from instep.runs.stored_files import read_owner, read_result

LATEST = "latest"


@dataclass(frozen=True)
class FoundRun:
    folder: RunFolder
    owner: Owner | None  # where its suite is today


def suites_named(name: str | None) -> list[Owner]:
    """The suites of all projects that have runs, the one that ran last first, and each where it is today."""
    here, stored = Path.cwd(), []
    for run in stored_runs(name):
        with suppress(InputError):  # `runs_of` refuses it where it matters
            stored.append(read_owner(run))
    checkout = Checkout.around(here)
    found = (owner.followed_to(checkout) for owner in dict.fromkeys(stored) if owner)
    return [owner if owner.folder else replace(owner, folder=str(here)) for owner in found]


def suite_here(name: str | None) -> Owner | None:
    """The working folder's suite that ran last. Failing that, one that was run from here, or is in this checkout."""
    here, known = Path.cwd(), suites_named(name)
    meant = [owner for owner in known if str(here) in (owner.folder, owner.started_in)]
    if not meant and not is_project(here) and (checkout := Checkout.around(here)):
        inside = (owner for owner in known if Path(owner.folder).is_relative_to(checkout.top))
        meant = [one for one in inside if here.is_relative_to(one.folder) or Path(one.folder).is_relative_to(here)]
    if meant and meant[0].folder != str(here) and len({owner.folder for owner in meant}) > 1:
        suites = listed(dict.fromkeys(str(owner.path) for owner in meant), 5)
        raise InputError(f"Here, `{name or LATEST}` could mean several projects: {suites}. Give the suite's file.")
    return meant[0].refreshed() if meant else None


def is_project(folder: Path) -> bool:
    return (folder / "suite.yaml").exists()


def latest_run(suite: Owner) -> FoundRun:
    if not (runs := runs_of(suite, strict=True)):
        raise InputError(
            f"The suite {suite.name} of {suite.folder} has no run in {home()}. Make one with `instep run`."
        )
    return FoundRun(runs[0], suite)


def find_run(given: str) -> FoundRun:
    """By its folder or result file, by its id or either end of it, or the latest here: of a named suite, or of all."""
    path = user_path(given)
    if path.name == RunFolder(path).result.name and RunFolder(path.parent).cases():
        path = path.parent
    if path.is_dir() and RunFolder(path).result.exists():
        return _located(RunFolder(path.resolve()))
    if path.is_file():
        result = read_result(path, "Give a run's id or folder.")
        if not (result and result.suite_file):
            raise InputError(f"{path} is not the result of a suite's run. Only runs of `instep run` can be accepted.")
        return _located(RunFolder(Path(result.folder)))
    if suite := suite_here(None if given == LATEST else given):
        return latest_run(suite)
    suite = suite_here(None) if given != LATEST else None
    own = runs_of(suite) if suite else []
    found = [run for run in stored_runs() if given in (run.id, run.id.rpartition("-")[2])]
    found = found or [run for run in own if given and (run.id.startswith(given) or run.id.endswith(given))]
    if len(found) == 1:
        return _located(found[0])
    for run in [] if found else stored_runs(None if given == LATEST else given)[:1]:
        read_owner(run)  # its damage may be why it wasn't found
    problem = f"{len(found)} runs match {given}" if found else f"The project in {Path.cwd()} has no run `{given}`"
    newest = f" The newest are {listed((run.id for run in found or own), 5)}." if found or own else ""
    raise InputError(f"{problem} in {home()}. Give a suite's file, or a run's id or folder.{newest}")


def _located(run: RunFolder) -> FoundRun:
    owner = read_owner(run)
    return FoundRun(run, owner and owner.followed_to(Checkout.around(Path.cwd())))
