"""What lies around a picture is kept, or its loss is listed."""

import io
import re
import struct
import zlib

import pytest
from PIL import Image, IptcImagePlugin
from PIL.PngImagePlugin import PngInfo
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from flowmark.media.orientation import Orientation
from flowmark.media.stills import exif, xmp
from flowmark.media.stills.picture_file import CREDENTIALS, GAIN_MAP, IPTC, MOTION_VIDEO, OTHER_PICTURES
from tests.media.clips import copy, mark, residual, scene
from tests.media.pictures import ICC, XMP, camera_exif, save

RECORDS = b"\x1c\x02\x00\x00\x02\x00\x04\x1c\x02\x19\x00\x06sample\x1c\x02\x74\x00\x05Ada L"
ITEM = '<rdf:li rdf:parseType="Resource"><Container:Item Item:Semantic="{}" Item:Length="{}"/></rdf:li>'
ULTRA_HDR = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description dc:format="image/jpeg" hdrgm:Version="1.0" {}>'
    "<Container:Directory><rdf:Seq>{}</rdf:Seq></Container:Directory></rdf:Description></x:xmpmeta>"
)
VIDEO = b"\0\0\0\x10ftypmp42\0\0\0\0\xff\xd8\xff unmarked frames"


def jpeg(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def ultra_hdr(path, motion=False):
    gain_map = jpeg(Image.linear_gradient("L"), xmp=b'<x xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/"/>')
    items = [("Primary", 0), ("GainMap", len(gain_map))] + [("MotionPhoto", len(VIDEO))] * motion
    packet = ULTRA_HDR.format('GCamera:MotionPhoto="1"' * motion, "".join(ITEM.format(*item) for item in items))
    path.write_bytes(jpeg(Image.fromarray(scene()), xmp=packet.encode()) + gain_map + VIDEO * motion)
    return gain_map


@pytest.mark.parametrize("motion", [False, True])
def test_a_gain_map_stays_and_the_xmp_declares_just_what_is_there(tmp_path, motion):
    gain_map = ultra_hdr(tmp_path / "a.jpg", motion)
    result, _ = mark(tmp_path / "a.jpg", tmp_path / "b.jpg", residual())
    assert result.not_carried == [MOTION_VIDEO] * motion
    data = (tmp_path / "b.jpg").read_bytes()
    with Image.open(tmp_path / "b.jpg") as image:
        primary, second = image._getmp()[0xB002]
        assert data[image.info["mpoffset"] + second["DataOffset"] :] == data[primary["Size"] :] == gain_map
        assert second["Size"] == len(gain_map)
        packet = image.info["xmp"].decode()
    assert re.findall(r'Semantic="(\w+)"', packet) == ["Primary", "GainMap"]
    assert f'Length="{len(gain_map)}"' in packet and "hdrgm:Version" in packet and "MotionPhoto" not in packet


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif", ".avif"])
def test_a_gain_map_that_is_lost_is_no_longer_declared(tmp_path, suffix):
    ultra_hdr(tmp_path / "a.jpg")
    assert copy(tmp_path / "a.jpg", tmp_path / f"b{suffix}").not_carried == [GAIN_MAP]
    with Image.open(tmp_path / f"b{suffix}") as image:
        assert b'dc:format="image/jpeg"' in image.info["xmp"]
        assert not re.search(b"hdrgm|Container|GainMap", image.info["xmp"])


def test_xmp_properties_may_be_elements():
    packet = (
        b"<d><hdrgm:Version>1.0</hdrgm:Version><GCamera:MicroVideo>1</GCamera:MicroVideo><dc:title>t</dc:title></d>"
    )
    assert xmp.without_attachments(packet) == b"<d><dc:title>t</dc:title></d>"


def test_an_unmarked_preview_is_left_out(tmp_path):
    source = save(tmp_path / "a.jpg", format="MPO", save_all=True, append_images=[Image.fromarray(scene())])
    assert copy(source, tmp_path / "b.jpg").not_carried == [OTHER_PICTURES]
    assert (tmp_path / "b.jpg").read_bytes().count(b"\xff\xd8\xff") == 1


@pytest.mark.parametrize("kind", [exif.LONG, exif.UNDEFINED])
@pytest.mark.parametrize("order", [b"II", b"MM"])
def test_iptc_in_a_tiff_is_unchanged(tmp_path, kind, order):
    tags = ImageFileDirectory_v2(prefix=order)
    tags[33723], tags.tagtype[33723] = RECORDS, exif.UNDEFINED
    data = save(tmp_path / "a.tif", "I;16B" if order == b"MM" else "RGB", tiffinfo=tags).read_bytes()
    entry = struct.Struct("<HHI" if order == b"II" else ">HHI")
    count = len(RECORDS) // 4 if kind == exif.LONG else len(RECORDS)  # Photoshop calls the bytes 32-bit numbers.
    assert entry.pack(33723, exif.UNDEFINED, len(RECORDS)) in data
    stated = entry.pack(33723, kind, count)
    (tmp_path / "a.tif").write_bytes(data.replace(entry.pack(33723, exif.UNDEFINED, len(RECORDS)), stated))

    assert copy(tmp_path / "a.tif", tmp_path / "b.tif").not_carried == []
    assert stated in (tmp_path / "b.tif").read_bytes()
    with Image.open(tmp_path / "b.tif") as image:
        assert IptcImagePlugin.getiptcinfo(image) == {(2, 0): b"\0\4", (2, 25): b"sample", (2, 116): b"Ada L"}
    assert copy(tmp_path / "a.tif", tmp_path / "b.png").not_carried == [IPTC]


def _with_unknown_part(path):
    match path.suffix:
        case ".jpg":
            save(path, extra=segment(0xE9, b"Vendor\0\1\2\3"))
        case ".png":
            (chunks := PngInfo()).add(b"veNd", b"\1\2\3")
            save(path, pnginfo=chunks)
        case ".webp":
            body = save(path, xmp=XMP).read_bytes()[8:] + b"VEND\4\0\0\0\0\1\2\3"
            path.write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)
        case ".gif":
            path.write_bytes(save(path).read_bytes()[:-1] + b"!\xff\x0bVendor\x1b[31m\3\1\2\3\0;")
    return path


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        (".jpg", "JPEG segment APP9 'Vendor'"),
        (".png", "PNG chunk 'veNd'"),
        (".webp", "WebP chunk 'VEND'"),
        (".gif", r"GIF extension 'Vendor\x1b[31m'"),
    ],
)
def test_an_unknown_part_stays_in_its_own_format_and_lists_itself_in_another(tmp_path, suffix, name):
    source = _with_unknown_part(tmp_path / f"a{suffix}")
    assert copy(source, tmp_path / f"b{suffix}").not_carried == []
    assert b"\1\2\3" in (tmp_path / f"b{suffix}").read_bytes()
    assert copy(source, tmp_path / "c.tif").not_carried == [name]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".gif"])
