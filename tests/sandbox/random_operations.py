"""Does seeded random things to the files of each folder in the working one, and prints all that it sees."""

import glob
import os
import random
import shutil
from pathlib import Path

NAMES = ["a", "b", "d", "e", "link", "d/a", "d/b", "d/e", "d/e/a", "e/a", "link/a", "link/e", "d/../a", "to-a", "d/up"]


def write(mode):
    def action(path, _):
        with open(path, mode) as file:
            file.write(f"{mode}{chance.randrange(100)}")

    return action


def with_folder(path, other):
    folder = os.open("d", os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fchmod(folder, 0o755)
        os.rename("a", "b", src_dir_fd=folder, dst_dir_fd=folder)
        return sorted(os.listdir(folder))
    finally:
        os.close(folder)


def inside(path, other):
    home = os.getcwd()
    os.chdir(path)
    try:
        Path("b").write_text("inside")
        return os.path.relpath(os.getcwd(), home), sorted(os.listdir()), os.path.exists("../a")
    finally:
        os.chdir(home)


ACTIONS = [
    *map(write, ["w", "a", "r+", "x"]),
    with_folder,
    inside,
    os.rename,
    lambda path, other: os.replace(os.path.abspath(path), Path(other)),
    lambda path, other: os.symlink(os.path.abspath(path), other),
    lambda path, other: shutil.copy(path, other),
    lambda path, other: os.remove(path),
    lambda path, other: os.rmdir(path),
    lambda path, other: os.mkdir(path),
    lambda path, other: os.makedirs(path, exist_ok=True),
    lambda path, other: shutil.rmtree(path),
    lambda path, other: os.truncate(path, 1),
    lambda path, other: os.chmod(path, 0o750 if os.path.isfile(path) else 0o755),
    lambda path, other: Path(path).touch(),
    lambda path, other: Path(path).read_text(),
    lambda path, other: sorted(os.listdir(os.fsencode(path))),
    lambda path, other: os.path.relpath(os.path.realpath(path)),
    lambda path, other: sorted(glob.glob(f"{path}/*")),
]


def view():
    for folder, folders, files in sorted(os.walk(".")):
        for path in sorted(Path(folder, name) for name in folders + files):
            kind = "link" if path.is_symlink() else path.is_file() and (path.read_text(), path.stat().st_mode)
            yield str(path), kind


for case in sorted(os.listdir()):
    os.chdir(case)
    chance = random.Random(case)
    for _ in range(25):
        number, paths = chance.randrange(len(ACTIONS)), chance.choices(NAMES, k=2)
        try:
            outcome = ACTIONS[number](*paths)
        except OSError:
            outcome = "refused"
        print(case, number, paths, outcome, list(view()))
    os.chdir("..")
