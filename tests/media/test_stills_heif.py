"""HEIC and AVIF, checked against libheif and libavif."""

import struct
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from flowmark.errors import InputError
from flowmark.media import planes
from flowmark.media.reader import is_still, read_pictures
from flowmark.media.rewrite import rewrite
from flowmark.media.stills import heif
from flowmark.media.stills.heif_items import HIDDEN, Item, Items, Property
from flowmark.media.stills.picture_file import CREDENTIALS, GAIN_MAP, OTHER_PICTURES, Frame
from tests.media.clips import copy, mark, residual, scene
from tests.media.pictures import ICC, XMP, camera_exif, only_picture, save

SUFFIXES = [".heic", ".avif"]


def shown(path, mode="RGB"):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert(mode), float)


def items_of(path):
    return Items.read(path.read_bytes())


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_turns_are_read_kept_and_carried_between_formats(tmp_path, suffix, orientation):
    source = save(tmp_path / f"a{suffix}", exif=camera_exif(orientation), quality=90)
    copy(source, tmp_path / f"b{suffix}")
    copy(source, tmp_path / "c.jpg")
    copy(tmp_path / "c.jpg", tmp_path / f"d{suffix}")
    upright = shown(save(tmp_path / "a.png", exif=camera_exif(orientation)))
    for seen in (
        only_picture(source).rgb(),
        *(shown(tmp_path / name) for name in (f"b{suffix}", "c.jpg", f"d{suffix}")),
    ):
        assert np.abs(seen - upright).mean() < 4


@pytest.mark.parametrize(
    ("old", "new"), [(".heic", ".heic"), (".avif", ".avif"), (".heic", ".jpg"), (".jpg", ".heic"), (".webp", ".avif")]
)
def test_metadata_is_kept_and_half_a_level_survives(tmp_path, old, new):
    source = save(tmp_path / f"a{old}", size=(512, 384), exif=camera_exif(1), icc_profile=ICC, xmp=XMP)
    result, gains = mark(source, tmp_path / f"b{new}", residual(0.5, sigma=3))
    assert (result.frames, result.not_carried, is_still(source)) == ([1], [], True)
    assert gains.min() > 0.55
    with Image.open(tmp_path / f"b{new}") as image:
        assert (image.info["icc_profile"], image.info["xmp"]) == (ICC, XMP)
        assert image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.LensModel] == "50 mm"


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_odd_sizes_grey_and_alpha(tmp_path, suffix, mode):
    source = save(tmp_path / f"a{suffix}", mode, (97, 65), quality=90)
    copy(source, tmp_path / f"b{suffix}")
    copy(source, tmp_path / "c.png")
    copy(tmp_path / "c.png", tmp_path / f"d{suffix}")
    for name in (f"b{suffix}", "c.png", f"d{suffix}"):
        difference = np.abs(shown(tmp_path / name, "RGBA") - shown(source, "RGBA"))
        assert difference[..., :3].mean() < 3 and difference[..., 3].max() <= 1


@pytest.mark.parametrize("subsampling", ["4:2:2", "4:4:4"])
@pytest.mark.parametrize("scale", ["full", "limited"])
def test_avif_keeps_full_chroma_and_its_colours(tmp_path, subsampling, scale):
    source = save(tmp_path / "a.avif", subsampling=subsampling, range=scale)
    assert copy(source, tmp_path / "b.avif").not_carried == []
    assert only_picture(tmp_path / "b.avif").frame.format.name == "yuv444p"
    assert np.abs(shown(tmp_path / "b.avif") - shown(source)).mean() < 1.5


def test_ten_bits_and_hdr_tags(tmp_path):
    ramp = np.broadcast_to(np.linspace(20000, 24000, 128).astype(np.uint16)[:, None], (64, 128, 3))
    hdr = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (128, 64), ramp.tobytes()).save(source := tmp_path / "a.heic", quality=95, **hdr)
    for old, new in [("a.heic", "b.heic"), ("a.heic", "c.avif"), ("c.avif", "d.avif"), ("d.avif", "e.png")]:
        assert copy(tmp_path / old, tmp_path / new).not_carried == []
        samples = Frame(only_picture(tmp_path / new)).samples()
        assert np.abs(samples - ramp.astype(int)).mean() < 100  # Under half an 8-bit level.
    written = pillow_heif.open_heif(tmp_path / "b.heic", convert_hdr_to_8bit=False)
    assert written.info["bit_depth"] == 10 and written.info["nclx_profile"].items() >= hdr.items()
    assert b"cICP\x09\x10\0\1" in (tmp_path / "e.png").read_bytes()
    assert copy(source, tmp_path / "f.tif").not_carried == ["the colour space tags"]
    with pytest.raises(InputError, match="10-bit depth"):
        copy(source, tmp_path / "g.jpg")


@pytest.mark.parametrize("matrix", [1, 6, 9])
@pytest.mark.parametrize("full_range", [0, 1])
def test_ten_bit_colours_become_the_right_rgb(tmp_path, matrix, full_range):
    image = pillow_heif.from_bytes("RGB;16", (96, 64), (scene().astype(np.uint16) * 257).tobytes())
    image.save(tmp_path / "a.heic", quality=95, matrix_coefficients=matrix, full_range_flag=full_range)
    copy(tmp_path / "a.heic", tmp_path / "b.png")
    assert np.abs(shown(tmp_path / "b.png") - scene()).mean() < 1.5


