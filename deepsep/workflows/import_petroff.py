"""`deepsep import petroff`: convert the authors' checkpoint to a model directory."""

from deepsep.io.output_paths import check_unused_directory
from deepsep.methods.model import Model
from deepsep.methods.registry import get_method
from deepsep.options.external import ImportPetroffOptions
from deepsep.options.keywords import accept_options


@accept_options(ImportPetroffOptions)
def import_petroff(options: ImportPetroffOptions) -> Model:
    """Convert the weights of Petroff et al. (2020), for Planck's 70 to 857 GHz bands."""
    check_unused_directory(options.out)
    model = get_method("petroff").import_model(options.prefix, options.normalization)
    model.name = str(options.out)
    model.save(options.out)
    return model
