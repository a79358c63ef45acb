"""The choice of the saved checkpoint in a resumed stage."""

from types import SimpleNamespace

import pytest

from stillroom.common.storage import StoragePath
from stillroom.finetune.selection import SelectionOptions
from stillroom.training.best_model import BestModelSaver


@pytest.mark.parametrize(
    ("options", "expected_step"),
    [(SelectionOptions(), 10), (SelectionOptions(("score", "macro_f1")), 20), (SelectionOptions(min_step=20), 20)],
)
def test_resumed_stage_judges_stored_checkpoint_by_current_criterion(tmp_path, options, expected_step):
    directory = StoragePath.parse(tmp_path)
    stored_row = {"merit": 0.9, "step": 10, "eval/loss": 1.0, "eval/score": 0.9, "eval/macro_f1": 0.3}
    (directory / "best.json").write_json(stored_row)
    saver = BestModelSaver(
        SimpleNamespace(directory=directory),
        SimpleNamespace(
            get_selection_metric=options.compute_selection_metric, export_model=lambda weights, path: path.mkdir()
        ),
        SimpleNamespace(gather_state=lambda names: []),
        SimpleNamespace(is_main_rank=True, broadcast_object=lambda value: value),
        is_resumed=True,
    )
    saver.save_if_best({"step": 20, "eval/loss": 1.0, "eval/score": 0.89, "eval/macro_f1": 0.7}, is_last_step=True)
    assert (directory / "best.json").read_json()["step"] == expected_step
