import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from instep.launch.engines.local import LocalEngine
from instep.launch.escapes import escaped_writes
from instep.launch.training import Runner
from instep.probe.sandbox.commands import guards
from instep.records.setups import Setup
from instep.records.store import CaseFolder


@pytest.mark.parametrize("removals_forgotten", [False, True])
def test_the_view_behaves_like_real_files_and_the_real_ones_stay(project, tmp_path, removals_forgotten):
    for case in range(60):
        project.add({f"{case}/{name}": name for name in ("a", "b", "d/a", "d/e/a")})
        for link, target in {"link": "d", "to-a": "d/a", "d/up": "../b"}.items():
            (project.root / str(case) / link).symlink_to(target)
    twin = shutil.copytree(project.root, tmp_path / "twin", symlinks=True)
    script = Path(__file__).with_name("random_operations.py")
    expected = subprocess.run([sys.executable, script], cwd=twin, capture_output=True, text=True, check=True).stdout
    # Until something is removed, look-ups take a shorter way. The cases are independent, so each can start with it.
    forget = "    shutil.rmtree(_recorder.current().files.removed, ignore_errors=True)\n" * removals_forgotten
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
        for folder in ("torch/hub/checkpoints", "my-model"):
            os.makedirs(os.path.expanduser(f"~/.cache/{folder}"))
            open(os.path.expanduser(f"~/.cache/{folder}/weights"), "w").close()
    """,
        env={"XDG_CACHE_HOME": "", "TORCH_HOME": ""},
    )
    cache = project.base / "home/.cache"
    assert [str(path.relative_to(cache)) for path in cache.rglob("weights")] == ["torch/hub/checkpoints/weights"]


SHELL = """set -e
rm -rf out; mkdir -p logs; cp -r data copy; mv old.pt copy/; cp data/a keep; echo more | tee -a log; touch done
ln -sf keep latest; cp -t copy keep; rm data/a; rmdir data; ! rm copy 2>/dev/null
"""
LOOK = (
    "import glob, os; print({n: os.path.isfile(n) and open(n).read() for n in sorted(glob.glob('**', recursive=True))})"
)


@pytest.mark.parametrize("started_by", ["python", "instep"])
def test_common_shell_tools_act_on_the_view(project, tmp_path, started_by):
    project.add({"out/model": "m", "data/a": "a", "old.pt": "o", "keep": "k", "log": "l", "latest": "x", "logs/1": ""})
    twin = shutil.copytree(project.root, tmp_path / "twin")
    line = f'{SHELL}PYTHONPATH=. python -c "{LOOK}"'
    before = project.state()
    if started_by == "python":
        seen = project.run(f"import os; assert os.system({line!r}) == 0")
    else:
        env = project.environment()
        env["PATH"] = f"{guards(project.plan)}:{Path(sys.executable).parent}:{env['PATH']}"
        seen = subprocess.check_output(["bash", "-c", line], cwd=project.root, env=env, text=True)
    assert seen == subprocess.check_output(["bash", "-c", line], cwd=twin, text=True)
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


@pytest.mark.parametrize("escapes", [False, True])
def test_a_write_that_can_not_be_caught_is_reported(project, escapes):
    project.add({"results/best.txt": "old"})
    line = 'rm -r results; python -c \'open("model", "w")\'' + "; echo new > log.txt" * escapes
    with LocalEngine().provision(1, cpu=True) as allocation:
        setup = Setup(command=("sh", "-c", line), cwd=project.root, ranks=1)
        training = Runner(allocation, CaseFolder(project.base / "case")).train("candidate", setup)
    assert training.ok and sorted(project.state()) == ["log.txt"] * escapes + ["results", "results/best.txt"]
    assert [line.rpartition(": ")[2] for line in escaped_writes(training)] == ["log.txt."] * escapes
