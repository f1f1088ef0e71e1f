"""Runs Outrider's engines over a Ray Data dataset, with the interface of `ray.data.llm`."""

from importlib.util import find_spec

if not (find_spec("pyarrow") and find_spec("pandas")):
    raise ImportError("outrider.data needs Ray Data, which the extra `data` installs: pip install 'outrider[data]'")

from .config import OutriderProcessorConfig
from .processor import Processor, build_processor

__all__ = ["OutriderProcessorConfig", "Processor", "build_processor"]
