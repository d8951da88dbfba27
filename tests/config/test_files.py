import pytest

from berth.errors import RequestError
from tests.making import config

CLEAN = """# @package _global_
total_timesteps: 1000000
algo:
  learning_rate: 0.0003
policy:
  optimizer_kwargs: {eps: 0.00001}
env:
  kwargs: {name: café}
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


def load(folder, content):
    file = folder / "mes configs été/experiment/mine.yaml"
    file.parent.mkdir(parents=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config("-cd", str(file.parents[1]), "+experiment=mine")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("0.0003", "3e-4").replace("1000000", "1_000_000"),
        CLEAN.replace("0.0003", '"3e-4"').replace("1000000", "'1e6'").replace("0.00001", '"1e-5"'),
        "---\n" + CLEAN,
        CLEAN + "# größer, 更大\n",
    ],
    ids=["crlf", "bom", "utf-16", "short numbers", "quoted numbers", "marker", "comments"],
)
def test_a_file_as_people_save_it_gives_the_same_config(tmp_path, content):
    loaded = load(tmp_path / "saved", content)
    assert loaded == load(tmp_path / "clean", CLEAN)
    assert (loaded.total_timesteps, loaded.algo.learning_rate) == (1_000_000, 3e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("latin-1"), "line 8: this is not UTF-8"),
        (CLEAN.replace("  learning", "\tlearning"), "line 4"),
        (CLEAN + "total_timesteps: 5\n", "line 9: found duplicate key"),
        (CLEAN + "seed: !!python/object/apply:os.getpid []\n", "line 9"),
        ("- seed\n", "not a list"),
        (BOMB, "10,000 values"),
        ("a: &a [*a]\n", "10,000 values"),
        ("a: " + "[" * 40, "32 deep"),
        ("#" * 300_000, "256 KiB"),
    ],
    ids=["latin-1", "tab", "twice", "code", "list", "bomb", "loop", "deep", "large"],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(RequestError, match=f"mine.yaml.*{message}"):
        load(tmp_path, content)
