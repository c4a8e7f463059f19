from .api.callback import Publish as Publish
from .api.commands import export as export
from .api.commands import run as run
from .pipeline.beam_transforms import ExportModels as ExportModels
from .transforms.errors import ExportError as ExportError
from .transforms.errors import Refused as Refused

__version__: str
