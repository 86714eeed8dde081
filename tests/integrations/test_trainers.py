"""transformers' and TRL's trainers give a patched model the losses and the weights that they give the stock one."""

import copy

import datasets
import peft
import pytest
import sentence_transformers
import torch
import transformers
import trl
from support.architectures import build
from support.checkpoints import relative_error, their_logits
from support.compiling import ops_run_by
from support.training import SETTINGS, TEXTS, assert_same_training, letter_tokenizer, losses_of, tokenized

import fusedops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
slow = pytest.mark.slow
PAIRS = {"prompt": [text[:6] for text in TEXTS], "chosen": TEXTS, "rejected": TEXTS[::-1]}
PROJECTIONS = ["q_proj", "v_proj", "o_proj"]
ADAPTERS = {
    None: lambda: None,
    "lora": lambda: peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    "dora": lambda: peft.LoraConfig(r=4, target_modules=PROJECTIONS, use_dora=True, task_type="CAUSAL_LM"),
    "head": lambda: peft.LoraConfig(
        r=4, target_modules=PROJECTIONS, modules_to_save=["lm_head"], task_type="CAUSAL_LM"
    ),
}


def plain(model, adapter, settings):
    """With checkpointing and accumulation, on padded batches."""
    torch.manual_seed(0)
    model = model if adapter is None else peft.get_peft_model(model, adapter)
    arguments = transformers.TrainingArguments(**settings, gradient_checkpointing=True, gradient_accumulation_steps=2)
    collator = transformers.DataCollatorForLanguageModeling(letter_tokenizer(), mlm=False)
    return transformers.Trainer(model, arguments, collator, tokenized())


def sft(model, adapter, settings):
    arguments, data = (
        trl.SFTConfig(**settings, packing=True, max_length=40),
        datasets.Dataset.from_dict({"text": TEXTS}),
    )
    return trl.SFTTrainer(
        model, arguments, train_dataset=data, processing_class=letter_tokenizer(), peft_config=adapter
    )


def dpo(model, adapter, settings):
    """Without an adapter, TRL loads the reference model from the patched one's folder."""
    arguments, data = trl.DPOConfig(**settings), datasets.Dataset.from_dict(PAIRS)
    return trl.DPOTrainer(
        model, args=arguments, train_dataset=data, processing_class=letter_tokenizer(), peft_config=adapter
    )


def grpo(model, adapter, settings):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    arguments = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=6, beta=0.1)
    data = datasets.Dataset.from_dict({"prompt": [text[:8] for text in TEXTS]})
    return trl.GRPOTrainer(model, reward, arguments, data, processing_class=letter_tokenizer(), peft_config=adapter)


def saved(model_type, folder):
    build(model_type).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder)


def train(trainer, model, adapter, folder):
    made = trainer(model, ADAPTERS[adapter](), SETTINGS | {"output_dir": folder})
    before = copy.deepcopy(dict(made.model.named_parameters()))
    made.train()
    return made, {name: (p - before[name]).detach() for name, p in made.model.named_parameters() if p.requires_grad}


# The backward passes that must run. The forward passes then have too.
DENSE = {"rms_norm_backward", "rope_repeat_backward", "swiglu_backward", "flash_attention_backward"}
MOE, HYBRID = DENSE | {"grouped_gemm"}, DENSE | {"gated_delta_rule_backward"}
LAYER_NORM = DENSE - {"rms_norm_backward"}
CASES = [
    (plain, "llama", None, DENSE),
    (plain, "gemma2", "head", DENSE - {"flash_attention_backward"}),
    (plain, "mixtral", None, MOE),
    (sft, "gemma3_text", None, DENSE),
    (sft, "qwen3", "lora", DENSE),
    (dpo, "mistral", None, DENSE),
    (grpo, "qwen2", "lora", DENSE),
    *(
        pytest.param(*case, marks=slow)
        for case in [
            (plain, "phi3", "lora", DENSE),
            (plain, "granite", "dora", DENSE),
            (plain, "gpt_neox", None, {"rope_repeat_backward", "flash_attention_backward"}),
            (plain, "qwen3_next", None, HYBRID | MOE),
            (sft, "gpt_oss", None, DENSE),
            (sft, "olmo2", "dora", DENSE),
            (sft, "qwen3_moe", "head", MOE),
            (dpo, "cohere", "lora", LAYER_NORM),
            (dpo, "qwen3_5_text", "head", HYBRID),
            (dpo, "gemma", "dora", DENSE),
            (grpo, "olmoe", None, MOE),
            (grpo, "smollm3", "dora", DENSE),
            (grpo, "llama", "head", DENSE),
        ]
    ),
]


@pytest.mark.parametrize(("trainer", "model_type", "adapter", "kernels"), CASES)
def test_training_matches_the_stock_model(trainer, model_type, adapter, kernels, tmp_path):
    load = saved(model_type, tmp_path / "base")
    stock, expected = train(trainer, load(), adapter, tmp_path)
    patched = fusedops.patch(load(), fused_loss=True)
    (ours, changes), ops = ops_run_by(lambda: train(trainer, patched, adapter, tmp_path))
    assert kernels <= set(ops)
    assert ("down_proj_writeback" in ops) == (trainer is plain and adapter in (None, "head"))  # The fused loss's.
    assert_same_training(losses_of(ours), changes, losses_of(stock), expected)
    assert adapter != "head" or any("lm_head" in name and change.any() for name, change in changes.items())


