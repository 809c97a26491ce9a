import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngInfo

import flowmark
from flowmark.errors import DamagedMediaError, InputError
from flowmark.media import planes
from flowmark.media.reader import is_still, read_pictures, sample_pictures
from flowmark.media.rewrite import rewrite
from flowmark.media.stills.exif import LONG, SHORT, Tags
from tests.footage import frames_of
from tests.media.clips import copy, mark, residual, scene
from tests.media.pictures import ICC, XMP, camera_exif, only_picture, save

SUFFIXES = [".jpg", ".png", ".webp", ".tiff"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_stills_are_read_as_displayed(tmp_path, suffix, orientation):
    source = save(tmp_path / f"a{suffix}", exif=camera_exif(orientation))
    upright = Image.fromarray(scene())
    upright.getexif()[ExifTags.Base.Orientation] = orientation
    assert np.abs(only_picture(source).rgb() - np.asarray(ImageOps.exif_transpose(upright), float)).mean() < 3


@pytest.mark.parametrize("old", SUFFIXES)
@pytest.mark.parametrize("new", SUFFIXES)
def test_metadata_is_kept_and_half_a_level_survives(tmp_path, old, new):
    source = save(tmp_path / f"a{old}", size=(768, 512), exif=camera_exif(6), icc_profile=ICC)
    output = tmp_path / f"b{new.upper()}"
    pattern = residual(0.5, sigma=1.5)
    result, gains = mark(source, output, pattern)
    assert (result.frames, result.not_carried) == ([1], [])
    assert gains.min() > 0.55
    with Image.open(output) as image:
        exif = image.getexif()
        assert (exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist]) == (6, "Ada")
        assert exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.LensModel] == "50 mm"
        assert exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] == "N"
        assert image.info["icc_profile"] == ICC


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_xmp_crosses_formats(tmp_path, suffix):
    copy(save(tmp_path / "a.jpg", xmp=XMP), tmp_path / f"b{suffix}")
    with Image.open(tmp_path / f"b{suffix}") as image:
        assert image.info["xmp"] == XMP


def test_comments_and_text_stay_or_are_named(tmp_path):
    texts = PngInfo()
    texts.add_text("Author", "Ada")
    copy(save(tmp_path / "a.png", pnginfo=texts, dpi=(300, 300)), tmp_path / "b.png")
    copy(save(tmp_path / "a.jpg", comment="draft", dpi=(300, 300), subsampling="4:2:2"), tmp_path / "b.jpg")
    with Image.open(tmp_path / "b.png") as png, Image.open(tmp_path / "b.jpg") as jpeg:
        assert (png.text["Author"], round(png.info["dpi"][0])) == ("Ada", 300)
        assert (jpeg.info["comment"], jpeg.info["dpi"]) == (b"draft", (300, 300))
    assert only_picture(tmp_path / "b.jpg").frame.format.name == "yuvj422p"
    assert copy(tmp_path / "a.png", tmp_path / "c.webp").not_carried == ["the text 'Author'", "the print resolution"]


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [(suffix, mode) for suffix in (".png", ".tiff") for mode in ("L", "LA", "RGB", "RGBA")]
    + [(".webp", "RGBA"), (".tiff", "CMYK")],
)
def test_lossless_formats_change_nothing_but_the_mark(tmp_path, suffix, mode):
    source = save(tmp_path / f"a{suffix}", mode, (97, 65), lossless=True, exact=True)
    copy(source, tmp_path / f"b{suffix}")
    _, gains = mark(source, tmp_path / f"c{suffix}", residual())
    assert gains[0] > 0.9
    with (
        Image.open(source) as old,
        Image.open(tmp_path / f"b{suffix}") as new,
        Image.open(tmp_path / f"c{suffix}") as c,
    ):
        assert (new.mode, new.tobytes()) == (mode, old.tobytes())
        if mode[-1] in "AK":
            assert c.getchannel(mode[-1]).tobytes() == old.getchannel(mode[-1]).tobytes()


