"""Finding a model's files, in a local folder or on the Hugging Face Hub."""

import errno
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import errors, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from meshloom.core.errors import ModelError
from meshloom.core.file_kinds import GGUF, VOCABULARIES, mistaken_for
from meshloom.frontends.failures import quiet, summary

ADAPTER_CONFIG = "adapter_config.json"

_SMALL_FILES = ["*.json", "merges.txt", "vocab.txt", "*.model", "*.spm", "*.jinja"]
_CODE_FILES = ["*.py", "*.tiktoken"]
_INDEX = ".index.json"
_WEIGHTS = (
    *("model.safetensors", f"model.safetensors{_INDEX}"),
    *("pytorch_model.bin", f"pytorch_model.bin{_INDEX}"),
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_Progress = Callable[[str, int, int], None]


class Files(NamedTuple):
    """The folder with a model's config, its weights, its adapter's, and its tokenizer's folder.

    `trusts_code` says whether the Python files in those folders may run.
    """

    folder: Path
    checkpoint: Path
    adapter: Path | None
    tokenizer: Path
    trusts_code: bool = False


def locate(
    model: str,
    progress: _Progress,
    revision: str | None = None,
    adapter: str | None = None,
    trust_remote_code: bool = False,
) -> Files:
    """Downloads what is needed. `model` may itself be an adapter, or have one in its folder."""
    if not isinstance(trust_remote_code, bool):
        raise ModelError(f"trust_remote_code: expected True or False, not {trust_remote_code!r}")
    base = _Source(model, progress, revision)
    added = base if base.has(ADAPTER_CONFIG) else None
    if adapter is not None:
        if added is not None:
            raise ModelError(f"{model} has an adapter of its own, so it cannot take {adapter}")
        if not (added := _Source(adapter, progress)).has(ADAPTER_CONFIG):
            raise ModelError(f"{adapter} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter")
    elif added is not None and not base.has("config.json"):
        base = _base_of(added, progress)
    base.expect_config()
    # An adapter that adds tokens or a chat template comes with its own tokenizer.
    worded = added if added is not None and added.has_tokenizer() else base
    weights = None if added is None else added.first_of(_ADAPTER_WEIGHTS)
    if added is not None and weights is None:
        raise added.lacking(f"has an {ADAPTER_CONFIG}, but no {_ADAPTER_WEIGHTS[0]}")
    if trust_remote_code:
        base.fetch_code()
        worded.fetch_code()
    return Files(base.folder, _checkpoint(base), weights, worded.folder, trust_remote_code)


def locate_config(
    model: str, progress: _Progress, revision: str | None = None, trusts_code: bool = False
) -> Path:
    """A folder with the model's config, or that of an adapter's base, and its code if that is
    trusted. No weights are downloaded, or have to be there.
    """
    path = Path(model).expanduser()
    if path.name == "config.json" and path.is_file():
        model = str(path.parent)
    source = _Source(model, progress, revision, files=["config.json"])
    if not source.has("config.json") and source.first_of((ADAPTER_CONFIG,)):
        source = _base_of(source, progress)
    source.expect_config()
    if trusts_code:
        source.fetch_code()
    return source.folder


def read_json(file: Path) -> dict[str, Any]:
    if (kind := mistaken_for(file)) is not None:
        raise ModelError(f"{file} {kind}")
    try:
        if isinstance(found := json.loads(file.read_bytes()), dict):
            return found
        raise ValueError("it holds no object")
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {file}: {error}") from None


class _Source:
    """A local folder, or one commit of a repository on the Hub."""

    def __init__(
        self,
        name: str,
        progress: _Progress,
        revision: str | None = None,
        files: list[str] = _SMALL_FILES,
    ) -> None:
        if not name:
            raise ModelError("the model's name is empty")
        self.name, self._progress, self.folder = name, progress, Path(name).expanduser()
        if self.folder.is_file():
            kind = mistaken_for(self.folder) or "is a file; name the folder that holds the model"
            raise ModelError(f"{name} {kind}")
        self._is_local = self.folder.is_dir()
        self._failure: BaseException | None = None
        if self._is_local and revision is not None:
            raise ModelError(f'{name} is a local folder, which has no revision "{revision}"')
        if not self._is_local:
            self.folder = self._download(files, revision)

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def has_tokenizer(self) -> bool:
        """A vocabulary in an older format needs the config that names its class."""
        has_words = any(any(self.folder.glob(files)) for files in VOCABULARIES)
        return self.has("tokenizer.json") or (has_words and self.has("tokenizer_config.json"))

    def first_of(self, files: tuple[str, ...]) -> Path | None:
        """Downloads no other than that, and the shards that it lists if it is an index."""
        for file in files:
            self._fetch([file])
            if self.has(file):
                if file.endswith(_INDEX) and not self._is_local:
                    places = read_json(self.folder / file).get("weight_map")
                    shards = {*map(str, places.values())} if isinstance(places, dict) else set()
                    self._fetch(sorted(shards))
                    for shard in sorted(shard for shard in shards if not self.has(shard)):
                        raise self.lacking(f"has no {shard}")
                return self.folder / file
        return None

    def fetch_code(self) -> None:
        """Transformers would take code that lies in another repository from its latest commit."""
        for file in sorted(self.folder.glob("*config.json")):
            classes = json.dumps(read_json(file).get("auto_map"))
            if elsewhere := re.search(r'"([^"]+)--', classes):
                raise ModelError(
                    f'{file.name} of {self.name} names code in "{elsewhere[1]}", and only a '
                    "model's own code is trusted; copy those files into its folder, and take "
                    f'"{elsewhere[1]}--" out of auto_map'
                )
        self._fetch(_CODE_FILES)

    def expect_config(self) -> None:
        if self.has("config.json"):
            return
        names = [file.name for file in self.folder.glob("*")]
        with suppress(Exception), quiet():
            names += [] if self._is_local else list_repo_files(self.name)
        for name in (name for name in names if name.lower().endswith(".gguf")):
            raise ModelError(f"{self.name} has no config.json, and {name} {GGUF}")
        raise self.lacking("has no config.json, so it is not a Hugging Face model")

    def lacking(self, problem: str) -> ModelError:
        if self._failure is None:
            return ModelError(f"{self.name} {problem}")
        return ModelError(
            f'only a part of "{self.name}" is in the cache, and the Hugging Face Hub did not '
            f"provide the rest; run this again when it can be reached\n  {summary(self._failure)}"
        )

    def _fetch(self, files: list[str]) -> None:
        if not (self._is_local or all(map(self.has, files))):
            # The client names a snapshot's folder after its commit.
            self._download(files, self.folder.name)

    def _download(self, files: list[str], revision: str | None) -> Path:
        name, reporter = self.name, _reporter(self._progress)
        try:
            with quiet():
                options: dict[str, Any] = {"allow_patterns": files, "tqdm_class": reporter}
                nested = None if any("/" in file for file in files) else "*/*"
                return Path(
                    snapshot_download(name, revision=revision, ignore_patterns=nested, **options)
                )
        except errors.HFValidationError:
            problem = f'there is no folder "{name}", and it is no name on the Hub'
        except errors.GatedRepoError:
            problem = f'"{name}" is gated: accept its terms on the Hub, then run `hf auth login`'
        except errors.RepositoryNotFoundError:
            problem = (
                f'there is no model "{name}", as a folder or on the Hugging Face Hub\n'
                "  if it is private, run `hf auth login`"
            )
        except errors.RevisionNotFoundError:
            problem = f'"{name}" has no branch, tag or commit "{revision}"'
        except errors.LocalEntryNotFoundError as error:
            # What a snapshot lacks may be a file that nothing reads.
            if (partial := getattr(error, "snapshot_path", None)) is not None:
                self._failure = error.__cause__ or error
                return Path(partial)
            absent = f'the model "{name}" is not a folder or in the cache'
            if revision is not None:
                absent = f'the branch, tag or commit "{revision}" of "{name}" is not in the cache'
            problem = (
                f"{absent}, and the Hugging Face Hub did not provide it\n"
                f"  {summary(error.__cause__ or error)}"
            )
        except Exception as error:
            problem = f'the download of "{name}" broke off; run this again: {summary(error)}'
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                problem = f'the disk is too full for "{name}"; free some of it, or set HF_HOME'
        raise ModelError(problem)


def _base_of(adapter: _Source, progress: _Progress) -> _Source:
    config = read_json(adapter.folder / ADAPTER_CONFIG)
    way_out = f"name its base model, and give {adapter.name} as the adapter"
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise ModelError(f"{adapter.name} is only a LoRA adapter; {way_out}")
    try:
        revision = None if Path(name).expanduser().is_dir() else config.get("revision")
        return _Source(name, progress, revision)
    except ModelError as error:
        raise ModelError(
            f'{adapter.name} is only a LoRA adapter for "{name}"; {way_out}\n  {error}'
        ) from None


def _checkpoint(source: _Source) -> Path:
    named = read_json(source.folder / "config.json").get("transformers_weights")
    if named is not None:
        if not isinstance(named, str) or Path(named).is_absolute() or ".." in Path(named).parts:
            raise ModelError(f"transformers_weights in config.json is outside {source.name}")
        if (found := source.first_of((named,))) is None:
            raise source.lacking(f"has no {named}, which its config.json names as its weights")
        return found
    if (found := source.first_of(_WEIGHTS)) is not None:
        return found
    others = *source.folder.glob("*.safetensors*"), *source.folder.glob("*.bin*")
    if {file.name for file in others} - {*_ADAPTER_WEIGHTS, "training_args.bin"}:
        return source.folder
    for file in source.folder.glob("*.gguf"):
        raise ModelError(f"{file} {GGUF}")
    raise source.lacking("has no .safetensors file, and no .bin file")


def _reporter(progress: _Progress) -> type[tqdm]:
    furthest = 0

    class Reporter(tqdm):
        """The client counts the same bytes in several bars, which advance at their own times."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self.counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += int(n or 0)
            if self.counts_bytes and self.total:
                furthest = max(furthest, self.n)
                progress("download", min(furthest, self.total), self.total)

    return Reporter
