"""Where a report is written, and whether the text in its figures can be read."""

import shutil
import subprocess

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from berth.cli.report import main
from berth.errors import RequestError
from berth.reports.figures import figures
from berth.reports.fonts import Fonts
from berth.reports.lettering import Lettering
from tests.reports.written_runs import POLE

# They are for private use, so no font of this machine's has them.
IN_A_FONT, IN_NONE = "\U0010fff0", "\U0010fff1"


def reports_under(folder):
    return [str(path.relative_to(folder)) for path in sorted(folder.rglob("report.*"))]


@pytest.mark.parametrize(
    ("within", "folders", "home"),
    [(".", "0 1", ""), ("0", ". ../1", ""), (".", "0", "0/"), (".", "0 ./0", "0/")],
)
def test_a_runs_folder_gets_only_a_report_on_itself(runs, monkeypatch, within, folders, home):
    runs(POLE, [1, 2])
    monkeypatch.chdir(runs.top / within)
    main(folders.split())
    assert reports_under(runs.top) == [f"{home}report.csv", f"{home}report.html"]


def test_anothers_file_in_the_current_folder_is_kept(runs, monkeypatch):
    runs(POLE, [1, 2])
    monkeypatch.chdir(runs.top)
    (runs.top / "report.csv").write_text("mine")
    with pytest.raises(RequestError, match="--out"):
        main(["0", "1"])
    assert reports_under(runs.top) == ["report.csv"]
    monkeypatch.setattr("berth.reports.figures.figures", lambda *_: {})
    main(["0", "1", "--out", "paper"])
    assert reports_under(runs.top) == ["paper/report.csv", "paper/report.html", "report.csv"]
    assert (runs.top / "report.csv").read_text() == "mine"


def test_long_labels_are_shortened_to_where_they_differ():
    labels = [(f"{'a' * 200}{middle}{'z' * 200}", "1 of 3 failed") for middle in ("X", "Y")]
    fitted = Lettering(Fonts([])).fitted(labels, 20)
    for middle, text in zip("XY", fitted, strict=True):
        assert middle in text and len(text) < 120
        assert text.endswith("\n(1 of 3 failed)")
    assert Lettering(Fonts([])).fitted([("ppo", "a note"), ("طريقة", "a note")], 50) == [
        "ppo (a note)",
        "طريقة\n(a note)",
    ]


@pytest.fixture
def newly_installed_font(tmp_path, monkeypatch):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0)), pen.lineTo((250, 700)), pen.lineTo((500, 0)), pen.closePath()
    glyphs = dict.fromkeys([".notdef", "peak"], pen.glyph())
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({ord(IN_A_FONT): "peak"})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (600, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Peaks", "styleName": "Regular", "psName": "Peaks"})
    builder.setupOS2(usWeightClass=400)
    builder.setupPost()
    builder.save(tmp_path / "peaks.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(tmp_path / "peaks.ttf")])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", font_manager.fontManager.ttflist[:])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.skipif(not shutil.which("pdftotext"), reason="it needs pdftotext")
def test_the_figures_have_every_character_and_every_failure(runs, newly_installed_font):
    rows = [{"timesteps": 100 * n, "eval/mean_reward": n} for n in (1, 2)]
    runs(POLE, [2, 3], rows=rows), runs(POLE, [2], "a2c", status="failed", rows=[])
    notices = []
    report = runs.report(labels={"ppo": f"Метод {IN_A_FONT}", "a2c": IN_NONE})
    drawn = figures(report, notices)
    [notice] = notices
    assert "U+10FFF1" in notice and "U+10FFF0" not in notice
    for name, pdf in drawn.items():
        text = subprocess.check_output(["pdftotext", "-raw", "-", "-"], input=pdf).decode()
        assert "1of1failed" in "".join(text.split()) or name == "efficiency.pdf"
        assert "Метод" in text and b"Peaks" in pdf
        assert "<U+10FFF1>" in text or name == "efficiency.pdf"
