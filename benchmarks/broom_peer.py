"""The needlet ILC of the `cmbroom` package, which `needlet_speed` runs in a separate environment.

python broom_peer.py MAPS.npz RESULT.npy
"""

import sys
import time
from types import SimpleNamespace

import broom
import healpy as hp
import numpy as np


def main(input_path: str, output_path: str) -> None:
    inputs = np.load(input_path)
    needlets = [{"needlet_windows": "cosine"}, {"ell_peaks": inputs["peaks"].tolist()}]
    method = {"method": "ilc", "domain": "needlet", "needlet_config": needlets}
    method |= {"ilc_bias": float(inputs["bias"]), "adapt_nside": True, "save_needlets": False}  # type: ignore[dict-item]
    config = {
        "nside": hp.npix2nside(inputs["maps"].shape[1]),
        "lmax": int(inputs["peaks"][-1]),
        "data_type": "maps",
        "field_in": "T",
        "field_out": "T",
        "fwhm_out": float(inputs["fwhm"]),
        "experiment": "Planck",
        "instrument": {"frequency": inputs["ghz"].tolist(), "fwhm": inputs["beams"].tolist()},
        "save_compsep_products": False,
        "return_compsep_products": True,
        "compsep": [method],
    }
    broom_config = broom.Configs(config=config)
    data = SimpleNamespace(total=inputs["maps"].astype(float))
    start_time = time.perf_counter()
    result = broom.component_separation(broom_config, data)
    print(time.perf_counter() - start_time)
    np.save(output_path, np.squeeze(result.total))


if __name__ == "__main__":
    main(*sys.argv[1:])
