import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from instep.gates.restarts import _Inheriting
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.probe.snapshots import snapshot
from instep.records.setups import Setup


@pytest.fixture
def project(guarded):
    return guarded


@pytest.mark.parametrize("removals_forgotten", [False, True])
def test_the_view_behaves_like_real_files_and_the_real_ones_stay(project, tmp_path, removals_forgotten):
    if project.guard == "mount" and removals_forgotten:
        pytest.skip("the kernel's overlay has no short cut")
    for case in range(60):
        project.add({f"{case}/{name}": name for name in ("a", "b", "d/a", "d/e/a")})
        for link, target in {"link": "d", "to-a": "d/a", "d/up": "../b"}.items():
            (project.root / str(case) / link).symlink_to(target)
    twin = shutil.copytree(project.root, tmp_path / "twin", symlinks=True)
    script = Path(__file__).with_name("random_operations.py")
    expected = subprocess.run([sys.executable, script], cwd=twin, capture_output=True, text=True, check=True).stdout
    # Until something is removed, look-ups take a shorter way. The cases are independent, so each can start with it.
    forget = "    shutil.rmtree(_session().files.removed, ignore_errors=True)\n" * removals_forgotten
    seen = project.run_harmlessly(script.read_text() + forget)
    for ours, real in zip(seen.splitlines(), expected.splitlines(), strict=True):
        assert ours == real
    assert 500 < expected.count("refused") < 1100


def test_a_script_resumes_from_the_users_checkpoint_and_never_from_an_earlier_trainings(project):
    project.add({"checkpoint": "7"})
    code = f"""
        import os, tempfile
        step = int(open("checkpoint").read()) + 1
        with tempfile.NamedTemporaryFile("w", delete=False) as draft:
            draft.write(str(step))
        os.replace(draft.name, {str(project.root / "checkpoint")!r})
        print(open("checkpoint").read())
    """
    assert project.run_harmlessly(code) == project.run_harmlessly(code) == "8\n"
    assert project.written("checkpoint").read_text() == "8"


def test_processes_share_the_view_even_with_an_empty_environment(project):
    project.add({"log": "old "})
    output = project.run_harmlessly("""
        import os, subprocess, sys
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        open("child.py", "w").write("import os; open('../../log', 'a').write(os.path.basename(os.getcwd())[0])")
        children = [subprocess.Popen([sys.executable, "child.py"], env={}) for _ in range(4)]
        assert not any(child.wait() for child in children)
        print(open("../../log").read(), os.getcwd())
    """)
    assert output == f"old tttt {project.root}/outputs/today\n"


def test_files_keep_their_names_types_and_errors(project):
    project.add({"kept": "x"})
    project.run_harmlessly("""
        import io, os, pickle, tarfile, tempfile, shutil
        with open("new", "wb") as file:
            assert file.name == "new" and isinstance(file.raw, io.FileIO)
        io.FileIO("kept", "w").write(b"raw")
        os.link("kept", "twin")
        with open("kept") as file:
            os.utime(file.fileno(), (1, 1))
        assert os.stat("twin").st_mtime == 1
        with tarfile.open("all.tar", "w") as archive:
            archive.add("kept")
        shutil.unpack_archive("all.tar", "unpacked")
        shutil.copytree("unpacked", "copied")
        assert open("copied/kept").read() == "raw"
        with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"x")
        assert pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove]
        try:
            open("no/such", "w")
        except FileNotFoundError as error:
            message = str(error)
        assert message == "[Errno 2] No such file or directory: 'no/such'", message
    """)


def test_download_caches_are_kept_but_not_the_rest_of_the_cache_folder(project):
    project.run(
        """
        import os
        for folder in (".cache/torch/hub/checkpoints", ".cache/my-model", "nltk_data/corpora"):
            os.makedirs(os.path.expanduser(f"~/{folder}"))
            open(os.path.expanduser(f"~/{folder}/weights"), "w").close()
    """,
        env={"XDG_CACHE_HOME": "", "TORCH_HOME": ""},
    )
    home = project.base / "home"
    kept = sorted(str(path.parent.relative_to(home)) for path in home.rglob("weights"))
    assert kept == [".cache/torch/hub/checkpoints", "nltk_data/corpora"]
    assert not (home / "tensorflow_datasets").exists()


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_DATASETS_CACHE", "TFDS_DATA_DIR", "TRITON_CACHE_DIR"])
@pytest.mark.parametrize("place", ["project", "scratch"])
def test_a_cache_variable_that_names_a_folder_of_the_users_opens_nothing(project, variable, place):
    folder = project.base / place
    (folder / "datasets").mkdir(parents=True)
    (folder / "datasets/mine.csv").write_text("precious")
    code = f"for name in ('mine.csv', 'junk.pt'): open({str(folder)!r} + '/datasets/' + name, 'w').write('junk')"
    project.run_harmlessly(code, env={variable: str(folder)})
    assert {path.name: path.read_text() for path in (folder / "datasets").iterdir()} == {"mine.csv": "precious"}


