"""The explorer, in a real browser."""

import base64
import gzip
import re
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import onnx
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import tessera_tvm as tessera
from tessera_tvm.cli import main
from tessera_tvm.explorer import view as view_module
from tessera_tvm.passes.schedule import grouping
from tessera_tvm.passes.tile import kernels
from tests.explorer.browser import (
    QUIET,
    clipped_shapes,
    cut_off,
    expect_visible_focus,
    is_in_view,
    load,
    overlaps,
    screenshot,
    watched_page,
)
from tests.explorer.kit import SECRET, broken_pass, conv_example, conv_onnx, example
from tests.system_tools import require

KINDS = [
    "torch",
    *(pytest.param(x, marks=pytest.mark.extended) for x in ("onnx", "artifact", "late_failure")),
]
TABS = ("graph", "schedule", "tile", "target", "kernels", "passes")
CONVOLUTION = re.compile(r"self\.bn\(self\.conv\(x\)\)\.relu\(\)|stages\.0/.*/Conv")
HOSTILE = (
    """</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1">'"{{data}}"""
)


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a view, some HTML, or else the file view.html."""
    path = tmp_path / "view.html"

    def open_page(what=None):
        if isinstance(what, str):
            path.write_text(what)
        elif what is not None:
            what.save(path)
        return load(page, path)

    with watched_page(browser, path) as page:
        yield open_page


def _failing_to_emit_softmax():
    def lower(function, *others, real=kernels.lower_kernel):
        if "softmax" in function.script():
            raise ValueError("no such vector width")
        return real(function, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "lower_kernel", lower)
        return tessera.explore(*conv_example())


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):
    """Gives the page of each kind of model, which is built once and then only reloaded."""
    folder = tmp_path_factory.mktemp("pages")
    compiled = cache(lambda: tessera.compile(*conv_example(), threads=1))

    def view_of(kind):
        if kind == "onnx":
            onnx.save(conv_onnx(), folder / "net.onnx")
            return tessera.explore(folder / "net.onnx", measure=False, threads=1)
        if kind == "artifact":
            compiled().save(folder / "net.tessera")
            return tessera.explore(folder / "net.tessera", measure=False)
        if kind == "torch":
            return tessera.explore(compiled(), measure=False)
        return _failing_to_emit_softmax()

    @cache
    def opened(kind):
        view_of(kind).save(path := folder / f"{kind}.html")
        return stack.enter_context(watched_page(browser, path)), path

    with ExitStack() as stack:
        yield lambda kind: load(*opened(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_a_line_selects_its_convolution_everywhere(pages, kind):
    page = pages(kind)
    page.click("#fold")
    page.click("[data-tab=schedule]")
    page.locator("#source .link", has_text=CONVOLUTION).click()
    screenshot(page, f"{kind}-selected")
    chosen = page.locator("#detail button[aria-pressed=true]")
    expect(chosen).to_contain_text("conv")
    assert all("conv" in x for x in page.locator("#detail button").all_inner_texts())
    assert all("conv" in x for x in page.locator("#schedule .call.picked").all_inner_texts())
    assert is_in_view(page.locator("#schedule .call.picked", has_text=chosen.inner_text()).first)
    assert is_in_view(page.locator("#picture .operator.picked", has_text="conv2d"))
    place = r"node /stages" if kind == "onnx" else r"kit\.py:\d+"
    expect(page.locator("#detail")).to_contain_text(
        re.compile(rf"{place}\S* in stages\.\d\.inner\.inner\.conv.* k FLOPs.* k bytes")
    )

    page.locator("#schedule .call", has_text="pad_").first.click()
    expect(page.locator("#detail")).to_contain_text("a layout change that the compiler inserted")
    expect(page.locator("#source .picked, #picture .picked")).to_have_count(0)

    page.locator("#source .link", has_text=re.compile("[Ss]oftmax")).click()
    assert is_in_view(page.locator("#picture .operator.picked", has_text="softmax"))
    expect(page.locator("#picture .open")).to_have_count(0)


@pytest.mark.parametrize("kind", KINDS)
def test_only_its_own_label_folds_a_module(pages, kind):
    page = pages(kind)
    page.click("#fold")
    page.locator("#source .link", has_text=CONVOLUTION).click()
    labels = page.locator("#picture .open")
    modules = labels.evaluate_all("(all) => all.map((x) => x.dataset.module)")
    assert len(modules) >= 4
    assert not overlaps(page.locator("#picture .item"))
    assert not clipped_shapes(page)
    page.click("[data-enlarge=picture]")
    screenshot(page, f"{kind}-modules")
    frame = page.locator("#picture .frame").last.bounding_box()
    page.mouse.click(frame["x"] + frame["width"] - 4, frame["y"] + 4)
    expect(labels).to_have_count(len(modules))
    while modules:
        module = modules.pop()
        page.click(f'#picture .open[data-module="{module}"]')
        expect(labels).to_have_count(len(modules))
        assert is_in_view(page.locator(f'#picture .folded[data-module="{module}"]'))


@pytest.mark.parametrize("kind", KINDS)
def test_panes_are_wide_and_cut_nothing_off(pages, kind):
    page = pages(kind)
    page.click("#comments")
    for tab in TABS:
        page.click(f"[data-tab={tab}]")
        if tab == "passes" and kind != "artifact":
            page.locator("#pass-list tr", has_text="channels_last").click()
            expect(page.locator("#diff .added", has_text="permute_dims").first).to_be_visible()
        assert page.locator(f"#{tab} .body").last.bounding_box()["width"] > 700
        assert not cut_off(page)
    screenshot(page, f"{kind}-passes")
    page.click("[data-tab=graph]")
    page.click("#pin")
    expect(page.locator("#levels section:visible")).to_have_count(2)
    assert not cut_off(page)
    assert not overlaps(page.locator(".bar button:visible, header > :visible"))


@pytest.mark.parametrize("kind", KINDS)
def test_search_marks_the_word_and_scrolls_to_it(pages, kind):
    page = pages(kind)
    page.fill("#search", "DEF softmax")  # which spans two highlighted tokens
    found = page.locator("#schedule .found mark")
    assert "".join(found.all_text_contents()) == "def softmax"
    assert is_in_view(found.last)
    expect(page.locator("#detail")).to_contain_text("nn.softmax")
    page.press("#search", "Enter")
    if kind != "late_failure":
        assert is_in_view(page.locator("#tile .found mark").last)
    if kind != "artifact":
        page.click("[data-tab=passes]")
        expect(page.locator("#pass-list .picked")).to_contain_text(re.compile("fuse|outline"))
        assert is_in_view(page.locator("#diff .found mark"))
        screenshot(page, f"{kind}-search")
        page.fill("#search", "window_channels_last")
        expect(page.locator("#diff .found mark")).to_have_text("window_channels_last")
    page.fill("#search", "no such (words")
    expect(page.locator("#matches")).to_have_text("no match")
    expect(page.locator("mark")).to_have_count(0)


def _tab_to(page, selector):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("(x) => document.activeElement.matches(x)", selector):
            return
    pytest.fail(f"the Tab key never reaches {selector}")


@pytest.mark.parametrize("kind", KINDS)
def test_the_keyboard_reaches_everything(pages, kind):
    page = pages(kind)
    press = page.keyboard.press
    _tab_to(page, "#theme")
    press("Enter")
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")
    _tab_to(page, "#source .body")
    press("End")
    press("Enter")
    expect_visible_focus(page, "#source .picked")
    expect(page.locator("#detail")).to_contain_text("nn.softmax")

    _tab_to(page, "#fold")
    press("Enter")
    _tab_to(page, "#picture .body")
    for key in ("Home", "ArrowDown", "Space"):
        press(key)
    expect(expect_visible_focus(page, "#picture .open")).to_contain_text("stages")
    screenshot(page, f"{kind}-keyboard")

    _tab_to(page, "[role=tab]")
    for key in ("End", "ArrowLeft"):
        press(key)
    _tab_to(page, "#kernels .body")
    for key in ("Home", "Enter"):
        press(key)
    expect(expect_visible_focus(page, "#kernels .picked")).to_contain_text("conv")
    if kind != "artifact":
        press("6")
        _tab_to(page, "#pass-list")
        for key in ("Home", "ArrowDown", "Enter"):
            press(key)
        expect(expect_visible_focus(page, "#pass-list .picked")).to_contain_text("sanitize")
    press("/")
    expect(page.locator("#search")).to_be_focused()


def test_a_late_failure_shows_its_kernel(pages):
    page = pages("late_failure")
    screenshot(page, "late_failure")
    expect(page.locator("#error")).to_contain_text("no such vector width")
    assert is_in_view(page.locator("#pass-list .failed", has_text="emit_kernels"))
    assert is_in_view(page.locator("#source .picked", has_text="torch.softmax"))
    assert is_in_view(page.locator("#picture .picked", has_text="softmax"))
    expect(page.locator("#detail")).to_contain_text("nn.softmax")
    expect(page.locator("#tile")).to_contain_text("emit_kernels failed, so this level was not")


def test_a_saved_model_tells_apart_the_operators_of_one_line(visit, tmp_path):
    def chain(x):
        return x.softmax(0).softmax(1).sum(0)

    tessera.compile(chain, (torch.ones(4, 4),)).save(tmp_path / "chain.tessera")
    page = visit(tessera.explore(tmp_path / "chain.tessera", measure=False))
    calls = page.locator("#schedule .call")
    for n in range(3):
        page.locator("#picture .operator").nth(n + 1).click()
        expect(page.locator("#schedule .call.picked")).to_have_text([calls.nth(n).text_content()])
    expect(page.locator("#diff")).to_contain_text("A saved model does not record its passes")


@pytest.mark.parametrize("version", [1, 4])
def test_an_artifact_of_an_earlier_release_is_explored(visit, version):
    path = Path(__file__).parents[1] / f"runtime/samples/version{version}.tessera"
    page = visit(tessera.explore(path, measure=False))
    page.locator("#source .link").first.click()
    expect(page.locator("#picture .picked").first).to_be_visible()


@pytest.mark.extended
def test_a_source_line_leads_to_its_assembly(model, visit):
    page = visit(tessera.explore(model))
    page.locator("#source .link", has_text="torch.softmax").click()
    expect(page.locator("#graph .picked")).to_contain_text(["softmax"])
    expect(page.locator("#picture .picked")).to_contain_text(["softmax"])
    expect(page.locator("#schedule .picked").first).to_contain_text("softmax")
    expect(page.locator("#tile .body")).to_contain_text("def softmax")
    expect(page.locator("#detail")).to_contain_text(re.compile(r"[\d.]+ ms in all.*rows\("))
    expect(page.locator("#target .body")).to_contain_text(re.compile(r"softmax\w*:.*ret", re.S))
    expect(page.locator("#target .body")).not_to_contain_text("matmul")
    page.click("[data-tab=target]")
    page.get_by_role("button", name="LLVM IR").click()
    expect(page.locator("#target .body")).to_contain_text("define ")

    page.click("[data-tab=kernels]")
    page.locator("#kernels tr", has_text="gelu").click()
    expect(page.locator("#source .picked", has_text="functional.gelu")).to_have_count(1)
    expect(page.locator("#source .picked", has_text="torch.softmax")).to_have_count(0)


def test_a_failed_compile_shows_what_came_before(visit):
    view = tessera.explore(*example(), extra_passes=[broken_pass])
    assert view.error.pass_name == "Broken"
    page = visit(view)
    expect(page.locator("#error")).to_contain_text("no such pattern")
    expect(page.locator("#pass-list .failed")).to_contain_text("Broken")
    expect(page.locator("#graph .body")).to_contain_text("softmax")
    expect(page.locator("#tile .note")).to_contain_text("not reached")


def test_a_failure_before_planning_shows_the_last_ir(visit, monkeypatch):
    monkeypatch.setattr(grouping, "fused_operators", lambda graph: 1 / 0)
    page = visit(tessera.explore(*example()))
    page.locator("#source .link", has_text="torch.softmax").click()
    expect(page.locator("#detail")).to_contain_text("fuse failed, before any kernel was planned")
    expect(page.locator("#schedule .note")).to_contain_text("the IR after the pass legalize")
    expect(page.locator("#schedule .picked")).to_contain_text("nn.softmax")


def _branching(x):
    return x if x.sum() > 0 else -x


def _unsupported(x):
    return torch.linalg.eig(x[:, :8])[0]


@pytest.mark.parametrize(
    ("function", "phase", "words"),
    [(_branching, "export", "x.sum() > 0"), (_unsupported, "import", "linalg.eig")],
)
def test_a_failed_import_shows_its_line_and_claims_nothing_else(visit, function, phase, words):
    page = visit(tessera.explore(function, example()[1]))
    screenshot(page, f"failed_{phase}")
    expect(page.locator("#name")).to_have_text(function.__name__)
    expect(page.locator("#source .picked")).to_contain_text(words)
    notes = page.locator(".note, #detail dd").all_text_contents()
    assert notes
    assert all(note.startswith(f"The {phase} phase failed") for note in notes)


def test_gpu_kernels_have_their_own_code(visit):
    page = visit(tessera.explore(*example(), target="cuda:sm_90"))
    page.locator("#source .link", has_text="torch.softmax").click()
    expect(page.locator("#target .body")).to_contain_text(".entry kernel_softmax")
    expect(page.locator("#target .body")).not_to_contain_text(".entry kernel_matmul")
    page.locator("#source .link", has_text="gelu").click()
    screenshot(page, "gpu")
    facts = r"kit\.py:\d+ in blocks\.0\.up.* k FLOPs.* k bytes.*\d+ threads a block, [1-9][\d,]+ B"
    expect(page.locator("#detail")).to_contain_text(re.compile(f"{facts} of shared.*% occupancy"))
    page.click("[data-tab=kernels]")
    screenshot(page, "gpu-kernels")
    assert not cut_off(page)


def test_two_views_in_one_document_are_independent(model, visit):
    page = visit(tessera.explore(model, measure=False)._repr_html_() * 2)
    first, second = page.frames[1:]
    first.fill("#search", "softmax")
    expect(first.locator(".found")).to_have_count(1)
    expect(second.locator(".found")).to_have_count(0)


def test_a_node_name_stays_text(visit):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[4] x) => (float[4] y) {y = Exp(x)}'
    proto = onnx.parser.parse_model(text)
    proto.graph.name = proto.graph.node[0].name = HOSTILE
    compiled = tessera.compile(proto)
    with tessera.profile.session(HOSTILE) as session:
        compiled(example()[1][0][0, :4])
    others = compiled, session, compiled.inspect(), tessera.graph.explain(compiled, show=False)
    page = visit("".join(x._repr_html_() for x in (tessera.explore(compiled), *others)))
    expect(page.frames[1].locator("#source")).to_contain_text(HOSTILE)
    for frame in page.frames:
        assert frame.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_the_command_writes_a_page_and_a_file_name_stays_text(visit, tmp_path):
    source = tmp_path / """<script>"'.py"""
    source.write_text("def model(x):\n    return x.exp()  # </script><b>\n")
    assert main(["ir", str(source), "--shape", "4", "--html", str(tmp_path / "view.html")]) == 0
    page = visit()
    expect(page.locator("#source .file")).to_have_text(source.name)
    expect(page.locator("#source .link")).to_contain_text("# </script><b>")


def test_a_notebook_leaves_out_target_code_that_is_too_large(model, visit, monkeypatch):
    view = tessera.explore(model, measure=False)
    monkeypatch.setattr(view_module, "_NOTEBOOK_BYTES", len(view.html()) - 1)
    frame = visit(view._repr_html_()).frames[1]
    expect(frame.locator("#target .note")).to_contain_text("LLVM IR would make this notebook")
    expect(frame.locator("#parts button")).to_have_text(["Assembly"])


def test_no_weight_is_in_a_page(model):
    packed = re.search(r'id="data".*?>(.*?)<', tessera.explore(model, measure=False).html())[1]
    data = gzip.decompress(base64.b64decode(packed)).decode()
    assert "up_bias" in data
    assert str(SECRET)[2:7] not in data
