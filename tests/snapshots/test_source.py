import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from berth.snapshots import source
from berth.snapshots.source import find_project, read_source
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


def files_in(folder):
    return sorted(read_source(find_project(folder)).files)


def test_modules_and_small_data_are_taken(tmp_path):
    wanted = ["env.py", "ignored/a.py", "pkg/__init__.py", "pkg/outputs/__init__.py", "task.yaml"]
    others = ["data.csv", ".hidden/a.py", "outputs/a.py", "ignored/keys.json", "lib/local.json"]
    others += ["venv/pyvenv.cfg", "venv/a.py", "exp/run.json", "exp/a.py"]
    write(tmp_path, dict.fromkeys([*wanted, *others], "") | {"large.json": " " * 2**21})
    write(tmp_path, {".gitignore": "ignored/", "lib/.gitignore": "local.json"})
    (tmp_path / "pkg/loop").symlink_to(tmp_path)
    git(tmp_path, "init")
    git(tmp_path / "lib", "init")
    assert files_in(tmp_path / "pkg") == [f"0/{name}" for name in wanted]
    assert "1/a.py" in files_in(tmp_path / ".hidden")


def test_how_the_project_stands_in_git(tmp_path):
    def state():
        project = find_project(tmp_path)
        return project.git_commit and len(project.git_commit), project.git_dirty

    write(tmp_path, {"env.py": "A = 1"})
    assert state() == (None, None)
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(tmp_path, *command)
    write(tmp_path, {"results.csv": "", "run/run.json": "", "run/copy.py": ""})
    assert state() == (40, False)
    for name in ("new.py", "env.py"):
        write(tmp_path, {name: "A = 2"})
        assert state() == (40, True)
        (tmp_path / "new.py").unlink(missing_ok=True)


def test_past_a_limit_the_top_of_the_project_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_FILES", 2)
    write(tmp_path, dict.fromkeys(["a/m1.py", "a/m2.py", "task.py", "task.yaml"], ""))
    assert files_in(tmp_path) == ["0/task.py", "0/task.yaml"]


def frozen(folder, script, before=""):
    """What a script prints that runs as a job does, on the folder as it is now."""
    start = f"""
        import os, pathlib, sys
        from berth.errors import RequestError
        from berth.snapshots import source
        from berth.snapshots.choice import CodeInUse, submitted_code

        def refused(action):
            try:
                action()
            except RequestError as error:
                return pathlib.Path(str(error).split()[0]).name

        {before}
        sys.path += [".", "src"]
        run = pathlib.Path("run").absolute()
        run.mkdir()
        submitted_code(True).freeze(run)
    """
    command = [sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(script)]
    said = subprocess.check_output(command, cwd=folder, env={"PYTHONPATH": str(ROOT)}, text=True)
    return said.splitlines()


def test_data_is_read_as_submitted_unless_the_job_writes_it(tmp_path):
    write(tmp_path, dict.fromkeys(["a.yaml", "b.json", "c.json", "unread.json"], "old"))
    script = """
        assert not os.system("echo edited > a.yaml")
        code = CodeInUse(run, {})
        print(open("a.yaml").read(), pathlib.Path("a.yaml").read_text(), open("a.yaml").name)
        print(os.read(os.open("a.yaml", os.O_RDONLY), 9).decode())
        pathlib.Path("b.json").write_text("own")
        pathlib.Path("c.part").write_text("moved"), os.replace("c.part", "c.json")
        print(open("b.json").read(), open("c.json").read(), *code.history()[-1].code_files)
    """
    assert frozen(tmp_path, script) == ["old old a.yaml", "old", "own moved a.yaml"]


def test_what_was_not_copied_is_copied_at_first_use_or_refused(tmp_path):
    write(tmp_path, dict.fromkeys(["same.py", "edited.py", "same.json", "edited.json"], "A = 1"))
    write(tmp_path, {"later.json": "A = 1"})
    script = """
        assert not os.system("sleep 0.05; echo A = 2 | tee edited.py edited.json new.py >/dev/null")
        CodeInUse(run, {})
        import same
        open("same.json").read()
        assert not os.system("echo A = 2 | tee same.py same.json >/dev/null")
        print(__import__("importlib").reload(same).A, open("same.json").read())
        print(*(refused(lambda: __import__(name)) for name in ("edited", "new")))
        print(refused(lambda: open("edited.json")))
        assert not os.system("sleep 0.05; echo A = 3 | tee later.json generated.py >/dev/null")
        __import__("importlib").invalidate_caches()
        print(refused(lambda: open("later.json")), __import__("generated").A)
    """
    said = frozen(tmp_path, script, before="source.MAX_BYTES = 0")
    assert said == ["1 A = 1", "edited.py new.py", "edited.json", "later.json 3"]


