"""The base class of `LLM` and `AsyncLLM`, which starts, describes and closes an engine."""

import os
import weakref
from typing import Any, Self, TypeVar

from ..core.config import EngineInfo
from ..core.logs import configure_logging
from ..core.options import EngineOptions
from ..core.sampling_params import SamplingParams
from .engine.frontend import Frontend
from .engine.launch import launch_for_client
from .engine.resolve import resolve


class EngineClient:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Starts an engine, and returns once it is ready. docs/options.md lists the options."""
        configure_logging()
        options["model"] = model
        self._attach(launch_for_client(resolve(EngineOptions(**options), needs_defaults=False)))

    def _attach(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._finalizer = weakref.finalize(self, frontend.close)

    @property
    def info(self) -> EngineInfo:
        return self._frontend.engine.info

    def get_tokenizer(self) -> Any:
        """Returns the base model's transformers tokenizer."""
        return self._frontend.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the settings of a request that gives none. By default they come from generation_config.json."""
        return self._frontend.builder.default_sampling_params()

    def close(self) -> None:
        """Ends open requests with an error, and frees the actors, their resources and any Ray that was started."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


Client = TypeVar("Client", bound=EngineClient)


def client_for(frontend: Frontend, client_class: type[Client]) -> Client:
    """Returns an `LLM` or `AsyncLLM` over a frontend that the caller has built. The client then owns the frontend."""
    client = client_class.__new__(client_class)
    client._attach(frontend)
    return client


def frontend_of(client: EngineClient) -> Frontend:
    """Returns the layer below an `LLM` or `AsyncLLM`. Only Outrider's own tools and tests use it."""
    return client._frontend
