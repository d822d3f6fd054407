"""The coordinate frame that the header of a HEALPix table states."""

import re

from astropy.io import fits

from deepsep.io.fits.headers import get_keyword_text
from deepsep.runtime.errors import InputError

_FRAME_PATTERNS = {
    "G": r"G|GAL|GALACTIC|GLON",
    "E": r"E|ECL|ECLIPTIC|ELON",
    "C": r"C|Q|CEL|CELESTIAL|EQ|EQU|EQUATORIAL|ICRS|FK5|J2000|RA|RADEC",
}
# An unknown value is an error only for _FRAME_KEYWORDS; the generic keywords have other uses.
_FRAME_KEYWORDS = ("COORDSYS", "COORDREF", "SKYCOORD")
_GENERIC_KEYWORDS = ("COORDTYP", "COORDTYPE", "COORD", "COORDS", "FRAME", "CTYPE1")


def _parse_frame(text: str) -> str | None:
    """Parse the first word, so that `Equatorial (J2000)` and `GLON-HPX` are understood."""
    first_word = re.split(r"[^A-Z0-9]", text)[0]
    frames = (key for key, pattern in _FRAME_PATTERNS.items() if re.fullmatch(pattern, first_word))
    return next(frames, None)


def read_frame(header: fits.Header) -> str | None:
    """Return the frame G, C (equatorial J2000) or E, or None if the header states none.

    Raises
    ------
    InputError
        If a keyword's value is unknown, keywords conflict, or the equinox is B1950.
    """
    cards_by_frame = {}
    for keyword in (*_FRAME_KEYWORDS, *_GENERIC_KEYWORDS):
        text = get_keyword_text(header, keyword)
        if frame := _parse_frame(text):
            cards_by_frame[frame] = f"{keyword} = {text!r}"
        elif keyword in _FRAME_KEYWORDS and text not in ("", "UNKNOWN"):
            raise InputError(
                f"{keyword} = {text!r} is not a known coordinate frame. Set it to G (Galactic), C "
                "(equatorial) or E (ecliptic)."
            )
    if len(cards_by_frame) > 1:
        raise InputError(
            f"{' and '.join(cards_by_frame.values())} state different frames. Correct or remove "
            "one of the keywords."
        )
    # Galactic maps may carry RADESYS too, so it is used only if no other keyword gives a frame.
    system = get_keyword_text(header, "RADESYS") or get_keyword_text(header, "RADECSYS")
    frame = next(iter(cards_by_frame), "C" if system.startswith(("ICRS", "FK")) else None)
    if frame == "C" and (system.startswith("FK4") or "1950" in get_keyword_text(header, "EQUINOX")):
        raise InputError(
            f"RADESYS = {system!r} and EQUINOX = {header.get('EQUINOX')} state B1950 coordinates; "
            "expected J2000. Rotate the map to J2000 or Galactic coordinates."
        )
    return frame
