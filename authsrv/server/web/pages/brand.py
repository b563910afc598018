"""The operator's logo and accent colour."""

import colorsys
import functools
import math
from pathlib import Path

from authsrv import files
from authsrv.protocol.errors import InputError

MAX_LOGO_BYTES = 2**20
_LOGO_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}
# The backgrounds in the stylesheet on which links must be readable.
_LIGHT_BACKGROUND = "#f6f6f4"
_DARK_BACKGROUND = "#1d1f24"
_MIN_CONTRAST = 4.6  # Just above the 4.5 that WCAG 2 requires at level AA.


@functools.cache
def logo(path: Path) -> tuple[bytes, str]:
    """Return the logo's content and media type."""
    image = files.read(path)
    if path.suffix.lower() not in _LOGO_TYPES or not 0 < len(image) <= MAX_LOGO_BYTES:
        raise InputError(f"brand_logo: {path} must be a PNG, JPEG, WebP or SVG file of at most 1 MiB")
    return image, _LOGO_TYPES[path.suffix.lower()]


def _rgb(colour: str) -> list[float]:
    """Split "#rrggbb" into its three channels, each from 0 to 1."""
    return [byte / 255 for byte in bytes.fromhex(colour[1:])]


def _linearize(channel: float) -> float:
    if channel <= 0.04045:
        return channel / 12.92
    return math.pow((channel + 0.055) / 1.055, 2.4)


def _relative_luminance(colour: str) -> float:
    red, green, blue = (_linearize(channel) for channel in _rgb(colour))
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(first: str, second: str) -> float:
    """Return the contrast ratio of two colours, as WCAG 2 defines it."""
    darker, lighter = sorted([_relative_luminance(first), _relative_luminance(second)])
    return (lighter + 0.05) / (darker + 0.05)


def _readable_shade(colour: str, background: str, lightness_step: float) -> str:
    """Lighten or darken the colour, step by step, until text in it can be read on the background."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*_rgb(colour))
    while contrast(colour, background) < _MIN_CONTRAST:
        lightness = min(1, max(0, lightness + lightness_step))
        channels = colorsys.hls_to_rgb(hue, lightness, saturation)
        colour = "#" + bytes(round(channel * 255) for channel in channels).hex()
    return colour


def accent_css(colour: str) -> str:
    """Return CSS that sets the accent colour, in a readable shade for each of the light and dark themes."""
    light = _readable_shade(colour, _LIGHT_BACKGROUND, lightness_step=-0.01)
    dark = _readable_shade(colour, _DARK_BACKGROUND, lightness_step=0.01)
    return f":root {{ --accent: {light}; }}\n@media (prefers-color-scheme: dark) {{ :root {{ --accent: {dark}; }} }}\n"
