"""Small repositories for the tests."""

import os
import subprocess

_AS_NOBODY = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
_SETTINGS = ("user.name=Ada", "user.email=ada@example.org", "protocol.file.allow=always")


class Repo:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder.resolve()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | _AS_NOBODY, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def write(self, files):
        """None removes a file."""
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def commit(self, subject, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def merge(self, branch, subject, files=None):
        self.git("merge", "--no-ff", "--no-commit", branch)
        return self.commit(subject, files)

    def state(self):
        """Of every file, git's own among them."""
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in self.folder.rglob("*")}
