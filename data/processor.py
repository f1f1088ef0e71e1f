"""Adds preprocessing, the engines and postprocessing to a dataset's plan."""

import atexit
import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray
from ray.data import ActorPoolStrategy, Dataset

from ..cluster import ray_internals
from ..cluster.connection import connected
from ..cluster.group_keeper import group_keeper
from ..core.errors import ConfigError
from .config import OutriderProcessorConfig
from .resources import MAP_ACTOR_CPUS, share_cluster
from .rows import RowFunction, pack, postprocess_packed, postprocess_row, preprocess_row
from .stage import EngineStage


def _connect_until_exit() -> None:
    """Connects to Ray as `LLM` does, unless it is running. Ray Data would start one that is not kept to loopback."""
    was_connected = ray.is_initialized()
    with ExitStack() as stack:
        if stack.enter_context(connected()):
            os.environ["RAY_DATA_USAGE_DISABLED"] = "1"  # Ray Data collects its usage statistics in the driver.
        if not was_connected:
            atexit.register(stack.pop_all().close)
            atexit.register(ray_internals.disable_auto_init)  # It runs first, since Ray Data's threads may call Ray.


class Processor:
    """Turns a dataset of requests into a dataset of answers. `build_processor` makes one."""

    def __init__(
        self,
        config: OutriderProcessorConfig,
        preprocess: RowFunction | None,
        postprocess: RowFunction | None,
        preprocess_map_kwargs: dict[str, Any],
        postprocess_map_kwargs: dict[str, Any],
        builder_kwargs: dict[str, Any],
    ) -> None:
        self.config = config
        self._options = config.engine_options()
        self._settings = config.row_settings(builder_kwargs)
        self._preprocess = preprocess
        self._postprocess = postprocess
        self._preprocess_map_kwargs = preprocess_map_kwargs
        self._postprocess_map_kwargs = postprocess_map_kwargs

    def __call__(self, dataset: Dataset) -> Dataset:
        """Returns a lazy dataset. Each time that it is consumed, its engines start, and they end with the last row."""
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"a processor takes a ray.data.Dataset, not {type(dataset).__name__}")
        _connect_until_exit()
        config = self.config
        fewest, most = config.pool_size
        options = share_cluster(dataset.context, self._options, most)
        num_batches = config.concurrent_batches(options.max_num_seqs)
        pool = ActorPoolStrategy(
            min_size=fewest,
            max_size=most,
            max_concurrent_calls_per_actor=num_batches,
            # A pool that may grow does so when batches queue in its actors. A fixed one has no use for that queue.
            max_tasks_in_flight_per_actor=config.max_tasks_in_flight_per_actor
            or (num_batches if fewest == most else None),
            enable_true_multi_threading=True,
        )
        finish = partial(
            postprocess_row, postprocess=self._postprocess, has_error_column=config.should_continue_on_error
        )
        # By default `postprocess` runs in the map actors. On a small machine, its tasks would wait long for a CPU.
        has_own_tasks = bool(self._postprocess_map_kwargs)

        dataset = dataset.map(partial(preprocess_row, preprocess=self._preprocess), **self._preprocess_map_kwargs)
        # A block goes to one actor, which runs its batches one by one. So each batch must be a block of its own.
        dataset = dataset.repartition(target_num_rows_per_block=config.batch_size, strict=True)
        dataset = dataset.map_batches(
            EngineStage,
            batch_size=config.batch_size,
            compute=pool,
            fn_constructor_args=(options, self._settings, group_keeper(), pack if has_own_tasks else finish),
            num_cpus=MAP_ACTOR_CPUS,
            runtime_env=config.runtime_env,
        )
        if has_own_tasks:
            dataset = dataset.map(partial(postprocess_packed, finish=finish), **self._postprocess_map_kwargs)
        return dataset

    def log_input_column_names(self) -> None:
        """Prints the fields that a row needs after `preprocess`, and those that it may have."""
        required = "messages" if self._settings.applies_template else "prompt or tokenized_prompt"
        print(f"Required input columns: {required}")
        print("Optional input columns: sampling_params, model, tokenization_kwargs")


def build_processor(
    config: OutriderProcessorConfig,
    preprocess: RowFunction | None = None,
    postprocess: RowFunction | None = None,
    preprocess_map_kwargs: dict[str, Any] | None = None,
    postprocess_map_kwargs: dict[str, Any] | None = None,
    builder_kwargs: dict[str, Any] | None = None,
) -> Processor:
    """Returns a processor, as `ray.data.llm.build_processor` does. It connects to Ray if this process has not yet."""
    if not isinstance(config, OutriderProcessorConfig):
        raise ConfigError(f"config must be an OutriderProcessorConfig, not {type(config).__name__}")
    for name, function in (("preprocess", preprocess), ("postprocess", postprocess)):
        if not (function is None or callable(function)):
            raise ConfigError(f"{name} must be a function of one row, not {type(function).__name__}")
    # The config is checked again, because the caller may have assigned to its fields.
    given = {*config.model_fields_set, "engine_kwargs"}
    config = OutriderProcessorConfig(**{name: getattr(config, name) for name in given})
    processor = Processor(
        config, preprocess, postprocess, preprocess_map_kwargs or {}, postprocess_map_kwargs or {}, builder_kwargs or {}
    )
    config.log_idle_options()
    _connect_until_exit()
    return processor
