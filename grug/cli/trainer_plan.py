"""What `grug plan` says about the built-in trainer's data and kernels."""

from typing import Any

from grug.cli.printing import warn
from grug.config.env.profiles import uses_ragged_dispatch
from grug.config.resolved import Resolved
from grug.config.sections.data import BYTE_TOKENIZER
from grug.errors import GrugError
from grug.shapes import attention_kernel
from grug.text import one_line
from grug.train.data.tokenizer import choose_separator, load_tokenizer


def describe_trainer(resolved: Resolved) -> tuple[dict[str, Any] | None, list[str]]:
    """As JSON and as lines. It reads the tokenizer, and warns if it cannot."""
    config = resolved.config
    if config.run.command is not None:
        return None, []
    data, (kernel, needs) = config.trainer.data, attention_kernel(config)
    dropless = "ragged" if uses_ragged_dispatch(config) else "rounds"
    dispatch = dropless if config.trainer.model.capacity_factor is None else "capped"
    end_token, end_text = _end_token(resolved)
    stages: list[dict[str, Any]] = [
        {"from_step": step, "shares": {name: weight / sum(weights.values()) for name, weight in weights.items()}}
        for step, weights in data.stages().items()
        if weights
    ]
    lines = [
        f"Attention: {kernel}{f', since the fused kernel needs {needs}' if needs else ''}. Dispatch: {dispatch}",
        f"Each document ends with {end_text}",
    ]
    for stage in stages:
        shares = ", ".join(f"{one_line(name)} {100 * share:.3g}%" for name, share in stage["shares"].items())
        lines.append(f"Mixture from step {stage['from_step']:,}: {shares}")
    described = {"attention": kernel, "dispatch": dispatch, "end_token": end_token, "mixture": stages}
    return described, [f"  {line}" for line in lines]


def _end_token(resolved: Resolved) -> tuple[dict[str, Any] | None, str]:
    trainer, files = resolved.config.trainer, {}
    try:
        if trainer.data.tokenizer != BYTE_TOKENIZER:
            # Importing the storage clients takes longer than a plan does.
            from grug.rundir.stored_config import storage_env
            from grug.train.data.tokenizer_files import read_files

            files = read_files(trainer.data.tokenizer, storage_env(resolved, on_node=False))
        separator = choose_separator(trainer, load_tokenizer(trainer, files))
    except GrugError as error:
        warn(str(error))
        return None, "a token that is not known here"
    return {"ids": separator.ids, "text": separator.text, "origin": separator.origin}, one_line(str(separator))
