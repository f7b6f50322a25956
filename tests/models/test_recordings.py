"""The pi models' tokens, against those of LeRobot and openpi. test_conformance.py compares the actions."""

import pytest

from qi_models.interface import Options
from qi_models.paligemma.openpi import CONFIGS
from qi_models.registry import open_model
from qi_server.observation import ObservationReader
from scripts.recordings import COMMITTED, draw_observation, read_cases

RECORDINGS = {
    path.parent.name: read_cases(path.parent) for path in sorted(COMMITTED.glob("*-pi0*/cases.jsonl"))
}
CASES = [
    pytest.param(name, case, id=f"{name}-{case.name}") for name in RECORDINGS for case in RECORDINGS[name]
]


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize(("name", "case"), CASES)
def test_token_ids_equal_the_training_stacks_in_either_format(restored, name, case, file):
    options = Options(tokenizer=restored(name) / "tokenizer" / file, **case.settings)
    processor = open_model(str(restored(name)), options).processor
    message = draw_observation(case.outline, case.name)
    call = processor.encode(ObservationReader(processor.signature).read(message))
    assert call.arrays["tokens"].tolist() == case.tokens


def test_every_openpi_config_is_recorded():
    recorded = {case.name for name, cases in RECORDINGS.items() if "openpi" in name for case in cases}
    unrecorded = {"pi0_unitree_g1", "pi05_unitree_g1", "pi0_fast_libero_low_mem_finetune"}
    assert recorded == CONFIGS.keys() - unrecorded
