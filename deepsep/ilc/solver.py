"""The constrained minimum-variance solver that every linear combination of bands uses."""

import numpy as np

_RIDGE = 1e-13  # added to the diagonal of the correlation matrix


def compute_ilc_weights(covariance: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Compute the weights w that minimize ``w^T C w`` subject to ``A^T w = (1, 0, ..., 0)``.

    For an invertible C they are the first column of ``C^-1 A (A^T C^-1 A)^-1``. C may be singular,
    and the variances of the channels may differ by many orders of magnitude.

    Parameters
    ----------
    covariance
        C, of shape ``(..., channel_count, channel_count)``.
    responses
        The transpose of A, of shape ``(component_count, channel_count)``. Row 0 is the SED to
        preserve, and the other rows are deprojected. A 1-D array is a single SED.

    Returns
    -------
    ndarray
        Shape ``(..., channel_count)``.
    """
    responses = np.atleast_2d(responses)
    scale = np.sqrt(np.einsum("...ii->...i", covariance))[..., None]
    scale = np.where(scale > 0, scale, 1)
    correlation = covariance / scale / scale.mT + _RIDGE * np.eye(scale.shape[-2])
    # Null-space method: w is a particular solution of the constraints plus a vector of their null
    # space, so the constraints hold to rounding error however ill-conditioned C is.
    component_count = len(responses)
    q, r = np.linalg.qr(responses.T / scale, "complete")
    particular = q[..., :component_count] @ np.linalg.inv(r[..., :component_count, :].mT)[..., :1]
    null_space = q[..., component_count:]
    projected = null_space.mT @ correlation
    correction = null_space @ np.linalg.solve(projected @ null_space, projected @ particular)
    return ((particular - correction) / scale)[..., 0]