@pytest.fixture
def phone_photo(tmp_path, monkeypatch):
    """Tiles that overhang, a turn, a thumbnail, a gain map with XMP of its own, and a depth map."""
    monkeypatch.setattr(heif, "_TILE", 64)
    monkeypatch.setattr(heif, "_LARGEST_UNTILED", 64)
    copy(save(tmp_path / "a.png", size=(160, 120), exif=camera_exif(6)), path := tmp_path / "phone.heic")
    file, small = items_of(path), items_of(save(tmp_path / "small.heic", "L", (64, 64)))
    small = small[small.primary]
    file.add(replace(small, references=[(b"thmb", [file.primary])]))
    for urn in (b"urn:mpeg:hevc:2015:auxid:2", b"urn:com:apple:photo:2020:aux:hdrgainmap"):
        properties = [*small.properties, Property(b"auxC", bytes(4) + urn + b"\0", True)]
        number = file.add(replace(small, properties=properties, references=[(b"auxl", [file.primary])]))
    file.add(Item(b"mime", [b"<gain/>"], references=[(b"cdsc", [number])], label=b"\0application/rdf+xml\0"))
    path.write_bytes(file.to_bytes())
    return path


def test_a_phones_photo_keeps_its_tiles_and_all_its_other_items(tmp_path, phone_photo):
    result, gains = mark(phone_photo, output := tmp_path / "b.heic", residual())
    assert result.not_carried == [] and gains[0] > 0.9
    assert np.abs(shown(output) - shown(tmp_path / "a.png")).mean() < 5
    before, after = items_of(phone_photo), items_of(output)
    tiles = before[before.primary].targets(b"dimg")
    assert [number for number, item in before.items.items() if item.data != after[number].data] == tiles
    assert len(tiles) == 6
    info = pillow_heif.open_heif(output).info
    assert (len(info["depth_images"]), list(info["aux"])) == (1, ["urn:com:apple:photo:2020:aux:hdrgainmap"])
    assert copy(phone_photo, tmp_path / "c.jpg").not_carried == ["the thumbnail", "the depth map", GAIN_MAP]


def test_a_standard_gain_map_stays_with_its_group(tmp_path):
    file = items_of(source := save(tmp_path / "a.heic", size=(64, 64)))
    gain_map = file.add(replace(file[file.primary], flags=HIDDEN))
    size = [each for each in file[file.primary].properties if each.kind == b"ispe"]
    mapped = file.add(Item(b"tmap", [b"parameters"], size, [(b"dimg", [file.primary, gain_map])]))
    group = file.add(Item(b"altr", [struct.pack(">4x4I", mapped + 1, 2, mapped, file.primary)], is_group=True))
    source.write_bytes(file.to_bytes())
    assert mark(source, tmp_path / "b.heic", residual())[0].not_carried == []
    after = items_of(tmp_path / "b.heic")
    assert [after[n].data for n in (gain_map, mapped, group)] == [file[n].data for n in (gain_map, mapped, group)]
    assert copy(source, tmp_path / "c.png").not_carried == [GAIN_MAP]


def test_whole_tiles_of_a_truncated_photo_are_read(phone_photo):
    whole, file, data = only_picture(phone_photo), items_of(phone_photo), phone_photo.read_bytes()
    phone_photo.write_bytes(data[: data.index(file[file[file.primary].targets(b"dimg")[4]].data) + 9])
    (picture,) = read_pictures(phone_photo, damage=(damage := []))
    assert (planes.components(picture.frame)[0][:64] == planes.components(whole.frame)[0][:64]).all()
    assert picture.damaged and len(damage) == 1


def test_other_pictures_are_not_left_unmarked_in_the_copy(tmp_path):
    source = save(tmp_path / "a.heic", save_all=True, append_images=[Image.fromarray(scene(number=9))], primary_index=1)
    credentials = bytes.fromhex("d8fec3d61b0e483c92975828877ec481") + b"manifest"
    source.write_bytes(source.read_bytes() + struct.pack(">I4s", 8 + len(credentials), b"uuid") + credentials)
    assert copy(source, tmp_path / "b.heic").not_carried == [OTHER_PICTURES, CREDENTIALS]
    assert len(pillow_heif.open_heif(tmp_path / "b.heic")) == 1
    assert np.abs(shown(tmp_path / "b.heic") - scene(number=9)).mean() < 5


def test_a_crop_is_what_gets_marked(tmp_path):
    file = items_of(source := save(tmp_path / "a.heic", size=(128, 96), quality=95))
    file[file.primary].properties.append(Property(b"clap", struct.pack(">4IiIiI", 80, 1, 64, 1, -8, 1, 4, 1), True))
    source.write_bytes(file.to_bytes())
    assert np.abs(only_picture(source).rgb() - shown(source)).mean() < 2
    lighter = np.stack([np.full((256, 256), level, np.float32) for level in (20, 0, 0)])
    rewrite(source, tmp_path / "b.heic", lambda: lambda picture: picture.add(lighter))
    assert np.abs(shown(tmp_path / "b.heic") - shown(source) - 20 * 255 / 219).mean() < 2
