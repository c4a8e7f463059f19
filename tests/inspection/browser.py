"""Opens a page in headless Chromium, and asks it questions."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
)
# The report allows no scripts, so a page around it does the asking.
_FRAME = """<iframe src="{page}" width="{width}" height="900"></iframe><output></output><script>
onload = () => {{
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("output").textContent = JSON.stringify({question});
}};
</script>"""


def ask(page, question, width=1200):
    """The value of a JavaScript expression, which has `page` and `all(selector)`."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not browser:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH")
    frame = page.with_name("frame.html")
    frame.write_text(_FRAME.format(page=page.as_uri(), width=width, question=question))
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    profile = f"--user-data-dir={page.with_name('profile')}"
    done = subprocess.run(
        [browser, *_FLAGS, *as_root, profile, "--dump-dom", frame.as_uri()],
        capture_output=True,
        text=True,
        timeout=180,
        check=True,
    )
    answer = re.search("<output>(.+)</output>", done.stdout, re.DOTALL)
    assert answer, done.stderr
    return json.loads(html.unescape(answer[1]))
