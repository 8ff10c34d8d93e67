"""`python random_file_operations.py FOLDER...`: change each folder at random, and print all that
a program could notice. A folder's name is its seed."""

import errno
import os
import random
import shutil
import stat
import sys
from pathlib import Path

NAMES = "abc"


def fill(folder):
    """The files that are there before the run."""
    for name in ("a/a/a", "a/a/b", "a/b", "b/a", "c"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "a/c").symlink_to("../b")
    (folder / "b/b").symlink_to("a")
    (folder / "b/c").mkdir()


def write(path, mode, text):
    with open(path, mode) as file:
        return file.write(text)


def look(path):
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return {name: look(os.path.join(path, name)) for name in sorted(os.listdir(path))}
    if stat.S_ISLNK(status.st_mode):
        return "->", os.readlink(path)
    return oct(status.st_mode), Path(path).read_text()


def from_inside(path, top):
    os.chdir(path)
    try:
        return os.path.relpath(os.getcwd(), top), sorted(os.listdir()), os.path.isdir("..")
    finally:
        os.chdir(top)


OPERATIONS = {
    "write": lambda a, b: write(a, "w", b),
    "append": lambda a, b: write(a, "a", b),
    "create": lambda a, b: write(a, "x", b),
    "update": lambda a, b: write(a, "r+", "!"),
    "truncate": lambda a, b: os.truncate(a, 1),
    "chmod": lambda a, b: os.path.isfile(a) and os.chmod(a, 0o750),
    "mkdir": lambda a, b: os.mkdir(a),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "rmdir": lambda a, b: os.rmdir(a),
    "unlink": lambda a, b: os.unlink(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "rename": lambda a, b: os.rename(a, b),
    "move aside": lambda a, b: os.rename(a, f"{a}.old"),
    "symlink": lambda a, b: os.symlink(b, a),
    "look": lambda a, b: look(a),
    "chdir": lambda a, b: from_inside(f"{a}/", os.getcwd()),
}


def main():
    for folder in [os.path.abspath(name) for name in sys.argv[1:]]:
        os.chdir(folder)
        draw = random.Random(os.path.basename(folder))
        for _ in range(40):
            name = draw.choice(list(OPERATIONS))
            a, b = ("/".join(draw.choices(NAMES, k=draw.randint(1, 3))) for _ in range(2))
            try:
                result = OPERATIONS[name](a, b)
            except OSError as error:  # A rename can be wrong in several ways at once.
                result = "refused" if name == "rename" else errno.errorcode.get(error.errno)
            print(os.path.basename(folder), name, a, b, result)
        print(look("."))


if __name__ == "__main__":
    main()
