"""Checks that a table is a beam transfer function B_l, and not its square or a radial profile."""

import math
from dataclasses import replace

import numpy as np

from deepsep.preprocess.plausibility.beams import check_map_beam
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import Beam
from deepsep.sky.maps import RawMap, TargetComponent

PROFILE_FIX = "If it is a radial profile, convert it to B_l with healpy.beam2bl."

_WIDTH_TOLERANCE = 0.07


def check_multipoles(ell: np.ndarray) -> None:
    """Raise `InputError` unless a beam table's first column is increasing integers."""
    if not np.all(np.diff(ell) > 0):
        raise InputError("the first column must be l, in rising order")
    if len(fractional := ell[np.abs(ell - np.rint(ell)) > 1e-3]):
        raise InputError(
            f"its first column has the non-integer value {fractional[0]:g}; expected the multipole "
            f"l, and B_l in the second column. {PROFILE_FIX}"
        )


def _list_alternative_beams(beam: Beam) -> list[tuple[Beam, str]]:
    """List the beams that the table implies if it is not B_l, each with an explanation."""
    window = np.array(beam.table)
    rows = np.arange(int(np.argmax(window < 0.5)) + 1)[::-1][:2]
    profile_fwhm = 2 * float(np.interp(0.5, window[rows], rows))
    profile_explanation = f"Its first column appears to be the angle theta, not l. {PROFILE_FIX}"
    square_explanation = "It appears to hold B_l^2: give its square root."
    return [
        (Beam.from_window(np.sqrt(window.clip(0))), square_explanation),
        (Beam(fwhm_arcmin=profile_fwhm), profile_explanation),
        (Beam(fwhm_arcmin=profile_fwhm / 60), profile_explanation),  # theta in arcsec
    ]


def check_beam_table(
    source: str,
    beam: Beam,
    raw: RawMap,
    values: np.ndarray,
    valid: np.ndarray,
    *,
    target: TargetComponent,
) -> None:
    """Reject a beam table that is consistent with a map only as B_l^2 or as a radial profile.

    A beam is consistent if it has the FWHM in the map's header or, without one, if `check_map_beam`
    accepts it. A table that is consistent under no interpretation overrides the header.

    Parameters
    ----------
    source, beam
        The table's name, for the message, and its values interpreted as B_l.
    raw, values, valid, target
        As for `check_map_beam`.
    """

    def is_consistent(candidate: Beam) -> bool:
        if raw.fwhm_arcmin:
            return math.isclose(candidate.fwhm_arcmin, raw.fwhm_arcmin, rel_tol=_WIDTH_TOLERANCE)
        try:
            check_map_beam(replace(raw, fwhm_arcmin=None), values, valid, candidate, target=target)
        except InputError:
            return False
        return True

    is_table_consistent = is_consistent(beam)
    if is_table_consistent and raw.fwhm_arcmin:
        return
    for candidate, explanation in _list_alternative_beams(beam):
        # `check_map_beam` cannot test a beam far wider than the map's. One of an intermediate width
        # that is already too wide excludes it.
        intermediate = Beam(fwhm_arcmin=2 * candidate.fwhm_arcmin)
        is_far_wider = intermediate.fwhm_arcmin < beam.fwhm_arcmin
        is_excluded = not is_table_consistent or (is_far_wider and not is_consistent(intermediate))
        if is_excluded and is_consistent(candidate):
            evidence = "header" if raw.fwhm_arcmin else "power spectrum"
            raise InputError(
                f"{source}, read as B_l, is a beam of {beam.fwhm_arcmin:.4g} arcmin, and the "
                f"{evidence} of {raw.source} fits {candidate.fwhm_arcmin:.4g}. {explanation} "
                "If the table is right, state its width as FWHM in the map's header."
            )
