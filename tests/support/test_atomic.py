"""What writing an output does to whatever had its name."""

import os
import stat

import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.support.atomic import atomic_write, refuse_overwriting


def write(path):
    with atomic_write(path) as file:
        file.write(b"?ew")
        file.seek(0)
        file.write(b"n")


@pytest.mark.parametrize("mode", [0o600, 0o755, 0o444, None])
def test_a_link_stays_and_its_file_keeps_its_mode(mode, tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to("file")
    (tmp_path / "usual").touch()
    if mode is not None:
        file.touch()
        file.chmod(mode)
    expected = (file if mode else tmp_path / "usual").stat().st_mode
    write(link)
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode) == (True, b"new", expected)
    assert sorted(os.listdir(tmp_path)) == ["file", "link", "usual"]


def test_a_pipe_and_a_terminal_get_the_content(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    named = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    (unnamed, writer), (screen, terminal) = os.pipe(), os.openpty()
    paths = {named: tmp_path / "pipe", unnamed: f"/dev/fd/{writer}", screen: os.ttyname(terminal)}
    for reader, path in paths.items():
        write(path)
        assert not stat.S_ISREG(os.stat(path).st_mode)
        assert os.read(reader, 9) == b"new"
    for descriptor in (*paths, writer, terminal):
        os.close(descriptor)


def test_a_folder_or_a_loop_of_links_is_refused_before_the_work(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path, tmp_path / "loop"):
        with pytest.raises(Error, match="cannot write"), atomic_write(path):
            pytest.fail("the work began")


def test_two_outputs_may_share_only_a_device(tmp_path):
    refuse_overwriting([os.devnull, os.devnull], [os.devnull])
    (tmp_path / "link").symlink_to("new")
    with pytest.raises(Error, match="two outputs"):
        refuse_overwriting([tmp_path / "new", tmp_path / "link"], [])
