import subprocess
import sys
import textwrap

import pytest

from berth.snapshots import source
from berth.snapshots.source import read_source
from tests.running import ROOT


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def git(folder, *arguments):
    who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture(autouse=True)
def nothing_else_on_the_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "/tests" not in entry])


def test_only_source_is_taken(tmp_path):
    wanted = ["env.py", "pkg/__init__.py", "pkg/outputs/__init__.py", "third-party/lib.py"]
    others = ["data.csv", ".hidden/a.py", "outputs/a.py", "ignored/a.py", "secret.py"]
    others += ["venv/pyvenv.cfg", "venv/a.py", "exp/run.json", "exp/a.py", "third-party/local.py"]
    write(tmp_path, dict.fromkeys([*wanted, *others], ""))
    write(tmp_path, {".gitignore": "ignored/\nsecret.py", "third-party/.gitignore": "local.py"})
    (tmp_path / "pkg/loop").symlink_to(tmp_path)
    git(tmp_path, "init")
    git(tmp_path / "third-party", "init")
    assert sorted(read_source(tmp_path / "pkg").files) == [f"0/{name}" for name in wanted]
    assert "1/a.py" in read_source(tmp_path / "ignored").files


def test_the_version(tmp_path):
    project = write(tmp_path / "project", {"env.py": "A = 1", "notes.txt": ""})
    plain = read_source(project).version
    assert (plain.git_commit, plain.git_dirty) == (None, None)
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(project, *command)
    clean = read_source(write(project, {"results.csv": ""})).version
    assert (clean.code_hash, len(clean.git_commit), clean.git_dirty) == (plain.code_hash, 40, False)
    project = project.rename(tmp_path / "moved")
    assert read_source(project).version == clean
    for name in ("new.py", "env.py"):
        changed = read_source(write(project, {name: "A = 2"})).version
        assert changed.git_dirty and changed.code_hash != clean.code_hash
        (project / "new.py").unlink(missing_ok=True)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES", "MAX_LOOKED_AT"])
def test_past_a_limit_nothing_is_claimed(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(source, limit, 3)
    found = read_source(write(tmp_path, {f"vendor/m{n}.py": "A = 1" for n in range(5)}))
    assert (found.files, found.version.code_hash) == ({}, None)
    assert str(tmp_path) in found.too_large[0]


def test_imports_come_from_the_copy_and_data_from_where_it_was(tmp_path):
    reads = "import pathlib\nDATA = pathlib.Path(__file__).with_name('data.txt').read_text()\n"
    files = {"pkg/__init__.py": "", "pkg/env.py": f"{reads}def value(): return 'frozen'"}
    files |= {"pkg/data.txt": "data", "space/gone.py": "A = 'kept'", "src/far.py": "A = 'far'"}
    script = """
        import inspect, multiprocessing, pathlib, pkgutil, shutil, sys
        from berth.snapshots.choice import submitted_code

        sys.path += [".", "src"]
        pathlib.Path("run").mkdir()
        submitted_code(True).freeze(pathlib.Path("run").absolute())
        pathlib.Path("pkg/env.py").write_text("def value(): return 'edited'")
        pathlib.Path("pkg/generated.py").write_text("A = 'new'")
        shutil.rmtree("space"), shutil.rmtree("src")
        import far, pkg.env, pkg.generated, space.gone

        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(pkg.env.value), "frozen" in inspect.getsource(pkg.env.value))
        print(pkg.env.DATA, pkg.generated.A, space.gone.A, far.A)
        print(*(module.name for module in pkgutil.iter_modules(pkg.__path__)))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    options = {"cwd": write(tmp_path, files), "env": {"PYTHONPATH": str(ROOT)}, "text": True}
    said = subprocess.check_output(command, **options)
    assert said.splitlines() == ["frozen True", "data new kept far", "env generated"]
