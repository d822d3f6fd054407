from deepsep import networks as networks
from deepsep.io.instruments import load_instrument as load_instrument
from deepsep.methods.model import load as load
from deepsep.runtime.errors import InputError as InputError
from deepsep.sky.instrument import Instrument as Instrument
from deepsep.sky.maps import Separation as Separation
from deepsep.sky.maps import SkyMaps as SkyMaps
from deepsep.workflows.clusters import measure_clusters as measure_clusters
from deepsep.workflows.demo import run_demo as run_demo
from deepsep.workflows.fetch import fetch as fetch
from deepsep.workflows.import_petroff import import_petroff as import_petroff
from deepsep.workflows.import_szu import import_szu as import_szu
from deepsep.workflows.separate import predict_tiles as predict_tiles
from deepsep.workflows.separate import separate_cmb as separate_cmb
from deepsep.workflows.separate import separate_y as separate_y
from deepsep.workflows.simulate import simulate_files as simulate_files
from deepsep.workflows.simulate import simulate_sky as simulate_sky
from deepsep.workflows.spectrum import power_spectrum as power_spectrum
from deepsep.workflows.train import train_cmb as train_cmb
from deepsep.workflows.train import train_sz as train_sz
from deepsep.workflows.validate import validate as validate

__version__: str
