"""The search in real histories. A commit's maths is the content of its `*.maths` files, and `broken` stops it."""

import itertools
import math
from functools import cache

import pytest
from git_kit import Repo
from steps import examples as shown
from steps.made_up import ALONE, CANDIDATE, Pair, disturbed, steps

from instep.bisection.search import NoStandard, bisect, narrow, span_of
from instep.bisection.trials import Standard, State, Trial, Trials, Unfit
from instep.records.store import RunFolder
from instep.render.bisection import about, check_of
from instep.render.terminal import explain
from instep.runs.repository import Repository
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.diagnosis import diagnose

CHANGES = {"same": (), "changed": (disturbed("gradient", on=ALONE), steps(loss=2.5)), "unsynced": (shown.UNSYNCED,)}


@cache
def diagnosis(kind):
    return diagnose(CANDIDATE, None, apply_rules(Pair.healthy(*CHANGES[kind]).table()), strict=False, allow=())


class Pretended(Trials):
    def __init__(self, repo):
        super().__init__(tree=None, setup=CANDIDATE, folder=RunFolder(repo.folder))
        self.repo = repo

    def maths(self, commit):
        snapshot = commit.id or self.repo.git("stash", "create")
        return [line for line in self.repo.git("ls-tree", snapshot).splitlines() if line.endswith(("maths", "broken"))]

    def standard(self, commit):
        trial = self.compare(commit, standard := Standard(commit, self.maths(commit)))
        return standard if trial.state == State.SAME else trial

    def compare(self, commit, standard):
        maths = self.maths(commit)
        ending = diagnosis("same" if maths == standard.traces else "changed")
        if any(line.endswith("broken") for line in maths):
            ending = Unfit("not-startable", "It is broken.")
        self.made.append(Trial(commit, standard.commit, ending))
        return self.made[-1]


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path)
    repo.good = repo.commit("Start", {"a.maths": "1"})
    return repo


def search(repo, good=None, bad=None):
    repository, trials = Repository(repo.folder), Pretended(repo)
    span = span_of(repository, good or repo.good, bad)
    ending = bisect(repository, span, trials)
    return check_of(ending, span, trials), about(ending, span, trials)


def subjects(commits):
    return [commit["subject"] for commit in commits]


@pytest.mark.parametrize("length", range(1, 7))
def test_whatever_is_skipped_the_narrowest_range_is_left(length):
    for first_changed, skipped in itertools.product(range(length + 1), itertools.product((0, 1), repeat=length)):
        states = [State.CHANGED if place >= first_changed else State.SAME for place in range(length)]
        states = [State.SKIPPED if skip else state for skip, state in zip(skipped, states, strict=True)]
        start = max((place + 1 for place, state in enumerate(states) if state == State.SAME), default=0)
        end = states.index(State.CHANGED) + 1 if State.CHANGED in states else length
        assert list(narrow(length, states.__getitem__)) == list(range(start, end))


@pytest.mark.parametrize(("culprit", "broken"), [(0, ()), (999, ()), (377, ()), (100, range(300, 700))])
def test_a_thousand_commits_take_few_tries(culprit, broken):
    tried = []

    def state_at(place):
        tried.append(place)
        return State.SKIPPED if place in broken else State.CHANGED if place >= culprit else State.SAME

    assert list(narrow(1000, state_at)) == [culprit]
    assert len(tried) <= math.ceil(math.log2(1000)) + 2


def test_the_commit_is_printed_with_its_finding(repo):
    broken = repo.commit("Break", {"broken": ""})
    repo.commit("Mend", {"broken": None})
    culprit = repo.commit("Use silu", {"a.maths": "2"})
    check, found = search(repo)
    assert (check.verdict, found["commit"]["id"]) == ("fail", culprit)
    assert check.summary == f"The maths changed with commit {culprit[:12]} Use silu (Ada)"
    assert explain(check)[0] == f"Step 0, loss: the loss has changed since commit {repo.good[:12]} (loss-differs)."
    assert broken not in [trial["id"] for trial in found["tried"] if trial["state"] != "skipped"]


def test_the_same_maths_at_both_ends_is_a_pass_after_two_commits(repo):
    repo.commit("There", {"a.maths": "2"})
    repo.commit("And back", {"a.maths": "1"})
    check, found = search(repo)
    assert (check.verdict, found["commit"], len(found["tried"])) == ("pass", None, 2)
    assert check.summary.startswith("The maths is the same at")


