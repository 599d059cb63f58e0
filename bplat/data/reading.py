"""The former name of `DataOptions`."""

from bplat.data.options import DataOptions

Reading = DataOptions