def test_data_after_the_picture_is_listed(tmp_path, suffix):
    source = save(tmp_path / f"a{suffix}")
    source.write_bytes(source.read_bytes() + b"a camera's notes")
    assert copy(source, tmp_path / f"b{suffix}").not_carried == ["data after the end of the picture"]


def test_the_audit_reads_the_copy_and_does_not_trust_the_writer(tmp_path, monkeypatch):
    source = save(tmp_path / "a.jpg", exif=camera_exif(1), icc_profile=ICC, xmp=XMP)
    monkeypatch.setattr("flowmark.media.stills.picture_file.PictureFile.portable", lambda self, picture: {})
    assert copy(source, tmp_path / "b.png").not_carried == [
        "EXIF tags (Artist, GPSLatitudeRef, LensModel)",
        "XMP",
        "the ICC profile",
    ]


def test_credentials_are_listed_with_all_their_segments(tmp_path):
    first = segment(0xEB, b"JP\0\1\0\0\0\1\0\0\0\x40jumb\0\0\0\x1ejumdc2pa")
    source = save(tmp_path / "a.jpg", extra=first + segment(0xEB, b"JP\0\1\0\0\0\2signature"))
    assert copy(source, tmp_path / "b.jpg").not_carried == [CREDENTIALS]
    assert b"signature" not in (tmp_path / "b.jpg").read_bytes()


@pytest.mark.parametrize(("gamma", "lost"), [(45455, []), (100000, ["the gamma and chromaticities"])])
def test_tags_that_only_say_srgb_are_no_loss(tmp_path, gamma, lost):
    (chunks := PngInfo()).add(b"gAMA", gamma.to_bytes(4))
    assert copy(save(tmp_path / "a.png", pnginfo=chunks, dpi=(72, 72)), tmp_path / "b.webp").not_carried == lost


def test_compressed_xmp_and_imagemagicks_exif_leave_a_png(tmp_path):
    block, chunks = camera_exif(1), PngInfo()
    chunks.add(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP))
    chunks.add_text("Raw profile type exif", f"\nexif\n{len(block):8}\n{block.hex()}\n", zip=True)
    assert copy(save(tmp_path / "a.png", pnginfo=chunks), tmp_path / "b.jpg").not_carried == []
    with Image.open(tmp_path / "b.jpg") as image:
        assert (image.info["xmp"], image.info["exif"]) == (XMP, block)


@pytest.mark.parametrize("stated", [None, 3])
def test_restating_the_orientation_moves_no_value(stated):
    (tags := Image.Exif()).update({271: "A maker of cameras"} | ({274: stated} if stated else {}))
    block = tags.tobytes()[6:]
    turned = exif.oriented(block, Orientation.from_exif(6))
    (read := Image.Exif()).load(turned)
    assert dict(read) == {271: "A maker of cameras", 274: 6}
    assert turned.index(b"A maker") == block.index(b"A maker")


@pytest.mark.parametrize("name", ["gainmap.jpg", "tiff_iptc.tif", "gif.gif", "heic.heic"])
def test_real_files_lose_nothing(tmp_path, shared, name):
    assert copy(shared / "reported" / name, tmp_path / name).not_carried == []


def test_adobes_other_segments_are_not_taken_for_its_colour_transform(tmp_path):
    source = save(tmp_path / "a.jpg", extra=segment(0xED, b"Adobe_CM\0\1"))
    assert copy(source, tmp_path / "b.jpg").not_carried == []
    assert copy(source, tmp_path / "b.png").not_carried == ["JPEG segment APP13 'Adobe_CM'"]
