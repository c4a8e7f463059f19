"""The manual's commands and the example configs run as they stand."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli import EXECUTABLE, command, environment
from tests.platforms import needs_tf_transform

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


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
@pytest.mark.parametrize("page", COMMANDS)
def test_commands_run(page, checkout):
    if re.search("preprocess|canary/run", "".join(COMMANDS[page])):
        needs_tf_transform()
    path = os.pathsep.join([str(Path(EXECUTABLE).parent), os.environ["PATH"]])
    script = ["bash", "-e", "-c", "".join(COMMANDS[page])]
    done = subprocess.run(
        script, cwd=checkout, env=environment(PATH=path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(path.name for path in ROOT.glob("configs/*.yaml")))
def test_configs_publish(config, checkout):
    if "preprocess:" in (checkout / "configs" / config).read_text():
        needs_tf_transform()
    done = command("run", f"configs/{config}", "--json", cwd=checkout, env={"HF_HUB_OFFLINE": "1"})
    if "LocalEntryNotFoundError" in done.stdout and not os.environ.get("CI"):
        pytest.skip(f"Run configs/{config} once to download its model: tests stay offline.")
    assert {result["status"] for result in done.exports.values()} == {"published"}, done.stderr
