"""The report, a job's page and the recorded page in Chromium, on a phone and on a desktop.

With REPRO_SCREENSHOTS naming a folder, a picture of each page is saved there.
"""

import base64
import json
import os
import shutil
from pathlib import Path

import nbformat
import pytest
from nbconvert import HTMLExporter

from repro import records
from repro.batch import cluster_page, job_page, report, report_page
from repro.batch.jobs import PAGE, RECORD, Job
from tests.articles.replay import H100, OLD_CUDNN, replay
from tests.batch.nodes import two_hundred
from tests.commands import ROOT
from tests.results import HOSTILE, results

# Text that lies past the window's edge, or past the edge of a box that clips or scrolls it.
CUT_OFF = """
const cut = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (walker.nextNode()) {
  const node = walker.currentNode, range = document.createRange();
  range.selectNode(node);
  let edge = document.documentElement.clientWidth;
  for (let box = node.parentElement; box; box = box.parentElement)
    if (getComputedStyle(box).overflowX != "visible")
      edge = Math.min(edge, box.getBoundingClientRect().right);
  if (node.data.trim() && range.getBoundingClientRect().right > edge + 4) cut.push(node.data.slice(0, 80));
}
return cut;
"""


@pytest.fixture(scope="module")
def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver) and not os.environ.get("REPRO_REQUIRE_BROWSER"):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """A batch of three replayed notebooks and a job that timed out, with its report."""
    folder = tmp_path_factory.mktemp("out")

    def save(notebook, job):
        records.write_atomically(folder / job.notebook / PAGE, job_page.render(notebook, job))
        records.save(job, folder / job.notebook / RECORD)

    with pytest.MonkeyPatch.context() as patch:
        for name, stack in (
            ("01_cudnn_conv3d", OLD_CUDNN),
            ("06_real_models", H100),
            ("08_large_layers", H100),
        ):
            done = replay(patch, folder, name, stack)
            save(done.notebook, Job(name, json.dumps({"device": "cuda"}), "done", results=done.results))
    cell = nbformat.v4.new_code_cell("wait(" + "a" * 200 + ")", metadata={"papermill": {"status": "running"}})
    job = Job("slow", json.dumps({"path": "/long" * 40}), "timed out", "no end within 5 s")
    save(nbformat.v4.new_notebook(cells=[cell]), job)
    records.write_atomically(folder / "report.html", report_page.render(report.gather([folder], folder)))
    return folder


@pytest.fixture(params=[390, 1280])
def visit(request, chromium):
    """Opens a page at this width, checks that nothing is cut off, and gives its text."""
    screen = {"width": request.param, "height": 844, "deviceScaleFactor": 1, "mobile": False}
    chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def visit(path):
        chromium.get(path.as_uri())
        if folder := os.environ.get("REPRO_SCREENSHOTS"):
            height = chromium.execute_script("return document.documentElement.scrollHeight")
            clip = {"x": 0, "y": 0, "width": request.param, "height": height, "scale": 1}
            shot = chromium.execute_cdp_cmd(
                "Page.captureScreenshot", {"captureBeyondViewport": True, "clip": clip}
            )
            name = f"{path.parent.name}-{path.stem}-{request.param}.png"
            records.write_atomically(Path(folder, name), base64.b64decode(shot["data"]))
        assert chromium.execute_script(CUT_OFF) == []
        assert chromium.execute_script("return document.documentElement.scrollWidth") <= request.param
        return chromium.find_element("tag name", "body").text

    return visit


def links_to_upstream_on_the_first_screen(chromium):
    link = chromium.find_element("css selector", 'a[href^="https://github.com/pytorch/pytorch/issues"]')
    return link.is_displayed() and link.rect["y"] < 844


def test_the_report_leads_from_the_fix_to_the_notebook(visit, chromium, out):
    text = visit(out / "report.html")
    assert "Fix: Load cuDNN 9.15" in text and "device=cuda" in text and "524 kB" in text
    assert links_to_upstream_on_the_first_screen(chromium)
    titles = [each.text for each in chromium.find_elements("tag name", "figcaption")]
    assert len(set(titles)) == len(titles) == 7
    chromium.find_element("link text", "Affected").click()
    assert chromium.title == "01_cudnn_conv3d with device=cuda"


def test_a_notebook_s_page_fits(visit, chromium, out):
    text = visit(out / "01_cudnn_conv3d" / PAGE)
    assert (
        text.startswith("01_cudnn_conv3d with device=cuda\nAffected") and "def frame_by_frame(x, w):" in text
    )
    assert links_to_upstream_on_the_first_screen(chromium)
    assert "DynUNet" in visit(out / "06_real_models" / PAGE)
    assert "wrong result in decoder.upsampler" in visit(out / "08_large_layers" / PAGE)


def test_a_timed_out_job_s_page_says_so(visit, out):
    text = visit(out / "slow" / PAGE)
    assert "This job timed out: no end within 5 s." in text and "The job stopped in the next cell." in text


def test_the_page_of_200_nodes_is_short_and_leads_with_the_fix(visit, chromium, tmp_path):
    records.write_atomically(tmp_path / "nodes.html", cluster_page.render(two_hundred()))
    text = visit(tmp_path / "nodes.html")
    assert chromium.title.startswith("repro health check: 200 nodes: 2 dead or unreadable, 20 affected")
    assert "Fix: Load cuDNN 9.15" in text and links_to_upstream_on_the_first_screen(chromium)
    assert "177 nodes: gpu21, gpu22," in text and "gpu150" not in text
    assert chromium.execute_script("return document.documentElement.scrollHeight") < 5 * 844
    chromium.execute_script("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert "gpu150" in chromium.find_element("tag name", "body").text
    assert chromium.execute_script(CUT_OFF) == []


def test_the_recorded_page_fits_and_gives_fixes(visit, chromium):
    text = visit(ROOT / "docs/recorded-h100.html")
    assert "Fix: " in text and links_to_upstream_on_the_first_screen(chromium)
    assert not chromium.find_elements("css selector", 'a[href^="."]')  # the jobs' pages are not kept


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_displays_of_results_fit_in_jupyterlab_s_themes(visit, chromium, tmp_path, theme):
    outputs = [
        nbformat.v4.new_output("display_data", x._repr_mimebundle_()) for x in results(tmp_path).values()
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)])
    page, _ = HTMLExporter(theme=theme, require_js_url="", mathjax_url="").from_notebook_node(notebook)
    assert HOSTILE in visit(records.write_atomically(tmp_path / f"{theme}.html", page))
    chromium.execute_script("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert chromium.execute_script(CUT_OFF) == [] and not chromium.find_elements("tag name", "img")
