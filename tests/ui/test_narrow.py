import shutil
from importlib import resources

import pytest

from mlfleet.ui import page as fleet_page
from tests.programs import program
from tests.testjobs.samples import matrix
from tests.testjobs.suite import Suite
from tests.ui.browser import browser_page, unreadable
from tests.ui.samples import NOW, fleet, viewer


@pytest.mark.long
def test_a_full_page_stays_readable_on_a_phone_in_both_themes(tmp_path):
    shutil.copytree(resources.files("mlfleet.ui") / "static", tmp_path / "static")
    (tmp_path / "index.html").write_text(fleet_page.render(fleet(text="-with-a-much-longer-name"), viewer(), NOW))
    # Airflow's menu and margins leave about this much of 420 px.
    with browser_page(program("chromium"), viewport={"width": 320, "height": 900}) as page:
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            page.goto((tmp_path / "index.html").as_uri())
            assert unreadable(page.locator("html")) == []
        page.add_style_tag(content="#jobs td:nth-child(2) { flex: 0 0 10px } #reports a { color: #223 }")
        assert {line.partition(":")[0] for line in unreadable(page.locator("html"))} >= {"squeezed", "faint"}


@pytest.mark.long
def test_a_reports_names_cost_and_charts_can_be_read_on_a_phone(aws, airflow, monkeypatch, tmp_path):
    suite = Suite(aws, airflow, monkeypatch)
    axes = {"python": ["py311", "py312"], "type": ["ml.g5.12xlarge"]}
    test = {"name": "matmul", "axes": axes, "metrics": {"speed": {"better": "higher", "take": "median"}}}
    names = [f"matmul-{python}-ml.g5.12xlarge" for python in axes["python"]]
    suite.seed([1000, 990, 1012, 1003, 995, 1001], names[0])
    log = "\n".join(f"speed={1000 + step % 7}" for step in range(30))
    report = suite.run(matrix(test, reshard=None, prices={"ml.m5.large": 900}), {name: [log] for name in names})
    with browser_page(program("chromium"), viewport={"width": 320, "height": 900}) as page:
        page.set_content(report.xcom["html"])
        page.screenshot(path=tmp_path / "report.png", full_page=True)
        cut = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText)"
        assert page.locator("html, .scroll, .timeline > span").evaluate_all(cut) == []
        assert page.locator(".timeline > span").all_inner_texts()[:2] == names
        assert page.locator(".verdicts [data-label=Cost]:visible").count() == 2
        heights = page.locator("svg text").evaluate_all("all => all.map(each => each.getBoundingClientRect().height)")
        assert min(heights) >= 10
