"""`deepsep separate`: estimate a map of the CMB or of Compton y from band maps."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from deepsep.ilc.linear_weights import Ilc, build_ilc, read_ilc_weights
from deepsep.ilc.output_grid import build_output_grid
from deepsep.ilc.resources import estimate_ilc_memory
from deepsep.io.bands import open_bands
from deepsep.io.fits.columns import check_columns_used
from deepsep.io.instruments import load_instrument
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.io.output_paths import check_output_files
from deepsep.io.results import write_separation
from deepsep.methods.band_swaps import check_input_distribution
from deepsep.methods.boundaries import inflate_edge_sigma
from deepsep.methods.model import Model, load
from deepsep.methods.tile_cache import TileCache
from deepsep.options.keywords import accept_options
from deepsep.options.separate import PredictTilesOptions, SeparateOptions
from deepsep.preprocess.header_checks import check_pixel_size, get_map_beam
from deepsep.preprocess.pipeline import preprocess_maps, read_sky
from deepsep.preprocess.reproject import remove_distortion, reproject_separation
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import SINGLE_SHARD, Shard, parse_shard
from deepsep.sky.geometry import require_plane
from deepsep.sky.instrument import AnyGrid, Instrument
from deepsep.sky.maps import RawMap, Separation, TargetComponent


@accept_options(SeparateOptions)
def separate_cmb(options: SeparateOptions) -> Separation:
    """Estimate the CMB temperature from band maps, with a trained model or an ILC.

    ``maps`` is ``{band: path or array}``, a list of ``[BAND=]FILE`` or a `SkyMaps`. The bands are
    converted to uK_CMB and to the output beam, and the solar dipole is subtracted.

    Returns
    -------
    Separation
        ``cmb`` is the estimate and ``sigma`` its standard deviation (None for an ILC), in uK_CMB.
        Both are RING maps in the inputs' frame, or images, with NaN at invalid pixels.

    Raises
    ------
    InputError
        If the maps do not match the instrument or each other. Nothing is written.
    """
    return _run_separation("cmb", options)


@accept_options(SeparateOptions)
def separate_y(options: SeparateOptions) -> Separation:
    """Estimate Compton y from HEALPix maps or flat images, with a trained model or an ILC.

    The inputs, their preprocessing and the exceptions are those of `separate_cmb`.

    Returns
    -------
    Separation
        ``y`` is the dimensionless estimate and ``sigma`` its standard deviation (None for an ILC
        or SZU). Both are RING maps or images, as the inputs are, with NaN at invalid pixels.
    """
    return _run_separation("y", options)


@accept_options(PredictTilesOptions)
def predict_tiles(options: PredictTilesOptions) -> Path:
    """Predict one shard of an SZU model's tiles, and return their cache directory, ``OUT.tiles``.

    A later call of `separate_y` with the same arguments, without ``shard``, reads them from there.
    """
    shard, model = parse_shard(options.shard), _load_model(options)
    if options.out is None or model is None or not model.traits.is_tiled:
        raise InputError("--shard needs --out and a --model of SZU; no other method uses tiles.")
    _run_separation("y", options.model_copy(update={"model": model}), shard)
    return _get_tile_directory(options)


def _load_model(options: SeparateOptions) -> Model | None:
    return options.model if isinstance(options.model, Model | None) else load(options.model)


def _get_tile_directory(options: SeparateOptions) -> Path:
    return Path(f"{options.out}.tiles")


def _load_separator(
    target: TargetComponent, options: SeparateOptions
) -> tuple[Model | Ilc | None, Instrument]:
    """Load the model or the stored ILC (None for an unfitted ILC), and the instrument."""
    if options.weights is not None:
        ilc = read_ilc_weights(options.weights, target)
        return ilc, ilc.config.instrument
    if (model := _load_model(options)) is None:
        return None, load_instrument(options.instrument or "")
    if (trained := model.metadata.target) != target:
        raise InputError(f"{model.name} is a model of {trained}. Use deepsep separate {trained}.")
    return model, model.metadata.instrument


def _resolve_model_grid(model: Model, raw_maps: Mapping[str, RawMap]) -> AnyGrid:
    """Return the training grid of a CMB model, or the finest input's pixels for a y model."""
    if model.metadata.target == "cmb":
        return model.metadata.grid
    grid = build_output_grid(raw_maps, None, model.metadata.input_fwhm_arcmin)
    check_pixel_size(grid.geometry, model.metadata.grid.fwhm_arcmin)
    return grid


