"""The HTML page, in a real browser."""

import shutil

import jobs
import pytest
import worker_jobs
from jobs import Job, delay, five_faults
from msgspec.structs import replace
from torch.utils.data import DataLoader

import lightning_treeprof as tp
from lightning_treeprof._cli.main import main
from lightning_treeprof._record import storage

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture
def visit(tmp_path):
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    problems = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_context(offline=True, viewport={"width": 1200, "height": 1400}).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))

        def go(name):
            page.goto((tmp_path / name).as_uri())
            return page

        yield go
        browser.close()
    assert not problems


def names(page):
    return page.locator("#body .name").all_inner_texts()


def cells(page, name):
    row = page.locator("#body .row", has=page.get_by_text(name, exact=True)).first
    return row.locator("> span").all_inner_texts()[1:]


def test_exploring_a_run(clock, visit):
    for report in five_faults():
        for rank in (0, 1):
            files = storage.ReportFiles(storage.absolute("two"), "fit", None, rank)
            files.add_record(replace(report._record, rank=rank, world_size=2))
    main(["export", "two", "-o", "page.html"])
    page = visit("page.html")
    assert "epoch 2, rank 0 of 2" in page.inner_text("#header")
    assert "blocks.6 forward" in page.inner_text("#sums")
    assert (page.locator("#trend .bar").count(), page.locator("#ranks .bar").count()) == (3, 2)
    assert page.locator("#clock option[value=cuda]").is_disabled()
    assert cells(page, "6")[:4] == ["10.0", "22.9", "10.0", "1"]

    page.click("#collapse")
    assert names(page)[:4] == ["step", "training_step", "data wait", "backward"]
    page.click("#head >> text=name")
    assert names(page)[1:4] == ["backward", "callbacks", "data wait"]
    page.click("#body >> text=callbacks")
    assert "Uploader.on_train_batch_end" in names(page)

    page.select_option("#direction", "backward")
    page.fill("#search", "blocks.4")
    assert names(page) == ["step", "backward", "blocks", "4", "act", "linear"]
    assert cells(page, "step")[0] == "7.40"
    page.fill("#search", "")
    page.select_option("#direction", "")

    page.click("#flame", position={"x": 600, "y": 30})
    assert page.evaluate("state.zoom.name") == "training_step"
    page.click("#unzoom")
    assert page.evaluate("state.zoom") is None

    page.locator("#trend .bar").first.click()
    page.locator("#ranks .bar").last.click()
    assert "epoch 0, rank 1 of 2" in page.inner_text("#header")
    page.select_option("#epoch", "1")
    page.click("#sums >> text=blocks.2 forward")
    assert page.inner_text("#body .chosen .name") == "2"


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_each_loader_leads_to_its_workers(clock, monkeypatch, visit):
    monkeypatch.setattr(worker_jobs, "wait", delay)
    with tp.profile() as prof:
        for dataset in (worker_jobs.Images(2, worker_jobs.Slow(4)), worker_jobs.Images(2)):
            list(DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork"))
    prof.report.export("page.html")
    page = visit("page.html")
    page.click("#loaders >> text=Images #2")
    assert "ms/batch" in page.inner_text("#head")
    assert cells(page, "Blur")[:2] == ["4.00", "30.8"]
    assert "worker_jobs.py:" in page.inner_text("#body")
    page.locator("#loaders tr").first.click()
    assert cells(page, "Slow")[:2] == ["8.00", "100.0"]


def test_memory_and_flops_have_columns(visit):
    model = jobs.Net(blocks=1)
    with tp.profile(model) as prof:
        for _ in range(12):
            jobs.train_step(model)
            prof.step()
    prof.report.export("page.html")
    page = visit("page.html")
    assert page.locator("#head span").all_inner_texts()[-2:] == ["memory", "FLOPs"]
    page.select_option("#direction", "forward")
    page.fill("#search", "stem")
    assert cells(page, "stem")[-1].strip() == str(2 * 2 * jobs.WIDTH**2)
    assert cells(page, "stem")[-2].endswith("B")


def test_diagnoses_lead_the_page_and_open_their_rows(clock, visit):
    (report,) = jobs.fit(Job(forward={0: 60}), jobs.loader(30), callbacks=[jobs.Uploader(40)])
    report.export("page.html")
    page = visit("page.html")
    diagnosis = next(one for one in report.diagnoses if one["cause"] == "callback")
    assert page.inner_text("#diagnoses-title") == "What to fix"
    assert all(diagnosis[key] in page.inner_text("#diagnoses") for key in ("title", "evidence", "fix"))
    page.get_by_text(diagnosis["title"]).click()
    assert page.inner_text("#body .chosen .name") == diagnosis["path"][-1]
    jobs.fit(default_root_dir="healthy")[-1].export("page.html")
    assert visit("page.html").inner_text("#diagnoses-title") == "Nothing to fix stands out."


def test_cuda_times(visit):
    tp.load(jobs.HERE / "fixtures/format-1-gpu")[0].export("page.html")
    page = visit("page.html")
    assert page.input_value("#clock") == "cuda"
    on_cuda = cells(page, "step")
    page.select_option("#clock", "cpu")
    on_cpu = cells(page, "step")
    assert (on_cuda[0], on_cuda[-1]) == (on_cpu[-1], on_cpu[0])
    assert on_cuda[0] != on_cpu[0]


def test_names_stay_text_in_the_page_and_in_a_notebook(clock, visit, tmp_path):
    hostile = ['</script><img src=x onerror="alert(1)">', "<!--", "/*DATA*/", '" onload="alert(2)']
    with tp.profile() as prof:
        for ms, name in enumerate(reversed(hostile), 1):
            with tp.region(name):
                delay(ms)
    prof.report.export("page.html")
    page = visit("page.html")
    assert names(page)[1:] == hostile
    (tmp_path / "notebook.html").write_text("<meta charset=utf-8>" + prof.report._repr_html_(), "utf-8")
    frame = visit("notebook.html").frame_locator("iframe")
    frame.locator("#body .row").first.wait_for()
    assert names(frame)[1:] == hostile


def test_only_the_rows_in_view_are_drawn(visit):
    model = jobs.Net(blocks=850)
    with tp.profile(model) as prof:
        jobs.train_step(model)
    prof.report.export("page.html")
    page = visit("page.html")
    page.click("#expand")
    assert page.evaluate("state.shown.length") > 5_000
    assert page.locator("#body .row").count() <= 40
    page.fill("#search", "blocks.849.act")
    assert names(page).count("act") == 2
