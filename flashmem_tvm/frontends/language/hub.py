"""Downloads what a compile needs of a model on the Hugging Face hub, into the hub's own cache."""

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.language import checkpoint, families
from flashmem_tvm.frontends.language.gguf_file import only_model, part_names
from flashmem_tvm.support.wording import last_line

PREFIX = "hf:"
_NAME = re.compile(r"hf:(?://)?([\w.-]+/[\w.-]+)(?:/(.+\.gguf))?/?", re.I)
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def download(name: str) -> Path:
    """The folder of `hf:ORG/NAME`, or the file of `hf:ORG/NAME/FILE.gguf`."""
    if not (parsed := _NAME.fullmatch(name)):
        raise Error(f"{name} is not a model on the hub; write hf:ORG/NAME or hf:ORG/NAME/FILE.gguf")
    repository, file = parsed.groups()
    with _explained(name):
        if file is None:
            folder = _fetch(repository, [checkpoint.CONFIG, checkpoint.INDEX])
            if (folder / checkpoint.CONFIG).exists() and _fetch_checkpoint(repository, folder):
                return folder
            file = only_model(name, huggingface_hub.list_repo_files(repository))
        if file is None:
            raise Error(
                f"{name} has neither a checkpoint in safetensors files nor a GGUF file; "
                "choose a repository that has"
            )
        path = _fetch(repository, part_names(file)) / file
    if not path.exists():
        raise Error(f"hf:{repository} has no file {file}; check the name on the model's page")
    return path


def _fetch_checkpoint(repository: str, folder: Path) -> bool:
    """Whether there are weights. A model that cannot be compiled is refused before they come."""
    config = checkpoint.read_config(folder)
    families.find(folder / checkpoint.CONFIG, config.kind, is_gguf=False)
    is_sharded = (folder / checkpoint.INDEX).exists()
    weights = checkpoint.indexed_files(folder) if is_sharded else [checkpoint.WEIGHTS]
    _fetch(repository, [*weights, *_TEXT_FILES])
    return (folder / weights[0]).exists()


def _fetch(repository: str, names: Iterable[str]) -> Path:
    patterns = [glob.escape(name) for name in names]
    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except errors.GatedRepoError:
        raise Error(
            f"{name} is gated; accept its terms on huggingface.co, and run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Error(
            f"the hub has no model {name}; check the name, or run `hf auth login` if it is private"
        ) from None
    except Exception as failure:  # The hub passes on those of its HTTP library, which has changed.
        raise Error(
            f"cannot download {name} ({last_line(failure)}); check the name and the connection, "
            "or give a folder or a GGUF file"
        ) from failure
