import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.errors import RequestError
from berth.reports.baselines import read_baselines

RANGES = {"CartPole-v1": (22.5, 500), "mine:Walk-v0": (-1234.5, -0.125)}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "b.csv").write_bytes(text.encode(encoding))
    return read_baselines(tmp_path / "b.csv", RANGES, False)


@pytest.mark.parametrize(
    "text",
    [
        "env,low,high\nCartPole-v1,22.5,500\nmine:Walk-v0,-1234.5,-0.125\nOther-v0,n/a,",
        "\ufeffEnv;LOW;High\r\ncartpole-V1;22,5;500\r\nWalk-v0;-1.234,5;-0,125\r\n;;\r\n",
        'Baselines,,\n\n high , env , low \n500, CartPole-v1 ,22.5\n-.125,Walk-v0,"-1,234.5"',
        "env\tlow\thigh\tnote\rCartPole-v1\t2.25E+01\t500\tx\rWalk-v0\t\u22121 234.5\t-0.125\t",
    ],
)
def test_as_spreadsheets_save_it(tmp_path, text):
    assert read(tmp_path, text) == RANGES


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("CartPole-v0,0,1", "no row for CartPole-v1. Is it CartPole-v0"),
        ('CartPole-v1,0,"1,500"', "line 2: 1,500 could be"),
        ("CartPole-v1,0,1,500", "line 2: there are more cells"),
        ("CartPole-v1,500,0", "less than high"),
        ("CartPole-v1,0,nan", "expected a number"),
        ("CartPole-v1,0,", "expected a number"),
        ("CartPole-v1,0,1\ncartpole-v1,0,2", "line 3: CartPole-v1 is there twice"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, rows, cause):
    with pytest.raises(RequestError, match=cause):
        read(tmp_path, f"env,low,high\n{rows}\nWalk-v0,0,1")


def test_a_number_does_not_spill_into_an_empty_column(tmp_path):
    indexed = ",env,low,high,\n0,CartPole-v1,22.5,500,a note\n1,Walk-v0,-1234.5,-0.125,"
    assert read(tmp_path, indexed) == RANGES
    with pytest.raises(RequestError, match="line 2: there are more cells"):
        read(tmp_path, "env,low,high,\nCartPole-v1,22,50,500\nWalk-v0,0,1,")


def test_another_encoding_or_no_header(tmp_path):
    with pytest.raises(RequestError, match="UTF-8"):
        read(tmp_path, "env,low,high", "utf-16")
    with pytest.raises(RequestError, match="no header"):
        read(tmp_path, "CartPole-v1,0,500")


@given(st.integers(1, 10**9), st.integers(0, 4), st.booleans(), st.booleans())
def test_a_number_is_read_rightly_or_refused(tmp_path_factory, digits, places, grouped, german):
    value = digits / 10**places
    text = f"{value:{',' if grouped else ''}.{places}f}"
    text = text.translate(str.maketrans(".,", ",.")) if german else text
    try:
        found = read(
            tmp_path_factory.getbasetemp(), f"env;low;high\nCartPole-v1;0;{text}\nWalk-v0;0;1"
        )
    except RequestError as error:
        assert "could be" in str(error)
    else:
        assert found["CartPole-v1"] == (0, value)
