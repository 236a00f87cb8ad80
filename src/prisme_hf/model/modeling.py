"""`PrismeForCausalLM`: a stock causal LM and the editor, as one transformers model."""

import copy
import os
from importlib import import_module
from typing import Any, NamedTuple

from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .backbone import decoder_of, head_weight_of, require_supported, text_config, tokenizer_of
from .configuration import PrismeConfig
from .errors import UnsupportedError
from .formats import make_editor
from .forward import (
    Parts,
    decode,
    forward,
    prepare_inputs_for_generation,
    refuse_continuous_batching,
)
from .private import ModelHooks, keep_picklable
from .settings import SETTING_NAMES, EditorSettings
from .thinking import Editor
from .versions import CACHE


class _FastPath(NamedTuple):
    lm: PreTrainedModel
    int8: bool
    modules: list[nn.Module]  # that it stands in for


class PrismeForCausalLM(ModelHooks, PreTrainedModel, GenerationMixin):
    """A frozen causal LM with a dial for thinking: pass `budget` and `router` to any call."""

    config_class = PrismeConfig
    supports_gradient_checkpointing = True

    forward = forward
    prepare_inputs_for_generation = prepare_inputs_for_generation
    init_continuous_batching = refuse_continuous_batching

    def __init__(self, config: PrismeConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.is_backbone_shared = backbone is not None
        if backbone is None:
            is_multimodal = config.get_text_config() is not config.text_config
            auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
            backbone = auto.from_config(config.text_config)
        self.backbone = backbone.requires_grad_(False)
        keep_picklable(backbone)
        self.editor: Any = make_editor(config, head_weight_of(backbone))
        self.fast_path: _FastPath | None = None
        self.post_init()

    def init_weights(self) -> None:
        """This would tie and start weights, which in a model that we were handed are the user's."""
        if not self.is_backbone_shared:
            super().init_weights()

    @classmethod
    def from_backbone(
        cls,
        backbone: str | os.PathLike[str] | PreTrainedModel,
        *,
        tokenizer: Any = None,
        **settings: Any,
    ) -> "PrismeForCausalLM":
        """A new editor on a model, which is frozen and shared, or on one loaded by name.

        From the `tokenizer`, by default the one stored with the model, the editor learns to know
        a word in any case and in any number of pieces.
        """
        if unknown := settings.keys() - SETTING_NAMES:
            choices = ", ".join(EditorSettings().editor_settings())
            raise UnsupportedError(f"unknown setting {min(unknown)!r}; choose from: {choices}")
        EditorSettings(**settings).require_current()
        lm: Any = backbone
        if isinstance(backbone, str | os.PathLike):
            lm = AutoModelForCausalLM.from_pretrained(backbone, use_safetensors=True)
        model = cls._around(lm, settings)
        if (tokenizer := tokenizer_of(lm) if tokenizer is None else tokenizer) is not None:
            model.editor.learn_spellings(tokenizer)
        return model

    @classmethod
    def from_editor(
        cls, lm: PreTrainedModel, editor: Editor, /, **settings: Any
    ) -> "PrismeForCausalLM":
        """A copy of `editor`, of any format, on a model that is frozen and shared."""
        model = cls._around(lm, editor.settings.editor_settings() | settings)
        model.editor.load_state_dict(editor.state_dict())
        return model

    @classmethod
    def _around(cls, lm: PreTrainedModel, settings: dict[str, Any]) -> "PrismeForCausalLM":
        require_supported(lm)
        if head_weight_of(lm) is not lm.get_input_embeddings().weight:
            lm.config.tie_word_embeddings = False  # a head that was trained apart must load apart
        model = cls(PrismeConfig(**settings | {"text_config": copy.deepcopy(lm.config)}), lm)
        model.config.text_config = lm.config
        model.generation_config = copy.deepcopy(lm.generation_config)
        return model.eval()

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        wants_report = kwargs.pop("output_loading_info", False)
        model, report = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        if missing := sorted({*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])}):
            raise UnsupportedError(
                f"{name} lacks {len(missing)} weights, such as {missing[0]}. "
                "To put a new editor on a plain model, use from_backbone"
            )
        model.backbone.requires_grad_(False)  # loading unfreezes it
        return (model, report) if wants_report else model

    def prisme_parts(self) -> Parts:
        lm = self.backbone
        if self.fast_path and not self.training and lm.device.type == "cpu":
            if self.fast_path.modules != [lm, *lm.children()]:  # as after resizing the vocabulary
                self.set_fast_path(int8=self.fast_path.int8)
            lm = self.fast_path.lm
        return Parts(lm, decoder_of(lm), self.editor)

    @property
    def base_model(self) -> nn.Module:
        """Trainers that apply the head themselves call this, so it returns edited states."""
        return _EditedDecoder(self.prisme_parts())

    def get_decoder(self) -> nn.Module:
        return self.base_model

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.backbone.set_output_embeddings(new_embeddings)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Module:
        """No weight of the editor depends on the vocabulary's size."""
        embeddings = self.backbone.resize_token_embeddings(*args, **kwargs)
        self.backbone.requires_grad_(False)
        self.config.get_text_config().vocab_size = text_config(self.backbone).vocab_size
        return embeddings

    def train(self, mode: bool = True) -> "PrismeForCausalLM":
        super().train(mode)
        self.backbone.eval()  # frozen means no dropout either
        return self

    def set_fast_path(self, enabled: bool = True, *, int8: bool = False) -> "PrismeForCausalLM":
        """Generate through ONNX Runtime on a CPU, and through a compiled step on a GPU.

        With `int8`, generated tokens read an 8-bit copy of the backbone, which may change some.
        """
        self.fast_path = None
        if enabled:
            # By name, since a checkpoint's own copy of this file has no package around it.
            lm = import_module("prisme_hf.runtime.backbone").fast_backbone(self.backbone, int8)
            self.fast_path = _FastPath(lm, int8, [self.backbone, *self.backbone.children()])
        return self

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if self.fast_path and self.device.type != "cpu" and kwargs.get(CACHE) is None:
            kwargs.setdefault("cache_implementation", "static")
        return super().generate(*args, **kwargs)


# With label smoothing, `Trainer` shifts the labels only for the classes named here, and otherwise
# trains each token to predict itself. A checkpoint's own copy of this file has to say so too.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[PrismeConfig.model_type] = PrismeForCausalLM.__name__


class _EditedDecoder(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts = parts
        self.decoder = parts.decoder

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return decode(self.parts, *args, **kwargs)[0]
