"""Finding and loading models, tokenizers and adapters, from a folder or the Hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, is_bitsandbytes_available

from ..data import prompting as prompting_module
from ..data.prompting import Prompting
from ..errors import PrismeError, unknown
from ..model import PrismeAdapterConfig
from ..model.backbone import shallow_copy
from ..model.conversion import from_adapter
from ..model.errors import UnsupportedError
from ..model.placement import settle
from ..products import limit_kept_kernels
from ..ranks import world
from ..storage import read_json, sha256_file, sha256_json
from .system import System

Dtype = Literal["float32", "bfloat16", "int8", "int4"]
Fast = bool | Literal["int8"]  # whether to take the fast path, and whether in 8 bits
DTYPES = get_args(Dtype)
_CONFIGS = ("config.json", "adapter_config.json")


def load_system(
    name: str | os.PathLike[str],
    dtype: str | None = None,
    backbone: PreTrainedModel | None = None,
    fast: Fast = False,
) -> System:
    """A PRISME checkpoint, any causal LM, or any PEFT adapter; by default in its saved dtype."""
    if fast not in (False, True, "int8"):
        raise unknown("fast", fast, ("False", "True", "int8"))
    name = resolve_name(name)
    tokenizer, prompting = load_words(name)
    system = System(load_model(name, dtype or prompting.dtype, backbone), tokenizer, prompting)
    return system.on_fast_path(int8=fast == "int8") if fast else system


def load_words(name: str) -> tuple[PreTrainedTokenizerBase, Prompting]:
    """A model's tokenizer, and its way of prompting."""
    stored = _find_own(name, prompting_module.FILE)
    has_tokenizer = not is_adapter(name) or _find_own(name, "tokenizer_config.json")
    if has_tokenizer:
        tokenizer = load_tokenizer(name)
    else:
        tokenizer = load_tokenizer(base_of(name), _adapter_config(name).revision)
    return tokenizer, Prompting.load(Path(stored)) if stored else Prompting.for_tokenizer(tokenizer)


def load_model(
    name: str,
    dtype: str | None = None,
    backbone: PreTrainedModel | None = None,
    always_merges: bool = False,
) -> PreTrainedModel:
    """Ready to ask. A PRISME adapter is put on `backbone` if one is given, and shares it."""
    if not is_adapter(name):
        return load_lm(name, dtype).eval()
    if is_prisme_adapter(name):
        return from_adapter(_load_adapter(name, dtype, backbone))
    adapted = _load_adapter(name, dtype)
    lm = adapted.get_base_model()
    # Merging into half-precision or quantised weights would round some of the adapter away.
    is_exact = lm.dtype == torch.float32 and not is_quantised(lm)
    return merged(adapted) if is_exact or always_merges else lm


def _load_adapter(
    name: str, dtype: str | None, backbone: PreTrainedModel | None = None
) -> PeftModel:
    """As `AutoPeftModelForCausalLM` would, but from safetensors alone."""
    if not _find(name, "adapter_model.safetensors"):
        raise PrismeError(f"{name} has no adapter_model.safetensors, and no pickle is loaded")
    config = _adapter_config(name)
    _require_weights_only(config)
    lm = shallow_copy(backbone) if backbone else load_lm(base_of(name), dtype, config.revision)
    if not backbone and _find(name, "tokenizer_config.json"):
        tokens = len(load_tokenizer(name))
        if tokens > lm.get_input_embeddings().weight.shape[0]:  # the adapter added some
            lm.resize_token_embeddings(tokens)
    with _blaming(name):
        return PeftModel.from_pretrained(lm, name).eval()


def merged(adapted: PeftModel) -> PreTrainedModel:
    """The plain model with the adapter in its weights. A method that cannot merge stays on."""
    _require_weights_only(adapted.active_peft_config)
    with suppress(NotImplementedError):
        adapted.merge_and_unload()
    return adapted.get_base_model()


def _require_weights_only(config: PeftConfig) -> None:
    """These work through PEFT's own forward, and would do nothing under ours."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise PrismeError(
            "a prompt-learning adapter or an activated LoRA cannot be the model here; "
            "`prisme eval` can score a file of its predictions"
        )


def load_lm(
    name: str | os.PathLike[str], dtype: str | None = None, revision: str | None = None
) -> PreTrainedModel:
    """On this process's device. By default a CPU gets float32, since most are slow in any other."""
    if dtype not in (None, *DTYPES):
        raise unknown("dtype", dtype, DTYPES)
    device = world().device
    options: dict[str, Any] = {"dtype": dtype or ("float32" if device.type == "cpu" else "auto")}
    if dtype in ("int8", "int4"):
        options = _quantising(dtype, torch.float32 if device.type == "cpu" else torch.bfloat16)
    # A process that has the GPUs to itself fills the first, and spills over only if it must.
    may_spread = device.type == "cuda" and world().num_processes == 1
    options["device_map"] = "sequential" if may_spread else device
    lm = read_lm(name, revision=revision, **options)
    settle(lm)
    return lm


