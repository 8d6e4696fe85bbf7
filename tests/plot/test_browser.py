"""Runs the report's JavaScript in headless Chromium."""

import copy
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytest.importorskip("bokeh")

import numpy as np

from gpu_birch import BICO
from gpu_birch.estimators.named_rows import read_named_rows
from gpu_birch.estimators.reporting import render_report
from gpu_birch.plot.report import page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),  # Required as root.
]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


def run_scenario(source, directory):
    """Add browser_scenario.js to the page and its content security policy, and return its result."""
    script = Path(__file__).with_name("browser_scenario.js").read_text("utf-8")
    source = source.replace("script-src ", f"script-src {page._hash_script(script)} ", 1)
    start = source.rindex("<script>")  # Insert before page.js, to record its errors.
    (path := directory / "report.html").write_text(
        f"{source[:start]}<script>{script}</script>{source[start:]}", "utf-8"
    )
    options = [
        f"--user-data-dir={directory / 'profile'}",
        "--window-size=500,900",
        "--virtual-time-budget=20000",
    ]
    command = [CHROMIUM, *CHROMIUM_FLAGS, *options, "--dump-dom", path.as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", document)[1]))


def test_list_and_map_stay_synchronized(tmp_path):
    rng = np.random.default_rng(0)
    centers = 100 * np.indices((8, 7)).reshape(2, -1).T
    topics = np.append(np.repeat(np.arange(56), 20), np.full(200, 27))
    rows = centers[topics] + rng.normal(size=(len(topics), 2))
    old = BICO(56, random_state=0).fit(rows[:-200])
    new = copy.deepcopy(old).partial_fit(rows[-200:])
    chunks = read_named_rows(rows, None, [f"<img src=x> topic{topic}" for topic in topics], new._check_input)
    result = run_scenario(render_report(new, "Clusters", chunks, old), tmp_path)

    assert result["errors"] == [] and result["injectedElementCount"] == 0 and result["overflowWidth"] <= 0
    states, group_labels, grown_label = result["states"], result["groupLabels"], new.predict(centers)[27]
    assert states["initial"]["annotations"][0] == f"{grown_label} (grown): topic27"
    assert states["initial"]["highlightedLabels"] == [] and 1 < len(group_labels) < 56
    for step in "groupOpened", "panelClosed":
        assert states[step]["highlightedLabels"] == group_labels and states[step]["openLabels"] == []
    for step in "panelOpened", "changeClicked", "markerSelected":
        assert len(states[step]["openLabels"]) == 1
        assert states[step]["openLabels"] == states[step]["highlightedLabels"]
    assert states["changeClicked"]["openLabels"] == [grown_label] != states["markerSelected"]["openLabels"]
