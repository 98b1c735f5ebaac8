"""What a commit's training finds around it."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from git_kit import Repo

from instep.bisection.work_tree import work_tree
from instep.records.setups import Setup
from instep.runs.repository import Repository

EDITABLE_FINDER = """
import importlib.util, sys
class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {file!r}) if name == "net" else None
sys.meta_path.append(Finder)
"""


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "my project")
    files = {".gitignore": "data/\n*.npy\n", "jobs/train.py": "", "src/net/__init__.py": "", "src/net/gone.py": ""}
    repo.old = repo.commit("Old", files | {"src/net/model.py": "AGE = 'old'"})
    repo.commit("New", {"src/net/model.py": "AGE = 'new'", "src/net/gone.py": None, "src/net/added.py": ""})
    return repo


def setup_in(repo, script="jobs/train.py", **more):
    return Setup(script=repo.folder / script, **{"cwd": repo.folder, "ranks": 2, **more})


@contextmanager
def checked_out(repo, commit, setup=None):
    with work_tree(Repository(repo.folder), setup or setup_in(repo)) as tree:
        tree.check_out(commit)
        yield tree


def test_the_users_checkout_is_untouched_and_nothing_is_left(repo, tmp_path, monkeypatch):
    repo.write({"src/net/model.py": "AGE = 'staged'"})
    repo.git("add", "--all")
    os.utime(repo.folder / "jobs/train.py", (1, 1))  # `git status` would now refresh the index
    (hook := tmp_path / "hooks" / "post-checkout").parent.mkdir()
    hook.write_text(f"#!/bin/sh\ntouch '{repo.folder}/hook-ran'\n")
    hook.chmod(0o755)
    (tmp_path / "config").write_text(f"[core]\nhooksPath = {hook.parent}\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_DIR", str(repo.folder / ".git"))  # as inside a hook
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.folder / ".git/index"))
    before = repo.state()
    with pytest.raises(KeyboardInterrupt), checked_out(repo, None) as tree:
        tree.check_out(repo.old)
        assert (tree.top / "src/net/model.py").read_text() == "AGE = 'old'"
        raise KeyboardInterrupt
    assert repo.state() == before
    assert not tree.top.parents[len(repo.folder.parents) - 1].exists()


def test_untracked_data_and_the_checkouts_neighbours_are_found_by_the_same_paths(repo):
    repo.write(
        {"data/x.csv": "ignored", "jobs/y.npy": "beside", "../shared/z": "outside", "src/net/gone.py": "today's"}
    )
    with checked_out(repo, repo.old) as tree:
        found = [
            (tree.top / name).read_text() for name in ("data/x.csv", "jobs/y.npy", "../shared/z", "src/net/gone.py")
        ]
        assert not (tree.top / "src/net/added.py").exists()
    assert found == ["ignored", "beside", "outside", ""]
    assert (repo.folder / "data/x.csv").exists() and (repo.folder / "../shared/z").exists()


def test_an_untracked_script_sees_the_commits_files_from_where_it_really_lies(repo):
    repo.write({"scratch/try.py": ""})
    setup = setup_in(repo, "scratch/try.py", cwd=repo.folder / "scratch")
    with checked_out(repo, repo.old, setup) as tree:
        moved = tree.setup_for(setup)
        assert moved.script.resolve().parent == moved.cwd.resolve() == tree.top / "scratch"
        assert tree.unversioned([str(moved.script), str(tree.top / "jobs/train.py")]) == ["scratch/try.py"]


def test_nothing_is_written_through_a_link_of_the_commit(repo, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (repo.folder / "cache").symlink_to(outside)
    linked = repo.commit("A link")
    (repo.folder / "cache").unlink()
    repo.commit("A folder", {"cache/keep": ""})
    repo.write({"cache/a.npy": ""})
    with checked_out(repo, linked):
        assert not list(outside.iterdir())


def test_uncommitted_changes_are_copied(repo):
    repo.write({"src/net/model.py": "AGE = 'edited'", "src/net/added.py": None})
    with checked_out(repo, None) as tree:
        assert (tree.top / "src/net/model.py").read_text() == "AGE = 'edited'"
        assert not (tree.top / "src/net/added.py").exists()


def test_a_submodule_is_at_the_commit_that_was_pinned(repo, tmp_path):
    library = Repo(tmp_path / "library")
    library.commit("One", {"layer.py": "1"})
    repo.git("submodule", "add", library.folder, "vendor")
    pinned = repo.commit("Add it")
    library.commit("Two", {"layer.py": "2"})
    repo.git("-C", "vendor", "pull")
    repo.commit("Raise it")
    repo.write({"vendor/layer.py": "3"})
    for commit, text in ((pinned, "1"), (repo.git("rev-parse", "HEAD"), "2"), (None, "3")):
        with checked_out(repo, commit) as tree:
            assert (tree.top / "vendor/layer.py").read_text() == text


@pytest.mark.parametrize("command", [("worktree", "add", "--detach"), ("clone", "--no-local", "--depth=2", ".")])
def test_a_linked_work_tree_and_a_shallow_clone_serve_too(repo, tmp_path, command):
    repo.commit("Newer", {"src/net/model.py": "AGE = 'newer'"})
    repo.git(*command, tmp_path / "other")
    repository = Repository.around(tmp_path / "other")
    with work_tree(repository, Setup(module="net", cwd=repository.top, ranks=2)) as tree:
        tree.check_out(repository.commit("HEAD~1").id)
        assert (tree.top / "src/net/model.py").read_text() == "AGE = 'new'"


def test_paths_into_the_checkout_are_turned_and_others_kept(repo):
    top = repo.folder
    args = (f"--config={top}/a.yaml", f"{top}-2/b", f"/mnt{top}/c")
    setup = setup_in(repo, args=args, env={"ROOT": str(top)}, python=".venv/bin/python")
    with checked_out(repo, repo.old) as tree:
        moved = tree.setup_for(setup)
    assert moved.args == (f"--config={tree.top}/a.yaml", *args[1:])
    assert (moved.env["ROOT"], moved.python) == (str(tree.top), f"{top}/.venv/bin/python")


@pytest.mark.parametrize("way", ["PYTHONPATH", "pth", "finder", "insert"])
def test_no_way_into_the_checkout_imports_todays_code(repo, tmp_path, way):
    source, site = repo.folder / "src", tmp_path / "site-packages"
    site.mkdir()
    (site / "__editable___net_finder.py").write_text(EDITABLE_FINDER.format(file=str(source / "net/__init__.py")))
    (site / "net.pth").write_text({"pth": str(source), "finder": "import __editable___net_finder"}.get(way, ""))
    code = f"import site, sys; site.addsitedir({str(site)!r}); import sitecustomize\n"  # as Python starts
    code += f"sys.path.insert(0, {str(source)!r})\n" * (way == "insert")
    code += "import importlib.util, net.model, net.gone; print(net.model.AGE, importlib.util.find_spec('net.added'))"
    setup = setup_in(repo, env={"PYTHONPATH": str(source) * (way == "PYTHONPATH")})
    with checked_out(repo, repo.old) as tree:
        moved = tree.setup_for(setup)
        env = os.environ | moved.env | {"PYTHONPATH": os.pathsep.join([*moved.python_path, moved.env["PYTHONPATH"]])}
        done = subprocess.run([sys.executable, "-S", "-c", code], cwd=tree.top, env=env, capture_output=True, text=True)
    assert done.stdout == "old None\n", done.stderr


def test_a_tracked_file_that_was_imported_from_the_checkout_all_the_same_is_noticed(repo):
    repo.write({"data/made.py": ""})
    with checked_out(repo, repo.old) as tree:
        imported = [repo.folder / "src/net/model.py", repo.folder / "data/made.py", tree.top / "jobs/train.py"]
        assert tree.todays_code([str(path) for path in imported]) == ["src/net/model.py"]
