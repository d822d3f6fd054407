"""The packaged model and the ILCs on Planck's maps of Coma, compared with Planck's MILCA map.

python -m benchmarks.real_coma [MODEL]
"""

import sys
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

import deepsep
from benchmarks.shared import COMA_FILES, MILCA, PSZ2
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import regrade_map
from deepsep.sky.image import WcsImage
from deepsep.sky.pressure import compute_y_profile
from deepsep.sky.responses import compute_band_response
from deepsep.sky.units import compute_uk_cmb_per_unit

COMA = SkyCoord(194.9118, 27.9537, unit="deg")
_THETAS_ARCMIN = (3.0, 6.0, 12.0)


def _compute_radii_arcmin(wcs: WCS, shape: tuple[int, ...], center: SkyCoord) -> np.ndarray:
    return wcs.pixel_to_world(*np.indices(shape)[::-1]).separation(center).arcmin


def measure_coma(y: np.ndarray, wcs: WCS) -> tuple[float, float]:
    """Measure Coma's integrated Y in arcmin^2, and the rms of y at 120 to 400 arcmin from it.

    The aperture has a radius of 60 arcmin, and the zero level is the mean at 120 to 180 arcmin.
    """
    radius = _compute_radii_arcmin(wcs, y.shape, COMA)
    area = wcs.proj_plane_pixel_area().to_value("arcmin2")
    zero_level = y[(radius > 120) & (radius < 180)].mean()
    return area * (y[radius < 60] - zero_level).sum(), y[(radius > 120) & (radius < 400)].std()


class ComaField:
    """The six HFI bands of the Coma field, with eight positions for cluster injection."""

    def __init__(self) -> None:
        self.instrument = deepsep.load_instrument("planck-hfi")
        self.wcs = WCS(fits.getheader(COMA_FILES[0], 1))
        self.maps = [fits.getdata(path) for path in COMA_FILES]
        rows, columns = np.meshgrid([100.3, 256.0, 410.6], [100.8, 256.0, 410.1])
        is_off_center = (rows != 256) | (columns != 256)
        self.positions = self.wcs.pixel_to_world(columns[is_off_center], rows[is_off_center])
        self.radii = [
            _compute_radii_arcmin(self.wcs, (512, 512), position) for position in self.positions
        ]

    def compute_cluster_image(
        self, y_arcmin2: float, thetas_arcmin: np.ndarray, fwhm_arcmin: float
    ) -> np.ndarray:
        """Compute the y image of clusters with this integrated Y, through a Gaussian beam."""
        profiles = [
            compute_y_profile(radius, theta_arcmin, fwhm_arcmin)
            for radius, theta_arcmin in zip(self.radii, thetas_arcmin, strict=True)
        ]
        return y_arcmin2 * np.sum(profiles, axis=0)

    def observe_clusters(
        self, y_arcmin2: float, thetas_arcmin: np.ndarray, beam: Beam
    ) -> np.ndarray:
        """Compute the clusters' y through a beam that need not be Gaussian."""
        gaussian = Beam(fwhm_arcmin=beam.fwhm_arcmin)
        image = WcsImage.from_wcs(self.wcs, (512, 512))
        y = self.compute_cluster_image(y_arcmin2, thetas_arcmin, beam.fwhm_arcmin)
        return image.to_image(regrade_map(y.ravel(), gaussian, image, output_beam=beam))

    def separate_with_clusters(
        self, y_arcmin2: float, thetas_arcmin: np.ndarray, **method: Any
    ) -> deepsep.Separation:
        """Inject the clusters through each band's beam and response, and separate y."""
        responses = compute_band_response("y", self.instrument)
        maps = {
            band.name: values * compute_uk_cmb_per_unit("MJy/sr", band)
            + response * self.observe_clusters(y_arcmin2, thetas_arcmin, band.beam)
            for band, values, response in zip(
                self.instrument.bands, self.maps, responses, strict=True
            )
        }
        return deepsep.separate_y(maps, unit="uK_CMB", wcs=self.wcs, **method)

    def measure_flux_response(self, **method: Any) -> float:
        """Measure the recovered fraction of the fitted Y of eight clusters of 0.01 arcmin^2."""
        thetas_arcmin = np.resize(_THETAS_ARCMIN, len(self.positions))
        catalog = Table(
            {"ra": self.positions.ra, "dec": self.positions.dec, "theta500": thetas_arcmin}
        )
        before, after = (
            deepsep.measure_clusters(
                self.separate_with_clusters(y, thetas_arcmin, **method), catalog=catalog
            )["y5r500"]
            for y in (0, 0.01)
        )
        return float(np.mean(after - before) / 0.01)

    def measure_peak_response(self, **method: Any) -> float:
        """Measure the peak of injected point-like clusters relative to that of a 10 arcmin beam."""
        thetas_arcmin = np.full(len(self.positions), 0.05)
        before, after = (
            self.separate_with_clusters(y, thetas_arcmin, **method).y for y in (0, 0.002)
        )
        peaks = [int(radius.argmin()) for radius in self.radii]
        return float(
            np.mean(
                (after - before).flat[peaks]
                / self.compute_cluster_image(0.002, thetas_arcmin, 10).flat[peaks]
            )
        )


def main(model: str = "planck-hfi-y") -> None:
    field = ComaField()
    ilc = {"instrument": "planck-hfi"}
    methods: dict[str, dict[str, Any]] = {
        model: {"model": deepsep.load(model)},
        "needlet ILC": {"method": "nilc", **ilc},
        "needlet ILC, paper": {"method": "nilc", "nilc_preset": "paper", **ilc},
        "pixel ILC": {"method": "ilc", **ilc},
    }
    print(f"{'':22}{'Y(60)':>8}{'rms, 1e-6':>11}{'point peak':>12}{'injected Y':>12}")
    results = {name: deepsep.separate_y(COMA_FILES, **method) for name, method in methods.items()}
    for name, method in methods.items():
        integrated_y, rms = measure_coma(results[name].y, field.wcs)
        responses = field.measure_peak_response(**method), field.measure_flux_response(**method)
        print(
            f"{name:22}{integrated_y:8.4f}{1e6 * rms:11.3f}{responses[0]:12.4f}{responses[1]:12.4f}"
        )
    integrated_y, rms = measure_coma(fits.getdata(MILCA), WCS(fits.getheader(MILCA, 1)))
    print(f"{'MILCA':22}{integrated_y:8.4f}{1e6 * rms:11.3f}")
    print(f"median sigma: {np.median(np.array(results[model].sigma)):.3g}\n")

    table = deepsep.measure_clusters(results[model], catalog=PSZ2, compare=results["needlet ILC"])
    table = table[np.char.find(table["flags"], "outside") < 0]
    names = [name for name in table.colnames if "y5r500" in name]
    for name in names:
        table[name], table[name].unit, table[name].format = 1e3 * table[name], "1e-3 arcmin2", ".1f"
    table["theta500"].format = ".1f"
    table[["name", "theta500", *names, "flags"]].pprint_all()


if __name__ == "__main__":
    main(*sys.argv[1:])