@pytest.mark.parametrize(
    ("trainer", "adapter", "quant"),
    [(plain, None, None), (sft, "head", "int8"), pytest.param(dpo, "dora", "fp8", marks=slow),
     pytest.param(grpo, "lora", None, marks=slow)],
)  # fmt: skip
def test_training_over_a_frozen_model(trainer, adapter, quant, tmp_path):
    load = saved("llama", tmp_path / "base")
    model, stock = fusedops.patch(load(), quant, frozen=True).requires_grad_(adapter is None), load()
    stock.load_state_dict(model.state_dict())
    (ours, changes), (theirs, expected) = (train(trainer, each, adapter, tmp_path) for each in (model, stock))
    assert_same_training(losses_of(ours), changes, losses_of(theirs), expected, 0.1 if quant else 1e-3)


@slow
def test_packing_in_a_hybrid_model(tmp_path):
    """Stock transformers refuses it without CUDA's kernels, so the rival takes the same samples in a padded batch."""
    load, results = saved("qwen3_5_text", tmp_path / "base"), []
    for model, packs in ((fusedops.patch(load()), True), (load(), False)):
        settings = SETTINGS | {"per_device_train_batch_size": len(TEXTS), "packing": packs, "max_length": 40}
        data = datasets.Dataset.from_dict({"text": TEXTS})
        trainer = trl.SFTTrainer(model, trl.SFTConfig(tmp_path, **settings), None, data, None, letter_tokenizer())
        trainer.train()
        results.append(losses_of(trainer))
    assert results[0] == pytest.approx(results[1], rel=1e-4)


@slow
def test_mixed_precision_with_evaluation_and_resuming(tmp_path):
    load, results = saved("llama", tmp_path / "base"), []
    for model in (fusedops.patch(load(), fused_loss=True), load()):
        settings = SETTINGS | {"output_dir": tmp_path / "run", "bf16": True, "save_strategy": "steps", "save_steps": 2}
        trainer = plain(model, None, settings)
        trainer.train()
        trainer.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-2"))
        prediction = trainer.predict(tokenized())
        results.append((*losses_of(trainer), prediction.metrics["test_loss"], prediction.predictions.shape[-1]))
    assert results[0] == pytest.approx(results[1], rel=0.01)


@pytest.mark.parametrize(("adapter", "quant"), [(None, None), ("head", "int8")])
def test_what_was_trained_loads_in_transformers_and_in_the_engine(adapter, quant, tmp_path):
    load, output, prompt = saved("llama", tmp_path / "base"), tmp_path / "trained", [3, 4, 5, 6]
    trainer, _ = train(plain, fusedops.patch(load(), quant, fused_loss=True), adapter, tmp_path)
    trainer.save_model(output)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(output)
    logits = their_logits(trainer.model.eval(), prompt)
    assert relative_error(their_logits(loaded, prompt), logits) < (0.05 if quant else 1e-4)
    assert relative_error(their_logits(load(), prompt), logits) > 0.06
    llm = fusedops.LLM(tmp_path / "base", adapter=output) if adapter else fusedops.LLM(output)
    (completion,) = llm.generate([prompt], fusedops.SamplingParams(max_tokens=5, temperature=0))
    assert completion.token_ids == loaded.generate(torch.tensor([prompt]), max_new_tokens=5)[0, 4:].tolist()


@slow
def test_the_trainer_under_the_compile_backend(tmp_path):
    """As the manual shows it."""
    load, results = saved("llama", tmp_path / "base"), []
    for model in (fusedops.patch(load(), fused_loss=True).eval(), load()):
        if not results:
            model.compile(backend="fusedops")
        data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(2, 98).view(6, 16)]
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **SETTINGS), train_dataset=data)
        results.append((ops_run_by(trainer.train)[1], losses_of(trainer)))
    (ops, ours), (_, theirs) = results
    assert {"down_proj_writeback", *DENSE} <= set(ops)
    assert ours == pytest.approx(theirs, rel=1e-4)


@slow
def test_a_sentence_transformer():
    texts = ["The lamp turns once in nine seconds.", "Bread on Thursdays."]
    stock = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = stock.encode(texts, convert_to_tensor=True)
    for options in ({"quant": "int8"}, {}):
        model = fusedops.patch(copy.deepcopy(stock).half(), **options)
        embeddings, ops = ops_run_by(lambda model=model: model.encode(texts, convert_to_tensor=True))
        assert torch.cosine_similarity(embeddings.float(), expected).min() > 0.99
        assert ops["flash_attention"] == 6
    gradients = []
    for each in (model.float(), stock.half().float()):
        each(each.preprocess(texts))["sentence_embedding"].prod(0).sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None]))
    assert relative_error(*gradients) < 1e-3