def _build_method_cards(separator: Model | Ilc, options: SeparateOptions) -> dict[str, Any]:
    if isinstance(separator, Ilc):
        weights_card = {} if options.weights is None else {"WEIGHTS": str(options.weights)}
        return separator.build_header_cards() | weights_card
    passes = separator.metadata.passes
    sampling_cards = {"PASSES": options.passes or passes, "SEED": options.seed} if passes else {}
    return {"MODEL": separator.name, "MODELID": separator.digest, **sampling_cards}


def _run_separation(
    target: TargetComponent, options: SeparateOptions, shard: Shard | None = None
) -> Separation:
    separator, instrument = _load_separator(target, options)
    layout = InputLayout.from_options(options)
    input_maps = open_bands(
        options.maps, instrument, layout, unit=options.unit, fwhm_arcmin=options.fwhm_arcmin
    )
    mask = None if options.mask is None else open_raw_map(options.mask, layout)
    check_columns_used(options.column, [*input_maps.values(), mask])
    check_output_files(
        {"--out": options.out, "--save-weights": options.save_weights},
        [*(raw_map.source for raw_map in input_maps.values()), options.mask, options.weights],
    )
    raw_maps = remove_distortion(input_maps)

    separator = separator or build_ilc(target, raw_maps, instrument, options)
    if isinstance(separator, Ilc):
        instrument, grid = separator.config.instrument, separator.resolve_grid(raw_maps)
        memory_bytes = estimate_ilc_memory(separator.config.method, instrument, grid)
    else:
        grid = _resolve_model_grid(separator, raw_maps)
        memory_bytes = separator.estimate_memory_bytes(grid)
    preprocessing: dict[str, Any] = {
        "instrument": instrument,
        "grid": grid,
        "mask": mask,
        "has_dipole": options.solar_dipole,
        "target": target,
        "check_plausibility": options.weights is None,  # stored weights also apply to noise maps
    }
    sky = read_sky(
        raw_maps, separation_memory_bytes=memory_bytes, output_path=options.out, **preprocessing
    )

    cards: dict[str, str | float] = {"INSTRUME": instrument.name}
    cache = None
    if isinstance(separator, Ilc):
        result = separator.separate_maps(sky, progress=options.progress)
    else:
        if options.out is not None and (shard or _get_tile_directory(options).is_dir()):
            cache = TileCache(_get_tile_directory(options), shard or SINGLE_SHARD)
        passes, seed, progress = options.passes, options.seed, options.progress
        result = separator.predict(
            sky, passes=passes, seed=seed, tile_cache=cache, progress=progress
        )
        if shard:
            return result
        preprocess = partial(preprocess_maps, **preprocessing)
        if ood_score := check_input_distribution(separator, result, raw_maps, preprocess):
            cards |= {"NEAREST": round(ood_score.ratio, 3), "UNUSUAL": ood_score.is_ood}
    if is_reprojected := raw_maps is not input_maps:
        image = require_plane(next(iter(input_maps.values())).geometry)
        result = reproject_separation(result, image)
    input_beams = [get_map_beam(raw_maps[band.name], band) for band in instrument.bands]
    result = inflate_edge_sigma(result, input_beams, is_reprojected=is_reprojected)

    if isinstance(separator, Ilc) and options.save_weights is not None:
        separator.write_weights(options.save_weights)
    if options.out is not None:
        for number, (name, raw_map) in enumerate(raw_maps.items(), 1):
            cards[f"INPUT{number}"] = f"{name}={raw_map.source}"
        if mask is not None:
            cards["MASK"] = mask.source
        write_separation(options.out, result, cards | _build_method_cards(separator, options))
    if cache:
        cache.delete_used_tiles()
    return result
