"""TRL's numbers are from `make bench-trl OPTIONS=--record`, where it trained on the samples that these runs draw."""

import json

import pytest
import trl_cases

RECORD = json.loads(trl_cases.RECORD.read_text())
QUICK = ("grpo dapo, clipped, with KL, hot", "grpo with None", "distill jsd, hot")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    trl_cases.make_models(folder := tmp_path_factory.mktemp("trl"))
    return folder


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in trl_cases.CASES]
)
def test_losses_and_weights_are_those_of_trl(folder, case):
    model, rows = trl_cases.run(case, folder)
    assert [row["loss"] for row in rows] == pytest.approx(RECORD[case]["losses"], abs=1e-5)
    moved = trl_cases.movement(folder, case, model)
    assert trl_cases.projections(moved) == pytest.approx(RECORD[case]["projections"], abs=1e-5)
