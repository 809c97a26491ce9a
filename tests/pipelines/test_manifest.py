import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowmark.errors import InputError
from flowmark.storage.location import Location
from pipelines.archive.manifest import read_manifest

ID = "00112233aabbccdd"
CLEAN = [("día 1/a.mp4", "día 1/a.mp4", ID), ("b.ogv", "b.ogv.mkv", None)]


def read(path):
    requests = read_manifest(Location.parse(path))
    return [(each.source.uri.removeprefix(f"{path.parent}/"), each.output, each.id) for each in requests]


def read_text(folder, text, encoding="utf-8"):
    (folder / "list.csv").write_bytes(text.encode(encoding))
    return read(folder / "list.csv")


@pytest.mark.parametrize(
    "text",
    [
        f"source,id\ndía 1/a.mp4,{ID}\nb.ogv,\n",
        f"\ufeffsource,id\r\ndía 1/a.mp4,{ID}\r\nb.ogv",
        f"source\tid\rdía 1/a.mp4\t{ID}\rb.ogv\tNA\r",
        f'sep=;\nMay, A;;\n\nWatermark ID ; File Path;Note\n0x{ID.upper()};día 1\\a.mp4;"x;\ny"\n;;\n;./b.ogv;;\n',
        f'"source", "id"\n"día 1/a.mp4", "=""{ID}"""\n"source", "id"\n b.ogv\u00a0, null\n',
        f",filename,source,id\n0,x,día 1/a.mp4,'{ID}\n1,y,b.ogv,\n",
        f"```csv\nsource,id\ndía 1/a.mp4,{ID}\nb.ogv,\n```\n",
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(text, tmp_path):
    assert read_text(tmp_path, text) == CLEAN


def test_parquet_ids_must_be_text(tmp_path):
    path, sources = tmp_path / "list.parquet", pa.array(["día 1/a.mp4", "b.ogv"]).dictionary_encode()
    pq.write_table(pa.table({"Source": sources, "id": [ID, None], "size": [1, 2]}), path)
    assert read(path) == CLEAN
    pq.write_table(pa.table({"source": sources, "id": [float("nan"), 1234567890123456.0]}), path)
    with pytest.raises(InputError, match=r"row 2: The id .* is not text"):
        read(path)


def test_sources_from_elsewhere_keep_their_whole_path_inside_the_destination(tmp_path):
    text = "source,output\n../up.mp4,\n/mnt/a.mp4,\ns3://masters/x/a.mp4,\na.mp4,./new\\name.mkv\n"
    assert [output for _, output, _ in read_text(tmp_path, text)] == [
        *(f"{tmp_path.parent}/up.mp4"[1:], "mnt/a.mp4"),
        *("masters/x/a.mp4", "new/name.mkv"),
    ]


def test_round_ids_pass_where_they_cannot_be_a_spreadsheets_doing(tmp_path):
    for ids in (["0x1234567890123450"], ["1234567890123450", "1234567890123451"], ["0000000000000010"]):
        text = "source,id\n" + "".join(f"{each}.mp4,{each}\n" for each in ids)
        assert [found for _, _, found in read_text(tmp_path, text)] == [each.removeprefix("0x") for each in ids]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,id\na.mp4,1.23457E+15\n", "line 2: .*format the column as text"),
        ("source,id\na.mp4,42\n", "line 2: .*format the column as text"),
        (f"source,id\na.mp4,{ID}\nb.mp4,1234567890123450\n", "line 3: .*rounded to 15 digits"),
        ("source,id\na.mp4,#N/A\n", "not hexadecimal"),
        (f"source,id\n,{ID}\n", "line 2: There is no source"),
        ("source\na, b.mp4\n", "line 2: There are 2 values for 1 columns"),
        ('source\n"a.mp4\nb.mp4\n', "line 2: .*quotation mark missing"),
        ('source,note\na,ok\nb,"Cut\nc,ok\nd,ok\n', "line 3: A quoted value never ends"),
        ('source,note\na.mp4,"Cut\nb.mp4,ok\nc.mp4,7"\n', "line 2: A value runs on into the row 'b.mp4,ok'"),
        ('source,id,note\na,,"Cut\nb,,"Other cut"\n', "line 2: A value runs on"),
        ('source,output\na,"x\nb,y"\n', "line 2: The output .* is not a path"),
        ('source,"id\na.mp4,\n', "line 1: A heading runs on"),
        ("source,note,note\n", "Two columns are named 'note'"),
        ("source,output\na.mp4,../a.mp4\n", "must stay inside the destination"),
        ("source,output\na.mp4,/etc/a.mp4\n", "must stay inside the destination"),
        ("source\ns3://masters/../../a.mp4\n", "must stay inside the destination"),
        ("source\nhttps://example.invalid/a.mp4\n", "give a local path, or"),
        ("path,file\na,b\n", "could each be the source"),
        ("a.mp4\nb.mp4\n", "Start with a line such as"),
    ],
)
def test_doubtful_manifests_are_refused_with_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)


@pytest.mark.parametrize(
    ("others", "heading", "column"),
    [
        *(("source", each, "output") for each in ("output path", "Ouput", "dest_file", "Target", "marked file")),
        *(("source", each, "id") for each in ("Identifier", "ID (hex)", "watermark")),
        *((others, each, "source") for others in ("id", "filename") for each in ("sorce", "Source file")),
    ],
)
def test_a_column_that_was_meant_for_one_of_ours_is_refused_by_name(others, heading, column, tmp_path):
    with pytest.raises(InputError, match=f"{re.escape(repr(heading))} looks like the {column}"):
        read_text(tmp_path, f"{others},{heading}\na.mp4,b.mp4\n")


def test_other_columns_are_labels(tmp_path):
    text = ',source,recipient_id,market,label:target,note,\n0,a.mp4,007,NA,TV,"Dear all,\nthanks.",x\n1,b.mp4,,,,,\n'
    (tmp_path / "list.csv").write_text(text)
    labels = {"recipient_id": "007", "market": "NA", "target": "TV", "note": "Dear all,\nthanks.", "column 7": "x"}
    assert [each.labels for each in read_manifest(Location.parse(tmp_path / "list.csv"))] == [labels, {}]
    pq.write_table(pa.table({"source": ["a", "b"], "order": [7, None]}), tmp_path / "list.pq")
    assert [each.labels for each in read_manifest(Location.parse(tmp_path / "list.pq"))] == [{"order": "7"}, {}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_named_as_the_cause(encoding, tmp_path):
    with pytest.raises(InputError, match="Save it as CSV UTF-8"):
        read_text(tmp_path, "source\ndía.mp4\n", encoding)