def test_skipped_commits_before_the_change_leave_a_range(repo):
    repo.commit("Fine")
    first = repo.commit("Break", {"broken": ""})
    repo.commit("Use silu", {"a.maths": "2"})
    last = repo.commit("Mend", {"broken": None})
    repo.commit("Later")
    check, found = search(repo)
    assert (check.verdict, found["commit"]) == ("inconclusive", None)
    assert check.summary == f"The maths changed in one of 3 commits, from {first[:12]} to {last[:12]}"
    assert subjects(found["suspects"]) == ["Break", "Use silu", "Mend"]
    assert [(one.cause, one.severity) for one in check.findings] == [
        ("skipped-commits", "note"),
        ("loss-differs", "note"),
    ]
    assert f"Skipped {first[:12]}: It is broken." in check.details


@pytest.mark.parametrize(("maths", "verdict", "suspects"), [("2", "fail", ["Early"]), ("1", "inconclusive", ["Break"])])
def test_a_bad_commit_that_can_not_run_is_skipped_like_any(repo, maths, verdict, suspects):
    repo.commit("Early", {"a.maths": maths})
    repo.commit("Break", {"broken": ""})
    check, found = search(repo)
    assert (check.verdict, subjects(found["suspects"])) == (verdict, suspects)


def test_a_good_commit_that_can_not_run_is_an_error(repo):
    good = repo.commit("Break", {"broken": ""})
    repo.commit("Mend", {"broken": None})
    check, found = search(repo, good)
    assert (check.verdict, check.summary) == ("error", f"The good commit {good[:12]} can't run. It is broken.")
    assert len(found["tried"]) == 1


@pytest.mark.parametrize(("kind", "cause"), [("changed", "unrepeatable"), ("unsynced", "gradients-not-synced")])
def test_a_good_commit_that_fails_against_itself_blames_no_other(repo, kind, cause):
    repo.commit("Later")
    span = span_of(Repository(repo.folder), repo.good, None)
    check = check_of(NoStandard(Trial(span.good, span.good, diagnosis(kind))), span, Pretended(repo))
    assert (check.verdict, [(one.cause, one.severity) for one in check.findings]) == ("inconclusive", [(cause, "note")])


def test_uncommitted_changes_come_last_and_only_without_a_bad_commit(repo):
    repo.commit("Fine")
    repo.write({"a.maths": "2"})
    check, found = search(repo)
    assert (check.summary, found["commit"]["id"]) == ("The maths changed with the uncommitted changes", None)
    assert search(repo, "HEAD")[0].summary == check.summary
    assert search(repo, bad="HEAD")[0].verdict == "pass"


@pytest.mark.parametrize("forks_before_good", [False, True])
def test_a_merged_branch_is_searched_from_where_it_began(repo, forks_before_good):
    repo.git("switch", "--create", "side")
    repo.commit("Innocent")
    repo.commit("Guilty", {"b.maths": "1"})
    repo.commit("Innocent too")
    repo.git("switch", "main")
    later = repo.commit("Accepted", {"a.maths": "2" if forks_before_good else "1"})
    repo.commit("Fine")
    merge = repo.merge("side", "Merge side")
    repo.commit("Last")
    check, found = search(repo, later if forks_before_good else repo.good)
    assert (found["commit"]["subject"], subjects(found["merges"])) == ("Guilty", ["Merge side"])
    assert check.details[0] == f"It came in with the merge {merge[:12]} Merge side (Ada)."


@pytest.mark.parametrize("broken", [False, True])
def test_a_merge_is_blamed_if_no_commit_of_its_branch_can_be(repo, broken):
    repo.git("switch", "--create", "side")
    repo.commit("Innocent", {"broken" if broken else "notes": ""})
    repo.git("switch", "main")
    repo.merge("side", "Merge side", {"a.maths": "2"} | ({"broken": None} if broken else {}))
    check, found = search(repo)
    assert (check.verdict, found["commit"]["subject"]) == ("fail", "Merge side")
    assert ("could not be searched" in check.details[0]) == broken


def test_a_good_commit_on_a_merged_branch_leads_to_the_main_line(repo):
    repo.git("switch", "--create", "side")
    good = repo.commit("Accepted", {"b.maths": "1"})
    repo.git("switch", "main")
    repo.commit("Innocent")
    repo.commit("Guilty", {"a.maths": "2"})
    repo.merge("side", "Merge side")
    assert search(repo, good)[1]["commit"]["subject"] == "Guilty"


@pytest.mark.parametrize(("own_maths", "verdict"), [("1", "fail"), ("3", "inconclusive")])
def test_a_good_commit_that_was_never_merged_serves_if_the_fork_has_its_maths(repo, own_maths, verdict):
    repo.git("switch", "--create", "rebased")
    good = repo.commit("Left behind", {"a.maths": own_maths})
    repo.git("switch", "main")
    repo.commit("Guilty", {"a.maths": "2"})
    check, found = search(repo, good)
    assert (check.verdict, (found["commit"] or {}).get("subject")) == (verdict, "Guilty" if verdict == "fail" else None)
    assert (f"give --good {repo.good[:12]}" in check.findings[0].hint) == (verdict == "inconclusive")
