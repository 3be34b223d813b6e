"""Data sets: directories and archives of images, with optional labels."""

from aliasfree.data.api import convert_dataset
from aliasfree.data.dataset import Dataset, open_dataset
from aliasfree.data.errors import DataUnavailableError
from aliasfree.data.labels import Labels

__all__ = ["DataUnavailableError", "Dataset", "Labels", "convert_dataset", "open_dataset"]
