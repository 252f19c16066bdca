import itertools
import os
import signal
import sys

import pytest

from evenbatch._support import outputs
from evenbatch._support.outputs import check_finished, guard_file, guard_folder, starts_with

NAMES = ["a.txt", "b.txt", "inner/c.txt"]


def write_results(folder, text, names=NAMES, **options):
    guard_folder(folder, "detect", names, **options).write((name, text) for name in names)


def results_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.txt") if ".part" not in str(path)
    }


def was_killed(work, at_call):
    """Run `work` in a child, which dies before its nth call that changes a folder."""
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        return bool(status)
    calls = itertools.count()

    def audit(event, _):
        if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(calls) == at_call:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_is_never_replaced_under_any_name(tmp_path, link):
    (source := tmp_path / "corpus").write_text("mine")
    out = tmp_path / "out" if link else source
    if link:
        link(source, out)
    with pytest.raises(ValueError, match="an input is never overwritten"):
        guard_file(out, "prepare", inputs=[None, "a/hub-name", source], overwrite=True)


def test_an_input_folder_protects_all_but_our_own_output(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="an input is never overwritten"):
        guard_file(tmp_path / "config.json", "manifest", inputs=[tmp_path], overwrite=True)
    for text in (b"first", b"second"):
        guard_file(tmp_path / "out", "manifest", inputs=[tmp_path]).write(text)
    assert (tmp_path / "out").read_bytes() == b"second"


def test_a_corrected_output_or_another_commands_needs_overwrite(tmp_path):
    guard_file(out := tmp_path / "out", "manifest").write(b"first")
    with pytest.raises(ValueError, match="--overwrite"):
        guard_file(out, "evaluate")
    out.write_bytes(b"fixed")
    with pytest.raises(ValueError, match="--overwrite"):
        guard_file(out, "manifest")
    guard_file(out, "manifest", overwrite=True).write(b"second")
    assert out.read_bytes() == b"second"


def test_a_format_that_names_its_writer_needs_no_record(tmp_path):
    (out := tmp_path / "out").touch()
    for text in (b"MAGIC1", b"MAGIC2"):
        guard_file(out, "prepare", is_earlier_output=starts_with(b"MAGIC")).write(text)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"MAGIC2"]
    with pytest.raises(ValueError, match="--overwrite"):
        guard_file(out, "prepare", is_earlier_output=starts_with(b"OTHER"))


def test_a_file_keeps_its_mode_and_its_link_and_a_read_only_one_is_refused(tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o600)
    (out := tmp_path / "out").symlink_to(target)
    guard_file(out, "prepare", overwrite=True).write(b"new")
    assert (out.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (True, b"new", 0o600)
    target.chmod(0o444)
    with pytest.raises(ValueError, match="read-only"):
        guard_file(out, "prepare", overwrite=True)


def test_a_path_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    with pytest.raises(ValueError, match="there is no folder"):
        guard_file(tmp_path / "missing" / "out", "prepare")
    with pytest.raises(ValueError, match="is a folder"):
        guard_file(tmp_path, "prepare")
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="there is no folder"):
        guard_folder(tmp_path / "file", "detect", NAMES)


def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    guard_file(out := tmp_path / "out", "manifest").write(b"old")
    (tmp_path / ".download.part").touch()
    before = set(tmp_path.iterdir())
    for call in (0, 1):
        assert was_killed(lambda: guard_file(out, "manifest").write(b"new"), call)
        assert set(tmp_path.iterdir()) > before
        output = guard_file(out, "manifest")
        assert (set(tmp_path.iterdir()), out.read_bytes()) == (before, b"old")
    with output.open() as draft:
        guard_file(out, "manifest")
        draft.write(b"new")
    assert out.read_bytes() == b"new"


@pytest.mark.parametrize("beside_users_files", [False, True])
def test_a_kill_never_mixes_old_and_new_results(tmp_path, beside_users_files):
    old, new = dict.fromkeys([*NAMES, "gone.txt"], b"old"), dict.fromkeys(NAMES, b"new")
    for call in itertools.count():
        write_results(folder := tmp_path / str(call) / "results", b"old", list(old))
        if beside_users_files:
            (folder / "notes").write_text("mine")
        killed = was_killed(lambda folder=folder: write_results(folder, b"new", remove_earlier=True), call)
        if results_in(folder) not in (old, new):
            assert beside_users_files or sys.platform != "linux"
            assert len(set(results_in(folder).values())) <= 1
            with pytest.raises(ValueError, match="Run that again"):
                check_finished(folder)
        write_results(folder, b"new", remove_earlier=True)
        check_finished(folder)
        assert (results_in(folder), (folder / "notes").exists()) == (new, beside_users_files)
        assert not list(folder.parent.rglob("*.part"))
        if not killed:
            break
    assert call > 3


@pytest.mark.parametrize("can_swap", [True, False])
def test_results_keep_modes_and_spare_what_the_user_corrected(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(outputs, "_exchange", lambda *_: False)
    write_results(folder := tmp_path / "results", b"old")
    folder.chmod(0o700)
    (folder / "a.txt").chmod(0o600)
    write_results(folder, b"new")
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "a.txt")] == [0o700, 0o600]
    write_results(folder, b"more", ["d.txt"])
    assert results_in(folder) == dict.fromkeys(NAMES, b"new") | {"d.txt": b"more"}
    (folder / "b.txt").write_bytes(b"fixed")
    with pytest.raises(ValueError, match=r"b\.txt exists"):
        write_results(folder, b"newer")
    write_results(folder, b"newer", ["a.txt"], remove_earlier=True)
    assert results_in(folder) == {"a.txt": b"newer", "b.txt": b"fixed"}
    with pytest.raises(ValueError, match="an input is never overwritten"):
        write_results(folder, b"newest", ["e.txt"], remove_earlier=True, inputs=[folder / "a.txt"])
