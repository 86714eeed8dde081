"""`patch(fused_loss=True)`: the model's own loss and gradients, without its logits."""

import copy
import pickle

import peft
import pytest
import torch
from support.architectures import build, inputs_of
from support.checkpoints import relative_error
from support.compiling import without_inductor
from torch.multiprocessing.reductions import StorageWeakRef

import fusedops

IDS = torch.randint(2, 128, (2, 20), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS % 5 == 0, -100)


def step(model, **inputs):
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model.train()(**{"input_ids": IDS, "labels": LABELS, "use_cache": False} | inputs)
    outputs[0].backward()
    return outputs, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def compare(ours, theirs, **inputs):
    """Returns our outputs, and whether `linear_cross_entropy` ran."""
    with torch.profiler.profile() as profile:
        outputs, gradients = step(ours, **inputs)
    expected, expected_gradients = step(theirs, **inputs)
    torch.testing.assert_close(outputs[0], expected[0])
    assert relative_error(gradients, expected_gradients) < 1e-4
    return outputs, any(event.name == "fusedops_composed::linear_cross_entropy" for event in profile.events())


def explanation(model, capsys):
    fusedops.explain(model)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_type", "fields", "inputs"),
    [
        ("llama", {"tie_word_embeddings": True}, {"num_items_in_batch": torch.tensor(77)}),
        ("qwen3", {}, {"shift_labels": LABELS.flip(1), "num_items_in_batch": 9}),
        ("mistral", {}, {"ignore_index": 7, "labels": IDS.masked_fill(IDS < 40, 7)}),
        ("llama", {}, {"logits_to_keep": 6, "labels": LABELS[:, -6:]}),
        ("phi", {}, {"return_dict": False}),  # Its head has a bias.
        ("gemma2", {"final_logit_softcapping": 1.5}, {}),
        ("granite", {"logits_scaling": 0.3}, {}),
        ("cohere", {"logit_scale": 2.5}, {}),
        ("mixtral", {"router_aux_loss_coef": 0.5}, {"output_router_logits": True}),
        ("mamba", {}, {}),
        ("gpt2", {}, {}),
        ("llava", {}, inputs_of("llava", True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_the_loss_is_the_models_own(model_type, fields, inputs, capsys):
    original = build(model_type, **fields)
    model = fusedops.patch(copy.deepcopy(original), fused_loss=True)
    assert "loss -> linear_cross_entropy" in explanation(model, capsys)
    outputs, has_fused = compare(model, original, **inputs)
    assert has_fused
    assert (outputs[1] if isinstance(outputs, tuple) else outputs.logits) is None
    assert ("aux_loss" in outputs) == (model_type == "mixtral")


def test_the_logits_come_back_where_no_loss_is_trained():
    model = pickle.loads(pickle.dumps(fusedops.patch(build("llama"), fused_loss=True)))
    assert model.eval()(IDS, labels=LABELS).logits.shape == model.train()(IDS).logits.shape == (2, 20, 128)
    assert model(IDS, None, None, None, None, LABELS).logits is None
    assert fusedops.patch(model)(IDS, labels=LABELS).logits is not None


def smoothed(logits, labels, **_):
    loss = torch.nn.CrossEntropyLoss(label_smoothing=0.2, reduction="sum")
    return loss(logits[..., :-1, :][labels[:, 1:] >= 0], labels[:, 1:][labels[:, 1:] >= 0])


def plain(logits, labels):
    return torch.nn.functional.cross_entropy(logits.view(-1, logits.size(-1)), labels.flatten())


def with_z_loss(logits, labels, **_):
    return plain(logits, labels) + logits.logsumexp(-1).square().mean()


def changed_in_place(logits, labels, **_):
    logits[..., 5] = 3.0
    return plain(logits * 2, labels)


def over_fewer_classes(logits, labels, **_):
    return plain(logits[..., :100], labels.clamp_max(99))


def capped_twice(logits, labels, **_):
    return plain(torch.tanh(-2 * logits.tanh()), labels)


@pytest.mark.parametrize(
    ("loss", "needs"),
    [(smoothed, None), (with_z_loss, "logsumexp"), (changed_in_place, "setitem"), (over_fewer_classes, "indexing"),
     (capped_twice, "tanh")],
)  # fmt: skip
def test_a_loss_function_of_the_users(loss, needs, capsys):
    original = build("llama")
    original.loss_function = loss
    model = fusedops.patch(copy.deepcopy(original), fused_loss=True)
    expected = f"loss, because the model needs its logits for {needs}" if needs else "loss -> linear_cross_entropy"
    assert expected in explanation(model, capsys)
    outputs, _ = compare(model, original)
    assert (outputs.logits is None) == (needs is None)


def test_a_hook_on_the_head_sees_the_logits(capsys):
    models = fusedops.patch(build("llama"), fused_loss=True), build("llama")
    for model in models:
        model.lm_head.register_forward_hook(lambda *args: args[2].cumsum(1))
    assert not compare(*models)[1]
    assert "loss, because its head has a hook" in explanation(models[0], capsys)


def test_a_model_without_a_head(capsys):
    model = fusedops.patch(build("llama").model, fused_loss=True)
    assert "loss, because the model has no head" in explanation(model, capsys)


@pytest.mark.parametrize(
    ("options", "is_one_gemm"),
    [
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["lm_head"], "use_dora": True}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [3, 9]}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_the_head_counts(options, is_one_gemm, patches_first):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))

    def base():
        return build("granite", logits_scaling=0.5, tie_word_embeddings=True)

    ours = adapted(fusedops.patch(base(), fused_loss=True)) if patches_first else adapted(base())
    ours = ours if patches_first else fusedops.patch(ours, fused_loss=True)
    outputs, has_fused = compare(ours, adapted(base()))
    assert outputs.logits is None
    assert has_fused == is_one_gemm


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_logits_are_never_held(has_adapter):
    model, ids = fusedops.patch(build("llama", vocab_size=4000), fused_loss=True), torch.randint(4000, (8, 128))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"])) if has_adapter else model
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, input_ids=ids, labels=ids)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 4000 * ids.numel() / 4


def test_an_mlp_does_not_keep_its_activation_and_still_notices_a_changed_weight():
    mlp, seen = fusedops.patch(build("llama")).model.layers[0].mlp, []
    mlp.down_proj.register_forward_pre_hook(lambda _, args: seen.append(StorageWeakRef(args[0].untyped_storage())))
    loss = mlp(torch.randn(2, 30, 64)).sum()
    assert seen[0].expired()
    with torch.no_grad():
        mlp.down_proj.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
def test_the_fused_loss_compiles_into_one_graph():
    original = build("granite", logits_scaling=0.3)
    model = fusedops.patch(copy.deepcopy(original), fused_loss=True)
    model.compile(backend=without_inductor, fullgraph=True)
    step(model)
    outputs, has_fused = compare(model, original)
    assert has_fused
    assert outputs.logits is None
