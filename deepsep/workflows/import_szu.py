"""`deepsep import szu`: convert the authors' state dict to a model directory."""

from deepsep.io.output_paths import check_unused_directory
from deepsep.methods.model import Model
from deepsep.methods.registry import get_method
from deepsep.options.external import ImportSzuOptions
from deepsep.options.keywords import accept_options


@accept_options(ImportSzuOptions)
def import_szu(options: ImportSzuOptions) -> Model:
    """Convert the weights of Pratt et al. (2025), for Planck's nine bands, using PyTorch."""
    check_unused_directory(options.out)
    model = get_method("szu").import_model(options.path)
    model.name = str(options.out)
    model.save(options.out)
    return model
