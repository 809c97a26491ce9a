import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo

from flowmark.errors import DamagedMediaError, InputError
from flowmark.media import planes
from flowmark.media.reader import is_still, read_pictures, sample_pictures
from tests.media.clips import copy, mark, residual, scene

SUFFIXES = [".jpg", ".png", ".webp", ".tiff"]
ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">rights</x:xmpmeta>'


def save(path, mode="RGB", size=(96, 64), **options):
    image = Image.fromarray(scene(*size)).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(size))
    image.save(path, **options)
    return path


def camera_exif(orientation):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Artist: "Ada"})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.LensModel: "50 mm"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    return exif.tobytes()


def only_picture(path):
    (picture,) = read_pictures(path)
    return picture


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
    assert copy(tmp_path / "a.png", tmp_path / "c.webp").not_carried == ["comments and IPTC tags"]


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
        ("a.tiff", "F", "b.tiff", {}, "has F samples"),
    ],
)
def test_refusals(tmp_path, name, mode, destination, settings, message):
    with pytest.raises(InputError, match=message):
        copy(save(tmp_path / name, mode), tmp_path / destination, **settings)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tiff"])
def test_several_pages_are_all_read_and_never_cut_to_one(tmp_path, suffix):
    source = save(tmp_path / f"a{suffix}", save_all=True, append_images=[Image.fromarray(scene(number=9))])
    assert len(list(read_pictures(source))) == 2
    with pytest.raises(InputError, match="has 2 pages or frames"):
        copy(source, tmp_path / f"b{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated(tmp_path, suffix):
    source = save(tmp_path / f"a{suffix}")
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    with pytest.raises(DamagedMediaError):
        only_picture(source)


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