def read_lm(name: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """The one way in which a model's weights are read; by default as stored, and on the CPU."""
    limit_kept_kernels()
    with _blaming(name):
        return AutoModelForCausalLM.from_pretrained(
            resolve_name(name), use_safetensors=True, **options
        )


@contextmanager
def _blaming(name: str | os.PathLike[str]) -> Iterator[None]:
    """transformers and PEFT refuse what they cannot load with a plain `ValueError`."""
    try:
        yield
    except SafetensorError as error:
        raise PrismeError(f"the weights of {name} are damaged: {error}") from None
    except (PrismeError, UnsupportedError):
        raise
    except ValueError as error:
        raise PrismeError(f"{name} cannot be loaded: {error}") from error


def is_quantised(lm: PreTrainedModel) -> bool:
    return bool(getattr(lm.config, "quantization_config", None))


def _quantising(dtype: str, computes_in: torch.dtype) -> dict[str, Any]:
    """Options that quantise the decoder's linear layers as they load; `int4` is QLoRA's NF4."""
    if not is_bitsandbytes_available():
        raise PrismeError(f"{dtype} needs the `quantise` extra: pip install 'prisme-hf[quantise]'")
    config = BitsAndBytesConfig(
        load_in_8bit=dtype == "int8",
        load_in_4bit=dtype == "int4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=computes_in,
    )
    return {"dtype": computes_in, "quantization_config": config}


def load_tokenizer(
    name: str | os.PathLike[str], revision: str | None = None
) -> PreTrainedTokenizerBase:
    # Or transformers would look for a config.json, which no adapter has, and fail if offline.
    config = PreTrainedConfig() if is_adapter(os.fspath(name)) else None
    with _blaming(name):
        return AutoTokenizer.from_pretrained(name, revision=revision, config=config)


def resolve_name(name: str | os.PathLike[str]) -> str:
    """A folder's absolute path, or a Hub name."""
    text = os.fspath(name)
    path = Path(name).expanduser()
    if path.is_dir():
        if not holds_weights(path):
            raise PrismeError(f"{text} holds no model; in a run folder, look under seed-N/")
        return str(path.resolve())
    is_path = path.is_absolute() or text.startswith(".") or text.count("/") > 1
    # Beside a folder named `runs`, `runs/one` is a mistake unless the Hub has a model of that name.
    is_in_doubt = "/" in text and path.parent.is_dir()
    if is_path or path.exists() or (is_in_doubt and not any(_find(text, f) for f in _CONFIGS)):
        raise PrismeError(f"{text} is not a model's folder")
    return text


def holds_weights(folder: Path) -> bool:
    return any((folder / file).exists() for file in _CONFIGS)


def is_adapter(name: str) -> bool:
    return bool(_find(name, "adapter_config.json") and not _find(name, "config.json"))


def is_prisme_adapter(name: str) -> bool:
    return is_adapter(name) and isinstance(_adapter_config(name), PrismeAdapterConfig)


def _adapter_config(name: str) -> PeftConfig:
    with _blaming(name):
        return PeftConfig.from_pretrained(name)


def identify(name: str) -> dict[str, str | None]:
    """A downloaded or local model's Hub commit, and the hash of its weights' files."""
    config = "adapter_config.json" if is_adapter(name) else "config.json"
    folder = Path(cached_file(resolve_name(name), config)).parent
    hashes = [sha256_file(path) for path in sorted(folder.glob("*.safetensors"))]
    revision = folder.name if folder.parent.name == "snapshots" else None
    return {"name": name, "revision": revision, "sha256": sha256_json(hashes)}


def base_of(adapter: str) -> str:
    """Its backbone's name. A local one that has moved along with the adapter is found again."""
    named = _adapter_config(adapter).base_model_name_or_path
    record = Path(adapter) / "training.json"
    if Path(named).exists() or not record.exists():
        return named
    relative = read_json(record).get("base_model_from_run")
    run_folders = (Path(adapter), *Path(adapter).parents[:2]) if relative else ()
    places = ((folder / str(relative)).resolve() for folder in run_folders)
    return next((str(place) for place in places if holds_weights(place)), named)


def _find_own(name: str, file: str) -> str | None:
    """A file that changes a PRISME model's answers, so that failing to fetch it is an error."""
    if (found := _find(name, file)) or Path(name).is_dir():
        return found
    if try_to_load_from_cache(name, file) is not None:  # the Hub has said that there is none
        return None
    try:
        may_have_it = file in {entry.path for entry in get_cached_repo_tree(name)}
    except CachedRepoTreeNotFoundError:  # it was downloaded file by file
        configs = filter(None, (_find(name, config) for config in _CONFIGS))
        may_have_it = any("prisme_format" in json.loads(Path(c).read_bytes()) for c in configs)
    if may_have_it:
        raise PrismeError(
            f"the {file} of {name} could not be fetched, and it would answer differently "
            f"without it; once the Hub can be reached, run `hf download {name}`"
        )
    return None


def _find(name: str, file: str) -> str | None:
    try:
        return cached_file(name, file)
    except OSError:  # if the whole repository is missing, loading it says so
        return None