@pytest.mark.parametrize("old", [".png", ".tiff"])
@pytest.mark.parametrize("new", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits(tmp_path, old, new, channels):
    samples = np.random.default_rng(0).integers(0, 65536, (33, 49, channels), np.uint16).squeeze()
    cv2.imwrite(tmp_path / f"a{old}", samples)
    copy(tmp_path / f"a{old}", tmp_path / f"b{new}")
    assert (cv2.imread(tmp_path / f"b{new}", cv2.IMREAD_UNCHANGED) == samples).all()
    with pytest.raises(InputError, match=r"16-bit depth; write it as \.png"):
        copy(tmp_path / f"a{old}", tmp_path / "c.webp")


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("L", {}), ("RGB", {"keep_rgb": True}), ("RGB", {})])
def test_jpeg_keeps_its_colours(tmp_path, mode, options):
    source = save(tmp_path / "a.jpg", mode, (97, 65), **options)
    _, gains = mark(source, tmp_path / "b.jpg", residual())
    assert gains[0] > 0.9
    copy(source, tmp_path / "c.jpg")
    with Image.open(source) as old, Image.open(tmp_path / "c.jpg") as new:
        assert new.mode == mode
        assert np.abs(np.asarray(new, float) - np.asarray(old)).mean() < 1


def test_palette_keeps_its_transparency(tmp_path):
    result = copy(save(tmp_path / "a.png", "P", transparency=100), tmp_path / "b.png")
    assert result.not_carried == ["the palette: the still is now true colour"]
    with Image.open(tmp_path / "a.png") as old:
        assert (planes.interleaved(only_picture(tmp_path / "b.png").frame) == np.asarray(old.convert("RGBA"))).all()


@pytest.mark.parametrize(
    ("name", "mode", "destination", "settings", "message"),
    [
        ("a.png", "RGBA", "b.jpg", {}, r"its alpha; write it as \.png"),
        ("a.jpg", "CMYK", "b.png", {}, r"CMYK inks; write it as \.tiff"),
        ("a.jpg", "RGB", "b.jpg", {"lossless": True}, "no lossless mode"),
        ("a.jpg", "RGB", "b.mp4", {}, r"must end in one of \.jpg"),
        ("a.png", "RGB", "b.gif", {}, "GIF has 256"),
        ("a.png", "RGB", "b.heic", {"lossless": True}, "no lossless mode"),
        ("a.tiff", "F", "b.tiff", {}, "has F samples"),
    ],
)
def test_refusals(tmp_path, name, mode, destination, settings, message):
    with pytest.raises(InputError, match=message):
        copy(save(tmp_path / name, mode), tmp_path / destination, **settings)


def test_several_pages_are_all_read_and_never_cut_to_one(tmp_path):
    source = save(tmp_path / "a.tiff", save_all=True, append_images=[Image.fromarray(scene(number=9))])
    assert len(list(read_pictures(source))) == 2
    with pytest.raises(InputError, match="has 2 pages"):
        copy(source, tmp_path / "b.tiff")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated(tmp_path, suffix):
    source = save(tmp_path / f"a{suffix}")
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    with pytest.raises(DamagedMediaError):
        only_picture(source)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".gif", ".heic", ".bmp"])
def test_a_reader_that_takes_damage_gets_what_is_left(tmp_path, suffix):
    source = save(tmp_path / f"a{suffix}", size=(256, 256))
    whole = only_picture(source).rgb()
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    with pytest.raises(DamagedMediaError):
        only_picture(source)
    (picture,) = read_pictures(source, damage=(damage := []))
    rows = np.s_[-48:] if suffix == ".bmp" else np.s_[:48]
    assert np.abs(picture.rgb()[rows] - whole[rows].astype(int)).mean() < 1
    assert picture.damaged and len(damage) == 1 and str(source) in damage[0]


