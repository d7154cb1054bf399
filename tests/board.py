"""Real TensorBoard, in a real browser."""

import os
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from harness import free_port
from playwright.sync_api import sync_playwright


class Server(str):
    """Its address."""

    def __new__(cls, url, stop):
        server = super().__new__(cls, url)
        server.stop = stop
        return server


@contextmanager
def tensorboard(logdir, *flags):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        *([f"--logdir={logdir}"] if logdir else []),
        f"--port={port}",
        "--host=127.0.0.1",
        *flags,
    ]
    server = subprocess.Popen(command)
    try:
        for _ in range(600):
            with suppress(OSError), urllib.request.urlopen(url):
                break
            assert server.poll() is None, "TensorBoard did not start."
            time.sleep(0.1)
        yield Server(url, server.terminate)
    finally:
        server.terminate()
        server.wait()


@contextmanager
def dpx_tab(url, theme="light", size=(1400, 1000), may_fail=False):
    """The page and the tab's frame. Any console error or request to another host fails."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": size[0], "height": size[1]}, color_scheme=theme)
        problems = []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda r: r.url.startswith((url, "data:", "blob:")) or problems.append(r.url))
        page.goto(f"{url}/#dpx")
        tab = page.frame_locator("iframe[src*='dpx']")
        tab.locator("#verdict").wait_for()
        yield page, tab
        browser.close()
    assert may_fail or not problems, problems
