import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from stillroom.common.errors import UserError
from stillroom.common.output_file import create_output_directory, open_output_file
from stillroom.common.run_layout import OUTPUT_MARKER


@pytest.fixture(autouse=True)
def target(tmp_path, monkeypatch):
    """An existing file in the current directory."""
    monkeypatch.chdir(tmp_path)
    Path("target").write_text("old")
    return Path("target")


def write_output(path, data=b"new", inputs=()):
    with open_output_file(Path(path), inputs) as stream:
        stream.write(data)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_file_is_replaced_only_when_complete_and_keeps_mode(target, mode):
    target.chmod(mode)
    with open_output_file(target) as stream:
        stream.write(b"new")
        stream.flush()
        assert target.read_text() == "old"
        assert {get_mode(path) for path in Path().iterdir()} == {mode}, "the draft is as private as the file"
    assert (target.read_text(), get_mode(target), list_names()) == ("new", mode, ["target"])


def test_new_file_gets_default_mode_and_parent_directories(target):
    path = Path("new/directory", "x" * 255)
    write_output(path)
    assert (path.read_text(), get_mode(path)) == ("new", get_mode(target))


@pytest.mark.skipif(os.geteuid() != 0, reason="changing a file's owner needs root")
def test_replaced_file_keeps_owner_and_group(target):
    os.chown(target, 1234, 5678)
    write_output(target)
    assert (target.stat().st_uid, target.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("name", ["target", "link"])
@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_failure_keeps_existing_file_and_leaves_no_draft(target, name, error_type):
    Path("link").symlink_to(target)
    with pytest.raises(error_type), open_output_file(Path(name)) as stream:
        stream.write(b"partial")
        raise error_type
    assert (target.read_text(), list_names()) == ("old", ["link", "target"])


def test_symbolic_link_is_written_through(target):
    Path("link").symlink_to(target)
    write_output("link")
    assert Path("link").is_symlink() and target.read_text() == "new"


def test_input_is_rejected_under_any_name_or_as_stream(target):
    Path("symbolic").symlink_to(target)
    Path("hard").hardlink_to(target)
    Path("directory").symlink_to(".")
    with target.open("rb") as stream:
        for name in ("target", "symbolic", "hard", "directory/target", "missing/../target"):
            for reference in (target, stream):
                with pytest.raises(UserError, match="is an input"):
                    write_output(name, inputs=[reference])
    assert target.read_text() == "old"


def test_concurrent_writer_is_rejected_and_first_writer_is_unaffected(target):
    Path("link").symlink_to(target)
    with open_output_file(target) as stream:
        stream.write(b"first")
        stream.flush()
        with pytest.raises(UserError, match="Another command is writing"):
            write_output("link")
    assert target.read_text() == "first"


def test_killed_writer_keeps_existing_file_and_does_not_block_next_writer(target):
    script = """
import os, pathlib
from stillroom.common.output_file import open_output_file
with open_output_file(pathlib.Path("target")) as stream:
    stream.write(b"a long partial result")
    stream.flush()
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert target.read_text() == "old"
    write_output(target)
    assert (target.read_text(), list_names()) == ("new", ["target"])


def test_pipe_and_inherited_descriptor_are_written_directly(target):
    os.mkfifo("pipe")
    writer = threading.Thread(target=write_output, args=["pipe"])
    writer.start()
    assert Path("pipe").read_text() == "new" and Path("pipe").is_fifo()
    writer.join()
    with target.open("ab") as stream:
        write_output(f"/dev/fd/{stream.fileno()}")
    assert target.read_text() == "oldnew"


def test_run_files_are_rejected_but_files_beside_them_are_not():
    Path("run/export").mkdir(parents=True)
    for name in (OUTPUT_MARKER, "export/fingerprint.json"):
        Path("run", name).touch()
    Path("link").symlink_to("run/export/fingerprint.json")
    for name in ("run/report.html", "run/report.json", "run/export/new/file.csv", "link"):
        with pytest.raises(UserError, match="that the run in"):
            write_output(name)
    with pytest.raises(UserError, match="that the run in"), create_output_directory(Path("run/export/bundle")):
        pytest.fail("the block must not run")
    for name in ("run/predictions.csv", "report.html"):
        write_output(name)
        assert Path(name).read_text() == "new"


@pytest.mark.parametrize(("name", "message"), [(".", "is a directory"), ("target/file", "cannot be written")])
def test_unwritable_path_is_rejected(name, message):
    with pytest.raises(UserError, match=message):
        write_output(name)


@pytest.mark.parametrize("exists", [False, True])
def test_directory_appears_only_on_success(exists):
    path = Path("bundle")
    if exists:
        path.mkdir(mode=0o700)
    with pytest.raises(ValueError), create_output_directory(path) as draft:
        (draft / "partial").touch()
        raise ValueError
    assert list(Path().rglob("partial")) == [] and path.exists() == exists
    with create_output_directory(path) as draft:
        (draft / "model").touch()
    assert list(path.iterdir()) == [path / "model"]
    assert not exists or get_mode(path) == 0o700


def test_directory_that_is_filled_during_block_is_kept():
    with pytest.raises(UserError, match="already exists"), create_output_directory(Path("bundle")) as draft:
        (draft / "model").write_text("ours")
        write_output("bundle/model", b"theirs")
    assert Path("bundle/model").read_text() == "theirs" and list_names() == ["bundle", "target"]
