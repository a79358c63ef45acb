"""The record of the students that a stage with a quality floor has trained."""

from dataclasses import asdict, dataclass
from typing import Any

from stillroom.common.storage import StoragePath

STUDENTS_DIRECTORY = "students"


@dataclass(frozen=True)
class StudentRecord:
    """One trained student. The fields are stored by name."""

    name: str
    """The name of the subdirectory with its model and metrics."""
    resolved: dict[str, Any]
    """The stage's resolved settings during its training."""
    student: dict[str, Any]
    """Its dimensions and source, as a value of `distill.student`."""
    retention: float
    """The fraction of the teacher's validation score that it keeps."""


@dataclass(frozen=True)
class StudentHistory:
    """Reads and writes the records in `directory`."""

    directory: StoragePath

    def load(self) -> list[StudentRecord]:
        """Return the records in the order of training."""
        path = self.directory / "index.json"
        return [StudentRecord(**fields) for fields in path.read_json()] if path.exists() else []

    def choose_name(self, student: dict[str, Any]) -> str:
        """Return the name for the results of `student`. A student whose run was lengthened keeps its name."""
        records = self.load()
        return next((record.name for record in records if record.student == student), str(len(records) + 1))

    def add(self, record: StudentRecord) -> None:
        """Store `record`, in place of any with its name."""
        records = {stored.name: stored for stored in [*self.load(), record]}
        (self.directory / "index.json").write_json([asdict(stored) for stored in records.values()])

    def save_selection(self, record: StudentRecord, floor: float) -> None:
        """Store that `record` is the student that was selected for the retention `floor`."""
        (self.directory / "selection.json").write_json({"name": record.name, "floor": floor})

    def load_selection(self) -> tuple[str, float]:
        """Return the name of the selected student, and the floor."""
        selection = (self.directory / "selection.json").read_json()
        return selection["name"], selection["floor"]
