import pytest

from pallas_lab.files import replacing


def test_a_private_file_stays_private(tmp_path):
    path = tmp_path / "hosts.ini"
    path.write_bytes(b"old")
    path.chmod(0o600)
    with replacing(path) as file:
        file.write(b"new")
        assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 2
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "hosts.ini"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
