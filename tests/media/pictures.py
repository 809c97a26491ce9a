"""Small generated stills. Pillow writes and reads HEIC here through libheif, which the product does not use."""

import pillow_heif
from PIL import ExifTags, Image, ImageCms

from flowmark.media.reader import read_pictures
from tests.media.clips import scene

pillow_heif.register_heif_opener()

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
