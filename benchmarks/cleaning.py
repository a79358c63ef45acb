"""False deletions on text that is not mail, the speed of cleaning, and its time on worst-case input.

python -m benchmarks.cleaning DATA [--show]

Every removal by a mail rule is counted, by rule. That is an upper bound on false deletions, since some bug reports do
end in a signature; --show prints the removed text. Redaction is disabled here, and measured by benchmarks/redaction.py.
"""

import argparse
import csv
import time
from collections import Counter
from pathlib import Path

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings

WORST_CASE_UNITS = [
    *"a1 .@:<>-+(&\n=_é中",
    *("a@", "a.", "1.", "1 ", "1-", "a:", "0::", "<a ", "<div>", "<p>x</p>", '<a b="', "<!--", "&#1", "://", "://a:"),
    *("> ", ">\n", "On ", "On 1 May 2020\n", "From: a\n", "To: a\n", "--\n", "Thanks,\n", "sk-", "eyJ", "password="),
    *("4111 ", "DE89 ", "+1 ", "%40", "curl ", "-----BEGIN PRIVATE KEY-----", "<blockquote>a<br>", "a@b.com "),
    *("This email is confidential. ", "CAUTION:\n", "Sent from my. ", "a@b.c wrote:\n>\nx\n", "Received: a\n", ". "),
]
# Passes every prefilter, so that all rules run on what follows.
WORST_CASE_PREFIX = (
    "a@b.com +1 415 555 0100 4111111111111111 DE89 3704 10.1.2.3 2001:db8::1 ://a@b sk-12345678 token=1. This email "
)


def build_worst_case_texts(unit: str, length: int) -> list[str]:
    """Return a plain-text and an HTML document that repeat `unit` to about `length` characters."""
    repeated = unit * (length // len(unit))
    return [f"{WORST_CASE_PREFIX}{repeated}!\n-- \n</x>", f"<html><body>{repeated}"]


def load_real_texts(data_directory: Path) -> dict[str, list[str]]:
    """Return the documents of the four data sets in `data_directory` that are not mail, by data set."""

    def read_column(pattern: str, column: str) -> list[str]:
        texts = []
        for path in sorted(data_directory.glob(pattern)):
            with path.open(encoding="utf-8", newline="") as file:
                texts += [row[column] for row in csv.DictReader(file) if row[column].strip()]
        return texts

    def read_lines(pattern: str) -> list[str]:
        contents = (path.read_text("utf-8", "replace") for path in sorted(data_directory.glob(pattern)))
        return [line for content in contents for line in content.split("\n") if line.strip()]

    csv.field_size_limit(1 << 30)
    return {
        "gitbugs": read_column("gitbugs/*.csv", "Description"),
        "banking77": read_column("banking77/*.csv", "text"),
        "ubuntu_irc": read_lines("ubuntu_irc/*.raw.txt"),
        "wikitext2_raw": read_lines("wikitext2_raw/*raw*"),
    }


def join_lines(lines: list[str], line_count: int) -> list[str]:
    """Return documents of `line_count` consecutive `lines`, since most mail rules need more than one line."""
    return ["\n".join(lines[start : start + line_count]) for start in range(0, len(lines), line_count)]


def find_false_deletions(texts: list[str]) -> tuple[list[list[str]], Counter[str]]:
    """Return the excerpts that mail rules remove from each affected one of `texts`, and counts of all changes."""
    cleaner = Cleaner(CleaningSettings(redact=False))
    deletions, change_counts = [], Counter[str]()
    for result in map(cleaner.clean_text, texts):
        if excerpts := [removal.excerpt for removal in result.removals if removal.rule != "html"]:
            deletions.append(excerpts)
        change_counts.update(result.changes)
        if result.drop_reason:
            change_counts[f"dropped: {result.drop_reason}"] += 1
    return deletions, change_counts


def _measure_cpu_seconds(cleaner: Cleaner, texts: list[str]) -> float:
    start = time.process_time()
    for text in texts:
        cleaner.clean_text(text)
    return time.process_time() - start


def main() -> None:
    """Print one line for each data set, and for each of the three slowest worst-case inputs."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a directory with gitbugs, banking77, ubuntu_irc and wikitext2_raw")
    parser.add_argument("--show", action="store_true", help="print what the mail rules removed")
    arguments = parser.parse_args()
    cleaner = Cleaner(CleaningSettings(redact=False))
    datasets = load_real_texts(arguments.data)
    datasets |= {f"{name}, 20 lines each": join_lines(datasets[name], 20) for name in ("ubuntu_irc", "wikitext2_raw")}
    for name, texts in datasets.items():
        deletions, change_counts = find_false_deletions(texts)
        speed = sum(len(text.encode()) for text in texts) / 1e6 / _measure_cpu_seconds(cleaner, texts)
        fraction = f"{len(deletions)} of {len(texts):,} documents ({len(deletions) / len(texts):.3%})"
        print(f"{name}: deletions in {fraction}; {dict(change_counts)}; {speed:.0f} MB/s")
        if arguments.show:
            for excerpts in deletions:
                print(f"    {excerpts}")
    seconds = {unit: _measure_cpu_seconds(cleaner, build_worst_case_texts(unit, 20_000)) for unit in WORST_CASE_UNITS}
    for unit in sorted(seconds, key=seconds.__getitem__, reverse=True)[:3]:
        short, long = (_measure_cpu_seconds(cleaner, build_worst_case_texts(unit, size)) for size in (50_000, 400_000))
        print(f"{unit!r} repeated: {short:.2f} s for 50,000 characters, {long:.2f} s for 400,000")


if __name__ == "__main__":
    main()