def test_a_jpeg_that_decodes_only_in_part_is_not_written_half_black(tmp_path):
    data = bytearray(save(tmp_path / "a.jpg", size=(256, 256)).read_bytes())
    data[1500:1540] = b"\xff\0" * 20
    (tmp_path / "a.jpg").write_bytes(data)
    with pytest.raises(DamagedMediaError, match="cannot be decoded in full"):
        copy(tmp_path / "a.jpg", tmp_path / "b.jpg")


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".gif", ".heic", ".avif"])
def test_any_damage_is_read_or_refused_clearly(tmp_path, suffix):
    options = {"exif": camera_exif(6), "xmp": XMP, "save_all": suffix in (".gif", ".png", ".webp")}
    more = [Image.fromarray(scene(32, 32, 1))] * options["save_all"]
    whole = save(tmp_path / f"a{suffix}", size=(32, 32), append_images=more, **options).read_bytes()
    random = np.random.default_rng(0)
    for _ in range(25):
        data = bytearray(whole)
        for position in random.integers(12, len(data) if suffix == ".gif" else min(len(data), 700), 3):
            data[position] = random.integers(256)
        (tmp_path / "damaged").write_bytes(data)
        try:
            rewrite(tmp_path / "damaged", tmp_path / "b.png", lambda: lambda picture: None, overwrite=True)
        except InputError as error:
            assert "damaged" in str(error)  # The file's name.
        else:
            assert list(read_pictures(tmp_path / "b.png"))


_SHORT_OF_MEMORY = """
import resource, sys
from pathlib import Path
import psutil, PIL.Image
from flowmark.media.errors import OutOfMemoryError
from flowmark.media.reader import read_pictures
PIL.Image.init()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (12 << 20), resource.RLIM_INFINITY))
for name in sys.argv[1:]:
    try:
        next(read_pictures(Path(name), damage=[]))
    except OutOfMemoryError as error:
        print(error)
"""


@pytest.mark.slow
def test_lack_of_memory_is_not_called_damage(tmp_path):
    paths = [tmp_path / f"a{suffix}" for suffix in (*SUFFIXES, ".gif")]
    for path in paths:
        Image.new("L", (5000, 4000)).save(path, lossless=True, method=0, quality=0 if path.suffix == ".webp" else 50)
    said = subprocess.run([sys.executable, "-c", _SHORT_OF_MEMORY, *paths], capture_output=True, text=True, check=True)
    assert [line.split(";")[0] for line in said.stdout.splitlines()] == [
        f"not enough memory to read {p}" for p in paths
    ]


@pytest.mark.parametrize("premultiplied", [False, True])
def test_a_tiled_tiff_of_sixteen_bits_is_not_read_as_black(tmp_path, premultiplied):
    samples = np.dstack([scene(32, 32).astype("<u2") * 257, np.full((32, 32), 65535, "<u2")])
    stored = samples // 2 if premultiplied else samples[..., :3]
    tags = Tags("little")
    for number, value in {256: 32, 257: 32, 259: 1, 262: 2, 277: stored.shape[2], 322: 32, 323: 32}.items():
        tags.put(number, SHORT, value)
    tags.put(258, SHORT, *[16] * stored.shape[2])
    if premultiplied:
        tags.put(338, SHORT, 1)
    tags.put(325, LONG, stored.nbytes)
    tags.put(324, LONG, 512)
    (tmp_path / "a.tif").write_bytes(tags.to_bytes().ljust(512, b"\0") + stored.tobytes())
    copy(tmp_path / "a.tif", tmp_path / "b.png")
    written = cv2.imread(tmp_path / "b.png", cv2.IMREAD_UNCHANGED)[..., 2::-1]
    assert np.abs(written - samples[..., :3].astype(int)).max() <= 2 * premultiplied


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".heic", ".avif", ".gif"])
def test_embed_and_detect(tmp_path, suffix, sample_clip, key):
    frames_of(sample_clip, 1, (640, 360))[0].to_image().save(source := tmp_path / f"a{suffix}")
    result = flowmark.embed(source, tmp_path / f"b{suffix}", key=key)
    with Image.open(tmp_path / f"b{suffix}") as marked:
        marked.convert("RGB").save(tmp_path / "shared.jpg", quality=90)
    assert result.not_carried == ()
    assert [flowmark.detect(tmp_path / name, key=key).id for name in (f"b{suffix}", "shared.jpg")] == [result.id] * 2


def test_content_decides_not_the_name(tmp_path):
    source = save(tmp_path / "a%d.mp4", format="PNG")
    assert is_still(source)
    assert [len(run) for run in sample_pictures(source, 3, 4)] == [1]
    with source.open("rb") as file:
        assert (only_picture(file).rgb() == scene()).all()


def test_size_limit(tmp_path):
    Image.new("L", (16385, 1)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="16385x1; the limits are"):
        only_picture(tmp_path / "a.png")
