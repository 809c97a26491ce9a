import stat
from pathlib import Path

import pytest

from flowmark.errors import InputError
from flowmark.keys import Key, load_key

DIGITS = bytes(range(32)).hex()


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("FLOWMARK_KEY", raising=False)
    return tmp_path / "flowmark" / "key"


def test_there_is_no_built_in_key(config):
    with pytest.raises(InputError, match="No key"):
        load_key()
    assert not config.exists()


def test_a_key_is_created_once_and_privately(config, capsys):
    key = load_key(create=True)
    assert load_key(create=True) == key
    assert stat.S_IMODE(config.stat().st_mode) == 0o600
    assert list(config.parent.iterdir()) == [config]
    (line,) = capsys.readouterr().err.splitlines()
    assert str(config) in line and "Back it up" in line and key.secret.hex() not in line


def test_a_file_comes_before_the_variable_and_that_before_the_config_folder(tmp_path, monkeypatch):
    load_key(create=True)
    monkeypatch.setenv("FLOWMARK_KEY", "11" * 32)
    (tmp_path / "k").write_text("22" * 32)
    assert (load_key().secret[0], load_key(tmp_path / "k").secret[0]) == (0x11, 0x22)


def test_a_misnamed_key_file_is_never_created(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        load_key(tmp_path / "typo", create=True)


@pytest.mark.parametrize("text", [DIGITS, f"\ufeff{DIGITS.upper()}\r\n", f"# ours\n\n0x{DIGITS[:32]}\n{DIGITS[32:]}\n"])
def test_key_files_are_read_as_people_save_them(text, tmp_path):
    (tmp_path / "k").write_text(text, encoding="utf-8")
    assert load_key(tmp_path / "k").secret == bytes(range(32))


def test_no_message_shows_a_key(monkeypatch):
    monkeypatch.setenv("FLOWMARK_KEY", DIGITS[:-1])
    for attempt in (load_key, lambda: load_key(DIGITS)):
        with pytest.raises(InputError) as error:
            attempt()
        assert DIGITS[:16] not in str(error.value)
    assert repr(Key(bytes(range(32)))) == f"Key(fingerprint={Key(bytes(range(32))).fingerprint})"


def test_the_golden_key_file_still_opens():
    assert load_key(Path(__file__).parent / "golden" / "key-1.txt").secret == bytes(range(32))
