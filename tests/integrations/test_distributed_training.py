"""DDP and FSDP2, on two gloo ranks, train a patched model as they do the stock one."""

import peft
import pytest
import torch
from support.architectures import build
from support.compiling import ops_run_by
from support.training import SETTINGS, assert_same_training
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fusedops


def with_fsdp(model):
    """The head has a group of its own unless it is tied, as accelerate gives it one."""
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    for module in [*model.get_decoder().layers, *([] if model.config.tie_word_embeddings else [model.lm_head]), model]:
        fully_shard(module, mesh=mesh)
    return model


def train(model, wrap, has_adapter):
    torch.manual_seed(0)
    model.gradient_checkpointing_enable()
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]))
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    wrapped = wrap(model.train())
    optimizer, losses = torch.optim.SGD([p for p in wrapped.parameters() if p.requires_grad], lr=0.1), []
    torch.manual_seed(torch.distributed.get_rank())
    for ids in torch.randint(2, 128, (SETTINGS["max_steps"], 2, 12)):
        outputs = wrapped(input_ids=ids, labels=ids, use_cache=False)
        outputs.loss.backward(), optimizer.step(), optimizer.zero_grad()
        losses.append(outputs.loss.item())
    after = {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in model.named_parameters()}
    return losses, {name: after[name].detach() - before[name] for name in before}, outputs.logits


def run_rank(rank, meeting_place):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{meeting_place}", world_size=2, rank=rank)
    ddp = torch.nn.parallel.DistributedDataParallel
    for wrap, model_type, ties, quant in [
        (ddp, "llama", True, None), (ddp, "qwen3_5_text", False, None), (ddp, "qwen3", True, "int8"),
        (with_fsdp, "gemma3_text", True, None), (with_fsdp, "mixtral", False, None),
        (with_fsdp, "qwen2", False, "int8"),
    ]:  # fmt: skip
        model, stock = (build(model_type, tie_word_embeddings=ties) for _ in range(2))
        stock.load_state_dict(fusedops.patch(model, quant, fused_loss=True).state_dict())
        (*ours, logits), ops = ops_run_by(lambda case=(model, wrap, bool(quant)): train(*case))
        assert_same_training(*ours, *train(stock, wrap, bool(quant))[:2], 0.1 if quant else 1e-3)
        assert logits is None
        assert {"rms_norm_backward", "rope_repeat_backward", "swiglu_backward", "flash_attention_backward"} <= set(ops)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "meeting",), nprocs=2)
