import pytest

from flowmark.errors import InputError
from flowmark.storage.location import Location


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path, monkeypatch):
    if request.param == "local":
        return Location.parse(tmp_path / "place")
    for name, value in (request.getfixturevalue("minio") or pytest.skip("needs `minio` on PATH")).items():
        monkeypatch.setenv(name, value)
    return Location.parse(f"s3://videos/{tmp_path.name}/")


def test_files_are_written_listed_fetched_and_deleted(place):
    names = ["a.json", "día 1/50% #2?.json"]
    assert not place.is_folder()
    assert place.files() == []
    for name in names:
        (place / name).write_json([name])

    assert [entry.name for entry in place.files()] == names
    assert (place / names[1]).read_json() == [names[1]]
    with place.fetched() as folder, (place / names[1]).fetched() as file:
        assert (folder / names[1]).read_bytes() == file.read_bytes() != b""
    (place / names[0]).delete()
    assert not (place / names[0]).is_file()


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(place):
    (place / "a.json").write_json("old")
    with pytest.raises(KeyboardInterrupt), (place / "a.json").staged() as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert (place / "a.json").read_json() == "old"
    assert len(place.files()) == 1


@pytest.mark.parametrize("text", ["gs://bucket/videos", "s3://"])
def test_other_schemes_are_refused(text):
    with pytest.raises(InputError, match="a local path or s3://BUCKET/PREFIX"):
        Location.parse(text)
