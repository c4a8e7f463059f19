"""The manual's commands and the example configs run as they stand."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli import EXECUTABLE, command, environment
from tests.platforms import needs_tf_transform

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text()))


def without_figures(text):
    """Decimals, and so the widths of columns, vary with the processor."""
    return re.sub(" +", " ", re.sub(r"\d+\.\d+", "#", text))


@pytest.fixture
def checkout(tmp_path):
    for folder in ("configs", "tests/versions/fixtures"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh")], ids=lambda page: page.name)
def test_commands_run_and_print_what_is_shown(page, checkout):
    script = blocks(page, "sh")
    if re.search("preprocess|canary/run", script):
        needs_tf_transform()
    if "mixed_int8" in script and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("The int8 kernels are only in x86-64 Linux builds.")
    path = os.pathsep.join([str(Path(EXECUTABLE).parent), os.environ["PATH"]])

    done = subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=checkout,
        env=environment(PATH=path),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    printed = without_figures(done.stdout)
    for line in without_figures(blocks(page, "text")).splitlines():
        if not line.startswith(" latency"):  # A busy host hides it.
            _, found, printed = printed.partition(line.removesuffix("…"))
            assert found, f"{line!r} is not in its place in:\n{done.stdout}"


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(path.name for path in ROOT.glob("configs/*.yaml")))
def test_configs_publish(config, checkout):
    if "preprocess:" in (checkout / "configs" / config).read_text():
        needs_tf_transform()
    done = command("run", f"configs/{config}", "--json", cwd=checkout, env={"HF_HUB_OFFLINE": "1"})
    if "LocalEntryNotFoundError" in done.stdout and not os.environ.get("CI"):
        pytest.skip(f"Run configs/{config} once to download its model: tests stay offline.")
    assert {result["status"] for result in done.exports.values()} == {"published"}, done.stderr
