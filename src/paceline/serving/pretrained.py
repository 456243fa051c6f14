"""Run a Transformers or PEFT folder from its own config and tokenizer."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.artifacts.safetensors_file import read_header
from paceline.common.pretrained import ADAPTER_FILE
from paceline.serving.runner import HANDLER_ADVICE, NotServable, Runner
from paceline.serving.signature import FREE, Arrays, TensorSpec

_GENERATES = re.compile(r"(CausalLM|LMHeadModel|ConditionalGeneration|CAUSAL_LM|SEQ_2_SEQ_LM)$")
_PEFT_TASKS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification"}
_TEXTS = ["It works.", "A longer sentence, so that the other one has to be padded."]
_NO_LIMIT = 10**6


def architecture_in(folder: Path) -> str | None:
    """Return the class that a config names, or a PEFT adapter's task. None for other folders."""
    for name, key in (("adapter_config.json", "task_type"), ("config.json", "architectures")):
        try:
            config = json.loads((folder / name).read_bytes())
            if "peft_type" in config or "model_type" in config:
                return str(np.ravel(config.get(key) or "AutoModel")[0])
        except (OSError, ValueError, TypeError):  # `--file` adds any config.json
            continue
    return None


def generates(architecture: str) -> bool:
    return bool(_GENERATES.search(architecture))


def pretrained_runner(folder: Path, architecture: str, device: torch.device) -> Runner:
    if generates(architecture):
        raise NotServable(
            "it generates text, which is a job for vLLM or `transformers serve`. Run `paceline "
            "models pull NAME DIR`, and then `vllm serve DIR`: see docs/serving.md."
        )
    import transformers

    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = _load(folder, architecture).to(device).eval()
    runner, task = (
        Runner("transformers", device, model),
        _PEFT_TASKS.get(architecture, architecture),
    )
    is_classifier = task.endswith(("SequenceClassification", "ImageClassification"))
    if is_classifier:
        runner = dataclasses.replace(runner, postprocess=lambda out: _classes(out, model.config))
    else:
        runner = dataclasses.replace(runner, postprocess=_tensors)
    if (folder / "tokenizer_config.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return _with_text(runner, tokenizer, model.config)
    return _with_tensors(runner, model.main_input_name, model.config)


def _load(folder: Path, architecture: str) -> Any:
    import transformers

    if not (folder / ADAPTER_FILE).exists():
        kind = getattr(transformers, architecture, None)
        if kind is None:
            raise NotServable(f"Transformers has no {architecture}. {HANDLER_ADVICE}")
        model, found = kind.from_pretrained(folder, output_loading_info=True)
        if missing := sorted(found["missing_keys"]):  # which would be random
            raise NotServable(f"the weights lack {missing[0]}, which a {architecture} needs.")
        return model
    import peft

    if architecture not in _PEFT_TASKS:
        raise NotServable(f"it is a PEFT adapter for no classifier. {HANDLER_ADVICE}")
    config = peft.PeftConfig.from_pretrained(str(folder))
    kind = getattr(transformers, f"AutoModelFor{_PEFT_TASKS[architecture]}")
    if (folder / "config.json").exists() and not config.base_model_name_or_path:
        base = kind.from_pretrained(folder)
    else:  # only the adapter's own head tells how many labels there are
        heads = read_header(folder / ADAPTER_FILE)[0].items()
        labels = (
            e["shape"][0] for k, e in heads if re.search(r"\.(classifier|score)\.(out_proj\.)?w", k)
        )
        base = kind.from_pretrained(config.base_model_name_or_path, num_labels=next(labels, 2))
    return peft.PeftModel.from_pretrained(base, str(folder))


def _with_text(runner: Runner, tokenizer: Any, config: Any) -> Runner:
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", _NO_LIMIT))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"  # or positions would depend on the longest neighbour
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id

    def tokenize(inputs: Arrays) -> Any:
        if any(isinstance(item, bytes) for array in inputs.values() for item in array):
            raise ValueError("a text is not UTF-8")
        texts = {name: array.tolist() for name, array in inputs.items()}
        return tokenizer(
            **texts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
        )

    inputs = [TensorSpec("text", "BYTES", [FREE]), TensorSpec("text_pair", "BYTES", [FREE], True)]
    example = {"text": np.array(_TEXTS, object)}
    return dataclasses.replace(runner, preprocess=tokenize, inputs=inputs, examples=[example])


def _with_tensors(runner: Runner, name: str, config: Any) -> Runner:
    random = np.random.RandomState(0)
    if name == "input_ids":
        example = {name: random.randint(config.vocab_size, size=(3, 8), dtype=np.int64)}
        mask = TensorSpec("attention_mask", "INT64", [FREE, FREE], True)
        inputs = [TensorSpec(name, "INT64", [FREE, FREE]), mask]
    elif name == "pixel_values" and isinstance(size := getattr(config, "image_size", 224), int):
        shape = [getattr(config, "num_channels", 3), size, size]
        example = {name: random.uniform(-1, 1, (3, *shape)).astype(np.float32)}
        inputs = [TensorSpec(name, "FP32", [FREE, shape[0], FREE, FREE])]
    else:
        example, inputs = {}, []
    return dataclasses.replace(
        runner, preprocess=dict, inputs=inputs, examples=[example] * bool(example)
    )


def _classes(outputs: Any, config: Any) -> dict[str, Any]:
    """As Transformers' pipeline scores them."""
    logits = outputs.logits.float()
    if config.problem_type == "regression":
        return {"logits": logits}
    is_multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
    score, index = (logits.sigmoid() if is_multi_label else logits.softmax(-1)).max(-1)
    return {"label": [config.id2label[i] for i in index.tolist()], "score": score, "logits": logits}


def _tensors(outputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
