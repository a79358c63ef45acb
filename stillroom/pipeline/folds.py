"""The directories and the results of cross-validation, in which each fold repeats some of the task's stages."""

from statistics import fmean, geometric_mean

from stillroom.common.storage import StoragePath
from stillroom.pipeline.fingerprints import StageLocator
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.tasks.dataset import TaskDataset
from stillroom.training.job import StepMetrics
from stillroom.training.metrics import BEST_METRICS_FILE, SELECTION_METRIC_KEY

TEACHER_STAGES = ("baseline-unadapted", "finetune")
"""Every fold repeats these. The other stages cost more, so only the first fold repeats them."""
COMPARISON_STAGES = ("baseline-untaught", "baseline-small")
"""These exist only to be scored. Without test examples, they run in the first fold alone."""


def get_fold_stage_name(fold_index: int, stage_name: str) -> str:
    """Return the name of the directory in which the fold `fold_index` repeats the stage `stage_name`."""
    return f"fold-{fold_index + 1}-{stage_name}"


def add_fold_directories(
    directories: dict[str, StageDirectory], dataset: TaskDataset, output: StoragePath, locate_stage: StageLocator | None
) -> dict[str, StageDirectory]:
    """Return the stages' `directories`, each preceded by those of the folds of `dataset` that repeat it.

    The new ones are under `output`, unless `locate_stage` moves them.
    """
    extended = {}
    for name, directory in directories.items():
        is_comparison = name in COMPARISON_STAGES and not dataset.test
        fold_count = dataset.fold_count if name in TEACHER_STAGES else int(name == "distill" or is_comparison)
        for index in range(fold_count):
            fold_name = get_fold_stage_name(index, name)
            given = directory.given | {"fold": f"{index + 1} of {dataset.fold_count}"}
            fold_directory = StageDirectory(output / fold_name, given, directory.section)
            extended[fold_name] = locate_stage(fold_directory) if locate_stage else fold_directory
        if not is_comparison:
            extended[name] = directory
    return extended


def select_fold_directories(directories: dict[str, StageDirectory], fold_index: int) -> dict[str, StageDirectory]:
    """Return those of `directories` that belong to the fold `fold_index`, by the name of the stage that they repeat."""
    prefix = get_fold_stage_name(fold_index, "")
    return {name.removeprefix(prefix): directory for name, directory in directories.items() if name.startswith(prefix)}


def read_mean_metrics(fold_paths: list[StoragePath]) -> StepMetrics:
    """Return the mean held-out metrics of the finished stages in `fold_paths`; empty if any is unfinished."""
    paths = [path / BEST_METRICS_FILE for path in fold_paths]
    if not (paths and all(path.exists() for path in paths)):
        return {}
    rows = [path.read_json() for path in paths]
    keys = [key for key in rows[0] if key.startswith("eval/") or key == SELECTION_METRIC_KEY]
    return {
        key: (geometric_mean if key == "eval/temperature" else fmean)([row[key] for row in rows])
        for key in keys
        if all(key in row for row in rows)
    }