def test_a_named_cache_that_holds_only_its_librarys_files_is_shared(project):
    hub = project.base / "scratch/hub"
    (hub / "models--a--b/snapshots").mkdir(parents=True)
    project.run(f"open({str(hub)!r} + '/models--a--b/new', 'w')", env={"HF_HOME": str(hub.parent)})
    assert (hub / "models--a--b/new").exists()


SHELL = """set -e
rm -rf out; mkdir -p logs; cp -r data copy; mv old.pt copy/; cp data/a keep; echo more | tee -a log; touch done
echo a >> keep; echo b > logs/1; sed -i s/c/x/ config; F=old.pt; (cd logs && cat > $F <<END
c
END
)
ln -sf keep latest; cp -t copy keep; rm data/a; rmdir data; ! rm copy 2>/dev/null
"""
LOOK = (
    "import glob, os; print({n: os.path.isfile(n) and open(n).read() for n in sorted(glob.glob('**', recursive=True))})"
)


@pytest.mark.parametrize("started_by", ["python", "instep"])
def test_common_shell_tools_act_on_the_view(project, tmp_path, started_by):
    project.add({"out/model": "m", "data/a": "a", "old.pt": "o", "keep": "k", "log": "l", "latest": "x", "logs/1": ""})
    project.add({"config": "c"})
    twin = shutil.copytree(project.root, tmp_path / "twin")
    line = f'{SHELL}PYTHONPATH=. python -c "{LOOK}"'
    before = project.state()
    if started_by == "python":
        seen = project.run(f"import os; assert os.system({line!r}) == 0")
    else:
        seen = project.command(["bash", "-c", line])
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert seen == subprocess.check_output(["bash", "-c", line], cwd=twin, env=env, text=True)
    assert project.state() == before


def test_commands_find_written_files_and_their_redirections_are_caught(project):
    project.add({"notes.txt": "old\n"})
    output = project.run_harmlessly("""
        import os, subprocess
        os.makedirs("run")
        os.system("echo 'a > b' >> notes.txt; echo new > 'run/my file' 2>&1")
        subprocess.run(["cat", "notes.txt", "run/my file"], check=True)
        subprocess.run("ls", shell=True, cwd="run", check=True)
    """)
    assert output == "old\na > b\nnew\nmy file\n"


def test_git_finds_the_repository_from_a_folder_that_only_the_view_holds(project):
    subprocess.run(["git", "init", "-q", project.root], check=True)
    output = project.run_harmlessly("""
        import os, subprocess
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        subprocess.run(["git", "rev-parse", "--show-toplevel"], check=True)
    """)
    assert output == f"{project.root}\n"


def test_renames_work_wherever_they_would_have(project):
    project.add({"checkpoints/last": "7"})
    project.run_harmlessly("""
        import os, pathlib, tempfile
        os.rename("checkpoints", "before")
        pathlib.Path(tempfile.mkdtemp()).replace("checkpoints")
        assert sorted(os.listdir()) == ["before", "checkpoints"] and open("before/last").read() == "7"
        assert os.listdir("checkpoints") == []
    """)


def test_a_service_that_listens_on_a_file_is_reached(project, tmp_path_factory):
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(path := str(tmp_path_factory.mktemp("s") / "s"))
        service.listen()
        project.run(f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")
        assert service.accept()


def test_a_snapshot_holds_what_was_removed_and_replaced(project):
    project.add({"gone": "", "folder/old": "", "kept": ""})
    project.run_harmlessly("""
        import os, shutil
        from instep.probe.snapshots import _take
        from instep.records.plan import Plan
        os.remove("gone"), shutil.rmtree("folder"), os.mkdir("folder"), open("folder/new", "w").close()
        _take(Plan.load(os.environ["INSTEP_PLAN"]).files, 0, keras=False)
    """)
    heir = _Inheriting(project.base / "case", snapshot(project.plan.files, 0))
    look = (sys.executable, "-c", "import glob; print(sorted(glob.glob('**', recursive=True)))")
    with LocalEngine().provision(1, cpu=True) as allocation:
        setup = Setup(command=look, cwd=project.root, ranks=1, guard=project.guard)
        assert (
            Runner(allocation, heir).train("restarted", setup).files.log(0).read_text()
            == "['folder', 'folder/new', 'kept']\n"
        )
