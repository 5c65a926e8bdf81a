"""Each takes minutes, so pytest does not collect this file by itself. `scripts/test-optional presets` runs it."""

import json

import pytest

from grug.cli.main import main


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("preset", ["olmoe-1b-7b", "mixtral-8x7b", "qwen3-30b-a3b"])
def test_a_preset_fits_as_shipped_and_near_its_estimate(preset, capsys):
    assert main(["plan", preset, "--fit", "--json"]) == 0
    fit = json.loads(capsys.readouterr().out)["fit"]
    assert fit["method"] == "compiled"
    assert sum(item["bytes"] for item in fit["items"]) == pytest.approx(fit["device_bytes"], rel=0.3)
