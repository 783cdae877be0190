"""The explorer, in a real browser."""

import base64
import gzip
import re
import shutil

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

import tessera_tvm as tessera
from tessera_tvm.cli import main
from tests.explorer.kit import SECRET, broken_pass, example
from tests.system_tools import require

QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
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
    """Opens a view, a file or some HTML. The test fails on any console error or other request."""
    page, faults, path = browser.new_page(), [], tmp_path / "view.html"
    page.set_default_timeout(10_000)
    page.on("console", lambda x: x.type == "error" and faults.append(x.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda x: x.url != path.as_uri() and faults.append(x.url))

    def open_page(what=None):
        if isinstance(what, str):
            path.write_text(what)
        elif what is not None:
            what.save(path)
        page.goto(path.as_uri())
        for frame in page.frames[1:] or page.frames:
            frame.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    page.close()
    assert not faults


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
    page.get_by_role("button", name="LLVM IR").click()
    expect(page.locator("#target .body")).to_contain_text("define ")

    page.click("[data-tab=kernels]")
    page.locator("#kernels tr", has_text="gelu").click()
    expect(page.locator("#source .picked", has_text="functional.gelu")).to_have_count(1)
    expect(page.locator("#source .picked", has_text="torch.softmax")).to_have_count(0)


def test_passes_search_and_folding(model, visit):
    page = visit(tessera.explore(model, measure=False))
    boxes = page.locator("#picture .operator")
    before = boxes.count()
    page.locator("#picture .folded").first.click()
    assert boxes.count() > before

    page.click("[data-tab=passes]")
    page.locator("#pass-list tr", has_text="pack_weights").click()
    expect(page.locator("#diff .added", has_text="packed_matmul")).to_have_count(8)
    expect(page.locator("#diff .removed").first).to_be_visible()

    page.fill("#search", "def layer_norm")
    expect(page.locator("#schedule .found")).to_be_visible()
    page.press("#search", "Enter")
    expect(page.locator("#tile .found")).to_contain_text("def layer_norm")
    page.fill("#search", "no such words")
    expect(page.locator("#matches")).to_have_text("no match")


def test_a_failed_compile_shows_what_came_before(visit):
    view = tessera.explore(*example(), extra_passes=[broken_pass])
    assert view.error.pass_name == "Broken"
    page = visit(view)
    expect(page.locator("#error")).to_contain_text("no such pattern")
    expect(page.locator("#pass-list .failed")).to_contain_text("Broken")
    expect(page.locator("#graph .body")).to_contain_text("softmax")
    expect(page.locator("#tile h2")).to_contain_text("not reached")


def test_a_failed_export_shows_its_line(visit):
    def branching(x):
        return x if x.sum() > 0 else -x

    page = visit(tessera.explore(branching, example()[1]))
    expect(page.locator("#source .picked")).to_contain_text("x.sum() > 0")


def test_gpu_kernels_have_their_own_code(visit):
    page = visit(tessera.explore(*example(), target="cuda:sm_90"))
    page.locator("#source .link", has_text="torch.softmax").click()
    expect(page.locator("#target .body")).to_contain_text(".entry kernel_softmax")
    expect(page.locator("#target .body")).not_to_contain_text(".entry kernel_matmul")
    expect(page.locator("#detail")).to_contain_text("% occupancy")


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


def test_a_saved_model_links_its_levels(model, visit, tmp_path):
    model.save(tmp_path / "net.tessera")
    page = visit(tessera.explore(tmp_path / "net.tessera"))
    page.locator("#source .link", has_text="torch.softmax").click()
    expect(page.locator("#graph .picked")).to_contain_text(["softmax"])
    expect(page.locator("#tile .body")).to_contain_text("def softmax")


def test_no_weight_is_in_a_page(model):
    packed = re.search(r'id="data".*?>(.*?)<', tessera.explore(model, measure=False).html())[1]
    data = gzip.decompress(base64.b64decode(packed)).decode()
    assert "up_bias" in data
    assert str(SECRET)[2:7] not in data
