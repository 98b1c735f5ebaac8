"""What has changed since the last good run, in the lines that every report shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from instep.records.changes import ChangedFile, Changes, Commit, Untold
from instep.records.numbers import counted

MOST_SHOWN = 10  # of each list
FINDS_THE_COMMIT = "To find the commit that changed the maths:"
_LONGEST_SUBJECT = 100
_UNTOLD: dict[Untold, str] = {
    "no-repository": "Commits and files can't be listed: the suite is in no git repository.",
    "no-commit-recorded": "Commits and files can't be listed: that run recorded no commit.",
    "commit-unknown": "Commits and files can't be listed: this clone lacks that commit. Fetch the whole history.",
}


@dataclass(frozen=True)
class Topic:
    sentence: str
    items: list[str] = field(default_factory=list)  # users' text, a line each


def heading(changes: Changes) -> str:
    good = changes.since
    run = "the baseline's run" if good.is_baseline else "the last good run"
    commit = f"commit {good.commit[:12]}{' with uncommitted changes' * good.uncommitted_changes}" if good.commit else ""
    known_by = ", at ".join(filter(None, (good.run, commit)))
    return f"Since {run}{f' ({known_by})' if known_by else ''}:"


def topics(changes: Changes, most: int = MOST_SHOWN) -> list[Topic]:
    history = [Topic(_UNTOLD[changes.untold])] if changes.untold else [*_commits(changes, most), *_files(changes, most)]
    return [*history, _packages(changes, most)]


def as_lines(changes: Changes, most: int = MOST_SHOWN) -> list[str]:
    lines = [heading(changes)]
    for topic in topics(changes, most):
        lines += [f"  {topic.sentence}", *(f"    {item}" for item in topic.items)]
    return lines + ([FINDS_THE_COMMIT, f"  {changes.bisect}"] if changes.bisect else [])


def commit_line(commit: Commit) -> str:
    subject = commit.subject[:_LONGEST_SUBJECT] + "..." * (len(commit.subject) > _LONGEST_SUBJECT)
    return f"{commit.short} {subject} ({commit.author})"


def shortened(items: Sequence[str], most: int = MOST_SHOWN, total: int = 0) -> list[str]:
    """A line for each: a file's name may hold a line break."""
    shown = [item.replace("\n", "\\n") for item in items[:most]]
    left = max(total, len(items)) - len(shown)
    return shown + [f"... and {left:,} more"] * bool(left)


def _commits(changes: Changes, most: int) -> list[Topic]:
    lines = shortened([commit_line(commit) for commit in changes.commits], most, changes.commit_count)
    found = [Topic(f"{counted(changes.commit_count, 'commit')}:", lines) if lines else Topic("No new commit.")]
    if changes.commits_lost:
        found.append(Topic(f"That run had {counted(changes.commits_lost, 'commit')} that this one lacks."))
    return found


def _files(changes: Changes, most: int) -> list[Topic]:
    found = []
    if changes.files:
        found.append(Topic("Changed files that the training imports or is given:", _named(changes.files, most)))
    if not changes.imports_seen:
        found.append(Topic("The training's imports were not seen."))
    elif not changes.files:
        found.append(Topic("No file that the training imports has changed in git."))
    if changes.other_files and not (changes.files and changes.imports_seen):
        found.append(Topic("Other changed files:", _named(changes.other_files, most, changes.other_file_count)))
    elif changes.other_files:
        found.append(Topic(f"{counted(changes.other_file_count, 'other file')} changed too."))
    if changes.unversioned:
        found.append(Topic("Imported but not in git, so they may have changed:", shortened(changes.unversioned, most)))
    return found


def _named(files: Sequence[ChangedFile], most: int, total: int = 0) -> list[str]:
    return shortened([file.path + " (uncommitted)" * file.uncommitted for file in files], most, total)


def _packages(changes: Changes, most: int) -> Topic:
    if changes.packages is None:
        return Topic("Packages can't be compared: one of the two runs recorded no versions.")
    lines = [f"{package.name} {package.was} to {package.now}" for package in changes.packages]
    return Topic("Changed packages:", shortened(lines, most)) if lines else Topic("No imported package has changed.")
