"""`grug export`: a run's weights as a Hugging Face model."""

import contextlib
import os

from grug.checkpoint import manager
from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.catalog import Checkpoint
from grug.cli.arguments import Arguments
from grug.cli.printing import say, show, warn
from grug.config.nearest import suggest
from grug.config.resolved import Resolved
from grug.config.sections.data import BYTE_TOKENIZER
from grug.config.units import size
from grug.errors import EXIT_FINISHED, ConfigError, GrugError, StorageError
from grug.huggingface.export import destination
from grug.huggingface.export.exporter import DTYPES, Exporter
from grug.huggingface.export.tokenizer import ExportedTokenizer, exported_tokenizer
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import stored_config, stored_launch
from grug.storage import open_store

# A long export must not be lost to an outage of a minute.
_PATIENCE_SECONDS = 300.0


def export_command(arguments: Arguments) -> int:
    dtype = arguments.flags.get("--dtype")
    if dtype is not None and dtype not in DTYPES:
        raise ConfigError(f"--dtype {dtype} is not a type that grug exports. {suggest(dtype, DTYPES)}")
    directory, checkpoint = manager.open_checkpoint(arguments.positionals[0], arguments.flags.get("--from"))
    out = open_store(arguments.positionals[1])
    resolved = stored_config(directory, checkpoint.launch)
    try:
        destination.require_unused(out)
        exporter = Exporter(directory.patient(_PATIENCE_SECONDS, warn).store, checkpoint.key, resolved.config)
        tokenizer = _tokenizer(directory, checkpoint, resolved)
        written = exporter.write(RunDirectory(out).patient(_PATIENCE_SECONDS, warn).store, tokenizer, dtype, say)
    except StorageError as error:
        # A store's advice is about a run directory.
        raise StorageError(str(error).replace("run.dir", "OUT") if out.url in str(error) else str(error)) from None
    except Damaged:
        if _is_there(directory, checkpoint):
            raise
        raise GrugError(
            f"{directory.url} deleted its checkpoint of step {checkpoint.step} during the export. "
            "Keep one first, with `grug checkpoints --keep STEP` or `grug save --keep`."
        ) from None
    if (factor := resolved.config.trainer.model.capacity_factor) is not None:
        say(
            f"transformers drops no tokens, so its logits are those of trainer.model.capacity_factor=null, not {factor}"
        )
    show(f"Exported step {checkpoint.step} to {out.url}: {exporter.model_type}, {size(written)}")
    return EXIT_FINISHED


def _tokenizer(directory: RunDirectory, checkpoint: Checkpoint, resolved: Resolved) -> ExportedTokenizer:
    name, end_token = resolved.config.trainer.data.tokenizer, resolved.config.trainer.data.end_token
    if name == BYTE_TOKENIZER:
        return exported_tokenizer(None, name)
    # Imported here, because fsspec takes a sixth of the time of starting.
    from grug.train.data.tokenizer_files import TokenizerFiles

    # A relative path means what it did to the launch.
    launched_in = stored_launch(directory, checkpoint.launch).get("cwd", "")
    with contextlib.chdir(launched_in) if os.path.isdir(launched_in) else contextlib.nullcontext():
        return exported_tokenizer(TokenizerFiles(resolved.config, os.environ).as_trained(), name, end_token)


def _is_there(directory: RunDirectory, checkpoint: Checkpoint) -> bool:
    listed = manager.list_checkpoints(directory, checkpoint.run_id)
    return any(each.key == checkpoint.key and each.committed for each in listed)