@pytest.mark.parametrize(
    ("edited", "refusal"), [("arm.urdf", "arm.urdf"), ("hand.xml", "hand.xml"), ("x.xml", "None")]
)
def test_a_model_that_native_code_reads_must_be_unchanged(tmp_path, edited, refusal):
    files = {"env.py": "MODEL = 'models/arm.urdf'", "models/arm.urdf": "<include file='hand.xml'/>"}
    write(tmp_path, files | {"models/hand.xml": "", "models/x.xml": ""})
    script = f"""
        assert not os.system("echo >> models/{edited}")
        code = CodeInUse(run, {{}})
        import env
        print(refused(lambda: code.check_named_files({{}})))
    """
    assert frozen(tmp_path, script) == [refusal]


def test_a_copy_is_no_more_readable_than_its_source():
    top = Path(tempfile.mkdtemp())  # pytest's own folders are private
    try:
        top.chmod(0o755)
        write(top, dict.fromkeys(["open.py", "own.py", "group.py", "private/inside.py"], ""))
        for name, mode in {"own.py": 0o600, "group.py": 0o640, "private": 0o700}.items():
            (top / name).chmod(mode)
        frozen(top, "", before="os.umask(0o022)")
        modes = {p.name: p.stat().st_mode & 0o777 for p in top.glob("run/snapshot/*/0/**/*")}
    finally:
        shutil.rmtree(top)
    expected = {"open.py": 0o644, "own.py": 0o600, "group.py": 0o640, "inside.py": 0o600}
    assert modes == expected | {"private": 0o700}


def test_imports_come_from_the_copy_and_data_from_where_it_was(tmp_path):
    reads = "import pathlib\nDATA = pathlib.Path(__file__).with_name('data.txt').read_text()\n"
    files = {"pkg/__init__.py": "", "pkg/env.py": f"{reads}def value(): return 'frozen'"}
    files |= {"pkg/data.txt": "data", "space/gone.py": "A = 'kept'", "src/far.py": "A = 'far'"}
    script = """
        import importlib.util, inspect, multiprocessing, pkgutil, shutil

        assert not os.system("echo 'def value(): return 2' > pkg/env.py")
        pathlib.Path("pkg/generated.py").write_text("A = 'new'")
        shutil.rmtree("space"), shutil.rmtree("src")
        import far, pkg.env, pkg.generated, space.gone

        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(pkg.env.value), "frozen" in inspect.getsource(pkg.env.value))
        print(pkg.env.DATA, pkg.generated.A, space.gone.A, far.A)
        print(*(module.name for module in pkgutil.iter_modules(pkg.__path__)))
        spec = importlib.util.spec_from_file_location("by_path", "pkg/env.py")
        spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
        print(by_path.value())
    """
    said = frozen(write(tmp_path, files), script)
    assert said == ["frozen True", "data new kept far", "env generated", "frozen"]


@pytest.mark.parametrize(("deleted", "refusal"), [("levels/2.json", "2.json"), ("x.json", "None")])
def test_a_job_does_not_go_on_without_a_file_that_it_would_list(tmp_path, deleted, refusal):
    write(tmp_path, {"env.py": "LEVELS = 'levels/'", "levels/2.json": "", "x.json": ""})
    script = f"""
        os.remove("{deleted}")
        code = CodeInUse(run, {{}})
        import env
        print(refused(lambda: code.check_named_files({{}})))
    """
    assert frozen(tmp_path, script) == [refusal]


def test_reading_a_file_that_changes_in_training_is_noticed(tmp_path):
    source = "class Env:\n def step(self): return [open(n).read() for n in ('old.txt', 'new.txt')]"
    script = """
        from berth.state.graph import View
        from berth.state.keeper import Keeper

        CodeInUse(run, {})
        assert not os.system("sleep 0.05; echo 2 > new.txt")
        import env
        (made := env.Env()).step()
        print(*Keeper("it", lambda: View({"it": made})).save()["outside"])
    """
    assert frozen(write(tmp_path, {"env.py": source, "old.txt": "1"}), script) == ["new.txt"]
